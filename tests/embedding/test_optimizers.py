import copy

import numpy as np
import pytest

import dpkernels as dk
from dpkernels.embedding import SGD, Adagrad, Adam, TableBatchedEmbedding
from tests.embedding.fbgemm import cases
from tests.embedding.models import host_weights
from tests.support import assert_close, assert_equal

ONE_ROW = ([0], [0, 1])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", [name for name in cases.OPTIMIZERS if name != "clipped"])
def test_training_is_fbgemms(device, name, compiled):
    _, settings, ours = cases.OPTIMIZERS[name]
    tables = TableBatchedEmbedding.from_pretrained(
        cases.first_weights(),
        feature_table_map=cases.MAPPING,
        optimizer=getattr(dk.embedding, ours)(**settings),
    )
    step, found = dk.jit(tables.step) if compiled else tables.step, []
    for grad, indices, *rest in cases.training_batches():
        with pytest.raises(IndexError):
            step(grad, indices + 50, *rest)
        found += [tables(indices, *rest), step(grad, indices, *rest)]
    found += tables.weights + tables.optimizer_state
    for got, wanted in zip(found, cases.fbgemms(name), strict=True):
        assert_close(got, wanted, 5e-5)


def test_adam_decays_the_rows_that_it_reads_and_counts_empty_steps(device):
    tables = TableBatchedEmbedding.from_pretrained(
        [np.ones((2, 1))], optimizer=Adam(0.1, 0.5, 0, 0, 2)
    )
    tables.step(np.zeros((0, 1), "f4"), np.zeros(0, int), [0])
    tables.step(np.full((1, 1), 3, "f4"), *ONE_ROW)
    assert_close(tables.weights[0], [[1 - 0.1 * (0.5 / 0.75 + 2)], [1]])


def test_resizing_keeps_rows_and_state_and_compiled_steps_follow(device, rng):
    def tables_of(rows):
        return TableBatchedEmbedding(list(zip(rows, (3, 8))), optimizer=Adam(0.1))

    tables, wanted, batch = tables_of([4, 9]), tables_of([70, 5]), ([3, 2], [0, 1, 2])
    for old, new in zip(tables.weights, wanted.weights):
        new[: min(len(old), len(new))] = old[: len(new)]
    step, look_up, grad = dk.jit(tables.step), dk.jit(tables), rng.standard_normal((1, 11), "f4")
    for resized in (False, True):
        if resized:
            tables.resize([70, 5])
        for each in (step, wanted.step):
            each(grad, *map(np.array, batch))
        assert_equal(look_up(*map(np.array, batch)), wanted(*batch))
    for ours, theirs in zip(
        tables.weights + tables.optimizer_state, wanted.weights + wanted.optimizer_state
    ):
        assert_equal(ours, dk.asnumpy(theirs))
    with pytest.raises(ValueError, match="each of 2 tables"):
        tables.resize([5])
    with pytest.raises(TypeError, match=r"under dk\.jit"):
        dk.jit(lambda: tables.resize([5, 5]))()


@pytest.mark.parametrize("optimizer", [Adagrad(0.5, eps=0), Adam(0.5, 0, 0, eps=0)])
def test_a_zero_gradient_without_eps_changes_nothing(device, optimizer):
    tables = TableBatchedEmbedding.from_pretrained([np.ones((1, 3))], optimizer=optimizer)
    tables.step(np.array([[0, 2, -2]], "f4"), *ONE_ROW)
    assert_close(tables.weights[0], [[1, 0.5, 1.5]])


@pytest.mark.parametrize("settings", [{"beta1": 1}, {"beta2": -0.1}, {"eps": -1}, {"lr": np.nan}])
def test_bad_settings(settings):
    with pytest.raises(ValueError, match=f"Adam: {next(iter(settings))} must be"):
        Adam(**settings)


def halves(start, **options):
    matrix = np.full((1, 1024), start)
    return TableBatchedEmbedding.from_pretrained([matrix], dtype="float16", **options)


def test_small_steps_add_up_only_with_stochastic_rounding(device):
    runs = [
        halves(1.0, optimizer=SGD(1e-4), stochastic_rounding=stochastic, seed=seed)
        for stochastic, seed in [(False, 0), (None, 0), (True, 0), (True, 1)]
    ]
    batch = [dk.asarray(each) for each in (np.ones((1, 1024), "f4"), *ONE_ROW)]
    for step in (runs[0].step, runs[1].step, dk.jit(runs[2].step), runs[3].step):
        for _ in range(500):
            step(*batch)
    nearest, first, again, other = (host_weights(tables)[0] for tables in runs)
    assert (nearest == 1).all()
    assert first.mean() == pytest.approx(0.95, abs=1e-3)
    assert first.std() == pytest.approx((500 * 1e-4 * (2**-11 - 1e-4)) ** 0.5, rel=0.15)
    assert_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("start", [0.0, 2**-14, -1.0, 1000.0, 65504.0, np.inf])
def test_rounding_goes_to_a_neighbour_without_bias(device, start):
    tables = halves(start, optimizer=SGD(1), stochastic_rounding=True)
    below = float(np.nextafter(np.float16(start), np.float16(-np.inf)))
    gap = min(start - below, 32)
    tables.step(np.zeros((1, 1024), "f4"), *ONE_ROW)
    assert (host_weights(tables)[0] == start).all()
    tables.step(np.full((1, 1024), gap / 4, "f4"), *ONE_ROW)
    (after,) = host_weights(tables)
    assert np.isin(after, [start, below]).all()
    assert np.mean(after == below) == pytest.approx(0.25 * np.isfinite(start), abs=0.05)


def test_stochastic_rounding_needs_float16(device):
    with pytest.raises(ValueError, match="float16"):
        TableBatchedEmbedding([(3, 8)], stochastic_rounding=True)


def test_a_copy_goes_on_alike(device):
    tables = halves(1.0, optimizer=Adam(1e-3), stochastic_rounding=True)
    batch = (np.ones((1, 1024), "f4"), *ONE_ROW)
    tables.step(*batch)
    twin = copy.deepcopy(tables)
    for each in (tables, twin):
        each.step(*batch)
    assert_equal(host_weights(twin), host_weights(tables))


def test_from_pretrained_copies_its_matrices(device, rng):
    first, second = rng.standard_normal((8, 5)).T, dk.asarray(rng.standard_normal((3, 8), "f4"))
    before = dk.asnumpy(second).copy()
    tables = TableBatchedEmbedding.from_pretrained(
        [first, second], pooling="mean", feature_table_map=[1, 0]
    )
    batch = ([0, 2, 4], [0, 2, 3])
    assert_close(tables(*batch), [[*before[::2].mean(0), *first[4]]])
    tables.step(np.ones((1, 16), "f4"), *batch)
    assert_equal(second, before)
    for matrices, error, message in [
        (first, TypeError, "list of matrices"),
        ([first, first[0]], ValueError, r"matrices\[1\] must be"),
        ([first * 1e6], ValueError, "overflows float16"),
        ([], ValueError, "one or more tables"),
    ]:
        with pytest.raises(error, match=message):
            TableBatchedEmbedding.from_pretrained(matrices, dtype="float16")
