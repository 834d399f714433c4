import numpy as np
import pytest

import dpkernels as dk
from tests.fuzz.budget import seeds
from tests.support import assert_close, assert_equal


@seeds(1)
def test_running_sums_of_any_length(device, seed):
    rng = np.random.default_rng(seed)
    for length in (0, 1, 16, 17, 513, 8192, 8193, int(rng.integers(20_000, 200_000))):
        whole = rng.integers(-(2**40), 2**40, (3, length))
        assert_equal(dk.cumsum(whole, 1), np.cumsum(whole, 1))
        x = rng.random((2, length), "f4")
        assert_close(dk.cumsum(x, 1), np.cumsum(x, 1, "f8"), 1e-6)
        factors = 1 + (x.astype("f8") - 0.5) / 100
        assert_close(dk.cumprod(factors, 1), np.cumprod(factors, 1), 1e-10)


def test_long_sums_keep_their_precision_and_infinities_stay_where_they_start(device):
    x = np.full(5_000_000, 0.1, "f4")
    assert_close(dk.cumsum(x), np.cumsum(x, dtype="f8"), 1e-5)
    x[70_001] = np.inf
    assert_equal(np.isinf(dk.cumsum(x)), np.arange(len(x)) >= 70_001)
    assert dk.cumsum(np.ones(5000, "f2"))[-1] == 5000


def test_the_gradient_of_a_product_with_zeros():
    assert_equal(dk.grad(dk.prod)(np.array([2, 0, 3], "f4")), [0, 6, 0])
    assert_equal(dk.hessian(dk.prod)(np.array([0, 0, 3], "f4")), [[0, 3, 0], [3, 0, 0], [0, 0, 0]])


def test_the_variance_of_values_far_from_zero(device, rng):
    x = rng.standard_normal((3, 100_000), "f4") + np.float32(1e4)
    assert_close(dk.var(x, 1, ddof=1), np.var(x.astype("f8"), 1, ddof=1), 1e-4)
    assert np.isnan(dk.var(x[:1, 0], ddof=1))
    with pytest.raises(ValueError, match="only one"):
        dk.std(x, ddof=1, correction=1)
    with pytest.raises(ValueError, match="needs an axis"):
        dk.cumulative_sum(x)


@pytest.mark.parametrize("dtype", ["i8", "f4"])
def test_a_long_sum_on_a_gpu_is_one_launch(device, rng, dtype):
    host = rng.integers(-3, 4, (2, 1_100_003)).astype(dtype) * (2**40 if dtype == "i8" else 1)
    x = dk.asarray(host)
    with dk.profile() as profile:
        got = dk.cumsum(x, 1)
    np.testing.assert_array_equal(dk.asnumpy(got), np.cumsum(host, 1))
    assert device.tuning == "cpu" or [event.name for event in profile.events].count("cumsum") == 1
