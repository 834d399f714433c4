"""Linear algebra on stacks of matrices, with gradients. The vendor's library factorises."""

from numpy.linalg import LinAlgError

from dpkernels.functions.arranging import diagonal, matrix_transpose
from dpkernels.functions.products.contractions import outer, tensordot, vecdot
from dpkernels.functions.products.matmul import matmul
from dpkernels.linalg.decompositions import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from dpkernels.linalg.matrices import cross, det, expm, matrix_power, slogdet, trace
from dpkernels.linalg.norms import cond, matrix_norm, norm, vector_norm
from dpkernels.linalg.systems import (
    cho_solve,
    inv,
    lstsq,
    matrix_rank,
    pinv,
    solve,
    solve_triangular,
)

__all__ = [
    "LinAlgError", "vector_norm", "matrix_norm", "norm", "cond", "cross", "diagonal", "trace",
    "solve", "solve_triangular", "cho_solve", "inv", "pinv", "lstsq", "matrix_rank",
    "cholesky", "qr", "svd", "svdvals", "eigh", "eigvalsh", "eig", "eigvals",
    "det", "slogdet", "matrix_power", "expm",
    "matmul", "matrix_transpose", "outer", "tensordot", "vecdot",
]  # fmt: skip
