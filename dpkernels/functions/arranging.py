"""NumPy's rearrangements, each a few of the ops in `shapes`."""

import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dpkernels.core.placement import Placement, placed
from dpkernels.functions import creation
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import Operand
from dpkernels.functions.elementwise.evaluation import broadcast_shape
from dpkernels.functions.indexing.segments import take
from dpkernels.functions.shapes import basic_index, concatenate, split
from dpkernels.functions.views import (
    broadcast_to,
    checked_axes,
    integers,
    reshape,
    swap_axes,
    transpose,
)
from dpkernels.plumbing.choices import choice
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes, Shape


def along(x: Array, axis: int, part: slice | int) -> Array:
    return basic_index(x, (*[slice(None)] * (axis % x.ndim), part))


@placed("x")
def ravel(x: Array, /) -> Array:
    """The elements as a vector, in C order."""
    return reshape(x, (x.size,))


def flat_unless(name: str, x: Array, axis: int | None) -> tuple[Array, int]:
    """The array and a checked axis, where None stands for the one axis of the flattened array."""
    if axis is None:
        return x if x.ndim == 1 else ravel(x), 0
    return x, checked_axes(name, operator.index(axis), x.ndim)[0]


def permute_dims(x: Array, /, axes: Axes) -> Array:
    """A view with the axes in this order."""
    return transpose(x, axes)


@placed("x")
def matrix_transpose(x: Array, /) -> Array:
    """A view with the last two axes exchanged."""
    if x.ndim < 2:
        raise ValueError(f"matrix_transpose: expected matrices, got the shape {x.shape}")
    return swap_axes(x, -1, -2)


@placed("x")
def moveaxis(x: Array, source: Axes, destination: Axes, /) -> Array:
    """A view with some axes in new places, and the others in their order."""
    both_plain = type(source) is type(destination) is int
    if both_plain and x.ndim and {source, destination} <= {-1, x.ndim - 1}:
        return x
    old, new = (checked_axes("moveaxis", axes, x.ndim) for axes in (source, destination))
    if len(old) != len(new):
        raise ValueError(
            f"moveaxis: source {source} and destination {destination} differ in length"
        )
    order = [axis for axis in range(x.ndim) if axis not in old]
    for place, axis in sorted(zip(new, old)):
        order.insert(place, axis)
    return x if order == sorted(order) else transpose(x, order)


@placed("x")
def expand_dims(x: Array, /, axis: Axes = 0) -> Array:
    """A view with new axes of length 1."""
    ndim, sizes = x.ndim + len(integers(axis)), iter(x.shape)
    new = checked_axes("expand_dims", axis, ndim)
    return reshape(x, [1 if n in new else next(sizes) for n in range(ndim)])


@placed("x")
def squeeze(x: Array, /, axis: Axes | None = None) -> Array:
    """A view without the given axes of length 1."""
    single = [n for n, size in enumerate(x.shape) if size == 1]
    axes = single if axis is None else checked_axes("squeeze", axis, x.ndim)
    if not set(axes) <= set(single):
        raise ValueError(f"squeeze: axis {axis} of the shape {x.shape} does not have size 1")
    return reshape(x, [size for n, size in enumerate(x.shape) if n not in axes])


@placed("x")
def flip(x: Array, /, axis: Axes | None = None) -> Array:
    """x reversed along the axes; by default, along all."""
    axes = range(x.ndim) if axis is None else checked_axes("flip", axis, x.ndim)
    return basic_index(x, tuple(slice(None, None, -1 if n in axes else 1) for n in range(x.ndim)))


