"""The pieces that the derivatives of factorisations are written in."""

from dpkernels.functions import creation
from dpkernels.functions.arranging import expand_dims
from dpkernels.functions.arranging import matrix_transpose as transposed
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import (
    add,
    real,
    where,
)
from dpkernels.functions.elementwise.op import fixed
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


def conjugated(x: Array) -> Array:
    return catalogue.conj(x) if x.dtype.kind == "c" else x


def adjoint(x: Array) -> Array:
    return transposed(conjugated(x))


def real_part(x: Array) -> Array:
    return real(x) if x.dtype.kind == "c" else x


def scalars(x: Array) -> Array:
    return expand_dims(x, (-2, -1))


def identity_like(x: Array) -> Array:
    return creation.eye(x.shape[-1], dtype=x.dtype, device=arrays.device_of(x))


def grid(x: Array) -> tuple[Array, Array]:
    return creation.rows_and_columns(x.shape[-1], x.shape[-1], arrays.device_of(x))


_lower_half = fixed(
    lambda x, row, column: where(row > column, x, where(row == column, x * 0.5, 0)), "lower_half"
)


def lower_half(x: Array) -> Array:
    """The lower triangle, with half of the diagonal."""
    return _lower_half(x, *grid(x))


def folded(gradient: Array) -> Array:
    """That of a Hermitian matrix, of which only the lower triangle is read."""
    return lower_half(add(gradient, adjoint(gradient)))


def mirrored(x: Array) -> Array:
    """The Hermitian matrix of a lower triangle."""
    return add(half := lower_half(x), adjoint(half))
