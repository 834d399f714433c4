import hashlib
import types

import numpy as np
import pytest
from scipy import stats

import dpkernels as dk
from dpkernels import random
from dpkernels.random import philox
from tests.support import assert_close, assert_equal

# Random123's known answers for Philox4x32-10: the counter, the key, the result.
KNOWN = [
    ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "243f6a88 85a308d3 13198a2e 03707344",
        "a4093822 299f31d0",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]


def one_block(item, counter, key, out):
    out[0], out[1], out[2], out[3] = philox.philox(
        counter[0], counter[1], counter[2], counter[3], key[0], key[1]
    )


@pytest.mark.parametrize("texts", KNOWN)
def test_known_answers(texts):
    counter, key, wanted = (np.array([int(x, 16) for x in text.split()], "u4") for text in texts)
    # Only the library's own kernels may call its helpers, so this one poses as such.
    scope = {"__name__": philox.__name__, "philox": philox}
    kernel = dk.kernel(types.FunctionType(one_block.__code__, scope))
    dk.launch(kernel, 1, dk.asarray(counter), dk.asarray(key), out := dk.empty(4, "u4"))
    assert_equal(out, wanted)
    assert_equal(philox.on_host(counter[None], key)[0], wanted)


def test_a_keys_bits_are_the_generators(device):
    counters = np.array([(n, 0, 0, 0) for n in range(1300)])
    wanted = philox.on_host(counters, np.array([7, 3])).ravel()
    for count in (0, 1, 6, 4099):
        assert_equal(random.bits(random.key(3 << 32 | 7), count), wanted[:count])


@pytest.mark.parametrize(
    ("draw", "dtype", "digest"),
    [
        (random.uniform, "f2", "8e2add5b2204"),
        (random.uniform, "f4", "aa1e8d17a93f"),
        (random.uniform, "f8", "448a3307f683"),
        (random.normal, "f4", "c44fbf483298"),
        (random.normal, "f8", "ea0f3551a1d9"),
    ],
)
def test_every_device_draws_the_same_bits_of_the_right_law(device, draw, dtype, digest):
    found = dk.asnumpy(draw(random.key(1), (7, 14_283), dtype))
    law = "uniform" if draw is random.uniform else "norm"
    assert found.dtype == dtype and stats.kstest(found.ravel().astype("f8"), law).pvalue > 0.01
    assert hashlib.sha256(found.tobytes()).hexdigest()[:12] == digest


def test_derived_keys_are_distinct_and_their_numbers_unrelated():
    key = random.key(0)
    folded = [random.fold_in(key, n) for n in (0, 1, 2, -1, 2**32)]
    keys = dk.stack([key, random.key(1), *folded, *dk.unstack(random.split(key, 5))])
    drawn = dk.asnumpy(dk.vmap(lambda key: random.normal(key, 10_000))(keys))
    assert np.abs(np.corrcoef(drawn) - np.eye(len(keys))).max() < 0.05
    assert_equal(random.normal(keys[3], 10_000), drawn[3])


def test_jit_freezes_neither_a_key_nor_a_seed():
    def noisy(key, step, seed):
        return dk.add(random.normal(random.fold_in(key, step), 5), random.uniform(random.key(seed)))

    compiled = dk.jit(noisy)
    for given in [(random.key(0), 0, 0), (random.key(1), 0, 0), (random.key(1), 5, 9)]:
        assert_equal(compiled(*given), dk.asnumpy(noisy(*given)))


def shares(values, count):
    return np.bincount(dk.asnumpy(values).ravel(), minlength=count) / values.size


