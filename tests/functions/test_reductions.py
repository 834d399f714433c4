import numpy as np
import pytest

import dpkernels as dk
from tests.samples import random_view
from tests.support import assert_close, assert_equal


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
def test_any_axes_of_any_view(device, rng, name):
    for _ in range(40):
        shape = rng.choice([1, 3, 7, 70], rng.integers(0, 4)).tolist()
        host, placed = random_view(rng, shape)
        axis = (
            None
            if rng.random() < 0.2
            else tuple(n - len(shape) * (n % 2) for n in range(len(shape)) if rng.random() < 0.5)
        )
        keepdims = bool(rng.integers(2))
        assert_close(
            getattr(dk, name)(placed, axis, keepdims),
            getattr(np, name)(host, axis, keepdims=keepdims),
        )


def test_twenty_million_tenths(device):
    x = dk.add(dk.zeros(20_000_000), 0.1)
    assert abs(dk.asnumpy(dk.sum(x)) / 2e6 - 1) < 1e-6
    assert_close(dk.sum(dk.reshape(x, (-1, 40)), 0), np.full(40, 5e4), 1e-6)


def test_types(device):
    assert dk.sum(np.ones(40_000, "f2")) == 40_000
    assert dk.mean(np.full(40_000, 100, "f2")) == 100
    assert dk.sum(np.full(300, 200, "u1")) == 60_000
    assert dk.sum(np.ones(5, bool)).dtype == np.int64
    assert dk.max(np.array([-5, -3], "i1")) == -3
    assert dk.min(np.ones(70, bool))


def test_empty_axes_and_nan(device):
    empty = np.zeros((0, 3), "f4")
    assert_equal(dk.sum(empty, 0), [0, 0, 0])
    assert dk.sum(empty) == 0
    assert dk.max(empty, 1).shape == (0,)
    assert_equal(dk.logsumexp(empty, 0), [-np.inf] * 3)
    for call in (lambda: dk.max(empty, 0), lambda: dk.sum(empty, 2), lambda: dk.sum(empty, (0, 0))):
        with pytest.raises(ValueError, match="axis"):
            call()
    for place in (0, 777, 39_999):
        x = np.zeros(40_000, "f4")
        x[place] = np.nan
        assert np.isnan([dk.max(x), dk.min(x), dk.max(x.reshape(-1, 2), 0)[place % 2]]).all()


def test_ties_share_the_gradient(device):
    assert_equal(dk.grad(dk.max)(np.array([3, 1, 3], "f4")), [0.5, 0, 0.5])


def test_softmax_of_extreme_values(device):
    x = np.array([1000, 1000, -np.inf], "f4")
    assert_equal(dk.softmax(x), [0.5, 0.5, 0])
    assert_close(dk.log_softmax(x), [-np.log(2), -np.log(2), -np.inf])
    assert_close(dk.logsumexp(x), 1000 + np.log(2))
    assert dk.logsumexp(x[2:]) == -np.inf
    assert np.isnan(dk.softmax(np.array([1, np.nan], "f4"))).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [("f2", 2e-3), ("f4", 1e-5), ("f8", 1e-12)])
def test_normalisation_at_many_lengths_far_from_zero(device, rng, dtype, tolerance):
    for length in (1, 5, 33, 1000, 20_001):
        x, weight = (
            (500 + rng.standard_normal((3, length))).astype(dtype),
            rng.standard_normal(length).astype(dtype),
        )
        wide = x.astype("f8")
        centred, powers = (
            wide - wide.mean(1, keepdims=True),
            np.exp(wide - wide.max(1, keepdims=True)),
        )
        assert dk.softmax(x).dtype == dtype
        assert_close(dk.softmax(x), powers / powers.sum(1, keepdims=True), tolerance)
        assert_close(
            dk.layer_norm(x, weight, weight),
            centred / np.sqrt(wide.var(1, keepdims=True) + 1e-5) * weight + weight,
            tolerance,
        )
        assert_close(
            dk.rms_norm(x), wide / np.sqrt(np.mean(wide**2, 1, keepdims=True) + 1e-5), tolerance
        )


def test_segment_sum_and_take(device, rng):
    for count, segments, width in [(0, 3, 2), (1000, 7, 1), (50_000, 70_000, 3), (40_000, 2, 70)]:
        x, ids = rng.standard_normal((count, width), "f4"), rng.integers(segments, size=count)
        wanted = np.zeros((segments, width))
        np.add.at(wanted, ids, x)
        assert_close(dk.segment_sum(x, ids, segments), wanted)
        assert_equal(dk.take(wanted.astype("f4"), ids - segments, 0), wanted.astype("f4")[ids])


@pytest.mark.parametrize("bad", [3, -1, 2**40])
def test_bad_index_of_a_segment(device, bad):
    with pytest.raises(IndexError, match=rf"segment_ids\[1\] is {bad}"):
        dk.segment_sum(np.ones(2, "f4"), np.array([0, bad]), 3)


def test_matmul_in_every_memory_order(device, rng):
    for shapes in [
        ((4, 3), (3, 5)),
        ((4, 1), (1, 5)),
        ((1, 3), (3, 1)),
        ((4, 0), (0, 5)),
        ((2, 4, 3), (2, 3, 5)),
        ((3,), (3,)),
    ]:
        a, b = (rng.standard_normal(shape, "f4") for shape in shapes)
        for left in (dk.asarray(a), dk.transpose(dk.asarray(a.T))):
            for right in (dk.asarray(b), dk.transpose(dk.asarray(b.T))):
                assert_close(dk.matmul(left, right), a @ b)
