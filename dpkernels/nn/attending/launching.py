"""The sizes of attention's tiles, and its launches."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from dpkernels.functions.arranging import along
from dpkernels.functions.views import broadcast_to, swap_axes
from dpkernels.kernels.kernel import Kernel
from dpkernels.kernels.launch import launch
from dpkernels.kernels.ranges import Tiles
from dpkernels.kernels.store import bundle
from dpkernels.nn.attending import kernels
from dpkernels.runtime import arrays, modes
from dpkernels.runtime.geometry import Array

_LONG = 512
_LOCAL_BYTES = 40 << 10  # for two tiles, which then fit every GPU with their padding


def _sizes(kernel: Kernel, q: Array, v: Array, is_long: bool) -> tuple[int, int, int, int]:
    """A group's rows, those that it takes at a time, and the widths."""
    widths = [max(x.shape[3] + -x.shape[3] % 16, 16) for x in (q, v)]
    on_gpu, is_narrow = arrays.device_of(q).tuning == "gpu", sum(widths) <= 128
    row_bytes = sum(widths) * (q.dtype.itemsize if on_gpu else 4)
    span = next(each for each in (64, 32, 16) if each * row_bytes <= _LOCAL_BYTES)
    if kernel is not kernels.FORWARD:
        return 64, min(span, 64 if on_gpu and is_narrow else 32), widths[0], widths[1]
    is_tall = is_narrow and q.dtype == np.float16 if on_gpu else is_long
    return 128 if is_tall else 64, span, widths[0], widths[1]


def _launch(kernel: Kernel, given: Sequence[Array | None], scale: float, causal: bool) -> None:
    q, k, v, mask, *others = given
    assert q is not None and k is not None and v is not None
    masking = kernels.UNMASKED
    if mask is not None:
        masking = kernels.BY_FLAGS if mask.dtype == np.bool_ else kernels.BY_ADDING
        mask = broadcast_to(mask, (*q.shape[:3], k.shape[2]))
        mask = swap_axes(mask, 2, 3) if kernel is kernels.FOR_KEYS else mask
    batches, heads, length, _ = (k if kernel is kernels.FOR_KEYS else q).shape
    # A GPU starts the longest tiles of all heads first. A CPU keeps one head's keys in its cache.
    on_gpu = arrays.device_of(q).tuning == "gpu"
    together = max(heads, 1) if on_gpu else 1
    exp2 = kernels.plain_exp2 if on_gpu else kernels.flushing_exp2
    found = map(arrays.describe, (q, k, v, q if mask is None else mask, *others))
    # With strides, one kernel serves every layout.
    strided = [dataclasses.replace(x, contiguous=False) for x in found]
    shift, is_long = k.shape[2] - q.shape[2] * causal, length >= _LONG
    tf32 = q.dtype == np.float32 and modes.precision_now() != "float32"

    def run(sizes: tuple[int, ...], length: int) -> None:
        tiles = Tiles((batches * heads // together, -(-length // sizes[0]), together), sizes[0])
        launch(kernel, tiles, *strided, scale, shift, sizes, masking, tf32, exp2)

    if bundle.recording():  # which must serve other lengths too
        run(_sizes(kernel, q, v, not is_long), 0)
    run(_sizes(kernel, q, v, is_long), length)


def _column(q: Array) -> Array:
    return arrays.allocate((*q.shape[:3], 1), np.dtype(np.float32), arrays.device_of(q))


def attend(
    q: Array, k: Array, v: Array, mask: Array | None, scale: float, causal: bool
) -> tuple[Array, Array, Array]:
    out = arrays.allocate((*q.shape[:3], v.shape[3]), q.dtype, arrays.device_of(q))
    results = out, _column(q), _column(q)
    _launch(kernels.FORWARD, [q, k, v, mask, *results], scale, causal)
    return results


def pull_back(
    q: Array, k: Array, v: Array, mask: Array | None, out: Array, top: Array, rest: Array,
    grad: Array, scale: float, causal: bool,
) -> tuple[Array, Array, Array]:  # fmt: skip
    d_q, d_k, d_v = (arrays.allocate(x.shape, x.dtype, arrays.device_of(q)) for x in (q, k, v))
    given, length = [q, k, v, mask], q.shape[2]
    aligned = *q.shape[:2], len(kernels.NOTES), length + -length % 4
    notes = along(arrays.allocate(aligned, top.dtype, arrays.device_of(q)), 3, slice(length))
    turned = swap_axes(notes, 2, 3)
    _launch(kernels.FOR_QUERIES, [*given, out, top, rest, grad, turned, d_q], scale, causal)
    _launch(kernels.FOR_KEYS, [*given, grad, notes, d_k, d_v], scale, causal)
    return d_q, d_k, d_v
