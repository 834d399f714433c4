import functools

import numpy as np
import pytest

import dpkernels as dk
from dpkernels.embedding import SGD, RowwiseAdagrad, TableBatchedEmbedding
from dpkernels.embedding.lookup.forward import LONG_BATCH
from tests.embedding.models import host_weights, plain_pass, random_batch
from tests.support import assert_close, assert_equal

SHAPES, MAPPING = [(7, 1), (50, 3), (4, 1028)], [2, 0, 1, 0]


@pytest.mark.parametrize(
    ("optimizer", "pooling"),
    [
        (SGD(0.1), "sum"),
        (RowwiseAdagrad(0.1, weight_decay=0.3, weight_decay_mode=0), "mean"),
        (RowwiseAdagrad(0.1, weight_decay=0.3, weight_decay_mode="l2"), "sum"),
        (RowwiseAdagrad(0.1, weight_decay=0.3, weight_decay_mode=2), "mean"),
    ],
)
def test_steps_follow_the_formulas(device, rng, optimizer, pooling):
    tables = TableBatchedEmbedding(
        SHAPES, feature_table_map=MAPPING, pooling=pooling, optimizer=optimizer
    )
    weights, momenta = host_weights(tables), [np.zeros(rows) for rows, _ in SHAPES]
    for batch, lr in ((3, 0.1), (0, 0.1), (200, 0.02)):
        indices, offsets, factors = random_batch(
            rng, [SHAPES[table][0] for table in MAPPING], [batch] * 4
        )
        grad, tables.optimizer.lr = rng.standard_normal((batch, 1033), "f4"), lr
        out, sums, for_factors = plain_pass(
            weights, MAPPING, indices, offsets, factors, grad, pooling == "mean"
        )
        assert_close(tables(indices, offsets, factors), out)
        assert_close(tables.step(grad, indices, offsets, factors), for_factors)
        for w, m, g in zip(weights, momenta, sums):
            read, mode = g.any(1), getattr(optimizer, "weight_decay_mode", None)
            m += read * np.mean((g + 0.3 * w * (mode == "l2")) ** 2, 1)
            rate = np.full(len(w), lr) if mode is None else lr / (np.sqrt(m) + 1e-8)
            kept = 1 - 0.3 * (rate if mode == "l2" else np.full(len(w), lr * (mode == 2)))
            w[read] = (kept[:, None] * w - rate[:, None] * g)[read]
        for got, wanted in zip([*tables.weights, *tables.optimizer_state], weights + momenta):
            assert_close(got, wanted, 2e-5)


def test_initial_values_follow_the_seed(device):
    first, again, other = (
        host_weights(TableBatchedEmbedding([(2500, 8)] * 2, seed=seed)) for seed in (1, 1, 2)
    )
    assert_equal(first, again)
    assert not np.array_equal(first[0], first[1])
    assert not np.array_equal(first, other)
    assert np.abs(first).max() <= 0.02
    assert np.std(first) == pytest.approx(0.02 / 3**0.5, rel=0.02)


def test_variable_batches_no_pooling_and_half_precision(device):
    tables = TableBatchedEmbedding([(2, 8), (3, 8)], dtype="float16", optimizer=SGD(1))
    tables.weights[0][...], tables.weights[1][...] = (
        dk.asarray([[1], [3]], "f2"),
        dk.asarray([[10], [20], [30]], "f2"),
    )
    batch = ([0, 0, 1, 1, 2, 0, 1], [0, 1, 3, 4, 5, 7])
    assert_equal(tables(*batch, batch_sizes=[[2, 1], [1, 1]])[::8], [1, 4, 30, 3, 30])
    assert_equal(tables(*batch, batch_sizes=[3, 2])[::8], [1, 4, 3, 30, 30])
    assert (
        tables.step(np.repeat(np.arange(5, dtype="f4"), 8), *batch, batch_sizes=[[2, 1], [1, 1]])
        is None
    )
    assert_equal(np.concatenate(host_weights(tables))[:, 0], [0, -1, 6, 16, 28])
    unpooled = TableBatchedEmbedding([(2, 8), (3, 8)], pooling="none")
    first, second = host_weights(unpooled)
    assert_equal(unpooled([1, 1, 2], [0, 2, 3]), [first[1], first[1], second[2]])


def test_a_row_hit_100_000_times_gets_the_same_bits(device, rng):
    indices = rng.permutation(np.r_[np.full(100_000, 3), rng.integers(9, size=1000)])
    weight, grad = np.zeros((9, 8), "f4"), rng.standard_normal((10_100, 8), "f4") + 0.1
    runs = [
        dk.vjp(lambda w: dk.embedding_bag(indices.reshape(-1, 10), w, mode="sum"), weight)[1](grad)[
            0
        ]
        for _ in range(3)
    ]
    assert runs[0].tobytes() == runs[1].tobytes() == runs[2].tobytes()
    assert_close(runs[0][3], (indices == 3).reshape(-1, 10).sum(1) @ grad.astype("f8"))


