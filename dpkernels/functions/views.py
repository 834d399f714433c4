"""Views that regroup an array's axes. Every batch rule is written in them."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_linear
from dpkernels.functions.elementwise.evaluation import copied
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes, Shape
from dpkernels.runtime.strided import Strided

Optional = TypeVar("Optional", Array, Array | None)


def integers(values: Iterable[int] | int) -> Shape:
    if isinstance(values, Iterator):  # a gradient rule would find it used up
        raise TypeError(f"expected an integer or a tuple of them, got a {type(values).__name__}")
    return tuple(map(operator.index, values if np.iterable(values) else (values,)))  # type: ignore[arg-type]


def checked_axes(name: str, axis: Axes | None, ndim: int) -> Shape:
    axes = integers(axis)  # type: ignore[arg-type]
    if any(not -ndim <= each < ndim for each in axes):
        raise ValueError(f"{name}: axis {axis} is out of range for an array with {ndim} axes")
    if len({each % ndim for each in axes}) < len(axes):
        raise ValueError(f"{name}: axis {axis} repeats an axis")
    return tuple(each % ndim for each in axes)


def past_batch(name: str, axis: Axes | None, x: Array) -> Shape:
    """For a batch rule: where an example's axes, by default all, lie in the batch `x`."""
    axes = range(x.ndim - 1) if axis is None else checked_axes(name, axis, x.ndim - 1)
    return tuple(each + 1 for each in axes)


def normal_sample(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def _resolved(shape: Axes, old: Shape) -> Shape:
    sizes, count = integers(shape), math.prod(old)
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known:
        sizes = tuple(count // known if size == -1 else size for size in sizes)
    if math.prod(sizes) != count or min(sizes, default=0) < 0:
        raise ValueError(f"reshape: cannot give an array of shape {old} the shape {shape}")
    return sizes


def strides_in(sizes: Shape, array: Strided) -> Shape | None:
    """None unless each new axis lies within a run of old ones that steps evenly."""
    runs: list[tuple[int, int]] = []
    for size, step in zip(array.shape, array.strides):
        if size != 1:
            merges = runs and runs[-1][1] == size * step
            runs.append((size * runs.pop()[0] if merges else size, step))
    strides, (left, step) = [], (1, 0)
    for size in reversed(sizes):
        left, step = runs.pop() if left == 1 and size != 1 else (left, step)
        if left % size:
            return None
        strides.append(step * (size != 1))
        left, step = left // size, step * size
    return tuple(strides[::-1])


@custom_op("dk::reshape", prepared=True)
def reshape(x: Array, shape: Axes) -> Array:
    """The same elements in C order, in another shape. One size may be -1."""
    sizes, found = _resolved(shape, x.shape), arrays.describe(x)
    if x.size and not found.contiguous and (strides := strides_in(sizes, found)):
        return arrays.view(found, sizes, strides)
    return arrays.view(x if found.contiguous else copied(x), sizes)


reshape.register_batch(lambda size, _, x, shape: reshape(x, (size, *_resolved(shape, x.shape[1:]))))
reshape.register_reference(lambda x, shape: np.reshape(x, shape))
reshape.register_vjp(lambda grad, out, x, shape: (reshape(grad, x.shape), None))
reshape.register_samples(lambda rng: [(normal_sample(rng, 3, 4), (2, -1, 2))])


def inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _permutation(axes: Axes | None, ndim: int) -> Shape:
    order = tuple(range(ndim))[::-1] if axes is None else checked_axes("transpose", axes, ndim)
    if len(order) != ndim:
        raise ValueError(f"transpose: axes {axes} must name each of the array's {ndim} axes")
    return order


@custom_op("dk::transpose", prepared=True)
def transpose(x: Array, axes: Axes | None = None) -> Array:
    """A view with the axes permuted; by default reversed."""
    found, order = arrays.describe(x), _permutation(axes, x.ndim)
    shape, strides = (tuple(each[n] for n in order) for each in (found.shape, found.strides))
    return arrays.view(found, shape, strides)


transpose.register_reference(lambda x, axes: np.transpose(x, axes))
transpose.register_vjp(
    lambda grad, out, x, axes: (transpose(grad, inverse(_permutation(axes, x.ndim))), None)
)
transpose.register_batch(
    lambda size, _, x, axes: transpose(x, (0, *(n + 1 for n in _permutation(axes, x.ndim - 1))))
)
transpose.register_samples(lambda rng: [(normal_sample(rng, 2, 3, 4), (1, 2, 0))])


def swap_axes(x: Array, first: int, second: int) -> Array:
    """A view with two axes exchanged."""
    order = list(range(x.ndim))
    first, second = (checked_axes("swapaxes", axis, x.ndim)[0] for axis in (first, second))
    order[first], order[second] = order[second], order[first]
    return transpose(x, order)


def _broadcast_sizes(old: Shape, shape: Axes) -> Shape:
    sizes = integers(shape)
    extra = len(sizes) - len(old)
    if (
        extra < 0
        or min(sizes, default=0) < 0
        or any(n not in (1, m) for n, m in zip(old, sizes[extra:]))
    ):
        raise ValueError(f"broadcast_to: cannot broadcast shape {old} to {sizes}")
    return sizes


@custom_op("dk::broadcast_to", prepared=True)
def broadcast_to(x: Array, shape: Axes) -> Array:
    """A view that repeats `x` to fill a shape."""
    found, sizes = arrays.describe(x), _broadcast_sizes(x.shape, shape)
    return arrays.view(found, sizes, found.broadcast(sizes).strides)


@broadcast_to.register_batch
def _broadcast_batch(size: int, batched: tuple, x: Array, shape: Axes) -> Array:
    sizes = _broadcast_sizes(x.shape[1:], shape)
    return broadcast_to(aligned(x, len(sizes)), (size, *sizes))


broadcast_to.register_reference(lambda x, shape: np.broadcast_to(x, shape))
broadcast_to.register_vjp(lambda grad, out, x, shape: (grad, None))
broadcast_to.register_samples(lambda rng: [(normal_sample(rng, 3, 1), (2, 3, 4))])


declare_linear(reshape, transpose, broadcast_to)


def stacked(size: int, batched: bool, x: Optional) -> Optional:
    """With the batch as its first axis: a view that repeats `x`, if that is one for all."""
    return x if batched or x is None else broadcast_to(x, (size, *x.shape))


def folded(size: int, batched: bool, x: Optional) -> Optional:
    """The rows of all examples, end to end."""
    x = stacked(size, batched, x)
    return x if x is None else reshape(x, (size * x.shape[1], *x.shape[2:]))


def unfolded(size: int, rows: int, x: Array) -> Array:
    return reshape(x, (size, rows, *x.shape[1:]))


def aligned(x: Array, ndim: int) -> Array:
    """A batch whose examples have `ndim` axes, so that it broadcasts as they would."""
    missing = ndim + 1 - x.ndim
    return reshape(x, (len(x), *[1] * missing, *x.shape[1:])) if missing > 0 else x
