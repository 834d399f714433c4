"""O(3)-equivariant operations, with e3nn's conventions. Weights are always arguments."""

from dpkernels.o3.algebra.irreps import Irrep, Irreps
from dpkernels.o3.algebra.wigner import wigner_3j, wigner_D
from dpkernels.o3.equivariance import assert_equivariant, random_rotation
from dpkernels.o3.layers.contraction import SymmetricContraction
from dpkernels.o3.layers.gate import Gate
from dpkernels.o3.layers.grouped import grouped_matmul
from dpkernels.o3.layers.harmonics import spherical_harmonics
from dpkernels.o3.layers.linear import Linear
from dpkernels.o3.layers.species import SpeciesLinear
from dpkernels.o3.product import tabulated as _tabulated  # noqa: F401
from dpkernels.o3.product.graph import Graph
from dpkernels.o3.product.tensor_product import (
    ChannelwiseTensorProduct,
    FullyConnectedTensorProduct,
    TensorProduct,
    TensorProductConv,
)

__all__ = [
    "ChannelwiseTensorProduct",
    "FullyConnectedTensorProduct",
    "Gate",
    "Graph",
    "Irrep",
    "Irreps",
    "Linear",
    "SpeciesLinear",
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