@pytest.mark.parametrize(
    ("indices", "offsets", "error", "mended"),
    [
        ([1, 5, -1], [0, 2, 3], IndexError, ([1, 0, 0], [0, 2, 3])),
        ([1, 2], [0, 2, 0], ValueError, ([1, 2], [0, 2, 2])),
        ([1, 2, 3], [0, -4, 2], ValueError, ([1, 2, 3], [0, 0, 3])),
    ],
)
def test_bad_index_policies(device, indices, offsets, error, mended):
    strict, warning, silent = (
        TableBatchedEmbedding([(5, 8)], optimizer=RowwiseAdagrad(), bad_indices=policy)
        for policy in ("raise", "warn", "ignore")
    )
    before, grad, given = (
        host_weights(strict),
        np.ones((2, 8), "f4"),
        (dk.asarray(indices), dk.asarray(offsets)),
    )
    with pytest.raises(error):
        strict.step(grad, *given)
    with pytest.raises(ValueError, match="gradient has shape"):
        strict.step(grad[:1], *mended)
    assert_equal(host_weights(strict), before)
    assert_equal(strict.optimizer_state[0], np.zeros(5))
    with pytest.warns(RuntimeWarning, match="repaired"):
        assert_equal(warning(*given), strict(*mended))
    silent.step(grad, *given)
    strict.step(grad, *mended)
    assert_equal(host_weights(silent), host_weights(strict))
    assert_equal(given[0], indices)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(device, rng, mode):
    weight, bags = rng.standard_normal((6, 8), "f4"), [[1, 5, 1], [], [5] * 1000, [0, 5, 2], []]
    indices, offsets = np.concatenate(bags).astype("i4"), np.cumsum([0, *map(len, bags)])
    kept = [[index for index in bag if index != 5] for bag in bags]

    def pooled(w):
        return dk.embedding_bag(indices, w, offsets[:-1], mode=mode, padding_idx=-1)

    out, pullback = dk.vjp(pooled, weight)
    assert_close(out, [getattr(np, mode)(weight[bag], 0) if bag else np.zeros(8) for bag in kept])
    assert_equal(
        dk.embedding_bag(
            indices, weight, offsets, mode=mode, padding_idx=5, include_last_offset=True
        ),
        out,
    )
    (gradient,), first_wins = pullback(np.ones((5, 8), "f4")), weight[0] > weight[2]
    rows = {"sum": [1, 2, 1], "mean": [0.5, 1, 0.5], "max": [first_wins, 1, ~first_wins]}[mode]
    assert_close(gradient, [np.broadcast_to(row, 8).astype(float) for row in (*rows, 0, 0, 0)])
    assert_equal(dk.embedding_bag(indices[:0], weight, [0, 0], mode=mode), np.zeros((2, 8)))
    for bad_index in (6, -1):
        with pytest.raises(IndexError, match=rf"indices\[1\] is {bad_index}"):
            dk.embedding_bag([[0, bad_index]], weight, mode=mode)


def test_embedding_bag_with_sample_weights_in_float64(device, rng):
    weight, factors, indices = (
        rng.standard_normal((6, 8)),
        rng.standard_normal((3, 2)),
        rng.integers(6, size=(3, 2)),
    )
    out, pullback = dk.vjp(
        lambda s: dk.embedding_bag(indices, weight, mode="sum", per_sample_weights=s), factors
    )
    assert_close(out, (weight[indices] * factors[..., None]).sum(1), 1e-14)
    assert_close(pullback(np.ones((3, 8)))[0], weight[indices].sum(2), 1e-14)
    with pytest.raises(ValueError, match="mode='sum'"):
        dk.embedding_bag(indices, weight, per_sample_weights=factors)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_a_long_batch_is_checked_to_its_last_index(device, rng, pooling, compiled):
    tables = dk.embedding.TableBatchedEmbedding([(50, 8), (9, 8)], pooling=pooling)
    look_up = functools.partial(tables, padded=True)
    look_up = dk.jit(look_up) if compiled else look_up
    indices, end = rng.integers(0, 9, LONG_BATCH + 5), LONG_BATCH + 2
    indices[:3], indices[end:], offsets = 49, -1, np.array([0, 1, 3, 4, end])
    assert_close(dk.asnumpy(look_up(indices, offsets))[0, :8], dk.asnumpy(tables.weights[0])[49])
    for at, index in [(0, 50), (3, 9), (end - 1, -1)]:
        with pytest.raises(IndexError, match=rf"indices\[{at}\] is {index}"):
            look_up(np.where(np.arange(len(indices)) == at, index, indices), offsets)
    with pytest.raises(ValueError, match="must not fall"):
        look_up(indices, np.array([0, 1, 2**40, 4, end]))
