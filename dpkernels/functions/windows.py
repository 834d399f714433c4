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


@windows.register_vjp
def _windows_gradient(grad: Array, out: Array, x: Array, size: int, axis: int) -> tuple:
    """Element i gets the sum over j of grad[i - j, j]."""
    if not grad.size:
        return None, None, None
    *others, count, _ = (grad := moveaxis(grad, axis, -2)).shape
    rows = pad(reshape(grad, (math.prod(others), count, size)), [(0, 0), (size - 1,) * 2, (0, 0)])
    strides = rows.shape[1] * size, size, 1 - size
    skewed = basic_index(rows, Window((len(rows), x.shape[axis], size), strides, (size - 1) * size))
    return moveaxis(reshape(reductions.sum(skewed, -1), (*others, -1)), -1, axis), None, None


windows.register_reference(
    lambda x, size, axis: np.lib.stride_tricks.sliding_window_view(x, size, axis)
)
windows.register_batch(lambda count, _, x, size, axis: windows(x, size, axis + 1))
windows.register_samples(lambda rng: [(normal_sample(rng, 5, 7), 3, axis) for axis in (0, 1)])
declare_linear(windows)
