"""Calls of FBGEMM's operators for both sides, at a DLRM's sizes: 26 features, 20 ids a bag."""

import numpy as np

from benchmarks import workloads

FEATURES, ROWS, RANKS, WIDTH = 26, 100_000, 8, 128
TRAINING = "split_embedding_codegen_lookup_rowwise_adagrad_function_pt2"
SERVING = "int_nbit_split_embedding_codegen_lookup_function"
# Which of its results is compared, where that is not the first.
OPERATORS = {
    "permute_1D_sparse_data": 1,
    "permute_2D_sparse_preallocated_out": 1,
    "invert_permute": 0,
    "expand_into_jagged_permute": 0,
    "block_bucketize_sparse_features_inference": 1,
    "populate_bucketized_permute": 0,
    "bounds_check_indices": 0,
    "reorder_batched_ad_lengths": 0,
    "reorder_batched_ad_indices": 0,
    "jagged_2d_to_dense": 0,
    "jagged_index_select_2d_forward": 0,
    "dense_to_jagged_forward": 0,
    "jagged_to_padded_dense_forward": 0,
    "jagged_to_padded_dense_backward": 0,
}


def _offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(lengths.dtype)


def arguments(name: str, batch: int) -> tuple:
    rng = np.random.default_rng(8)
    lengths = rng.integers(41, size=FEATURES * batch, dtype=np.int32)
    offsets, count = _offsets(lengths), int(lengths.sum())
    ids, order = rng.integers(ROWS, size=count), rng.permutation(len(lengths)).astype(np.int32)
    ranks = (ids * RANKS // ROWS).astype(np.int32)
    slots = ranks * len(lengths) + np.repeat(np.arange(len(lengths)), lengths)
    counts = np.bincount(slots, minlength=RANKS * len(lengths)).astype(np.int32)
    requests = np.arange(9, dtype=np.int32) * (batch // 8)
    merged = _offsets(lengths.reshape(8, FEATURES, -1).transpose(1, 0, 2).ravel())
    features, outs = rng.permutation(FEATURES).astype(np.int32), lengths.reshape(FEATURES, batch)
    history = offsets[: batch + 1].astype(np.int64)
    values = rng.standard_normal((history[-1], WIDTH), np.float32)
    dense, users = rng.standard_normal((batch, 40, WIDTH), np.float32), rng.permutation(batch)
    ends = history[1:], np.cumsum(lengths[users], dtype=np.int64)
    blocks = np.full(FEATURES, ROWS // RANKS)
    listed = [
        (order, lengths, ids, None, count),
        (features, outs, ids, None, count, np.empty_like(outs), np.empty_like(ids)),
        (order,),
        (order, offsets, _offsets(lengths[order]), count),
        (lengths, ids, False, True, blocks, RANKS, None, None, -1, None, True),
        (lengths, counts, ranks),
        (np.full(FEATURES, ROWS), ids, offsets.astype(np.int64), 1, np.zeros(1, np.int64)),
        (lengths, requests, batch),
        (offsets, ids, merged, requests, batch),
        (values, history, 40),
        (values, users, *ends, len(values)),
        (dense, [history], len(values)),
        (values, [history], [40]),
        (dense, [history], len(values)),
    ]
    return dict(zip(OPERATORS, listed, strict=True))[name]


def serving_rows(rows: int, width: int, bits: int) -> np.ndarray:
    rng = np.random.default_rng(9)
    scales = rng.uniform(0.01, 0.1, (rows, 2)).astype(np.float16).view(np.uint8)
    return np.hstack([scales, rng.integers(256, size=(rows, width * bits // 8), dtype=np.uint8)])


def hashed_bags(count: int, rows: int, batch: int, skewed: bool) -> tuple[np.ndarray, np.ndarray]:
    if skewed:
        return workloads.zipf_bags(count, rows, batch)
    return workloads.uniform_bags(rows, count * batch, 20)
