import numpy as np
import pytest

import dpkernels as dk
from tests.support import assert_close

special = pytest.importorskip("scipy.special")
EDGES = [0.0, -0.0, 1, -1, -2, np.inf, np.nan]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", ["gammaln", "digamma", "erfc", "erfinv"])
def test_beside_scipy(device, rng, name, dtype):
    dtype, sizes = device.narrowed(dtype), np.logspace(-20, 0, 200)
    spread = 1 - np.logspace(-15, 0, 200) if name == "erfinv" else np.logspace(0, 20, 200)
    x = np.concatenate([EDGES, sizes, -sizes, spread, rng.uniform(-9, 9, 200)]).astype(dtype)
    eps, wanted = np.finfo(dtype).eps, getattr(special, name)(x.astype("f8"))
    floor = {"gammaln": 16 * eps, "digamma": 64 * eps}.get(name, np.finfo(dtype).tiny)
    np.testing.assert_allclose(getattr(dk, name)(x), wanted, 256 * eps, floor)


def test_digamma_of_every_float16_is_right_near_its_roots_too(device):
    """There terms between 4 and 8 cancel, so two steps of float32 at that size remain."""
    x = np.arange(2**16, dtype="u2").view("f2")
    with np.errstate(all="ignore"):
        wanted = special.digamma(x.astype("f8")).astype("f2")
    np.testing.assert_allclose(dk.asnumpy(dk.digamma(x)), wanted, 2**-10, 2**-20)


def test_the_normal_distribution_of_every_float16_is_right_in_its_tail(device):
    x = np.arange(2**16, dtype="u2").view("f2")
    x = x[np.isfinite(x)]
    wanted = special.ndtr(x.astype("f8"))
    np.testing.assert_allclose(dk.asnumpy(dk.special.ndtr(x)), wanted, 2**-10, 2**-24)
    np.testing.assert_allclose(dk.asnumpy(dk.gelu(x)), x * wanted, 2**-10, 2**-24)


def test_scipys_other_names():
    x, y = np.meshgrid(*[np.array([*EDGES, 1e-9, 0.4999, 0.9, -7], "f4")] * 2)
    for name, given in (("ndtr", [x]), ("logit", [x]), ("entr", [x]), ("xlogy", [x, y])):
        wanted = getattr(special, name)(*(each.astype("f8") for each in given))
        np.testing.assert_allclose(getattr(dk.special, name)(*given), wanted, 1e-5)


def test_gammaln_has_its_higher_derivatives(device):
    x, slope = np.array([0.3, 2, 40, -1.3], "f4"), dk.gammaln
    for order in range(3):
        slope = dk.grad(lambda x, before=slope: dk.sum(before(x)))
        assert_close(slope(x), special.polygamma(order, x), 1e-4)
