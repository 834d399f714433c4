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


def add_product(sums, a, first, steps: dl.constexpr, b, place, shape: dl.constexpr):
    """sums[r, lane] += a[first + r * steps[0] + n * steps[1]] * b[n, place + lane], for all n."""
    rows, depth, lanes = shape
    for sixteen in range(depth // 16):
        for step in dl.static_range(16):
            n = 16 * sixteen + step
            vector = dl.load(b, n * b.shape[1] + place, lanes)
            for r in dl.static_range(rows):
                factor = dl.load(a, first + r * steps[0] + n * steps[1], 1)
                dl.store(sums, r * lanes, dl.fma(factor, vector, dl.load(sums, r * lanes, lanes)))


def fetch(item, tile, source, start, end, share: dl.constexpr):
    """Each work-item of the group copies its share of a tile."""
    at = share * item.get_local_linear_id()
    values = dl.load(source, start + at, share, count=end - start - at)
    dl.barrier(item)  # nobody still reads the old tile
    dl.store(tile, at, values)
    dl.barrier(item)


PLACES = np.arange(16, dtype=np.int32)
CONFIGS = [
    dict(queries=queries, lanes=lanes, team=team, span=span, local_size=(1, team, queries // lanes))
    for queries, lanes, team, span in [(64, 4, 16, 64), (32, 4, 16, 32), (16, 16, 8, 16)]
]


@dk.autotune(CONFIGS, key="q", checked=False)
def attention_kernel(
    item,
    q,
    k,
    v,
    out,
    width: dl.constexpr,
    queries: dl.constexpr,  # of a work-group
    lanes: dl.constexpr,  # queries of a work-item
    team: dl.constexpr,  # work-items that have the same queries
    span: dl.constexpr,  # keys of a tile
):
    length, keys, columns = q.shape[1], span // team, width // team
    head, member, place = item.get_group_id(1), item.get_local_id(1), lanes * item.get_local_id(2)
    origin, end = head * length * width, (head + 1) * length * width
    share = span * width // (team * queries // lanes)

    # Later queries see more keys. Their groups go first, and short ones fill in beside long ones.
    turn, turns = item.get_group_id(0), item.get_group_range(0)
    first = queries * (turns - 1 - turn if 2 * turn < turns else turn - (turns + 1) // 2)

    asked = dl.local_array((width, queries), q.dtype)
    tile = dl.local_array(span * width, q.dtype)  # keys, and then values
    weights = dl.local_array((span, queries), q.dtype)  # also a team's maxima and totals
    mine, present = origin + (first + place) * width, length - first - place
    for column in range(member, width, team):
        values = dl.load(q, mine + column, lanes, step=width, count=present)
        dl.store(asked, column * queries + place, values / math.sqrt(width))

    top, total = dl.full(lanes, -math.inf, q.dtype), dl.full(lanes, 0, q.dtype)
    result = dl.private_array(columns * lanes, q.dtype)
    dl.store(result, 0, dl.full(columns * lanes, 0, q.dtype))
    for key in range(0, min(first + queries, length), span):
        # 1. The scores of this member's keys, and the team's largest so far.
        fetch(item, tile, k, origin + key * width, end, share)
        scores = dl.private_array(keys * lanes, q.dtype)
        dl.store(scores, 0, dl.full(keys * lanes, 0, q.dtype))
        row = member * keys
        add_product(scores, tile, row * width, (width, 1), asked, place, (keys, width, lanes))
        best = top
        for r in dl.static_range(keys):
            seen = dl.load(PLACES, 0, lanes) >= key + row + r - first - place
            score = dl.where(seen, dl.load(scores, r * lanes, lanes), -math.inf)
            dl.store(scores, r * lanes, score)
            best = dl.where(score > best, score, best)
        dl.store(weights, member * queries + place, best)
        fetch(item, tile, v, origin + key * width, end, share)
        for other in range(team):
            theirs = dl.load(weights, other * queries + place, lanes)
            best = dl.where(theirs > best, theirs, best)
        dl.barrier(item)

        # 2. Their weights, beside that largest score. What was summed before shrinks to match.
        shrink, top = math.exp(top - best), best
        total *= shrink
        for r in dl.static_range(keys):
            weight = math.exp(dl.load(scores, r * lanes, lanes) - top)
            dl.store(weights, (row + r) * queries + place, weight)
            total += weight
        dl.barrier(item)

        # 3. All the tile's weights, times this member's columns of the values.
        sums = dl.private_array(columns * lanes, q.dtype)
        for c in dl.static_range(columns):
            dl.store(sums, c * lanes, shrink * dl.load(result, c * lanes, lanes))
        add_product(
            sums, tile, member * columns, (1, width), weights, place, (columns, span, lanes)
        )
        dl.store(result, 0, dl.load(sums, 0, columns * lanes))

    dl.barrier(item)
    dl.store(weights, member * queries + place, total)
    dl.barrier(item)
    total = dl.full(lanes, 0, q.dtype)
    for other in range(team):
        total += dl.load(weights, other * queries + place, lanes)
    for c in dl.static_range(columns):
        values = dl.load(result, c * lanes, lanes) / total
        dl.store(out, mine + member * columns + c, values, step=width, count=present)


@dk.custom_op("tutorial::attention")
def attention(q: dk.Array, k: dk.Array, v: dk.Array) -> dk.Array:
    if q.ndim != 3 or not q.shape == k.shape == v.shape or q.shape[2] not in (16, 32, 64, 128):
        raise ValueError(
            "expected one shape (heads, length, width), with a width of 16, 32, 64 or 128, "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    if not q.dtype == k.dtype == v.dtype or q.dtype not in (np.float32, np.float64):
        raise TypeError(f"expected all float32 or all float64, got {q.dtype, k.dtype, v.dtype}")
    (heads, length, width), out = q.shape, dk.empty(q.shape, q.dtype, dk.device_of(q))

    def grid(given: dict) -> tuple[int, int, int]:
        queries = given["queries"]
        return -(-length // queries), heads * given["team"], queries // given["lanes"]

    q, k, v = (x if x.flags.c_contiguous else dk.copy(x) for x in (q, k, v))
    dk.launch(attention_kernel, grid, q, k, v, out, width=width)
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
