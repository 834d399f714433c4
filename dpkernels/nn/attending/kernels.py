"""Attention in tiles. No kernel stores a score.

With S the scaled and masked scores, the weights are P = exp(S - top - rest): `top` is a row's
largest score, and `rest` the logarithm of the sum of exp(S - top). They are kept apart, since their
sum would lose `rest` beside a score of -1e9. For the gradient G of the result O,

    dS = P * (G V' - sum(G * O)),    dQ = dS K,    dK = dS' Q,    dV = P' G.

One kernel sums dQ and another dK and dV, so no two work-groups add to one element. Each local tile
is filled while the other is in use. Query i sees the keys up to i + shift.
"""

import math

import numpy as np

from dpkernels import language as dl
from dpkernels.kernels.kernel import serial_kernel
from dpkernels.language.types import Item, Lanes, Memory

UNMASKED, BY_FLAGS, BY_ADDING = range(3)
_MEAN, _LARGEST, _OTHERS = NOTES = range(3)
_LOG2_E = math.log2(math.e)


def _batch_and_head(item: Item, heads: int) -> tuple[int, int]:
    return divmod(item.get_group_id(0) * item.get_group_range(2) + item.get_group_id(2), heads)


def _last_first(item: Item) -> int:
    """Later queries see more keys, so their groups start first."""
    return item.get_group_range(1) - 1 - item.get_group_id(1)


def plain_exp2(x: Lanes) -> Lanes:
    return np.exp2(x)


def flushing_exp2(x: Lanes) -> Lanes:
    """A CPU is slow at -inf and at subnormal numbers, so weights below 2**-100 are 0."""
    is_negligible = x < -100
    return dl.where(is_negligible, 0, np.exp2(dl.where(is_negligible, 0, x)))


def _masked(
    scores: Lanes, mask: Memory, at: tuple, shape: dl.constexpr, masking: dl.constexpr
) -> Lanes:
    if masking == BY_FLAGS:
        return dl.where(dl.load_tile(mask, at, shape), scores, -math.inf)
    if masking == BY_ADDING:
        return scores + dl.cast(dl.load_tile(mask, at, shape), dl.float32)
    return scores


def attention(
    item: Item, q: Memory, k: Memory, v: Memory, mask: Memory, out: Memory, top: Memory,
    rest: Memory, scale: float, shift: int, sizes: dl.constexpr, masking: dl.constexpr,
    tf32: dl.constexpr, exp2: dl.constexpr,
) -> None:  # fmt: skip
    rows, span, width, v_width = sizes
    batch, head = _batch_and_head(item, q.shape[1])
    first, own, count = rows * _last_first(item), head // (q.shape[1] // k.shape[1]), k.shape[2]
    all_keys, all_values, own_mask = k[batch, own], v[batch, own], mask[batch, head]
    keys, values = dl.local_tile((span, width), k.dtype), dl.local_tile((span, v_width), k.dtype)
    dl.copy_tile(keys, all_keys, (0, 0))
    queries = dl.load_tile(q[batch, head], (first, 0), (rows, width))
    seen = min(dl.row_numbers() + (first + shift + 1), count)
    largest = dl.full_tile((rows, 1), -math.inf, dl.float32)
    total = dl.full_tile((rows, 1), 0, dl.float32)
    result = dl.full_tile((rows, v_width), 0, dl.float32)
    end = min(first + rows + shift, count)
    for start in range(0, end, span):
        dl.barrier(item)
        dl.copy_tile(values, all_values, (start, 0))
        scores = dl.dot(queries, keys.T, tf32=tf32) * scale
        scores = _masked(scores, own_mask, (first, start), (rows, span), masking)
        if start + span > min(first + shift + 1, count):
            scores = dl.where(dl.column_numbers(span) < seen - start, scores, -math.inf)
        larger = max(largest, dl.row_max(scores))
        base = dl.where(larger == -math.inf, 0, larger)
        weights, shrink = exp2((scores - base) * _LOG2_E), exp2((largest - base) * _LOG2_E)
        largest, total = larger, total * shrink + dl.row_sum(weights)
        dl.barrier(item)
        if start + span < end:
            dl.copy_tile(keys, all_keys, (start + span, 0))
        result = dl.dot(weights, values, result * shrink, tf32=tf32)
    total = dl.where(total == 0, 1, total)
    dl.store_tile(out[batch, head], (first, 0), result * (1 / total))
    dl.store_tile(top[batch, head], (first, 0), dl.where(largest == -math.inf, 0, largest))
    dl.store_tile(rest[batch, head], (first, 0), math.log(total))


