"""Random calls of FBGEMM's jagged operators."""

import numpy as np

FIXTURE = "tests/data/jagged.npz"


def offsets_of(lengths):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(lengths.dtype)


def calls(seed):
    """(name, arguments) pairs. The seed chooses the index type, the sizes and the options."""
    rng, kind = np.random.default_rng(seed), ("i4", "i8")[seed % 2]
    rows, inner = (0 if seed % 5 == 4 else int(rng.integers(1, 7))), [(3,), (), (19,)][seed % 3]

    def lengths_of(*shape):
        return (rng.integers(0, 6, shape) * (rng.random(shape) < 0.7)).astype(kind)

    def reals(*shape):
        return rng.integers(-40, 40, shape).astype("f4") / 8

    lengths, most = lengths_of(rows), int(rng.integers(1, 6))
    offsets, count = offsets_of(lengths), int(lengths.sum())
    for which in ("complete", "inclusive", "exclusive"):
        yield f"asynchronous_{which}_cumsum", (lengths,)
    yield "offsets_range", (offsets[:-1], count)
    yield "jagged_to_padded_dense", (reals(count, *inner), [offsets], [most], -1.5)
    deeper = offsets_of(lengths_of(count))
    yield "jagged_to_padded_dense", (reals(deeper[-1], 3), [offsets, deeper], [most, 2], 0.0)
    yield "dense_to_jagged", (reals(rows, 5, 3), [offsets], count)
    added = (reals(count, 3), [offsets], reals(rows, 5, 3))
    yield "jagged_dense_elementwise_add_jagged_output", added
    if rows:
        chosen = rng.integers(rows, size=4).astype(kind)
        yield "jagged_index_select", (reals(count, 3), lengths, chosen)
    lengths = lengths_of(3, rows)
    count = int(lengths.sum())
    indices, weights = rng.integers(0, 24, count).astype(kind), reals(count)
    permute = rng.integers(3, size=4).astype("i4")
    yield "permute_2D_sparse_data", (permute, lengths, indices, weights if seed % 3 else None)
    sparse = (lengths.ravel(), indices, seed % 3 != 1, seed % 3 != 2)
    blocks, name = np.array([8, 3, 5 * (seed % 2)], kind), "block_bucketize_sparse_features"
    if rows:
        yield name, (*sparse, blocks, 3, weights)
        uneven = [np.array([0, 2, 9, 20], kind)] * 3
        yield name, (*sparse, blocks + 1, 3, None, None, -1, uneven)
        yield name, (*sparse, blocks + 1, 2, None, None, -1, None, seed > 2, np.full(3, 4, kind))
    yield from _permutations(rng, lengths, indices, weights)
    yield from _ads(rng, kind)
    values, dense = reals(offsets[-1], 3), reals(rows, most, 3)
    yield "jagged_2d_to_dense", (values, offsets, most)
    yield "jagged_to_padded_dense_forward", (values, [offsets], [most], 0.5)
    yield "jagged_to_padded_dense_backward", (dense, [offsets], len(values))
    yield "dense_to_jagged_forward", (dense, [offsets])
    if rows:
        ends = offsets[1:].astype("i8"), np.cumsum(np.diff(offsets)[chosen])
        yield "jagged_index_select_2d_forward", (values, chosen, *ends, int(ends[1][-1]))
        name = "block_bucketize_sparse_features_inference"
        yield name, (*sparse[:3], True, blocks, 3, weights, None, -1, None, True)
        yield name, (*sparse, blocks + 1, 3, None, None, -1, uneven, False, seed > 2)
        ranks, bags = rng.integers(3, size=count), np.repeat(np.arange(3 * rows), lengths.ravel())
        counts = np.bincount(ranks * 3 * rows + bags, minlength=9 * rows).astype(kind)
        yield "populate_bucketized_permute", (lengths.ravel(), counts, ranks.astype(kind))


def _permutations(rng, lengths, indices, weights):
    kind, flat = lengths.dtype, lengths.ravel()
    order = rng.permutation(flat.size).astype("i4")
    yield "invert_permute", (order.astype(kind),)
    yield "permute_1D_sparse_data", (np.tile(order, 2)[1:], flat, indices, weights)
    offsets = offsets_of(flat), offsets_of(flat[order])
    if flat.size:
        yield "expand_into_jagged_permute", (order.astype(kind), *offsets, len(indices))
    outs = (np.full_like(lengths, 7), np.full(len(indices) + 2, 7, kind))
    features = rng.permutation(3).astype("i4")
    yield "permute_2D_sparse_preallocated_out", (features, lengths, indices, weights, None, *outs)


def _ads(rng, kind):
    """Three features of four requests, one of which has no ad."""
    counts = rng.permutation([0, *rng.integers(1, 4, 3)])
    firsts, ads = offsets_of(counts.astype("i4")), int(counts.sum())
    for broadcast, room in ((False, 0), (True, 0), (False, ads + 2)):
        lengths = rng.integers(0, 4, 3 * (4 if broadcast else ads)).astype(kind)
        yield "reorder_batched_ad_lengths", (lengths, firsts, ads, broadcast, room)
        if broadcast:
            merged = np.repeat(lengths.reshape(4, 3), counts, 0).T
        else:
            merged = np.hstack([x.reshape(3, -1) for x in np.split(lengths, 3 * firsts[1:-1])])
        merged = offsets_of(np.pad(merged, [(0, 0), (0, 2 * bool(room))]).ravel())
        given = (offsets_of(lengths), rng.integers(0, 99, lengths.sum()), merged, firsts)
        size = int(merged[-1]) if broadcast else -1
        yield "reorder_batched_ad_indices", (*given, room or ads, broadcast, size)


def has_gradient(name):
    """In FBGEMM."""
    return "jagged" in name and not name.endswith(("ward", "permute"))


def is_real(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def cotangent(shape):
    return (np.arange(np.prod(shape), dtype="f4") % 7 - 3).reshape(shape)
