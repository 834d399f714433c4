"""What the kernels compute, in other ops, which have every derivative.

A block of queries is taken at a time and checkpointed, so memory stays linear in the length.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from dpkernels.functions import reductions
from dpkernels.functions.arranging import along, expand_dims, matrix_transpose
from dpkernels.functions.creation import iota
from dpkernels.functions.elementwise.catalogue import (
    add,
    astype,
    divide,
    equal,
    exp,
    less_equal,
    log,
    multiply,
    subtract,
    where,
)
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.shapes import concatenate
from dpkernels.functions.views import reshape
from dpkernels.language import promotion
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.transforms.checkpointing import checkpoint

_BLOCK = 256
Results = tuple[Array, Array, Array]


def _wide(x: Array) -> Array:
    return astype(x, promotion.working(x.dtype))


def _grouped(x: Array, like: Array) -> Array:
    """The heads that share their keys, as further rows of one."""
    rows = x.shape[1] // like.shape[1] * x.shape[2]
    return reshape(x, (*like.shape[:2], rows, x.shape[3]))


def _times(x: Array, shared: Array) -> Array:
    return reshape(matmul(_grouped(x, shared), shared), (*x.shape[:3], shared.shape[3]))


def _scores(q: Array, k: Array, mask: Array | None, scale: float, last: int | None) -> Array:
    """The first query sees the keys up to `last`."""
    scores, device = multiply(_times(_wide(q), matrix_transpose(k)), scale), arrays.device_of(q)
    if mask is not None and mask.dtype == np.bool_:
        scores = where(mask, scores, -math.inf)
    elif mask is not None:
        scores = add(scores, astype(mask, scores.dtype))
    if last is None:
        return scores
    ends = add(expand_dims(iota(q.shape[2], device), 1), last)
    return where(less_equal(iota(k.shape[2], device), ends), scores, -math.inf)


def _by_blocks(
    function: Callable[..., Results], k: Array, causal: bool, q: Array, *others: Array | None
) -> Iterator[Results]:
    length = q.shape[2]
    if length <= _BLOCK:
        yield function(k.shape[2] - length if causal and length > 1 else None, q, *others)
        return
    for first in range(0, length, _BLOCK):
        rows = slice(first, first + _BLOCK)
        parts = (x if x is None or x.shape[2] == 1 else along(x, 2, rows) for x in (q, *others))
        yield checkpoint(function)(k.shape[2] - length + first if causal else None, *parts)


def _joined(parts: tuple[Array, ...] | list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else concatenate(list(parts), 2)


def attend(q: Array, k: Array, v: Array, mask: Array | None, scale: float, causal: bool) -> Results:
    k, v = _wide(k), _wide(v)

    def block(last: int | None, q: Array, mask: Array | None) -> Results:
        scores = _scores(q, k, mask, scale, last)
        top = (reductions.max if k.shape[2] else reductions.sum)(scores, -1, keepdims=True)
        top = where(equal(top, -math.inf), 0, top)
        total = reductions.sum(weights := exp(subtract(scores, top)), -1, keepdims=True)
        total = where(equal(total, 0), 1, total)
        return astype(divide(_times(weights, v), total), q.dtype), top, log(total)

    out, top, rest = map(_joined, zip(*_by_blocks(block, k, causal, q, mask)))
    return out, top, rest


def pull_back(
    q: Array, k: Array, v: Array, mask: Array | None, out: Array, top: Array, rest: Array,
    grad: Array, scale: float, causal: bool,
) -> Results:  # fmt: skip
    k, v = _wide(k), _wide(v)

    def over_queries(a: Array, b: Array) -> Array:
        return matmul(matrix_transpose(_grouped(a, k)), _grouped(_wide(b), k))

    def block(
        last: int | None, q: Array, mask: Array | None, out: Array, top: Array, rest: Array,
        grad: Array,
    ) -> Results:  # fmt: skip
        weights = exp(subtract(subtract(_scores(q, k, mask, scale, last), top), rest))
        mean = reductions.sum(multiply(_wide(grad), out), -1, keepdims=True)
        slopes = subtract(_times(_wide(grad), matrix_transpose(v)), mean)
        slopes = multiply(multiply(weights, slopes), scale)
        return _times(slopes, k), over_queries(slopes, q), over_queries(weights, grad)

    blocks = _by_blocks(block, k, causal, q, mask, out, top, rest, grad)
    first, d_k, d_v = next(blocks)
    d_q = [first]
    for of_queries, of_keys, of_values in blocks:
        d_q, d_k, d_v = [*d_q, of_queries], add(d_k, of_keys), add(d_v, of_values)
    return astype(_joined(d_q), q.dtype), astype(d_k, q.dtype), astype(d_v, q.dtype)
