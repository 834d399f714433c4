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


def is_real(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def cotangent(shape):
    return (np.arange(np.prod(shape), dtype="f4") % 7 - 3).reshape(shape)
