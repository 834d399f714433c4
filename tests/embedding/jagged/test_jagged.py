import itertools

import numpy as np
import pytest

import dpkernels as dk
from tests.embedding.jagged.cases import calls, cotangent, has_gradient, is_real, offsets_of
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

        if has_gradient(name):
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


def test_compiled_calls_equal_plain_ones(device):
    for (name, given), (_, twin) in zip(calls(1), calls(1)):
        if name.startswith(("permute_", "dense_to_jagged_f")) or name == "jagged_index_select":
            continue  # their sizes are left to the data
        op, moving = (
            getattr(FBGEMM, name),
            [
                n
                for n, x in enumerate(given)
                if dk.tree_leaves(x) and isinstance(dk.tree_leaves(x)[0], np.ndarray)
            ],
        )
        static = [n for n in range(len(given)) if n not in moving]
        compiled = dk.jit(lambda *x, op=op: op(*x), static_argnums=static)
        hashable = [
            tuple(x) if n in static and isinstance(x, list) else x for n, x in enumerate(given)
        ]
        for ours, plain in zip(present(compiled(*hashable)), present(op(*twin)), strict=True):
            assert_equal(ours, plain)


@pytest.mark.parametrize("dtype", ["i8", "f2", "u1", "c8"])
def test_runs_of_any_length_cross_work_items(device, rng, dtype):
    lengths = rng.choice([0, 1, 15, 16, 17, 9000], 300, p=[0.3, 0.2, 0.16, 0.16, 0.16, 0.02])
    values, chosen = (
        rng.integers(1, 99, (lengths.sum(), 3)).astype(dtype),
        rng.integers(300, size=400),
    )
    rows = np.split(values, np.cumsum(lengths)[:-1])
    wanted = np.concatenate([*(rows[n] for n in chosen), np.zeros((70, 3), dtype)])
    found = FBGEMM.permute_1D_sparse_data(chosen, lengths, values, None, len(wanted))[1]
    assert_equal(found, wanted)
    offsets = offsets_of(lengths), offsets_of(lengths[chosen])
    places = FBGEMM.expand_into_jagged_permute(chosen, *offsets, len(wanted) - 70)
    assert_equal(values[places], wanted[:-70])


def test_preallocated_results_land_in_the_callers_arrays(device):
    def into(*outs):
        batch = (np.array(each, "i8") for each in ([1, 0], [[1], [2]], [5, 6, 7]))
        return FBGEMM.permute_2D_sparse_preallocated_out(*batch, None, 3, *outs)

    for call, place in itertools.product((into, dk.jit(into)), (np.array, dk.asarray)):
        lengths, values = place(np.zeros(3, "i8")), place(np.full(4, 9, "i8"))
        call(lengths, values)
        assert_equal(lengths, [2, 1, 0])
        assert_equal(values, [6, 7, 5, 9])
    with pytest.raises(ValueError, match=r"permuted_indices_out of shape \(2,\) cannot hold"):
        into(lengths := np.zeros(2, "i8"), np.zeros(2, "i8"))
    assert not lengths.any()


HUGE = 2**40


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("invert_permute", ([0, 2, 0],), "entries 0 and 2 are both 0"),
        ("invert_permute", ([0, HUGE, 1],), r"permute\[1\] is"),
        ("invert_permute", ([0, -1, 1],), r"permute\[1\] is -1"),
        ("permute_1D_sparse_data", ([2], [1, 2], [5, 6, 7], None, 3), r"permute\[0\] is 2"),
        ("permute_1D_sparse_data", ([1, 1], [1, 2], [5, 6, 7], None, 3), "add up to 4"),
        ("permute_1D_sparse_data", ([1], [HUGE, -HUGE], [5, 6, 7], None, 3), "negative"),
        (
            "expand_into_jagged_permute",
            ([1, 0], [0, 1, 3], [0, 1, 3], 3),
            "output_offset has 1 at the end of row 0",
        ),
        ("expand_into_jagged_permute", ([1, 0], [0, 1, 3], [0, 2, 3], 9), "output_size is 9"),
        ("expand_into_jagged_permute", ([1, 0], [0, HUGE, 3], [0, 2, 3], 3), "must not fall"),
        ("jagged_index_select_2d_forward", (VALUES, [1], [1, HUGE], [5], 5), "end at"),
        ("jagged_index_select_2d_forward", (VALUES, [1], [1, 6], [4], 5), "output_offsets has 4"),
        ("jagged_index_select_2d_forward", (VALUES, [1], [1, 6], [5], 2), "end at 5"),
        ("populate_bucketized_permute", ([2, 1], [1, 1, 1, 0], [0, HUGE, 0]), "bucket_mapping"),
        ("populate_bucketized_permute", ([2, 1], [1, 0, 1, 1], [0, 1, 0]), "bucketized_lengths"),
        ("populate_bucketized_permute", ([2, 9], [1, 1, 1, 0], [0, 1, 0]), "add up to 11"),
        ("reorder_batched_ad_lengths", ([1, 2, 3, 4], [0, HUGE, 2], 2), "must not fall"),
        ("reorder_batched_ad_lengths", ([1, 2, 3, 4], [1, 1, 2], 2), "start at 0"),
        ("reorder_batched_ad_lengths", ([1, 2, 3], [0, 1, 2], 2), "3 bags"),
        ("reorder_batched_ad_indices", ([0, 1, HUGE], [5, 6], [0, 1, 2], [0, 2], 2), "end at"),
        ("reorder_batched_ad_indices", ([0, 1, 2], [5, 6], [0, 2, 2], [0, 2], 2), "make it 1"),
        ("reorder_batched_ad_indices", ([0, 2], [5, 6], [0, 2, 4], [0, 2], 2, True, 3), "end at 4"),
        ("jagged_2d_to_dense", (VALUES, [0, HUGE], 2), "end at"),
    ],
)
def test_bad_sparse_arguments(device, compiled, name, given, message):
    given = [np.array(x) if isinstance(x, list) else x for x in given]
    static = [n for n, x in enumerate(given) if not isinstance(x, np.ndarray)]
    op = getattr(FBGEMM, name)
    with pytest.raises((ValueError, IndexError), match=f"{name}: .*{message}"):
        (dk.jit(lambda *x: op(*x), static_argnums=static) if compiled else op)(*given)
