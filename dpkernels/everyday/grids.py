"""Grids of numbers and of indices, and the diagonals of matrices."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.core.placement import placed
from dpkernels.everyday.joining import column_stack
from dpkernels.functions import arranging, creation, reductions
from dpkernels.functions.arranging import (
    moveaxis,
    pad,
)
from dpkernels.functions.dtypes import result_type
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import (
    Operand,
    astype,
    where,
)
from dpkernels.functions.indexing.assignment import at
from dpkernels.functions.ordering import searching
from dpkernels.functions.shapes import concatenate, stack
from dpkernels.functions.views import integers, reshape
from dpkernels.language.primitives import PYTHON_NUMBERS
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array, Axes


def identity(n: int, dtype: DTypeLike = None, *, device: DeviceLike = None) -> Array:
    """The unit matrix."""
    return creation.eye(n, dtype=dtype, device=device)


def logspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    base: float = 10.0,
    dtype: DTypeLike = None,
    *,
    device: DeviceLike = None,
) -> Array:
    """`base` to the powers of a `linspace`."""
    wide = devices.device(device).narrowed("f8")
    found = catalogue.power(
        base, creation.linspace(start, stop, num, endpoint, dtype=wide, device=device)
    )
    given = [x for x in (start, stop) if hasattr(x, "dtype")]
    return astype(found, result_type(*given, np.float32) if dtype is None else dtype)


def geomspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike = None,
    *,
    device: DeviceLike = None,
) -> Array:
    """Numbers with a constant ratio, between two of one sign."""
    return _from_host(np.geomspace(start, stop, num, endpoint), dtype, device)


def _from_host(values: np.ndarray, dtype: DTypeLike, device: DeviceLike) -> Array:
    default = creation.DEFAULT_TYPES[values.dtype.kind]
    return arrays.asarray(values, default if dtype is None else dtype, device)


def _line(part: slice) -> Array:
    start, step = 0 if part.start is None else part.start, 1 if part.step is None else part.step
    if isinstance(step, complex):
        return creation.linspace(start, part.stop, int(abs(step)))
    return creation.arange(start, part.stop, step)


def ix_(*lines: Array) -> tuple[Array, ...]:
    """Give each vector an axis of its own, so that together they index a block."""
    given = (creation.asarray(x) for x in lines)
    found = (searching.nonzero(x)[0] if x.dtype == bool else x for x in given)
    return tuple(
        reshape(x, [x.size if k == n else 1 for k in range(len(lines))])
        for n, x in enumerate(found)
    )


class _Grid:
    """Index it with slices. An imaginary step counts the points, and includes the end."""

    def __init__(self, is_open: bool) -> None:
        self._is_open = is_open

    def __getitem__(self, parts: slice | tuple[slice, ...]) -> Array | tuple[Array, ...]:
        if isinstance(parts, slice):
            return _line(parts)
        lines = list(map(_line, parts))
        floats = [x.dtype for x in lines if x.dtype.kind == "f"]
        found = ix_(*(astype(x, result_type(*floats)) if floats else x for x in lines))
        return found if self._is_open else stack(arranging.broadcast_arrays(*found))


class _Joiner:
    """Index it with arrays, numbers and slices, and it joins them."""

    def __init__(self, join: Callable[[Sequence[Array]], Array]) -> None:
        self._join = join

    def __getitem__(self, parts: object) -> Array:
        listed = parts if isinstance(parts, tuple) else (parts,)
        if any(isinstance(x, str) for x in listed):
            raise TypeError("r_ and c_ take no strings; use concatenate with an axis")
        given = [_line(x) if isinstance(x, slice) else x for x in listed]
        given = [x if type(x) in PYTHON_NUMBERS else creation.asarray(x) for x in given]
        return self._join([creation.asarray(x, result_type(*given)) for x in given])


mgrid = _Grid(is_open=False)
ogrid = _Grid(is_open=True)
r_ = _Joiner(lambda parts: concatenate([x if x.ndim else reshape(x, 1) for x in parts]))
c_ = _Joiner(column_stack)


def indices(dimensions: Axes, dtype: DTypeLike = int, *, device: DeviceLike = None) -> Array:
    """For each axis of a shape, every element's index along it."""
    lines = (creation.arange(n, dtype=dtype, device=device) for n in integers(dimensions))
    return stack(arranging.broadcast_arrays(*ix_(*lines)))


def fromfunction(
    function: Callable[..., Array], shape: Axes, *, dtype: DTypeLike = np.float32
) -> Array:
    """Call a function once on the whole grid of indices of a shape."""
    return function(*arranging.unstack(indices(shape, dtype)))


def tri(n: int, m: int | None = None, /, k: int = 0, dtype: DTypeLike = None) -> Array:
    """A matrix with ones up to diagonal k."""
    return creation.tril(creation.ones((n, n if m is None else m), dtype), k)


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The rows and columns of a lower triangle."""
    return tuple(arrays.asarray(x, np.int64) for x in np.tril_indices(n, k, m))


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The rows and columns of an upper triangle."""
    return tuple(arrays.asarray(x, np.int64) for x in np.triu_indices(n, k, m))


def diag_indices(n: int, ndim: int = 2) -> tuple[Array, ...]:
    """The indices of the main diagonal."""
    return (creation.arange(n),) * ndim


@placed("x")
def diagonal(x: Array, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The diagonal of two axes, as a new last axis."""
    return arranging.diagonal(moveaxis(x, (axis1, axis2), (-2, -1)), offset)


@placed("x")
def diag(x: Array, /, k: int = 0) -> Array:
    """A matrix's diagonal k, or the matrix that has a vector there."""
    if x.ndim not in (1, 2):
        raise ValueError(f"diag: expected a vector or a matrix, got the shape {x.shape}")
    if x.ndim == 2:
        return diagonal(x, k)
    row = pad(x, (max(k, 0), max(-k, 0)))
    return where(creation.eye(row.size, k=k, dtype=bool, device=arrays.device_of(x)), row, False)


def fill_diagonal(x: Array, /, value: Operand) -> None:
    """Write a value to a matrix's diagonal, in place."""
    if x.ndim != 2:
        raise ValueError(f"fill_diagonal: expected a matrix, got the shape {x.shape}")
    places = np.arange(min(x.shape))
    catalogue.copy(at(x)[places, places].set(value), x)


@placed("x")
def trace(
    x: Array, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike = None
) -> Array:
    """The sum of a diagonal."""
    return reductions.sum(diagonal(x, offset, axis1, axis2), -1, dtype=dtype)


def hanning(size: int, /) -> Array:
    """Hann's window."""
    return _from_host(np.hanning(size), None, None)


def hamming(size: int, /) -> Array:
    """Hamming's window."""
    return _from_host(np.hamming(size), None, None)


def blackman(size: int, /) -> Array:
    """Blackman's window."""
    return _from_host(np.blackman(size), None, None)
