"""Convolution, as a product of the weights with a matrix that has a column for each window.

That matrix is several times the input. So it is made for some examples at a time, and the gradient
makes it again. The examples become its last axis, so that small pictures still give long runs.
"""

import math
import operator
from collections.abc import Sequence

import numpy as np

from dpkernels.core.placement import placed
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_linear
from dpkernels.functions.arranging import matrix_transpose, moveaxis
from dpkernels.functions.elementwise.catalogue import add, astype, contiguous
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.shapes import concatenate, split
from dpkernels.functions.views import folded, normal_sample, reshape, stacked, swap_axes
from dpkernels.language import promotion
from dpkernels.nn import sliding as windows
from dpkernels.nn.sliding import Sliding, per_axis
from dpkernels.plumbing.choices import choice
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes

_MOST_BYTES = {"cpu": 32 << 20, "gpu": 1 << 30}  # of that matrix


def _cuts(x: Array, sliding: Sliding) -> range:
    places = sliding.places(sliding.padded(x.shape))
    each = x.shape[1] * math.prod(sliding.size + places) * x.dtype.itemsize
    step = max(_MOST_BYTES[arrays.device_of(x).tuning] // max(each, 1), 1)
    return range(step, len(x), step)


def _with_examples(sliding: Sliding) -> Sliding:
    return Sliding(*((*each, last) for each, last in zip(sliding, (1, 1, 1, 0, 0))))


def _as_matrices(x: Array, row_axes: int, groups: int) -> Array:
    rows, columns = math.prod(x.shape[:row_axes]) // groups, math.prod(x.shape[row_axes:])
    return reshape(x, (groups, rows, columns))


def _columns(x: Array, sliding: Sliding, groups: int) -> Array:
    found = windows.windows_of(contiguous(moveaxis(x, 0, -1)), _with_examples(sliding))
    return _as_matrices(found, x.ndim, groups)


def _filters(weight: Array, groups: int) -> Array:
    return reshape(weight, (groups, len(weight) // groups, math.prod(weight.shape[1:])))


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else concatenate(parts, 0)


@custom_op("dk::_conv", prepared=True)
def _conv(x: Array, weight: Array, sliding: Sliding, groups: int) -> Array:
    filters, places = _filters(weight, groups), sliding.places(sliding.padded(x.shape))
    if not len(x):
        return arrays.allocate((0, len(weight), *places), x.dtype, arrays.device_of(x))
    parts = []
    for part in split(x, _cuts(x, sliding), 0):
        product = matmul(filters, _columns(part, sliding, groups))
        parts.append(moveaxis(reshape(product, (len(weight), *places, len(part))), -1, 0))
    return contiguous(_joined(parts))


@_conv.register_vjp
def _gradient(
    grad: Array, out: Array, x: Array, weight: Array, sliding: Sliding, groups: int,
    needs: Sequence[bool],
) -> tuple:  # fmt: skip
    if not len(x):
        return None, None, None, None
    for_x, cuts = [], _cuts(x, sliding)
    for_weight = None
    for part, pulls in zip(split(x, cuts, 0), split(grad, cuts, 0)):
        rows = _as_matrices(moveaxis(pulls, 0, -1), 1, groups)
        if needs[0]:
            spread = matmul(matrix_transpose(_filters(weight, groups)), rows)
            spread = reshape(spread, (x.shape[1], *sliding.size, 1, *grad.shape[2:], len(part)))
            summed = windows.summed_back(spread, _with_examples(sliding), (*x.shape[2:], len(part)))
            for_x.append(moveaxis(summed, -1, 0))
        if needs[1]:
            share = matmul(rows, matrix_transpose(_columns(part, sliding, groups)))
            share = reshape(share, weight.shape)
            for_weight = share if for_weight is None else add(for_weight, share)
    return _joined(for_x) if needs[0] else None, for_weight, None, None


@_conv.register_batch
def _batch(
    size: int, flags: tuple, x: Array, weight: Array, sliding: Sliding, groups: int
) -> Array:
    """Examples with weights of their own are further groups."""
    if not flags[1]:
        out = _conv(folded(size, True, x), weight, sliding, groups)
        return reshape(out, (*x.shape[:2], *out.shape[1:]))
    x = swap_axes(stacked(size, flags[0], x), 0, 1)
    x = reshape(x, (len(x), size * x.shape[2], *x.shape[3:]))
    out = _conv(x, folded(size, True, weight), sliding, max(size, 1) * groups)
    return swap_axes(reshape(out, (len(x), size, weight.shape[1], *out.shape[2:])), 0, 1)


@_conv.register_reference
def _reference(x: np.ndarray, weight: np.ndarray, sliding: Sliding, groups: int) -> np.ndarray:
    x = np.pad(x, [(0, 0), (0, 0), *zip(sliding.before, sliding.after)])
    columns = windows.numpy_windows(x, sliding).reshape(len(x), groups, weight[0].size, -1)
    out = weight.reshape(groups, -1, weight[0].size) @ columns
    return out.reshape(len(x), len(weight), *sliding.places(x.shape))


declare_linear(_conv)
_conv.register_samples(
    lambda rng: [
        (normal_sample(rng, 2, 4, 5, 6), normal_sample(rng, 6, 2, 2, 3), windows.SAMPLE, 2)
    ]
)


def _sliding(size: tuple, stride: Axes, padding: Axes | str, dilation: Axes) -> Sliding:
    axes, none = len(size), (0,) * len(size)
    steps = (
        per_axis("conv", "stride", stride, axes, 1),
        per_axis("conv", "dilation", dilation, axes, 1),
    )
    if not isinstance(padding, str):
        return Sliding(size, *steps, *[per_axis("conv", "padding", padding, axes, 0)] * 2)
    bare = Sliding(size, *steps, none, none)
    if choice("conv", "padding", padding, ("same", "valid")) == "valid":
        return bare
    if set(bare.stride) != {1}:
        raise ValueError(f'conv: padding="same" needs a stride of 1, got {stride}')
    before, after = zip(*(((reach - 1) // 2, reach // 2) for reach in bare.reach))
    return bare._replace(before=before, after=after)


@placed("x", "weight", "bias")
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Axes = 1,
    padding: Axes | str = 0,
    dilation: Axes = 1,
    groups: int = 1,
) -> Array:
    """As torch's `conv1d` to `conv3d`, which do not flip the filter.

    x is (batch, channels, *space), and weight (filters, channels / groups, *size). `padding` is of
    zeros, and may also be "same" or "valid".
    """
    axes, groups = windows.spatial_axes("conv", x), operator.index(groups)
    got = f"got x {x.shape}, weight {weight.shape} and groups={groups}"
    if weight.ndim != x.ndim or 0 in weight.shape[2:]:
        raise ValueError(
            f"conv: weight must be (filters, channels) and {axes} positive sizes, {got}"
        )
    if groups < 1 or x.shape[1] % groups or len(weight) % groups:
        raise ValueError(f"conv: groups must divide the channels and the filters, {got}")
    if weight.shape[1] * groups != x.shape[1]:
        raise ValueError(f"conv: each filter needs {x.shape[1] // groups} channels, {got}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"conv: bias must have the shape {weight.shape[:1]}, got {bias.shape}")
    sliding = _sliding(weight.shape[2:], stride, padding, dilation)
    windows.expect_room("conv", x, sliding)
    dtype = arrays.device_of(x).narrowed(promotion.promote([x.dtype, weight.dtype]))
    out = _conv(astype(x, dtype), astype(weight, dtype), sliding, groups)
    return out if bias is None else add(out, reshape(bias, (len(bias), *[1] * axes)))