@placed("x")
def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The slices along an axis."""
    count = x.shape[checked_axes("unstack", axis, x.ndim)[0]]
    return tuple(squeeze(part, axis) for part in split(x, count, axis)) if count else ()


def concat(arrays: Sequence[Array], /, axis: int | None = 0) -> Array:
    """The arrays, joined along an axis; flattened first if it is None."""
    return concatenate(list(map(ravel, arrays))) if axis is None else concatenate(arrays, axis)


def broadcast_shapes(*shapes: Axes) -> Shape:
    """The shape that all of these broadcast to."""
    return broadcast_shape("broadcast_shapes", [(), *map(arrays.checked_shape, shapes)])


def together(name: str, given: Sequence[object]) -> Placement:
    return Placement(name, **{f"argument {n}": each for n, each in enumerate(given)})


def broadcast_arrays(*arrays: Array) -> tuple[Array, ...]:
    """Views of the arrays, in their common shape."""
    call = together("broadcast_arrays", arrays)
    shape = broadcast_shape("broadcast_arrays", [(), *(x.shape for x in call.arrays)])
    return tuple(call.result(broadcast_to(x, shape)) for x in call.arrays)


def meshgrid(*arrays: Array, indexing: str = "xy") -> tuple[Array, ...]:
    """Each vector, repeated over the grid that they span."""
    call, axes = together("meshgrid", arrays), list(range(len(arrays)))
    if choice("meshgrid", "indexing", indexing, ("xy", "ij")) == "xy":
        axes[:2] = axes[:2][::-1]
    lines = (
        reshape(x, [x.size if n == axis else 1 for n in range(len(axes))])
        for x, axis in zip(call.arrays, axes)
    )
    return tuple(call.result(catalogue.copy(x)) for x in broadcast_arrays(*lines))


@placed("x")
def roll(x: Array, /, shift: Axes, axis: Axes | None = None) -> Array:
    """x shifted along the axes. What leaves one end enters at the other."""
    if axis is None:
        return reshape(roll(ravel(x), shift, 0), x.shape)
    shifts, axes = np.broadcast_arrays(integers(shift), integers(axis))
    for steps, each in zip(shifts.tolist(), axes.tolist()):
        size = x.shape[checked_axes("roll", each, x.ndim)[0]]
        x = concatenate(split(x, [-steps % max(size, 1)], each)[::-1], each)
    return x if axes.size else catalogue.copy(x)


@placed("x")
def tile(x: Array, repetitions: Axes, /) -> Array:
    """Whole copies of x, side by side along each axis."""
    counts = arrays.checked_shape(repetitions)
    ndim = max(x.ndim, len(counts))
    pairs = list(zip(*((1,) * (ndim - len(each)) + each for each in (counts, x.shape))))
    spaced = reshape(x, [n for _, size in pairs for n in (1, size)])
    repeated = catalogue.copy(broadcast_to(spaced, [n for pair in pairs for n in pair]))
    return reshape(repeated, list(map(math.prod, pairs)))


def _filled(x: Array, axis: int, count: int, value: Operand) -> Array:
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return creation.full(shape, value, x.dtype, device=arrays.device_of(x))


@placed("x")
def pad(
    x: Array,
    /,
    pad_width: ArrayLike,
    mode: str = "constant",
    *,
    constant_values: Operand | Sequence | None = None,
) -> Array:
    """As `np.pad`, in the modes constant, edge, reflect, symmetric and wrap."""
    mode = choice("pad", "mode", mode, ("constant", "edge", "reflect", "symmetric", "wrap"))
    widths = np.broadcast_to(pad_width, (x.ndim, 2))
    if widths.dtype.kind not in "iu":
        raise TypeError(f"pad: pad_width must hold integers, got {pad_width!r}")
    if (widths < 0).any():
        raise ValueError(f"pad: pad_width must not be negative, got {pad_width!r}")
    if mode != "constant" and constant_values is not None:
        raise ValueError(f"pad: the mode {mode} takes no constant_values")
    values = [(0 if constant_values is None else constant_values,) * 2] * x.ndim
    if isinstance(constant_values, (list, tuple, np.ndarray)):
        values = np.broadcast_to(constant_values, (x.ndim, 2)).tolist()
    for axis in np.flatnonzero(widths.any(1)).tolist():
        if mode == "constant":
            ends = (_filled(x, axis, *pair) for pair in zip(widths[axis].tolist(), values[axis]))
            x = concatenate([next(ends), x, next(ends)], axis)
        else:
            x = take(x, np.pad(np.arange(x.shape[axis]), widths[axis], mode), axis)  # type: ignore[call-overload]
    return x if widths.any() else catalogue.copy(x)


@placed("x")
def diff(
    x: Array,
    /,
    n: int = 1,
    axis: int = -1,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Array:
    """The differences of neighbours along an axis, taken `n` times."""
    (axis,) = checked_axes("diff", axis, x.ndim)
    if operator.index(n) < 0:
        raise ValueError(f"diff: n must not be negative, got {n}")

    def end(given: Operand) -> Array:
        if getattr(given, "ndim", 0) or isinstance(given, (list, tuple)):
            return creation.asarray(given, device=arrays.device_of(x))
        return catalogue.where(True, given, _filled(x, axis, 1, 0))  # in the type of both

    if n and (prepend is not None or append is not None):
        x = concatenate([end(each) for each in (prepend, x, append) if each is not None], axis)
    difference = catalogue.not_equal if x.dtype == bool else catalogue.subtract
    for _ in range(min(n, x.shape[axis])):
        x = difference(along(x, axis, slice(1, None)), along(x, axis, slice(-1)))
    return x if n else catalogue.copy(x)


@placed("x")
def diagonal(x: Array, /, offset: int = 0) -> Array:
    """Each matrix's diagonal, from the last two axes."""
    if x.ndim < 2:
        raise ValueError(f"diagonal: expected matrices, got the shape {x.shape}")
    *stack, rows, columns = x.shape
    count = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    first = offset if offset >= 0 else -offset * columns
    steps = slice(first, first + count * (columns + 1), columns + 1)
    return along(reshape(x, (*stack, rows * columns)), -1, steps)
