"""Joining, cutting and turning arrays, in NumPy's words."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dpkernels.core.placement import placed
from dpkernels.core.tracer import is_array
from dpkernels.functions import arranging, creation
from dpkernels.functions.arranging import (
    flat_unless,
    flip,
    moveaxis,
    together,
)
from dpkernels.functions.elementwise.catalogue import (
    Operand,
    astype,
)
from dpkernels.functions.indexing.segments import take
from dpkernels.functions.shapes import concatenate, split
from dpkernels.functions.views import broadcast_to, checked_axes, integers, reshape, swap_axes
from dpkernels.functions.windows import windows
from dpkernels.plumbing.trees import leaves
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes, Shape
from dpkernels.runtime.programs.numbers import example


def _at_least(ndim: int, given: Operand) -> Array:
    x = cast(Array, given) if is_array(given) else creation.asarray(given)
    if ndim == 3 and 0 < x.ndim < 3:
        return reshape(x, (1,) * (2 - x.ndim) + x.shape + (1,))
    return reshape(x, (1,) * (ndim - x.ndim) + x.shape) if x.ndim < ndim else x


def _each_at_least(ndim: int, given: Sequence[Operand]) -> Array | tuple[Array, ...]:
    found = tuple(_at_least(ndim, x) for x in given)
    return found[0] if len(found) == 1 else found


def atleast_1d(*given: Operand) -> Array | tuple[Array, ...]:
    """Each argument as an array with at least one axis."""
    return _each_at_least(1, given)


def atleast_2d(*given: Operand) -> Array | tuple[Array, ...]:
    """Each argument as an array with at least two axes. A vector becomes a row."""
    return _each_at_least(2, given)


def atleast_3d(*given: Operand) -> Array | tuple[Array, ...]:
    """Each argument as an array with at least three axes."""
    return _each_at_least(3, given)


def _joined(name: str, parts: Sequence[Array], ndim: int, axis: int, dtype: DTypeLike) -> Array:
    call = together(name, list(parts))
    given = [_at_least(ndim, x) for x in call.arrays]
    found = concatenate(given, min(axis, given[0].ndim - 1) if given else 0)
    return call.result(found if dtype is None else astype(found, dtype))


def hstack(parts: Sequence[Array], /, *, dtype: DTypeLike = None) -> Array:
    """Join arrays along their second axis, or vectors end to end."""
    return _joined("hstack", parts, 1, 1, dtype)


def vstack(parts: Sequence[Array], /, *, dtype: DTypeLike = None) -> Array:
    """Join arrays along their first axis, with each vector as a row."""
    return _joined("vstack", parts, 2, 0, dtype)


def dstack(parts: Sequence[Array], /) -> Array:
    """Join arrays along their third axis."""
    return _joined("dstack", parts, 3, 2, None)


def column_stack(parts: Sequence[Array], /) -> Array:
    """Join arrays along their second axis, with each vector as a column."""
    call = together("column_stack", list(parts))
    columns = [x if x.ndim > 1 else reshape(x, (x.size, 1)) for x in call.arrays]
    return call.result(concatenate(columns, 1))


def _depth(nested: object) -> int:
    if not isinstance(nested, list):
        return 0
    if len(depths := set(map(_depth, nested))) != 1:
        raise ValueError("block: the lists must be nested equally deep, and none may be empty")
    return 1 + depths.pop()


def block(nested: list, /) -> Array:
    """One array from nested lists of blocks. The innermost lists run along the last axis."""
    call, depth = together("block", list(leaves(nested))), _depth(nested)
    ndim, remaining = max(depth, *(x.ndim for x in call.arrays)), iter(call.arrays)

    def joined(part: object, axis: int) -> Array:
        if isinstance(part, list):
            return concatenate([joined(each, axis + 1) for each in part], axis)
        x = next(remaining)
        return reshape(x, (1,) * (ndim - x.ndim) + x.shape)

    return call.result(joined(nested, -depth))


@placed("x", "values")
def append(x: Array, values: Array, axis: int | None = None) -> Array:
    """A new array: x and then the values, both flattened if there is no axis."""
    return arranging.concat([x, values], axis)


@placed("x")
def delete(x: Array, /, obj: ArrayLike | slice, axis: int | None = None) -> Array:
    """A new array, without the slices at some indices along an axis."""
    x, axis = flat_unless("delete", x, axis)
    places = arrays.description(obj) if is_array(obj) else obj  # type: ignore[arg-type]
    return take(x, np.delete(np.arange(x.shape[axis]), places), axis)  # type: ignore[arg-type]


@placed("x", "values")
def insert(x: Array, /, obj: ArrayLike, values: Array, axis: int | None = None) -> Array:
    """A new array, with the values before some indices along an axis."""
    (x, axis), places = flat_unless("insert", x, axis), arrays.description(obj)
    values, size = reshape(values, (1,) * (x.ndim - values.ndim) + values.shape), x.shape[axis]
    values = values if places.ndim else moveaxis(values, 0, axis)
    count = values.shape[axis] if places.size == 1 else places.size
    values = broadcast_to(astype(values, x.dtype), (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    order = np.insert(np.arange(size), places, np.arange(size, size + count))
    return take(concatenate([x, values], axis), order, axis)


@placed("x")
def array_split(x: Array, /, indices_or_sections: Axes, axis: int = 0) -> tuple[Array, ...]:
    """As `split`, but the first parts may be one longer than the others."""
    if np.iterable(indices_or_sections):
        return split(x, indices_or_sections, axis)
    if (count := integers(indices_or_sections)[0]) < 1:
        raise ValueError(f"array_split: expected at least one part, got {count}")
    share, extra = divmod(x.shape[axis], count)
    return split(x, [n * share + min(n, extra) for n in range(1, count)], axis)


def hsplit(x: Array, /, indices_or_sections: Axes) -> tuple[Array, ...]:
    """`split` along the second axis, or along a vector."""
    return split(x, indices_or_sections, min(x.ndim - 1, 1))


def vsplit(x: Array, /, indices_or_sections: Axes) -> tuple[Array, ...]:
    """`split` along the first axis."""
    return split(x, indices_or_sections, 0)


def dsplit(x: Array, /, indices_or_sections: Axes) -> tuple[Array, ...]:
    """`split` along the third axis."""
    return split(x, indices_or_sections, 2)


def fliplr(x: Array, /) -> Array:
    """A view with the columns reversed."""
    return flip(x, 1)


def flipud(x: Array, /) -> Array:
    """A view with the rows reversed."""
    return flip(x, 0)


@placed("x")
def rot90(x: Array, /, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Array:
    """A view that is turned by k right angles, from the first of the axes towards the second."""
    first, second = checked_axes("rot90", axes, x.ndim)
    for _ in range(k % 4):
        x = swap_axes(flip(x, second), first, second)
    return x


@placed("x")
def sliding_window_view(x: Array, /, window_shape: Axes, axis: Axes | None = None) -> Array:
    """A view of all windows of a shape, which run along new last axes. Do not write to it."""
    sizes = integers(window_shape)
    axes = range(x.ndim) if axis is None else integers(axis)
    if len(sizes) != len(axes):
        raise ValueError(
            f"sliding_window_view: the window {sizes} needs a size for each of {len(axes)} axes"
        )
    for size, (each,) in zip(sizes, [checked_axes("sliding_window_view", n, x.ndim) for n in axes]):
        x = windows(x, size, each)
    return x


def shape(x: Array | ArrayLike, /) -> Shape:
    """The shape of an array, a number or nested lists."""
    return x.shape if hasattr(x, "shape") else np.shape(example(x))


def ndim(x: Array | ArrayLike, /) -> int:
    """The number of axes."""
    return len(shape(x))


def size(x: Array | ArrayLike, /, axis: int | None = None) -> int:
    """The number of elements, or the length of an axis."""
    return math.prod(shape(x)) if axis is None else shape(x)[axis]
