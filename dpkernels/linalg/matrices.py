"""The public functions of matrices: their checks, types and broadcasting."""

import operator

from numpy.linalg import LinAlgError
from numpy.typing import DTypeLike

from dpkernels.core.placement import placed
from dpkernels.functions import creation, reductions
from dpkernels.functions.arranging import (
    diagonal,
    expand_dims,
    matrix_transpose,
    moveaxis,
    squeeze,
    unstack,
)
from dpkernels.functions.dtypes import result_type
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import astype
from dpkernels.functions.elementwise.evaluation import broadcast_shape
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.shapes import stack
from dpkernels.functions.views import broadcast_to
from dpkernels.linalg import determinants, factorisations
from dpkernels.linalg.factorisations import EighResult, SlogdetResult
from dpkernels.plumbing.choices import choice
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


def _expect_matrices(name: str, x: Array, square: bool = True) -> None:
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise LinAlgError(f"{name}: expected {'square ' * square}matrices, got the shape {x.shape}")


def _real(name: str, x: Array, square: bool = True) -> Array:
    _expect_matrices(name, x, square)
    if x.dtype.char in "eFD":
        raise TypeError(f"{name}: expected float32, float64 or integers, got {x.dtype}")
    return astype(x, reductions.inexact_type(x))


@placed("x1", "x2")
def solve(x1: Array, x2: Array, /) -> Array:
    """The x with `x1 @ x == x2`. Only an `x2` with one axis is a vector."""
    if x2.ndim == 1:
        return squeeze(solve(x1, expand_dims(x2, -1)), -1)
    a, b = _real("solve", x1), _real("solve", x2, square=False)
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"solve: the matrices {a.shape} do not fit the right sides {b.shape}")
    leading, dtype = broadcast_shape("solve", [a.shape[:-2], b.shape[:-2]]), result_type(a, b)
    return factorisations.solve(
        *(broadcast_to(astype(x, dtype), leading + x.shape[-2:]) for x in (a, b))
    )


@placed("x")
def inv(x: Array, /) -> Array:
    """Each matrix's inverse. A singular one raises `LinAlgError`."""
    return factorisations.inv(_real("inv", x))


@placed("x")
def det(x: Array, /) -> Array:
    """Each matrix's determinant."""
    return determinants.det(_real("det", x))


@placed("x")
def slogdet(x: Array, /) -> SlogdetResult:
    """Each determinant's sign, and the logarithm of its size."""
    return factorisations.slogdet(_real("slogdet", x))


@placed("x")
def cholesky(x: Array, /, *, upper: bool = False) -> Array:
    """It reads only the triangle that it returns."""
    if upper:
        return matrix_transpose(cholesky(matrix_transpose(_real("cholesky", x))))
    return factorisations.cholesky(_real("cholesky", x))


@placed("x")
def eigh(x: Array, /, UPLO: str = "L") -> EighResult:
    """From one triangle. Values rise, and each vector's largest component is positive."""
    x, upper = _real("eigh", x), choice("eigh", "UPLO", UPLO, ("l", "u")) == "u"
    return factorisations.eigh(matrix_transpose(x) if upper else x)


def eigvalsh(x: Array, /, UPLO: str = "L") -> Array:
    """The rising eigenvalues of symmetric matrices, read from one triangle."""
    return eigh(x, UPLO).eigenvalues


@placed("x")
def svdvals(x: Array, /) -> Array:
    """Each matrix's singular values, largest first."""
    x = _real("svdvals", x, square=False)
    return factorisations.svd(x if x.shape[-2] >= x.shape[-1] else matrix_transpose(x))[1]


@placed("x")
def matrix_power(x: Array, n: int, /) -> Array:
    """Each matrix to an integer power, which may be negative."""
    _expect_matrices("matrix_power", x)
    if operator.index(n) < 0:
        return matrix_power(inv(x), -n)
    if n < 2:
        unit = x if n else creation.eye(x.shape[-1], dtype=x.dtype, device=arrays.device_of(x))
        return catalogue.copy(broadcast_to(unit, x.shape))
    half = matrix_power(matmul(x, x), n // 2)
    return matmul(half, x) if n % 2 else half


@placed("x")
def trace(x: Array, /, *, offset: int = 0, dtype: DTypeLike = None) -> Array:
    """The sum of each matrix's diagonal."""
    return reductions.sum(diagonal(x, offset), -1, dtype=dtype)


_crossed = fixed(
    lambda a, b, c, x, y, z: (b * z - c * y, c * x - a * z, a * y - b * x),
    "cross",
)


@placed("x1", "x2")
def cross(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    """The cross product along an axis of length 3."""
    a, b = (moveaxis(x, axis, -1) for x in (x1, x2))
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise ValueError(f"cross: axis {axis} of {x1.shape} and {x2.shape} must have 3 elements")
    return stack(_crossed(*unstack(a, axis=-1), *unstack(b, axis=-1)), axis)
