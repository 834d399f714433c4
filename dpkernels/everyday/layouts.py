"""NumPy's functions that take `order=`. Our own results are in C order unless it says otherwise."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dpkernels.core.placement import placed
from dpkernels.core.tracer import innermost
from dpkernels.functions import arranging, creation
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import (
    Operand,
)
from dpkernels.functions.views import integers, reshape, transpose
from dpkernels.plumbing.choices import choice
from dpkernels.runtime import arrays
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array, Axes, Shape


def _is_fortran(name: str, order: str | None, x: Array | None = None) -> bool:
    """The orders A and K keep the order of an array that has Fortran's."""
    order = choice(name, "order", order or "c", ("c", "f") if x is None else ("c", "f", "a", "k"))
    if order in "cf" or not hasattr(x, "shape"):
        return order == "f"
    memory = innermost(x)
    flags = memory.flags
    return memory.ndim == x.ndim and flags.f_contiguous and not flags.c_contiguous  # type: ignore[union-attr]


def _laid_out(x: Array, is_fortran: bool) -> Array:
    return transpose(catalogue.copy(transpose(x))) if is_fortran and x.ndim > 1 else x


def _made(name: str, make: Callable[[Shape], Array], shape: Axes, order: str) -> Array:
    if _is_fortran(name, order):
        return transpose(make(arrays.checked_shape(shape)[::-1]))
    return make(shape)  # type: ignore[arg-type]


def empty(
    shape: Axes, dtype: DTypeLike = "float32", device: DeviceLike = None, *, order: str = "C"
) -> Array:
    """A new device array with arbitrary contents."""
    return _made("empty", lambda sizes: arrays.empty(sizes, dtype, device), shape, order)


def zeros(
    shape: Axes, dtype: DTypeLike = "float32", device: DeviceLike = None, *, order: str = "C"
) -> Array:
    """A new device array of zeros."""
    return _made("zeros", lambda sizes: arrays.zeros(sizes, dtype, device), shape, order)


def ones(
    shape: Axes, dtype: DTypeLike = None, order: str = "C", *, device: DeviceLike = None
) -> Array:
    """An array of ones, in float32 by default."""
    return _made("ones", lambda sizes: creation.ones(sizes, dtype, device=device), shape, order)


def full(
    shape: Axes,
    fill_value: Operand,
    dtype: DTypeLike = None,
    order: str = "C",
    *,
    device: DeviceLike = None,
) -> Array:
    """An array with one value throughout."""
    value = arrays.on_host(fill_value) if isinstance(fill_value, (list, tuple)) else fill_value
    return _laid_out(creation.full(shape, value, dtype, device=device), _is_fortran("full", order))


def array(
    x: Array | ArrayLike,
    /,
    dtype: DTypeLike = None,
    *,
    copy: bool | None = True,
    order: str = "C",
    ndmin: int = 0,
    device: DeviceLike = None,
) -> Array:
    """`asarray`, but by default a copy."""
    made = creation.asarray(x, dtype, device, copy=copy)
    made = reshape(made, (1,) * (ndmin - made.ndim) + made.shape) if made.ndim < ndmin else made
    return _laid_out(made, _is_fortran("array", order, x))  # type: ignore[arg-type]


def ascontiguousarray(x: Array | ArrayLike, /, dtype: DTypeLike = None) -> Array:
    """The array in C order, with at least one axis."""
    return catalogue.contiguous(array(x, dtype, copy=None, ndmin=1))


def asfortranarray(x: Array | ArrayLike, /, dtype: DTypeLike = None) -> Array:
    """The array in Fortran's order, with at least one axis."""
    return transpose(catalogue.contiguous(transpose(array(x, dtype, copy=None, ndmin=1))))


@placed("x")
def ravel(x: Array, /, order: str = "C") -> Array:
    """The elements as a vector. In the order "F", the first axis varies fastest."""
    if order in ("K", "k"):
        raise ValueError(
            "ravel: the order 'K' would depend on where the elements lie; use 'C' or 'F'"
        )
    return arranging.ravel(transpose(x) if _is_fortran("ravel", order, x) else x)


@reshape.extended
def _reshape(x: Array, shape: Axes, *, order: str = "C", copy: bool | None = None) -> Array:
    if _is_fortran("reshape", order):
        return transpose(_reshape(transpose(x), integers(shape)[::-1], copy=copy))
    reshaped = reshape(x, shape)
    if copy is False and x.size and arrays.is_array(memory := innermost(x)):
        made = innermost(reshaped)
        on_host = isinstance(memory, np.ndarray)
        if on_host or not arrays.describe(made).overlaps(arrays.describe(memory)):
            raise ValueError(f"reshape: this array cannot get the shape {shape} without a copy")
    return catalogue.copy(reshaped) if copy else reshaped


@catalogue.copy.extended
def _copy(x: Array, out: Array | None = None, *, order: str = "C") -> Array:
    if out is None and _is_fortran("copy", order, x):
        return transpose(catalogue.copy(transpose(x)))
    return catalogue.copy(x, out)
