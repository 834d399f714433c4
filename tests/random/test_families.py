import numpy as np
import pytest

import dpkernels as dk
from tests.support import assert_equal

stats = pytest.importorskip("scipy.stats")
COUNT = 40_000


def assert_counts(found, chances):
    """Rare values are counted together."""
    counts, wanted = np.bincount(dk.asnumpy(found).ravel(), minlength=len(chances)), COUNT * chances
    assert not counts[wanted == 0].any()
    often = wanted > 20
    pooled = [
        np.append(x[often], x[~often].sum() + 1e-9) for x in (counts, wanted * COUNT / wanted.sum())
    ]
    assert stats.chisquare(*pooled).pvalue > 1e-3


@pytest.mark.parametrize("a", [0.2, 1, 3.5, 1e5])
def test_gamma_and_beta(device, a):
    key = dk.random.key(1)
    assert stats.kstest(dk.asnumpy(dk.random.gamma(key, a, COUNT)), "gamma", (a,)).pvalue > 1e-3
    found = dk.asnumpy(dk.random.beta(key, 2 * a, a + 1, COUNT))
    assert stats.kstest(found, "beta", (2 * a, a + 1)).pvalue > 1e-3
    assert np.isfinite(dk.asnumpy(dk.random.beta(key, 1e-3, 1e-3, 100))).all()


@pytest.mark.parametrize("rate", [0.3, 9.9, 10, 47.5, 3e5])
def test_poisson(device, rate):
    chances = stats.poisson.pmf(np.arange(int(2 * rate) + 60), rate)
    assert_counts(dk.random.poisson(dk.random.key(2), rate, COUNT), chances)
    assert_equal(dk.random.poisson(dk.random.key(2), np.zeros(3)), 0)


def test_choice(device):
    key, p = dk.random.key(3), np.array([0, 0.5, 0, 0.2, 0.3, 0], "f4")
    assert_counts(dk.random.choice(key, 6, COUNT, p=p), p.astype("f8"))
    assert_counts(dk.random.choice(key, 4, (COUNT,)), np.full(4, 0.25))
    draw = dk.jit(dk.vmap(lambda key: dk.random.choice(key, 6, 3, False, p)))
    found = dk.asnumpy(draw(dk.random.split(key, COUNT)))
    assert_counts(found[:, 0], p.astype("f8"))
    assert (np.sort(found) == [1, 3, 4]).all()
    rows = dk.asnumpy(dk.random.choice(key, np.arange(10).reshape(2, 5), 5, False, axis=1))
    assert_equal(np.sort(rows), np.arange(10).reshape(2, 5))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda key: dk.random.gamma(key, np.array([1, np.nan])), "positive and finite"),
        (lambda key: dk.random.beta(key, 1, 0), "positive and finite"),
        (lambda key: dk.random.poisson(key, -1), "lam must"),
        (lambda key: dk.random.choice(key, 3, 4, False), "cannot draw"),
        (lambda key: dk.random.choice(key, 2, 2, False, np.array([1.0, 0])), "too few"),
        (lambda key: dk.random.choice(key, 2, p=np.array([2.0, -1])), "not negative"),
    ],
)
def test_refusals(call, words):
    for function in (call, dk.jit(call)):
        with pytest.raises(ValueError, match=words):
            function(dk.random.key(0))


def test_numpys_generator_gives_numpys_numbers_and_is_not_traced():
    ours, theirs = dk.random.default_rng(5), np.random.default_rng(5)
    assert_equal(ours.integers(9, size=(2, 3)), theirs.integers(9, size=(2, 3)))
    ours.shuffle(x := dk.arange(9))
    assert_equal(x, theirs.permutation(9))
    with pytest.raises(TypeError, match="not at later calls"):
        dk.jit(lambda x: x + ours.random(9))(x)
    with pytest.raises(TypeError, match="default_rng"):
        dk.random.normal(0, 1, 5)
