"""float16 products, and `matmul_precision`."""

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import o3
from tests.support import assert_close, assert_equal, not_on_windows


def test_float16_is_summed_in_float32_and_rounded_once(device, rng):
    ones = np.ones((20, 9000), "f2")
    assert_equal(dk.matmul(ones, ones.T), np.full((20, 20), 9000, "f2"))
    large = np.resize(np.array([300, -300], "f2"), (20, 9000))  # whose squares overflow
    assert_equal(dk.einsum("ij,ij->i", abs(large), large), 0)
    for shapes in [
        ((3, 4), (4, 5)),
        ((2, 33, 40), (40, 17)),
        ((20, 40), (3, 40, 17)),
        ((3, 1, 20, 8), (2, 8, 30)),
    ]:
        a, b = (rng.integers(-30, 30, shape).astype("f2") for shape in shapes)
        turned = dk.asarray(b.swapaxes(-1, -2).copy()).swapaxes(-1, -2)
        for right in (b, turned):
            assert_equal(dk.matmul(a, right), (a.astype(float) @ b).astype("f2"))


def test_compiled_float16_products_take_a_factor_and_a_sum(device, rng):
    a, b = rng.integers(-3, 3, (2, 3, 24, 24)).astype("f2")
    found = dk.jit(lambda a, b: (a @ b.mT * 0.5 + b @ a).swapaxes(0, 1).copy())(a, b)
    assert_equal(found, (a @ b.swapaxes(1, 2) * 0.5 + b @ a).swapaxes(0, 1))


@pytest.fixture
def used(monkeypatch, device):
    """The precision of each product that the vendor's library runs."""
    found, multiplier = [], type(device).multiplier

    def spy(self, product):
        run = multiplier(self, product)
        return run and (lambda *pointers: (found.append(product.precision), run(*pointers)))

    monkeypatch.setattr(type(device), "multiplier", spy)
    return found


def rounded(x, w):
    with dk.matmul_precision("tf32"):
        return dk.tanh(x @ w)


WRAPPERS = {
    "plain": lambda f: f,
    "jit": dk.jit,
    "checkpoint": dk.checkpoint,
    "scan": lambda f: lambda x, w: dk.scan(lambda x, _: (f(x, w), None), x, length=2)[0],
    "cond": lambda f: lambda x, w: dk.cond(x[0, 0] < 9, f, lambda x, w: x, x, w),
}


@not_on_windows("direct route to BLAS")
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_gradient_keeps_the_precision_of_its_product(device, used, name):
    size = (
        71 + 2 * list(WRAPPERS).index(name) + (device.tuning == "gpu")
    )  # which nothing has prepared
    x, wrap = dk.full((size, size), 0.01, "float32"), WRAPPERS[name]
    dk.grad(lambda x, w: dk.sum(wrap(rounded)(x, w)), (0, 1))(x, x)
    assert len(used) >= 3 and set(used) == {"tf32"}
    used.clear()
    out, pull_back = dk.vjp(wrap(lambda x, w: dk.tanh(x @ w)), x, x)
    with dk.matmul_precision("bfloat16"):
        pull_back(out)
    assert len(used) >= 3 and set(used) == {"float32"}


@not_on_windows("direct route to BLAS")
def test_the_precision_is_part_of_every_key(device, used):
    x = dk.ones((67, 67 + (device.tuning == "gpu")), "float32")
    both = dk.jit(lambda x: x @ x.T + rounded(x, x.T))
    for precision in ("float32", "bfloat16", "float32"):
        with dk.matmul_precision(precision):
            dk.matmul(x, x.T), both(x)
        assert sorted(used) == sorted([precision, precision, "tf32"])
        used.clear()
    with pytest.raises(ValueError, match="precision must be one of"):
        dk.matmul_precision("highest")


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_only_matrix_units_round(device, rng, precision):
    layer = o3.Linear("70x0e+40x1o", "33x0e+40x1o")
    x, w = rng.standard_normal((256, 190), "f4"), rng.standard_normal(layer.weight_numel, "f4")
    a, b = rng.standard_normal((2, 256, 256), "f4")

    def results():
        out, pull_back = dk.vjp(layer, x, w)
        return dk.matmul(a, b), out, *pull_back(np.cos(x[:, :153]))

    exact = results()
    with dk.matmul_precision(precision):
        assert_close(dk.matmul(a.astype(float), b), a.astype(float) @ b, 1e-13)
        errors = [
            abs(got - wanted).max() / abs(wanted).max() for got, wanted in zip(results(), exact)
        ]
    assert all(1e-5 < x < 1e-2 if device.limits.matrix_units else x < 2e-6 for x in errors), errors
