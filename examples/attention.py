"""Fused causal attention as an op of one's own. docs/attention.md explains it step by step."""

import math

import numpy as np

import dpkernels as dk
from dpkernels import language as dl


def plain_attention(q: dk.Array, k: dk.Array, v: dk.Array) -> dk.Array:
    """Of shape (heads, length, width). If the queries are fewer, they are the last positions."""
    positions = dk.arange(k.shape[1], device=dk.device_of(q))
    seen = positions <= positions[k.shape[1] - q.shape[1] :, None]
    scores = dk.matmul(q, dk.matrix_transpose(k)) / math.sqrt(q.shape[2])
    return dk.matmul(dk.softmax(dk.where(seen, scores, -math.inf)), v)


CONFIGS = [{"rows": 64, "span": 64}, {"rows": 128, "span": 32}]


@dk.autotune(CONFIGS, key="q")
def attention_kernel(
    item, q, k, v, out, width: dl.constexpr, rows: dl.constexpr, span: dl.constexpr
):
    # Later queries see more keys, so their groups go first.
    first = rows * (item.get_group_range(0) - 1 - item.get_group_id(0))
    head = item.get_group_id(1)
    keys, values = dl.local_tile((span, width), k.dtype), dl.local_tile((span, width), v.dtype)
    queries = dl.load_tile(q[head], (first, 0), (rows, width))
    top, total = dl.full_tile((rows, 1), -math.inf, q.dtype), dl.full_tile((rows, 1), 0, q.dtype)
    result = dl.full_tile((rows, width), 0, q.dtype)
    for start in range(0, min(first + rows, k.shape[1]), span):
        dl.barrier(item)  # nobody still reads the old keys and values
        dl.copy_tile(keys, k[head], (start, 0))
        dl.copy_tile(values, v[head], (start, 0))
        dl.barrier(item)  # the new ones have arrived
        scores = dl.dot(queries, keys.T) * (1 / math.sqrt(q.shape[2]))
        if start + span > first:
            seen = dl.column_numbers(span) + start <= dl.row_numbers() + first
            scores = dl.where(seen, scores, -math.inf)
        larger = max(top, dl.row_max(scores))
        weights, shrink, top = math.exp(scores - larger), math.exp(top - larger), larger
        total = shrink * total + dl.row_sum(weights)
        result = dl.dot(weights, values, shrink * result)
    dl.store_tile(out[head], (first, 0), result / total)


@dk.custom_op("tutorial::attention")
def attention(q: dk.Array, k: dk.Array, v: dk.Array) -> dk.Array:
    if q.ndim != 3 or not q.shape == k.shape == v.shape or not 0 < q.shape[2] <= 128:
        raise ValueError(
            "expected one shape (heads, length, width), with a width up to 128, "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    if not q.dtype == k.dtype == v.dtype or q.dtype.kind != "f":
        raise TypeError(f"expected one type of float, got {q.dtype, k.dtype, v.dtype}")
    (heads, length, width), out = q.shape, dk.empty(q.shape, q.dtype, dk.device_of(q))

    def tiles(given: dict) -> dk.Tiles:
        return dk.Tiles((-(-length // given["rows"]), heads), given["rows"])

    dk.launch(attention_kernel, tiles, q, k, v, out, width=width + -width % 16)
    return out


@attention.register_reference
def _(q, k, v):
    scores = q @ k.swapaxes(1, 2) / math.sqrt(q.shape[2])
    scores = np.where(np.tri(q.shape[1], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(2, keepdims=True, initial=-np.inf))
    return weights / weights.sum(2, keepdims=True) @ v


BLOCK = 256


@attention.register_vjp
def _(grad, out, q, k, v):
    length, d_q, d_k, d_v = q.shape[1], [], 0, 0
    for first in range(0, max(length, 1), BLOCK):
        end = min(first + BLOCK, length)
        _, pull_back = dk.vjp(plain_attention, q[:, first:end], k[:, :end], v[:, :end])
        of_q, of_k, of_v = pull_back(grad[:, first:end])
        unseen = [(0, 0), (0, length - end), (0, 0)]
        d_q, d_k, d_v = [*d_q, of_q], d_k + dk.pad(of_k, unseen), d_v + dk.pad(of_v, unseen)
    return dk.concatenate(d_q, 1), d_k, d_v


def main() -> None:
    rng = np.random.default_rng(0)
    dk.opcheck(attention, *rng.standard_normal((3, 2, 70, 16), np.float32))

    q, k, v = dk.asarray(rng.standard_normal((3, 8, 2048, 64), np.float32))
    for function in (plain_attention, attention):
        function(q, k, v)  # compiles, and tunes
        with dk.profile() as profile:
            function(q, k, v)
        print(f"{function.__name__}\n{profile}\n")
    print(attention_kernel.best_config)


if __name__ == "__main__":
    main()
