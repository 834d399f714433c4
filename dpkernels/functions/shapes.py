"""Ops that cut arrays up, which give views as in NumPy, and those that join them."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.core.rules import Part, declare_linear, declare_reads
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import contiguous
from dpkernels.functions.elementwise.evaluation import assign
from dpkernels.functions.views import (
    aligned,
    checked_axes,
    integers,
    normal_sample,
    past_batch,
    reshape,
    stacked,
)
from dpkernels.language import promotion
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes, Shape


class Window(NamedTuple):
    """An index for any view of an array in C order. Strides and the offset count its elements."""

    shape: Shape
    strides: Shape
    offset: int

    def expect_within(self, size: int) -> None:
        spans = [(length - 1) * stride for length, stride in zip(self.shape, self.strides)]
        low, high = (self.offset + sum(end(span, 0) for span in spans) for end in (min, max))
        if 0 not in self.shape and not 0 <= low <= high < size:
            raise IndexError(f"{self} is out of bounds for {size} elements")


def _for_batch(index: tuple, size: int, example: Shape) -> tuple:
    if isinstance(index, Window):
        return Window((size, *index.shape), (math.prod(example), *index.strides), index.offset)
    return slice(None), *index


def _on_host(x: np.ndarray, index: tuple) -> np.ndarray:
    if not isinstance(index, Window):
        return x[(*index, ...)]
    index.expect_within(x.size)
    steps = [stride * x.itemsize for stride in index.strides]
    return np.lib.stride_tricks.as_strided(x.reshape(-1)[index.offset :], index.shape, steps)


def _sliced(x: Array, index: tuple) -> Array:
    """A view for a window, or for an index of integers, slices and None, with no Ellipsis."""
    if isinstance(index, Window):
        index.expect_within(x.size)
        return arrays.view(contiguous(x), *index)
    found = arrays.describe(x)
    axes = iter(enumerate(zip(found.shape, found.strides)))
    kept, offset = [], 0
    for each in index:
        if each is None:
            kept.append((1, 0))
            continue
        axis, (size, stride) = next(axes)
        if isinstance(each, slice):
            chosen = range(size)[each]
            kept.append((len(chosen), chosen.step * stride))
            offset += chosen.start * stride
        elif -size <= each < size:
            offset += each % size * stride
        else:
            raise IndexError(f"index {each} is out of bounds for axis {axis} with size {size}")
    kept += [pair for _, pair in axes]
    return arrays.view(found, tuple(n for n, _ in kept), tuple(s for _, s in kept), offset)


@custom_op("dk::_slice", prepared=True)
def basic_index(x: Array, index: tuple) -> Array:
    return _sliced(x, index)


basic_index.register_reference(_on_host)
basic_index.register_batch(
    lambda size, _, x, index: basic_index(x, _for_batch(index, size, x.shape[1:]))
)
basic_index.register_samples(
    lambda rng: [(normal_sample(rng, 5, 3, 4), (slice(4, 0, -2), None, -1))]
)


@custom_op("dk::_unslice", prepared=True)
def unslice(x: Array, index: tuple, shape: tuple) -> Array:
    """Zeros of a shape, with `x` at the index."""
    out = arrays.zeros(shape, x.dtype, arrays.device_of(x))
    assign(_sliced(out, index), x)
    return out


@basic_index.register_vjp
def _slice_gradient(grad: Array, out: Array, x: Array, index: tuple) -> tuple:
    alone = functools.partial(unslice, grad, index, x.shape)
    return Part(alone, lambda total: with_slice(total, index, grad, True)), None


@unslice.register_reference
def _unslice_reference(x: np.ndarray, index: tuple, shape: tuple) -> np.ndarray:
    out = np.zeros(shape, x.dtype)
    _on_host(out, index)[...] = x
    return out


unslice.register_vjp(lambda grad, out, x, index, shape: (basic_index(grad, index), None, None))
unslice.register_batch(
    lambda size, _, x, index, shape: unslice(x, _for_batch(index, size, shape), (size, *shape))
)
unslice.register_samples(lambda rng: [(normal_sample(rng, 2, 4), (slice(4, 0, -2), 1), (5, 3, 4))])


@custom_op("dk::_with_slice", prepared=True)
def with_slice(x: Array, index: tuple, part: Array, adds: bool) -> Array:
    """A copy of `x` with `part` written or added at the index."""
    target = _sliced(out := catalogue.copy(x), index)
    catalogue.add(target, part, target) if adds else assign(target, part)
    return out


@with_slice.register_reference
def _with_slice_reference(x: np.ndarray, index: tuple, part: np.ndarray, adds: bool) -> np.ndarray:
    target = _on_host(out := x.copy(), index)
    target[...] = target + part if adds else part
    return out


@with_slice.register_vjp
def _with_slice_gradient(
    grad: Array, out: Array, x: Array, index: tuple, part: Array, adds: bool, needs: Sequence[bool]
) -> tuple:
    # A copy, so that nothing reads the whole gradient once its part has been cleared.
    of_part = catalogue.copy(basic_index(grad, index)) if needs[2] else None
    if needs[0] and not adds:
        zero = catalogue.full((), 0, grad.dtype, arrays.device_of(grad))
        grad = with_slice(grad, index, zero, False)
    return grad, None, of_part, None


@with_slice.register_batch
def _with_slice_batch(
    size: int, batched: tuple, x: Array, index: tuple, part: Array, adds: bool
) -> Array:
    x = stacked(size, batched[0], x)
    index = _for_batch(index, size, x.shape[1:])
    part = aligned(part, basic_index(x, index).ndim - 1) if batched[2] else part
    return with_slice(x, index, part, adds)


with_slice.register_jvp(
    lambda moved, out, x, index, part, adds: with_slice(moved[0], index, moved[2], adds)
)
with_slice.register_samples(
    lambda rng: [
        (normal_sample(rng, 5, 3, 4), (slice(4, 0, -2), 1), normal_sample(rng, 4), True),
        (normal_sample(rng, 5, 4), Window((2, 3), (1, 6), 2), normal_sample(rng, 2, 3), False),
    ]
)
declare_reads(with_slice)


def _pieces(x: Array, bounds: Sequence[int], axis: int) -> list[Array]:
    before = (slice(None),) * axis
    return [_sliced(x, (*before, slice(*pair))) for pair in itertools.pairwise(bounds)]


@custom_op("dk::concatenate", prepared=True)
def concatenate(arrays_to_join: Sequence[Array], axis: int = 0) -> Array:
    """Join arrays along an existing axis."""
    if not arrays_to_join:
        raise ValueError("concatenate: expected at least one array")
    first, shapes = arrays_to_join[0], [part.shape for part in arrays_to_join]
    (axis,) = checked_axes("concatenate", axis, first.ndim)
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"concatenate: the shapes {shapes} differ outside axis {axis}")
    bounds = [0, *itertools.accumulate(shape[axis] for shape in shapes)]
    shape = (*first.shape[:axis], bounds[-1], *first.shape[axis + 1 :])
    dtype = promotion.promote([part.dtype for part in arrays_to_join])
    device = arrays.device_of(first)
    out = arrays.allocate(shape, device.narrowed(dtype), device)
    for target, part in zip(_pieces(out, bounds, axis), arrays_to_join):
        assign(target, part)
    return out


@concatenate.register_vjp
def _concatenate_gradient(grad: Array, out: Array, parts: Sequence[Array], axis: int) -> tuple:
    return split(
        grad, list(itertools.accumulate(part.shape[axis] for part in parts[:-1])), axis
    ), None


@concatenate.register_batch
def _concatenate_batch(size: int, batched: tuple, parts: Sequence[Array], axis: int) -> Array:
    parts = [stacked(size, *pair) for pair in zip(batched[0], parts)]
    return concatenate(parts, *past_batch("concatenate", axis, parts[0]))


declare_reads(concatenate)
concatenate.register_jvp(lambda tangents, out, parts, axis: concatenate(tangents[0], axis))
concatenate.register_reference(lambda parts, axis: np.concatenate(parts, axis))
concatenate.register_samples(
    lambda rng: [([normal_sample(rng, 3, 2), normal_sample(rng, 3, 5)], -1)]
)


@custom_op("dk::split", prepared=True)
def split(x: Array, indices_or_sections: Axes, axis: int = 0) -> tuple[Array, ...]:
    """Views of `x` cut at rising indices, or into a number of equal parts."""
    (axis,) = checked_axes("split", axis, x.ndim)
    size = x.shape[axis]
    if np.iterable(indices_or_sections):
        bounds = [0, *(slice(cut).indices(size)[1] for cut in integers(indices_or_sections)), size]
    elif 0 < (count := integers(indices_or_sections)[0]) <= max(size, 2**16) and not size % count:
        bounds = [n * size // count for n in range(count + 1)]
    else:
        raise ValueError(
            f"split: cannot cut {size} elements into {indices_or_sections} equal parts"
        )
    if bounds != sorted(bounds):
        raise ValueError(f"split: the indices must rise, got {indices_or_sections}")
    return tuple(_pieces(x, bounds, axis))


split.register_reference(lambda x, cuts, axis: tuple(np.split(x, cuts, axis)))
split.register_vjp(lambda grad, out, x, cuts, axis: (concatenate(grad, axis), None, None))
split.register_batch(lambda size, _, x, cuts, axis: split(x, cuts, *past_batch("split", axis, x)))
split.register_samples(lambda rng: [(normal_sample(rng, 3, 7), [2, 3], 1)])
declare_linear(basic_index, unslice, split)


def stack(arrays_to_join: Sequence[Array], axis: int = 0) -> Array:
    """Join arrays of one shape along a new axis."""
    arrays_to_join = [x if hasattr(x, "shape") else arrays.on_host(x) for x in arrays_to_join]
    shapes = [part.shape for part in arrays_to_join]
    if len(set(shapes)) != 1:
        raise ValueError(f"stack: expected one or more arrays of one shape, got {shapes}")
    (axis,) = checked_axes("stack", axis, len(shapes[0]) + 1)
    shape = (*shapes[0][:axis], 1, *shapes[0][axis:])
    return concatenate([reshape(part, shape) for part in arrays_to_join], axis)
