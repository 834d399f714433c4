"""Sorts and selections on ties, NaNs and each type's ends, at lengths around the kernels' steps."""

import numpy as np
import pytest

import dpkernels as dk
from tests.fuzz.budget import seeds
from tests.support import assert_equal

DTYPES = ["f4", "f8", "f2", "i8", "u8", "i1", "u4", "?"]


def awkward(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    floats = dtype.kind == "f"
    limits = (np.finfo if floats else np.iinfo)(dtype)
    special = [limits.min, limits.max, 0, 1] + [-0.0, np.nan, -np.nan, np.inf, -np.inf] * floats
    values = (rng.standard_normal(shape) * 40).astype("i8").astype(dtype)
    rare = rng.random(shape) < rng.choice([0, 3 / shape[-1], 0.5])
    return np.where(rare, rng.choice(np.array(special, dtype), shape), values)


def falling_order(x):
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], -1, "stable")[..., ::-1]


@seeds(len(DTYPES))
def test_against_numpy(device, seed):
    rng, dtype = np.random.default_rng(seed), DTYPES[seed % len(DTYPES)]
    for length in (1, 2, 33, int(rng.integers(34, 3000)), int(rng.integers(30_000, 70_000))):
        x = awkward(rng, (3, length), dtype)
        assert_equal(dk.argsort(x), np.argsort(x, -1, "stable"))
        assert_equal(dk.argsort(x, descending=True), falling_order(x))
        assert_equal(dk.argmax(x, 1), np.argmax(x, 1))
        assert_equal(dk.argmin(x), np.argmin(x))
        for k in {0, 1, min(length, 100), int(rng.integers(min(length, 1500) + 1))}:
            values, places = dk.top_k(x, k)
            assert_equal(places, falling_order(x)[:, :k])
            assert_equal(values, np.take_along_axis(x, places, -1))
        row = np.sort(x[0])
        assert_equal(dk.searchsorted(row, x[1:], "right"), np.searchsorted(row, x[1:], "right"))


def test_top_k_of_ordered_and_constant_rows(device):
    rising = np.arange(50_000, dtype="f4")
    x = np.stack([rising, -rising, 0 * rising, rising % 224, np.full(50_000, -np.inf, "f4")])
    assert_equal(dk.top_k(x.T, 300, axis=0)[1].T, falling_order(x)[:, :300])


@pytest.mark.parametrize("dtype", ["f4", "i1", "u4"])
def test_top_k_of_long_rows_with_ties_and_ragged_ends(device, dtype):
    rng = np.random.default_rng(3)
    for length, k in [(256, 1), (767, 3), (4099, 2), (20_001, 17), (30_000, 1)]:
        x = rng.integers(0, 120, (4, length)).astype(dtype)
        x[0], x[1, -1], x[2, : length // 2] = 0, 127, 0
        assert_equal(dk.top_k(x, k)[1], np.argsort(-x.astype(float), -1, "stable")[:, :k])


def test_numbers_that_the_arrays_type_cannot_hold():
    x = np.array([1, 44, 100], "i1")
    assert dk.searchsorted(x, 300) == 3 and dk.searchsorted(x, 44.5) == 2
    assert not dk.isin(x, 300).any()


def test_empty_arrays_and_refusals():
    nothing = np.zeros((2, 0), "f4")
    assert dk.sort(nothing).shape == (2, 0) and dk.argmax(nothing, 0).shape == (0,)
    assert [each.size for each in dk.unique_all(nothing)] == [0] * 4
    for error, message, call in [
        (ValueError, "empty axis", lambda: dk.argmax(nothing, 1)),
        (ValueError, "k must be", lambda: dk.top_k(np.ones(3), 4)),
        (TypeError, "no order", lambda: dk.sort(np.ones(3, "c8"))),
        (ValueError, "side", lambda: dk.searchsorted(np.ones(3), 1, "middle")),
        (ValueError, "negative", lambda: dk.repeat(np.ones(2), np.array([1, -1]))),
        (TypeError, "jit", lambda: dk.jit(dk.nonzero)(dk.ones(3))),
        (TypeError, "vmap", lambda: dk.vmap(dk.unique_values)(dk.ones((2, 3)))),
    ]:
        with pytest.raises(error, match=message):
            call()
