"""Linear algebra on stacks of matrices, with gradients. The vendor's library factorises."""

from numpy.linalg import LinAlgError

from dpkernels.functions.arranging import diagonal, matrix_transpose
from dpkernels.functions.products.contractions import outer, tensordot, vecdot
from dpkernels.functions.products.matmul import matmul
from dpkernels.linalg.matrices import (
    cholesky,
    cross,
    det,
    eigh,
    eigvalsh,
    inv,
    matrix_power,
    slogdet,
    solve,
    svdvals,
    trace,
)
from dpkernels.linalg.norms import matrix_norm, norm, vector_norm

__all__ = [
    "LinAlgError", "vector_norm", "matrix_norm", "norm", "cross", "diagonal", "trace",
    "solve", "inv", "det", "slogdet", "cholesky", "eigh", "eigvalsh", "svdvals", "matrix_power",
    "matmul", "matrix_transpose", "outer", "tensordot", "vecdot",
]  # fmt: skip
