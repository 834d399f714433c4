"""The windows of convolutions and pools: a view of them, and its transpose."""

import itertools
import operator
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_linear, keeps_leading_axes
from dpkernels.functions.arranging import pad
from dpkernels.functions.elementwise.catalogue import add, astype
from dpkernels.functions.shapes import basic_index
from dpkernels.functions.views import normal_sample
from dpkernels.language import promotion
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes, Shape


class Sliding(NamedTuple):
    """Each has a member for each of the last axes."""

    size: Shape
    stride: Shape
    dilation: Shape
    before: Shape  # the padding
    after: Shape

    @property
    def reach(self) -> Shape:
        return tuple(step * (size - 1) + 1 for size, step in zip(self.size, self.dilation))

    def padded(self, shape: Shape) -> Shape:
        return tuple(map(sum, zip(shape[-len(self.size) :], self.before, self.after)))

    def places(self, padded: Shape) -> Shape:
        spare = map(operator.sub, padded[-len(self.size) :], self.reach)
        return tuple(room // step + 1 for room, step in zip(spare, self.stride))


def per_axis(caller: str, name: str, given: Axes, axes: int, least: int) -> Shape:
    listed: Iterable = given if isinstance(given, Iterable) and np.ndim(given) else [given] * axes
    try:
        found = tuple(map(operator.index, listed))
    except TypeError:
        raise TypeError(f"{caller}: {name} must hold integers, got {given!r}") from None
    if len(found) != axes or min(found) < least:
        raise ValueError(
            f"{caller}: {name} must be an integer from {least}, or {axes} of them, got {given!r}"
        )
    return found


def spatial_axes(caller: str, x: Array) -> int:
    if not 3 <= x.ndim <= 5:
        raise ValueError(
            f"{caller}: x must be (batch, channels) and then 1 to 3 axes, got the shape {x.shape}"
        )
    return x.ndim - 2


def expect_room(caller: str, x: Array, sliding: Sliding) -> None:
    if any(map(operator.gt, sliding.reach, padded := sliding.padded(x.shape))):
        raise ValueError(
            f"{caller}: a window that spans {sliding.reach} does not fit x, which is {padded} "
            "with its padding"
        )


@custom_op("dk::_slide", prepared=True)
def _slide(x: Array, sliding: Sliding) -> Array:
    """Of a padded array. Its last axes become a window's, and then those of the windows' places."""
    found, count = arrays.describe(x), len(sliding.size)
    own = found.strides[-count:]
    strides = (*map(operator.mul, own, sliding.dilation), *map(operator.mul, own, sliding.stride))
    shape = (*x.shape[:-count], *sliding.size, *sliding.places(x.shape))
    return arrays.view(found, shape, found.strides[:-count] + strides)


@custom_op("dk::_overlap_add", prepared=True)
def _overlap_add(x: Array, sliding: Sliding, padded: tuple) -> Array:
    """Each element gets the sum of those windows' elements that lie on it."""
    leading = x.shape[: -2 * len(padded)]
    total = arrays.zeros((*leading, *padded), promotion.working(x.dtype), arrays.device_of(x))
    spread, whole = _slide(total, sliding), [slice(None)] * len(leading)
    for tap in itertools.product(*map(range, sliding.size)):
        add(part := basic_index(spread, (*whole, *tap)), basic_index(x, (*whole, *tap)), part)
    return astype(total, x.dtype)


_slide.register_vjp(
    lambda grad, out, x, sliding: (_overlap_add(grad, sliding, x.shape[-len(sliding.size) :]), None)
)
_overlap_add.register_vjp(lambda grad, out, x, sliding, padded: (_slide(grad, sliding), None, None))
declare_linear(_slide, _overlap_add)
keeps_leading_axes(_slide)
keeps_leading_axes(_overlap_add)


def _positions(sliding: Sliding, padded: Shape) -> tuple[np.ndarray, ...]:
    grids = np.indices((*sliding.size, *sliding.places(padded)))
    steps = zip(grids, sliding.dilation, grids[len(sliding.size) :], sliding.stride)
    return tuple(tap * apart + place * stride for tap, apart, place, stride in steps)


@_slide.register_reference
def numpy_windows(x: np.ndarray, sliding: Sliding) -> np.ndarray:
    return x[(..., *_positions(sliding, x.shape))]


@_overlap_add.register_reference
def _(x: np.ndarray, sliding: Sliding, padded: tuple) -> np.ndarray:
    total = np.zeros(x.shape[: -2 * len(padded)] + padded, x.dtype)
    np.add.at(total, (..., *_positions(sliding, padded)), x)  # type: ignore[arg-type]
    return total


SAMPLE = Sliding((2, 3), (2, 1), (1, 2), (1, 0), (1, 2))
_slide.register_samples(lambda rng: [(normal_sample(rng, 2, 5, 7), SAMPLE)])
_overlap_add.register_samples(lambda rng: [(normal_sample(rng, 2, 2, 3, 2, 3), SAMPLE, (5, 7))])


def windows_of(x: Array, sliding: Sliding, fill: float = 0) -> Array:
    if any(sliding.before + sliding.after):
        widths = [(0, 0)] * (x.ndim - len(sliding.size)) + [*zip(sliding.before, sliding.after)]
        x = pad(x, widths, constant_values=fill)
    return _slide(x, sliding)


def summed_back(windows: Array, sliding: Sliding, shape: Shape) -> Array:
    """The transpose of `windows_of`, for an array with these last axes."""
    whole = _overlap_add(windows, sliding, sliding.padded(shape))
    kept = (slice(start, start + size) for start, size in zip(sliding.before, shape))
    return basic_index(whole, (*[slice(None)] * (whole.ndim - len(shape)), *kept))
