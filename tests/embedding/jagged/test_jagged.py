import itertools

import numpy as np
import pytest

import dpkernels as dk
from tests.embedding.jagged.cases import calls, cotangent, is_real
from tests.support import DATA, assert_equal

FBGEMM = dk.ops.fbgemm
VALUES, OFFSETS = np.arange(12, dtype="f4").reshape(6, 2), np.array([0, 1, 1, 6])


def present(results):
    return [each for each in dk.tree_leaves(results) if each is not None]


@pytest.mark.parametrize("seed", range(6))
def test_results_and_gradients_are_fbgemms(device, seed):
    stored = np.load(DATA / "jagged.npz")
    for number, (name, given) in enumerate(calls(seed)):
        op, places = getattr(FBGEMM, name), [n for n, x in enumerate(given) if is_real(x)]
        results = present(op(*given))

        def first(*reals, op=op, given=given, places=places):
            moved = dict(zip(places, reals))
            return present(op(*(moved.get(n, x) for n, x in enumerate(given))))[0]

        if "jagged" in name:
            results += dk.vjp(first, *(given[n] for n in places))[1](cotangent(results[0].shape))
        wanted = [stored[key] for key in stored if key.startswith(f"{seed}.{number}.")]
        for ours, theirs in zip(results, wanted, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
            assert_equal(ours, theirs)


def test_one_trace_serves_other_offsets(device):
    @dk.jit
    def there_and_back(values, offsets):
        dense = FBGEMM.jagged_to_padded_dense(values, [offsets], [3], -1.0)
        return dense, FBGEMM.dense_to_jagged(dense, [offsets], 6)[0]

    dense, back = there_and_back(VALUES, OFFSETS)
    assert_equal(dense[..., 0], [[0, -1, -1], [-1, -1, -1], [2, 4, 6]])
    assert_equal(back[:, 0], [0, 2, 4, 6, 0, 0])
    assert_equal(there_and_back(VALUES, np.array([0, 2, 4, 5]))[1][:, 0], [0, 2, 4, 6, 8, 0])
    with pytest.raises(ValueError, match="must not fall"):
        there_and_back(VALUES, np.array([0, 2**40, 4, 5]))
    with pytest.raises(TypeError, match="pass total_L"):
        dk.jit(lambda x, offsets: FBGEMM.dense_to_jagged(x, [offsets]))(dense, OFFSETS)


def test_selecting_and_bucketing_under_jit(device):
    def shuffled(values, lengths, chosen, indices):
        return (
            FBGEMM.jagged_index_select(values, lengths, chosen, 6),
            FBGEMM.permute_2D_sparse_data(chosen, lengths[:, None], indices, values[:, 0], 6),
            FBGEMM.block_bucketize_sparse_features(lengths, indices, True, True, [4], 2),
            FBGEMM.offsets_range(FBGEMM.asynchronous_exclusive_cumsum(lengths), 6),
        )

    compiled, indices = dk.jit(shuffled), np.array([7, 1, 4, 0, 3, 5])
    for lengths, chosen in [([1, 0, 5], [2, 0]), ([3, 2, 1], [0, 0])]:
        given = (VALUES, np.array(lengths), np.array(chosen), indices)
        for ours, eager in zip(present(compiled(*given)), present(shuffled(*given)), strict=True):
            assert_equal(ours, eager)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 4, 2, 6], "must not fall, but entry 2 is 2 after 4"),
        ([0, 1, 1, 2**31 - 1], "end at 2147483647"),
        ([-5, 1, 1, 6], "must not be negative"),
    ],
)
def test_bad_offsets(device, offsets, message):
    dense = np.ones((3, 4, 2), "f4")
    for bad, (name, before, after) in itertools.product(
        (np.array(offsets, "i4"), np.array(offsets)),
        [
            ("jagged_to_padded_dense", VALUES, [4]),
            ("dense_to_jagged", dense, 6),
            ("jagged_dense_elementwise_add_jagged_output", VALUES, dense),
        ],
    ):
        with pytest.raises(ValueError, match=f"{name}: .*{message}"):
            getattr(FBGEMM, name)(before, [bad], after)
    with pytest.raises(ValueError, match=message):
        FBGEMM.offsets_range(np.array(offsets), 6)


@pytest.mark.parametrize(("lengths", "message"), [([3, -1, 4], "negative"), ([3, 9, 4], "to 16")])
def test_bad_lengths(device, lengths, message):
    lengths, chosen = np.array(lengths), np.array([0])
    with pytest.raises(ValueError, match=message):
        FBGEMM.jagged_index_select(VALUES, lengths, chosen)
    with pytest.raises(ValueError, match=message):
        FBGEMM.permute_2D_sparse_data(chosen, lengths[None], VALUES)
    with pytest.raises(ValueError, match=message):
        FBGEMM.block_bucketize_sparse_features(lengths, np.arange(6), False, False, [3], 2)


def test_a_chosen_row_must_exist(device):
    with pytest.raises(IndexError, match=r"indices\[1\] is 3"):
        FBGEMM.jagged_index_select(VALUES, np.diff(OFFSETS), np.array([0, 3]))


def test_empty_batches(device):
    none = np.zeros(0, "i4")
    values, lengths = FBGEMM.jagged_index_select(VALUES[:0], none, none)
    assert (values.shape, lengths.shape) == ((0, 2), (0,))
    results = FBGEMM.block_bucketize_sparse_features(none, none, True, True, [3], 2)
    assert [each.shape for each in present(results)] == [(0,)] * 4
