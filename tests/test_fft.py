import itertools

import numpy as np
import pytest

import dpkernels as dk
from tests.support import assert_close, assert_equal

ALONG_ONE = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
ALONG_MANY = ["fftn", "ifftn", "rfftn", "irfftn"]
NORMS = [None, "backward", "ortho", "forward"]


@pytest.fixture(params=["direct", "through the array library"])
def route(request, monkeypatch):
    if request.param != "direct":
        monkeypatch.setattr(type(dk.default_device()), "transformer", lambda *given: None)
        for op in (dk.ops.dk._fft, dk.ops.dk._rfft, dk.ops.dk._irfft):
            monkeypatch.setattr(op, "_programs", None)


def signal(rng, name, shape, real="f4"):
    x = rng.standard_normal((2, *shape)).astype(real)
    return x[0] if name.startswith(("r", "ih")) else x[0] + 1j * x[1]


def check(name, x, *given):
    tolerance = 1e-5 if x.dtype.char in "fF" else 1e-12
    got, wanted = getattr(dk.fft, name)(dk.asarray(x), *given), getattr(np.fft, name)(x, *given)
    assert got.dtype.kind == wanted.dtype.kind and np.finfo(got.dtype) == np.finfo(x.dtype)
    assert_close(got, wanted, tolerance)


@pytest.mark.parametrize("name", ALONG_ONE)
def test_along_one_axis(route, rng, name):
    for size, n in itertools.product([2, 7, 64], [None, 1, 2, 5, 97]):
        check(name, signal(rng, name, (size, 3, size)), n, rng.choice([0, -1]), rng.choice(NORMS))
    check(name, signal(rng, name, (1031,), dk.default_device().narrowed("f8")))
    check(name, signal(rng, name, (0, 4)))


@pytest.mark.parametrize("name", ALONG_MANY)
def test_along_random_axes(route, rng, name):
    for _ in range(25):
        x = signal(rng, name, rng.choice([1, 2, 3, 4, 5], rank := rng.integers(1, 6)))
        axes = rng.permutation(rank)[: rng.integers(1, rank + 1)].tolist()
        check(name, x, rng.choice([1, 2, 3, 6], len(axes)).tolist(), axes, rng.choice(NORMS))
    check(name, signal(rng, name, (6, 5, 8)))
    check(name[:-1] + "2", signal(rng, name, (3, 5, 8)))


def test_views_and_inputs_stay_as_they_are(rng):
    x, z = (dk.asarray(signal(rng, name, (9, 7))) for name in ("rfft", "fft"))
    before = dk.asnumpy(z)
    assert_close(dk.fft.rfft(x.ravel()[1:9]), np.fft.rfft(dk.asnumpy(x).ravel()[1:9]))
    for function in (dk.fft.irfft2, dk.jit(dk.fft.irfft2)):
        assert_close(function(z), np.fft.irfft2(before))
        assert_equal(z, before)
    twice = dk.jit(lambda z: (dk.fft.irfft2(y := z * 2), y + 1, dk.fft.irfft2(y)))
    for _ in range(4):
        wanted = np.fft.irfft2(2 * before), 2 * before + 1, np.fft.irfft2(2 * before)
        dk.tree_map(assert_close, twice(z), wanted)


def test_a_poisson_solve_and_its_gradient(device, rng):
    def solved(charge):
        k = dk.fft.fftfreq(24, 1 / 24)[:, None] ** 2 + dk.fft.rfftfreq(18, 1 / 18) ** 2
        return dk.fft.irfft2(dk.fft.rfft2(charge) / dk.where(k == 0, dk.inf, k))

    y, x = np.meshgrid(*(np.arange(n) * 2 * np.pi / n for n in (24, 18)), indexing="ij")
    wave = (np.sin(3 * x) * np.cos(2 * y)).astype("f4")
    assert_close(dk.jit(solved)(wave), wave / 13)
    assert_close(dk.jit(dk.grad(lambda q: dk.sum(q * solved(q))))(wave), 2 * wave / 13)


def test_frequencies_and_shifts(rng):
    for n, name in itertools.product((1, 4, 7), ("fftfreq", "rfftfreq")):
        assert_close(getattr(dk.fft, name)(n, d=0.3), getattr(np.fft, name)(n, 0.3))
    for axes, name in itertools.product((None, 1, (0, -1)), ("fftshift", "ifftshift")):
        x = rng.random((3, 4, 5), "f4")
        assert_equal(getattr(dk.fft, name)(x, axes), getattr(np.fft, name)(x, axes))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: dk.fft.fft(x[:, :0]), ValueError, "at least one point"),
        (lambda x: dk.fft.fft(x, -1), ValueError, "at least one point"),
        (lambda x: dk.fft.irfft(x[:, :1]), ValueError, "at least one point"),
        (lambda x: dk.fft.fft(x, norm="unitary"), ValueError, "norm"),
        (lambda x: dk.fft.fftn(x, (2,), (0, 1)), ValueError, "differ in length"),
        (lambda x: dk.fft.fft2(x[0]), ValueError, "out of range"),
        (lambda x: dk.fft.rfft(dk.multiply(x, 1j)), TypeError, "expected a real array"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call(dk.ones((3, 4)))
