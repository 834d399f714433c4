import numpy as np
import pytest

import dpkernels as dk
from tests.optim.recipes import RECIPES, trained
from tests.support import DATA, assert_close, assert_equal


@pytest.mark.parametrize("wrap", [lambda step: step, dk.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("number", range(len(RECIPES)))
def test_eight_steps_agree_with_optax(number, wrap):
    wanted = np.load(DATA / "optax.npz")
    for got, name in zip(trained(RECIPES[number], dk.optim, dk.asarray, wrap), ("weight", "bias")):
        assert got.dtype == np.float32
        assert_close(got, wanted[name][number])


def test_float16_parameters_stay_so_and_keep_float32_moments():
    params, optimizer = dk.ones(3, np.float16), dk.optim.adam(0.01)
    updates, state = optimizer.update(dk.full(3, 1e-4, np.float16), optimizer.init(params))
    assert state.nu.dtype == np.float32
    assert_equal(dk.optim.apply_updates(params, updates), np.full(3, 0.99, np.float16))


def test_a_learning_rate_has_a_gradient():
    def after(rate):
        optimizer, x = dk.optim.adam(rate), dk.ones(3)
        updates, _ = optimizer.update(x, optimizer.init(x))
        return dk.sum(dk.optim.apply_updates(x, updates))

    assert_close(dk.grad(after)(np.array(0.1, "f4")), -3)


def test_refusals():
    params, adamw = {"w": dk.ones(3)}, dk.optim.adamw(0.1)
    state = adamw.init(params)
    for error, message, call in [
        (ValueError, "needs the parameters", lambda: adamw.update(params, state)),
        (ValueError, "differ in shape", lambda: adamw.update({"w": dk.ones(1)}, state, params)),
        (ValueError, "differ in shape", lambda: dk.optim.apply_updates(params, {"w": dk.ones(1)})),
        (ValueError, "'v'", lambda: adamw.update({"v": dk.ones(3)}, state, params)),
        (ValueError, "b2 must be", lambda: dk.optim.adam(0.1, b2=1)),
        (ValueError, "not that of these 2", lambda: dk.optim.chain(adamw, adamw).update(1, state)),
        (TypeError, "real floats", lambda: adamw.init(dk.arange(3))),
    ]:
        with pytest.raises(error, match=message):
            call()
