"""A view of an array's overlapping windows."""

import math

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_linear
from dpkernels.functions import reductions
from dpkernels.functions.arranging import moveaxis, pad
from dpkernels.functions.shapes import Window, basic_index
from dpkernels.functions.views import normal_sample, reshape
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


@custom_op("dk::_windows", prepared=True)
def windows(x: Array, size: int, axis: int) -> Array:
    """Along an axis that is not negative. A new last axis runs through each window."""
    if not 0 <= size <= x.shape[axis]:
        raise ValueError(
            f"sliding_window_view: a window of {size} does not fit {x.shape[axis]} elements"
        )
    found, shape = arrays.describe(x), list(x.shape)
    shape[axis] -= size - 1
    return arrays.view(found, (*shape, size), (*found.strides, found.strides[axis]))


@custom_op("dk::_windows_summed", prepared=True)
def _summed(grad: Array, axis: int) -> Array:
    """The transpose of `windows`: element i gets the sum over j of grad[i - j, j]."""
    size, length = grad.shape[-1], grad.shape[axis] + grad.shape[-1] - 1
    if not grad.size:
        shape = *grad.shape[:axis], max(length, 0), *grad.shape[axis + 1 : -1]
        return arrays.zeros(shape, grad.dtype, arrays.device_of(grad))
    *others, count, _ = (grad := moveaxis(grad, axis, -2)).shape
    rows = pad(reshape(grad, (math.prod(others), count, size)), [(0, 0), (size - 1,) * 2, (0, 0)])
    strides = rows.shape[1] * size, size, 1 - size
    skewed = basic_index(rows, Window((len(rows), length, size), strides, (size - 1) * size))
    return moveaxis(reshape(reductions.sum(skewed, -1), (*others, -1)), -1, axis)


@_summed.register_reference
def _(grad: np.ndarray, axis: int) -> np.ndarray:
    size, rest = grad.shape[-1], [(0, 0)] * (grad.ndim - 2)
    ends = ([*rest[:axis], (j, size - 1 - j), *rest[axis:]] for j in range(size))
    return np.sum([np.pad(grad[..., j], widths) for j, widths in enumerate(ends)], 0)


_summed.register_vjp(lambda grad, out, x, axis: (windows(grad, x.shape[-1], axis), None))
_summed.register_batch(lambda count, _, x, axis: _summed(x, axis + 1))
_summed.register_samples(lambda rng: [(normal_sample(rng, 5, 4, 3), axis) for axis in (0, 1)])
windows.register_vjp(lambda grad, out, x, size, axis: (_summed(grad, axis), None, None))
windows.register_reference(
    lambda x, size, axis: np.lib.stride_tricks.sliding_window_view(x, size, axis)
)
windows.register_batch(lambda count, _, x, size, axis: windows(x, size, axis + 1))
windows.register_samples(lambda rng: [(normal_sample(rng, 5, 7), 3, axis) for axis in (0, 1)])
declare_linear(windows, _summed)
