"""Jagged rows of random lengths and widths, against Python's lists."""

import numpy as np

import dpkernels as dk
from tests.embedding.jagged.cases import offsets_of
from tests.fuzz.budget import seeds
from tests.support import assert_equal

FBGEMM = dk.ops.fbgemm


@seeds(1)
def test_rows_are_padded_chosen_and_bucketed(device, seed):
    rng = np.random.default_rng(seed)
    for _ in range(15):
        lengths = rng.integers(0, rng.choice([1, 4, 700]), rng.integers(1, 9))
        offsets, most, width = offsets_of(lengths), int(rng.integers(300)), int(rng.integers(40))
        values = rng.standard_normal((offsets[-1], width), "f4")
        rows = np.split(values, offsets[1:-1])
        dense = FBGEMM.jagged_to_padded_dense(values, [offsets], [most], 7.0)
        kept = np.concatenate([np.arange(length) < most for length in lengths])
        assert_equal(dense[np.arange(most) < lengths[:, None]], values[kept])
        assert (dense[np.arange(most) >= lengths[:, None]] == 7).all()
        assert_equal(FBGEMM.dense_to_jagged(dense, [offsets])[0], values * kept[:, None])

        chosen = rng.integers(len(rows), size=5)
        selected = FBGEMM.jagged_index_select(values, lengths, chosen)[0]
        assert_equal(selected, np.concatenate([rows[n] for n in chosen]))

        indices, bags = rng.integers(0, 30, len(values)), np.repeat(range(len(rows)), lengths)
        counts, local, _, _, went = FBGEMM.block_bucketize_sparse_features(
            lengths, indices, False, True, [10], 3
        )
        keys = indices // 10 * len(rows) + bags
        assert_equal(counts, np.bincount(keys, minlength=3 * len(rows)))
        assert_equal(went, np.argsort(np.argsort(keys, kind="stable")))
        assert_equal(local[went], indices % 10)
