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
    moved = dk.optim.apply_updates(params, updates)
    assert moved.dtype == np.float16
    assert_close(moved, [0.99] * 3, 2**-11)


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


@pytest.mark.parametrize(
    "optimizer",
    [dk.optim.sgd(1e-4), dk.optim.sgd(lambda count: dk.astype(count * 0 + 1e-4, "f4")),
     dk.optim.adam(1e-4), dk.optim.adamw(1e-4, weight_decay=0.0)],
)  # fmt: skip
def test_float16_parameters_learn_from_small_steps(optimizer):
    @dk.jit
    def step(w, state):
        updates, state = optimizer.update(dk.ones_like(w), state, w)
        return dk.optim.apply_updates(w, updates), state

    run = (w := dk.ones(2000, "f2"), optimizer.init(w))
    for _ in range(500):
        run = step(*run)
    found = dk.asnumpy(run[0]).astype("f8")
    assert run[0].dtype == np.float16 and abs(found.mean() - 0.95) < 5e-4 and found.std() < 0.006


def test_a_small_rate_survives_float16_gradients():
    optimizer, gradient = dk.optim.sgd(1e-8), dk.full(3, 1000, "f2")
    assert_close(optimizer.update(gradient, optimizer.init(gradient))[0], [-1e-5] * 3, 1e-3)


def test_mixed_precisions_keep_their_places():
    params, optimizer = {"b": dk.ones(2, "f2"), "a": dk.ones(3)}, dk.optim.sgd(0.5)
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    assert_equal(updates["a"], [-0.5] * 3)
    assert_close(updates["b"], [-0.5] * 2, 2**-11)
