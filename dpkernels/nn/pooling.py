"""The largest element of each window, or their mean."""

import math

import numpy as np

from dpkernels.core.placement import placed
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import keeps_leading_axes
from dpkernels.core.tracer import as_constant
from dpkernels.functions import reductions
from dpkernels.functions.arranging import expand_dims
from dpkernels.functions.creation import iota
from dpkernels.functions.elementwise.catalogue import equal, isnan, logical_or, where
from dpkernels.functions.views import normal_sample, reshape
from dpkernels.nn.sliding import Sliding, expect_room, per_axis, spatial_axes, windows_of
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes, Shape


def _within(axes: int) -> Shape:
    return tuple(range(-2 * axes, -axes))


@custom_op("dk::_first_largest", prepared=True)
def _first_largest(windows: Array, axes: int) -> Array:
    """Unlike `max`, of equal elements it gives the first all the gradient."""
    return reductions.max(windows, _within(axes))


def _chosen(windows: Array, largest: Array, axes: int) -> Array:
    windows, largest = as_constant((windows, expand_dims(largest, _within(axes))))
    count = math.prod(size := windows.shape[-2 * axes : -axes])
    taps = reshape(iota(count, arrays.device_of(windows)), size + (1,) * axes)
    rivals = where(logical_or(equal(windows, largest), isnan(windows)), taps, count)
    return equal(taps, reductions.min(rivals, _within(axes), keepdims=True))


@_first_largest.register_vjp
def _gradient(grad: Array, out: Array, windows: Array, axes: int) -> tuple:
    return where(_chosen(windows, out, axes), expand_dims(grad, _within(axes)), 0), None


@_first_largest.register_jvp
def _tangent(tangents: tuple, out: Array, windows: Array, axes: int) -> Array:
    return reductions.sum(where(_chosen(windows, out, axes), tangents[0], 0), _within(axes))


keeps_leading_axes(_first_largest)
_first_largest.register_reference(lambda windows, axes: windows.max(_within(axes)))
_first_largest.register_samples(lambda rng: [(normal_sample(rng, 2, 2, 3, 4, 5), 2)])


def _sliding(caller: str, x: Array, size: Axes, stride: Axes | None, padding: Axes) -> Sliding:
    axes = spatial_axes(caller, x)
    sizes, widths = (
        per_axis(caller, "size", size, axes, 1),
        per_axis(caller, "padding", padding, axes, 0),
    )
    if any(2 * width > each for width, each in zip(widths, sizes)):
        raise ValueError(f"{caller}: padding must be at most half the size {sizes}, got {widths}")
    strides = sizes if stride is None else per_axis(caller, "stride", stride, axes, 1)
    expect_room(caller, x, sliding := Sliding(sizes, strides, (1,) * axes, widths, widths))
    return sliding


@placed("x")
def max_pool(x: Array, size: Axes, stride: Axes | None = None, padding: Axes = 0) -> Array:
    """As torch's, for (batch, channels, *space). The stride is the size unless given. Padding is
    never the largest, and the first of equal elements gets the gradient."""
    sliding = _sliding("max_pool", x, size, stride, padding)
    if x.dtype.kind not in "iuf":
        raise TypeError(f"max_pool: expected real numbers, got {x.dtype}")
    least = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return _first_largest(windows_of(x, sliding, least), x.ndim - 2)


@placed("x")
def avg_pool(x: Array, size: Axes, stride: Axes | None = None, padding: Axes = 0) -> Array:
    """As `max_pool`, with the mean. As in torch, the padding's zeros count."""
    sliding = _sliding("avg_pool", x, size, stride, padding)
    return reductions.mean(windows_of(x, sliding), _within(x.ndim - 2))