def test_discrete_laws():
    key, weights = random.key(2), np.array([0.5, 0, 0.2, 0.3], "f4")
    assert_close(shares(random.bernoulli(key, 0.2, 40_000), 2), [0.8, 0.2], 0.01)
    assert_close(shares(dk.add(random.randint(key, 40_000, -2, 3), 2), 5), [0.2] * 5, 0.03)
    with np.errstate(divide="ignore"):
        assert_close(
            shares(random.categorical(key, np.log(weights), shape=40_000), 4), weights, 0.02
        )
    assert_equal(random.randint(key, 3, np.array([4, -7, 9]), np.array([5, -6, 0])), [4, -7, 9])
    assert_equal(random.bernoulli(key, np.array([0.0, 1.0])), [False, True])
    orders = dk.asnumpy(dk.vmap(lambda k: random.permutation(k, 3))(random.split(key, 6000)))
    assert_close(np.unique(orders, axis=0, return_counts=True)[1], [1000] * 6, 0.1)
    rows = dk.asnumpy(random.permutation(key, np.arange(40).reshape(20, 2)))
    assert sorted(rows.tolist()) == np.arange(40).reshape(20, 2).tolist() != rows.tolist()


def test_uniform_never_reaches_its_upper_bound():
    found = dk.asnumpy(random.uniform(random.key(0), 5000, np.float16, 1, 1.01))
    assert found.min() == 1 and found.max() < np.float16(1.01)


def test_refusals():
    key = random.key(0)
    for error, message, call in [
        (TypeError, "use dk.vmap", lambda: random.normal(random.split(key))),
        (TypeError, "expected one key", lambda: random.normal(0, 3)),
        (TypeError, "float type", lambda: random.normal(key, 3, int)),
        (TypeError, "integer", lambda: random.key(0.5)),
        (OverflowError, "64 bits", lambda: random.key(2**64)),
        (ValueError, "no range", lambda: random.randint(key, 3, 2, 2)),
        (ValueError, "no range", lambda: random.randint(key, 3, 0, 300, np.int8)),
        (ValueError, "from 0 to 1", lambda: random.bernoulli(key, 1.5)),
        (ValueError, "do not fit", lambda: random.uniform(key, 3, minval=np.zeros((2, 3)))),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_integers_are_even_over_most_of_their_type():
    key, low = dk.random.key(0), -(2**63)
    for bounds in [(low, 2**62), (dk.asarray(low), dk.asarray(2**62))]:
        drawn = dk.asnumpy(dk.random.randint(key, 60_000, *bounds))
        shares = np.histogram(drawn, 6, (low, 2**62))[0] / 60_000
        np.testing.assert_allclose(shares, 1 / 6, atol=0.006)
    words = dk.asnumpy(dk.random.bits(key, 99, "u8"))
    assert_equal(dk.random.randint(key, 99, 0, 2**40 + 1), words % np.uint64(2**40 + 1))
    high = dk.asarray(np.array(2**64 - 1, "u8"))
    assert dk.asnumpy(dk.random.randint(key, 99, 5, high, "u8")).max() > 2**63


def test_rare_events_are_as_rare_as_asked():
    """Where the first 24 bits tie with p, the further ones decide."""
    key = dk.random.key(1)
    first = dk.asnumpy(dk.random.uniform(key, 40_000)).astype("f8")
    for share in (0, 1 / 60, 0.5):
        drawn = dk.random.bernoulli(key, dk.asarray(first + share * 2.0**-24))
        assert dk.asnumpy(drawn).mean() == pytest.approx(share, rel=0.15)
    assert_equal(dk.random.bernoulli(key, 0.3, 40_000), first < 0.3)
    for share, wanted in [(1e-9, False), (1 - 1e-9, True)]:
        assert bool(dk.random.bernoulli(key, float(first[0] + share * 2.0**-24))) == wanted


def test_logits_far_from_zero_draw_as_those_near_it():
    draw = lambda logit: dk.random.categorical(dk.random.key(2), dk.full(4, logit, "f4"), shape=999)  # noqa: E731
    assert_equal(draw(-3e7), dk.asnumpy(draw(0)))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_uniform_spans_most_of_a_type(dtype):
    edge = float(np.finfo(dtype).max) * 0.9
    drawn = dk.asnumpy(dk.random.uniform(dk.random.key(3), 9999, dtype, -edge, edge))
    shares = np.histogram(drawn.astype("f8") / edge, 4, (-1, 1))[0] / 9999
    np.testing.assert_allclose(shares, 0.25, atol=0.02)
