"""A compiled function under the other transformations."""

import gc
import weakref

import numpy as np
import pytest

import dpkernels as dk
from tests.samples import counted, increment, unique, vector
from tests.support import assert_close, assert_equal


def chain(x, rate=0.5):
    for _ in range(8):
        x = dk.sin(x) * rate + x
    return x


def launches(function, *arguments):
    function(*arguments)
    with dk.profile() as profile:
        function(*arguments)
    return len([event for event in profile.events if event.name != "digest"])


def test_it_is_traced_once_and_compiled_under_each(device):
    (compiled, traces), x = counted(chain), vector(1, 2)
    ways = {
        lambda f: lambda x: f(x): 1,
        lambda f: lambda x: dk.vjp(f, x)[1](x): 3,
        lambda f: lambda x: dk.jvp(f, (x,), (x,)): 2,
        lambda f: lambda x: dk.vmap(f)(dk.broadcast_to(x, (3, 2))): 1,
        lambda f: lambda x: dk.hessian(lambda x: f(x)[0])(x): None,
    }
    for way, most in ways.items():
        dk.tree_map(lambda a, b: assert_close(a, dk.asnumpy(b)), way(compiled)(x), way(chain)(x))
        assert launches(way(compiled), x) < (most + 5 if most else launches(way(chain), x) / 2)
    assert len(traces) == 1


def test_numbers_are_taken_anew_and_changes_are_noticed(device):
    settings = {"power": 2}
    compiled, traces = counted(lambda x, k: dk.sum((x * (k + 1)) ** settings["power"]))
    assert [float(dk.grad(compiled)(vector(1), k)[0]) for k in (1.0, 2.0)] == [8, 18]
    settings["power"] = 3
    assert_equal(dk.grad(compiled)(vector(1), 1.0), [24])
    assert len(traces) == 2
    assert dk.grad(compiled, 1)(np.ones(1), 1.0) == 12


def test_it_may_close_over_traced_arrays_and_keeps_none(device):
    held = {}
    compiled = dk.jit(lambda x: x * held["w"])

    def loss(w):
        held["w"] = 2 * w
        return dk.sum(compiled(vector(3, 4)))

    for function in (dk.grad(loss), lambda w: dk.vmap(dk.grad(loss))(dk.stack([w, w]))[1]):
        assert_equal(function(vector(1, 1)), [6, 8])
    alive = weakref.ref(held.pop("w"))
    gc.collect()
    assert alive() is None


def test_an_unused_result_spoils_no_gradient(device):
    @dk.custom_op(unique())
    def ruleless(x: dk.Array) -> dk.Array:
        return dk.copy(x)

    compiled = dk.jit(lambda x, plain: (dk.sum(x * x), dk.sqrt(x), ruleless(x), plain + 1))

    def loss(x):
        value, *_, constant = compiled(x, vector(1))
        return value * float(constant[0])

    assert_equal(dk.grad(loss)(vector(0, 3)), [0, 12])
    with pytest.raises(NotImplementedError, match="no gradient rule"):
        dk.grad(lambda x: compiled(x, x)[2][0])(vector(1))


def test_its_writes_happen_once_at_each_call(device):
    calls, scale = dk.zeros(1), vector(1, 1)

    @dk.jit
    def step(x, same):
        dk.launch(increment, 1, calls)
        x *= scale
        scale[...] += 1
        return dk.sum(x * same * calls)

    def loss(w):
        y = w + 0
        return step(y, y) + step(y, y[::-1]) + dk.sum(y)

    assert_equal(dk.grad(loss)(vector(1, 2)), [2 + 32 + 2, 4 + 16 + 2])
    assert_equal([dk.asnumpy(calls)[0], dk.asnumpy(scale)[0]], [2, 3])


def test_a_saved_argument_that_is_overwritten_later_raises(device):
    _, pullback = dk.vjp(dk.jit(dk.sin), x := vector(0, 0))
    x[0] = 1
    with pytest.raises(RuntimeError, match="overwritten"):
        pullback(vector(1, 1))


def test_the_graph_can_be_printed(device):
    def function(x, k):
        return dk.scan(dk.checkpoint(lambda c, row: (dk.sin(c) * k, None)), x[0], x)[0]

    assert str(dk.jit(function).trace(dk.zeros((5, 2)), 2.0)).splitlines() == [
        "graph(v0: float32[5, 2], v1: float):",
        "    v2: float32[2] = basic_index(v0, (0))",
        "    v3: float32[2] = scan(5, v2, v0, v1)",
        "        body(v4: float32[2], v5: float32[2], v6: float):",
        "            v7: float32[2] = copy(v4)",
        "            checkpoint:",
        "                v8: float32[2] = sin(v7)",
        "                v9: float32[2] = multiply(v8, v6)",
        "            return v9",
        "    return v3",
    ]
