"""Convolutions and pools, against loops over their taps."""

import functools
import itertools

import numpy as np
import pytest

import dpkernels as dk
from dpkernels.nn import convolution
from tests.fuzz.budget import seeds
from tests.support import assert_close, assert_equal


def taps(x, size, stride, padding, dilation, fill=0):
    x = np.pad(x, [(0, 0), (0, 0), *zip(padding, padding)], constant_values=fill)
    for tap in itertools.product(*map(range, size)):
        steps = zip(tap, size, stride, dilation, x.shape[2:])
        yield tap, x[(..., *(slice(t * d, n - (k - 1 - t) * d, s) for t, k, s, d, n in steps))]


def by_taps(x, weight, stride, padding, dilation, groups):
    total = 0
    for tap, part in taps(x.astype(float), weight.shape[2:], stride, padding, dilation):
        pairs = zip(np.split(weight[(..., *tap)], groups), np.split(part, groups, 1))
        total += np.concatenate([np.einsum("oc,nc...->no...", *pair) for pair in pairs], 1)
    return total


@seeds(3)
def test_convolutions_and_their_gradients(device, seed, monkeypatch):
    rng, axes = np.random.default_rng(seed), seed % 3 + 1
    monkeypatch.setitem(convolution._MOST_BYTES, device.tuning, 4000)
    for _ in range(5):
        size, stride, dilation, padding = rng.integers(
            [[1], [1], [1], [0]], [[4], [4], [3], [3]], (4, axes)
        )
        groups, channels, filters = rng.integers(1, 4, 3)
        space = dilation * (size - 1) + rng.integers(1, 7, axes)
        x = rng.standard_normal((rng.choice([0, 1, 5]), groups * channels, *space), "f4")
        weight = rng.standard_normal((groups * filters, channels, *size), "f4")
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        out, pull_back = dk.vjp(functools.partial(dk.nn.conv, **options), x, weight)
        assert_close(out, by_taps(x, weight, **options))
        pull = rng.standard_normal(out.shape, "f4")
        d_x, d_weight = pull_back(pull)
        other_x, other_weight = np.cos(x), np.cos(weight)
        for found, wanted in [
            (d_x * other_x, by_taps(other_x, weight, **options)),
            (d_weight * other_weight, by_taps(x, other_weight, **options)),
        ]:
            assert found.sum() == pytest.approx((pull * wanted).sum(), abs=1e-5 * abs(found).sum())


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_a_compiled_layer_with_a_bias_and_same_padding(device, rng, dtype):
    x, weight, bias = (
        rng.standard_normal(x).astype(dtype) for x in ((3, 4, 9, 8), (5, 4, 3, 2), 5)
    )
    padded = np.pad(x, [(0, 0), (0, 0), (2, 2), (0, 1)])
    wanted = by_taps(padded, weight, (1, 1), (0, 0), (2, 1), 1) + bias[:, None, None]
    found = dk.jit(lambda *x: dk.nn.conv(*x, padding="same", dilation=(2, 1)))(x, weight, bias)
    assert found.dtype == dtype
    assert_close(found, wanted, 10 * np.finfo(dtype).eps)


@seeds(3)
def test_pools(device, seed):
    rng, axes = np.random.default_rng(seed), seed % 3 + 1
    for _ in range(4):
        size, stride = rng.integers(1, 4, (2, axes))
        padding = rng.integers(size // 2 + 1)
        x = rng.standard_normal((2, 3, *size + rng.integers(6, size=axes)), "f4")
        for pool, combine, fill in [
            (dk.nn.max_pool, np.max, -np.inf),
            (dk.nn.avg_pool, np.mean, 0),
        ]:
            out, pull_back = dk.vjp(
                functools.partial(pool, size=size, stride=stride, padding=padding), x
            )
            parts = [part for _, part in taps(x, size, stride, padding, [1] * axes, fill)]
            assert_close(out, combine(parts, 0))
            assert_close((pull_back(out)[0] * x).sum(), (out**2).sum())  # both are homogeneous


def test_the_first_of_equals_gets_the_gradient_and_nan_wins(device):
    x = np.array([[[[1, 1, 0, np.nan], [1, 1, 7, 2]]]], "f4")
    out, pull_back = dk.vjp(lambda x: dk.nn.max_pool(x, 2), x)
    assert_equal(out, [[[[1, np.nan]]]])
    assert_equal(pull_back(np.ones_like(out))[0], [[[[1, 0, 0, 1], [0, 0, 0, 0]]]])
    assert_equal(dk.nn.max_pool(np.array([[[-5, -7, -3]]], "i1"), 2, padding=1), [[[-5, -3]]])


def test_bad_arguments_are_named():
    x, weight, conv = np.zeros((1, 4, 5, 5), "f4"), np.zeros((6, 2, 3, 3), "f4"), dk.nn.conv
    for call, error, message in [
        (lambda: conv(x[0, 0], weight), ValueError, r"\(batch, channels\)"),
        (lambda: conv(x, weight[0]), ValueError, "2 positive sizes"),
        (lambda: conv(x, weight), ValueError, "each filter needs 4 channels"),
        (lambda: conv(x, weight, groups=4), ValueError, "groups must divide"),
        (
            lambda: conv(x, weight, x[0, 0, 0], groups=2),
            ValueError,
            r"bias must have the shape \(6,\)",
        ),
        (
            lambda: conv(x, weight, stride=0, groups=2),
            ValueError,
            "stride must be an integer from 1",
        ),
        (lambda: conv(x, weight, padding=(1, 1, 1), groups=2), ValueError, "or 2 of them"),
        (lambda: conv(x, weight, padding=0.5, groups=2), TypeError, "padding must hold integers"),
        (lambda: conv(x, weight, None, 2, "same", groups=2), ValueError, "a stride of 1"),
        (lambda: conv(x, weight, dilation=3, groups=2), ValueError, r"spans \(7, 7\) does not fit"),
        (lambda: dk.nn.max_pool(x, 2, padding=2), ValueError, "at most half"),
        (lambda: dk.nn.avg_pool(x, 6), ValueError, "does not fit"),
    ]:
        with pytest.raises(error, match=message):
            call()
