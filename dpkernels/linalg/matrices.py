"""Determinants, powers and other functions of matrices."""

import operator

from numpy.typing import DTypeLike

from dpkernels.core.placement import placed
from dpkernels.functions import creation, reductions
from dpkernels.functions.arranging import (
    diagonal,
    moveaxis,
    unstack,
)
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.shapes import stack
from dpkernels.functions.views import broadcast_to
from dpkernels.linalg import determinants, exponential, solving
from dpkernels.linalg.checks import expect_matrices, inexact
from dpkernels.linalg.solving import SlogdetResult
from dpkernels.linalg.systems import inv
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


@placed("x")
def det(x: Array, /) -> Array:
    """Each matrix's determinant."""
    return determinants.det(inexact("det", x))


@placed("x")
def slogdet(x: Array, /) -> SlogdetResult:
    """Each determinant's sign, and the logarithm of its size."""
    return solving.slogdet(inexact("slogdet", x))


@placed("x")
def matrix_power(x: Array, n: int, /) -> Array:
    """Each matrix to an integer power, which may be negative."""
    expect_matrices("matrix_power", x)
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


@placed("x")
def expm(x: Array, /) -> Array:
    """Each matrix's exponential, as in SciPy."""
    return exponential.expm(inexact("expm", x))
