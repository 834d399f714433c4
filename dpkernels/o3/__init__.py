"""O(3)-equivariant operations, with e3nn's conventions. Weights are always arguments."""

from dpkernels.o3.contraction import SymmetricContraction
from dpkernels.o3.equivariance import assert_equivariant, random_rotation
from dpkernels.o3.gate import Gate
from dpkernels.o3.graph import Graph
from dpkernels.o3.grouped import grouped_matmul
from dpkernels.o3.harmonics import spherical_harmonics
from dpkernels.o3.irreps import Irrep, Irreps
from dpkernels.o3.linear import Linear
from dpkernels.o3.tensor_product import (
    ChannelwiseTensorProduct,
    FullyConnectedTensorProduct,
    TensorProduct,
    TensorProductConv,
)
from dpkernels.o3.wigner import wigner_3j, wigner_D

__all__ = [
    "ChannelwiseTensorProduct",
    "FullyConnectedTensorProduct",
    "Gate",
    "Graph",
    "Irrep",
    "Irreps",
    "Linear",
    "SymmetricContraction",
    "TensorProduct",
    "TensorProductConv",
    "assert_equivariant",
    "grouped_matmul",
    "random_rotation",
    "spherical_harmonics",
    "wigner_3j",
    "wigner_D",
]
