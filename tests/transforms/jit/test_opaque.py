"""Users' ops, with nothing registered for jit."""

import numpy as np
import pytest

import dpkernels as dk
from tests.samples import counted_op, increment, library_of, unique, vector
from tests.support import assert_close, assert_equal


def test_an_op_that_only_launches_is_recorded(device):
    scaled, bodies = counted_op()
    step = dk.jit(lambda x, k: scaled(x + 1, k, times=2))
    for k in (1.0, 2.0, 3.0):
        assert_equal(step(vector(1), k), [(2 * k + 1) * k + 1])
    assert len(bodies) == 1


def test_ops_that_need_real_data_run_at_each_call(device):
    state = dk.zeros(3)

    @dk.custom_op(unique())
    def sorted_up(x: dk.Array, power: float) -> tuple:
        return library_of(device).sort(x)[::-1], np.sort(dk.asnumpy(x)) ** float(power), x[1:], 3

    @dk.custom_op(unique(), mutates="x")
    def centre(x: dk.Array) -> dk.Array:
        return dk.subtract(x, float(dk.mean(x)), out=x)

    def function(x, power):
        dk.add(state, x, out=state)
        falling, powers, tail, count = sorted_up(dk.multiply(state, 2), power)
        dk.launch(increment, 2, tail)
        return dk.muladd(powers, count, falling), tail, centre(x) + sorted_up(state[::-1], 1.0)[0]

    runs = []
    for run in (function, dk.jit(function)):
        state[...], x = 0, vector(3, 1, 2)
        results = [run(x, power) for power in (1.0, 2.0, 3.0)]
        runs.append(dk.tree_map(dk.asnumpy, [results, state, x]))
    dk.tree_map(assert_close, *runs)


def test_an_op_that_makes_its_output_with_the_array_library(device):
    @dk.custom_op(unique())
    def plus_one(x: dk.Array) -> dk.Array:
        dk.launch(increment, x.shape, ones := library_of(device).zeros(x.shape, dtype=x.dtype))
        return dk.add(x, ones)

    step = dk.jit(plus_one)
    for _ in range(3):
        assert_equal(step(vector(1, 2)), [2, 3])


def test_the_gradient_of_an_opaque_op(device):
    @dk.custom_op(unique())
    def cube(x: dk.Array) -> dk.Array:
        return dk.asarray(dk.asnumpy(x) ** 3)

    cube.register_vjp(lambda grad, out, x: 3 * grad * x * x)
    step = dk.jit(dk.value_and_grad(lambda x: dk.sum(cube(2 * x))))
    for k in (1, 2):
        dk.tree_map(assert_equal, step(vector(k)), (8 * k**3, np.array([24 * k**2])))


def test_a_result_whose_shape_changes_is_refused(device):
    @dk.custom_op(unique())
    def positives(x: dk.Array) -> dk.Array:
        return dk.asarray(dk.asnumpy(x)[dk.asnumpy(x) > 0])

    step = dk.jit(lambda x: dk.sum(positives(x)))
    assert_equal(step(vector(1, 2, -1)), 3)
    with pytest.raises(TypeError, match="same shapes"):
        step(vector(1, 2, 3))


def test_opcheck_finds_an_op_that_differs_under_jit(device):
    @dk.custom_op(unique())
    def moody(x: dk.Array) -> dk.Array:
        return dk.add(x, float(type(x).__module__.startswith(("dpnp", "cupy"))))

    with pytest.raises(dk.OpCheckError) as caught:
        dk.opcheck(moody, np.ones(3, "f4"))
    assert caught.value.check == "jit"