def attention_query_gradient(
    item: Item, q: Memory, k: Memory, v: Memory, mask: Memory, out: Memory, top: Memory,
    rest: Memory, grad: Memory, notes: Memory, d_q: Memory, scale: float, shift: int,
    sizes: dl.constexpr, masking: dl.constexpr, tf32: dl.constexpr, exp2: dl.constexpr,
) -> None:  # fmt: skip
    """It leaves three `notes` on each query for the keys' kernel."""
    rows, span, width, v_width = sizes
    batch, head = _batch_and_head(item, q.shape[1])
    first, own, count = rows * _last_first(item), head // (q.shape[1] // k.shape[1]), k.shape[2]
    all_keys, all_values, own_mask = k[batch, own], v[batch, own], mask[batch, head]
    keys, values = dl.local_tile((span, width), k.dtype), dl.local_tile((span, v_width), k.dtype)
    dl.copy_tile(values, all_values, (0, 0))
    queries = dl.load_tile(q[batch, head], (first, 0), (rows, width))
    pulls = dl.load_tile(grad[batch, head], (first, 0), (rows, v_width))
    mean = dl.row_sum(pulls * dl.load_tile(out[batch, head], (first, 0), (rows, v_width)))
    largest = dl.load_tile(top[batch, head], (first, 0), (rows, 1))
    others = dl.load_tile(rest[batch, head], (first, 0), (rows, 1)) * -_LOG2_E
    dl.store_tile(notes[batch, head], (first, _MEAN), mean)
    dl.store_tile(notes[batch, head], (first, _LARGEST), largest)
    dl.store_tile(notes[batch, head], (first, _OTHERS), others)
    seen = min(dl.row_numbers() + (first + shift + 1), count)
    result = dl.full_tile((rows, width), 0, dl.float32)
    end = min(first + rows + shift, count)
    for start in range(0, end, span):
        dl.barrier(item)
        dl.copy_tile(keys, all_keys, (start, 0))
        slopes = dl.dot(pulls, values.T, tf32=tf32) - mean
        dl.barrier(item)
        if start + span < end:
            dl.copy_tile(values, all_values, (start + span, 0))
        scores = dl.dot(queries, keys.T, tf32=tf32) * scale
        scores = _masked(scores, own_mask, (first, start), (rows, span), masking)
        if start + span > min(first + shift + 1, count):
            scores = dl.where(dl.column_numbers(span) < seen - start, scores, -math.inf)
        weights = exp2(dl.fma(scores - largest, _LOG2_E, others))
        result = dl.dot(weights * slopes, keys, result, tf32=tf32)
    dl.store_tile(d_q[batch, head], (first, 0), result * scale)


def attention_key_gradient(
    item: Item, q: Memory, k: Memory, v: Memory, mask: Memory, grad: Memory, notes: Memory,
    d_k: Memory, d_v: Memory, scale: float, shift: int,
    sizes: dl.constexpr, masking: dl.constexpr, tf32: dl.constexpr, exp2: dl.constexpr,
) -> None:  # fmt: skip
    """Its rows are keys, so `mask` and `notes` come transposed."""
    rows, span, width, v_width = sizes
    batch, own = _batch_and_head(item, k.shape[1])
    first, sharing, count = rows * item.get_group_id(1), q.shape[1] // k.shape[1], q.shape[2]
    queries, pulls = dl.local_tile((span, width), k.dtype), dl.local_tile((span, v_width), k.dtype)
    noted = dl.local_tile((16, span), dl.float32)
    keys = dl.load_tile(k[batch, own], (first, 0), (rows, width))
    values = dl.load_tile(v[batch, own], (first, 0), (rows, v_width))
    of_keys = dl.full_tile((rows, width), 0, dl.float32)
    of_values = dl.full_tile((rows, v_width), 0, dl.float32)
    earliest, begin = dl.row_numbers() + (first - shift), max(first - shift, 0) // span * span
    for head in range(own * sharing, (own + 1) * sharing):
        all_queries, all_pulls, own_mask = q[batch, head], grad[batch, head], mask[batch, head]
        dl.copy_tile(pulls, all_pulls, (begin, 0))
        for start in range(begin, count, span):
            dl.barrier(item)
            dl.copy_tile(queries, all_queries, (start, 0))
            dl.copy_tile(noted, notes[batch, head], (0, start))
            slopes = dl.dot(values, pulls.T, tf32=tf32)
            dl.barrier(item)
            scores = dl.dot(keys, queries.T, tf32=tf32) * scale
            scores = _masked(scores, own_mask, (first, start), (rows, span), masking)
            if start < first + rows - shift:  # a query past the end has a G of 0, and needs no mask
                scores = dl.where(dl.column_numbers(span) >= earliest - start, scores, -math.inf)
            scores -= dl.load_tile(noted, (_LARGEST, 0), (1, span))
            weights = exp2(dl.fma(scores, _LOG2_E, dl.load_tile(noted, (_OTHERS, 0), (1, span))))
            slopes = weights * (slopes - dl.load_tile(noted, (_MEAN, 0), (1, span)))
            of_values = dl.dot(weights, pulls, of_values, tf32=tf32)
            dl.barrier(item)
            if start + span < count:
                dl.copy_tile(pulls, all_pulls, (start + span, 0))
            of_keys = dl.dot(slopes, queries, of_keys, tf32=tf32)
    dl.store_tile(d_k[batch, own], (first, 0), of_keys * scale)
    dl.store_tile(d_v[batch, own], (first, 0), of_values)


FORWARD, FOR_QUERIES, FOR_KEYS = (
    serial_kernel(each, sums=128)
    for each in (attention, attention_query_gradient, attention_key_gradient)
)
