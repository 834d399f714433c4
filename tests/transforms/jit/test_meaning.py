"""What a compiled function means, case by case."""

import collections
import copy
import math
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dpkernels as dk
from dpkernels.kernels.store import lookup
from dpkernels.transforms.jit import compiled
from tests.samples import counted, increment, vector
from tests.support import assert_close, assert_equal, needs_sycl

Pair = collections.namedtuple("Pair", "first second")


def test_trees_of_arguments_and_results(device):
    @dk.jit
    def mixed(tree, *, scale):
        return {"sum": tree["a"] + tree["b"].first, "rest": Pair([tree["b"].second * scale], None)}

    for k in (1, 2):
        out = mixed({"a": vector(k), "b": Pair(vector(2), vector(3))}, scale=k)
        assert_equal([dk.asnumpy(out["sum"]), dk.asnumpy(out["rest"].first[0])], [[k + 2], [3 * k]])
        assert type(out["rest"]) is Pair
        assert out["rest"].second is None


def test_numbers_are_run_time_values(device):
    step, traces = counted(lambda x, lr, n: (x - lr / n * x + (1 - lr) ** n, n + 1, dk.asarray(lr)))
    for lr, n in ((0.5, 1), (0.25, 2), (0.125, 3)):
        out, following, array = step(vector(8), lr, n)
        assert_close(out, [8 - lr / n * 8 + (1 - lr) ** n])
        assert (out.dtype, following, float(array)) == ("f4", n + 1, lr)
    assert len(traces) == 1
    assert step(vector(8), np.float64(0.5), 1)[0].dtype == "f8"
    with pytest.raises(ZeroDivisionError):
        step(vector(8), 0.5, 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x if n > 1 else -x,
        lambda x, n: x.reshape(n, -1),
        lambda x, n: x[:n],
        lambda x, n: dk.multiply(x, math.sqrt(n)),
        lambda x, n: dk.zeros(n),
        lambda x, n: dk.sum(x.reshape(2, 1, 1), n),
        lambda x, n: [x for _ in range(n)],
    ],
)
def test_where_python_needs_a_number_it_must_be_static(device, function):
    with pytest.raises(TypeError, match="static_argnums"):
        dk.jit(function)(vector(1, 2), 2)
    wanted = dk.tree_map(dk.asnumpy, function(vector(1, 2), 2))
    for options in ({"static_argnums": 1}, {"static_argnums": -1}, {"static_argnames": "n"}):
        static = dk.jit(function, **options)
        for got in (static(vector(1, 2), 2), static(vector(1, 2), n=2)):
            dk.tree_map(assert_equal, got, wanted)


def test_static_values_are_told_apart(device):
    scaled, traces = counted(lambda x, k: x * k[0], static_argnums=(1,))
    x = dk.asarray(np.array([3], "i4"))
    kinds = [scaled(x, (k,)).dtype for k in (1, 1.0, 1, 2)]
    assert (kinds, len(traces)) == (["i4", "f8", "i4", "i4"], 3)
    with pytest.raises(TypeError, match="static argument argument 1 must be hashable"):
        scaled(x, np.ones(1))
    with pytest.raises(TypeError, match=r"k holds a object.*static_argnums"):
        dk.jit(lambda x, k: x)(x, object())
    with pytest.raises(ValueError, match="static_argnames has 'y'"):
        dk.jit(lambda x: x, static_argnames="y")


def test_closed_over_device_arrays_are_read_at_each_call_and_the_rest_is_watched(device):
    weights, host, gain = vector(1, 2), np.ones(2, "f4"), [2.0]
    apply, traces = counted(lambda x: x * dk.square(weights[::-1]) + host * gain[0])
    assert_equal(apply(vector(1, 1)), [6, 3])
    weights[0] = 3
    assert_equal(apply(vector(1, 1)), [6, 11])
    assert len(traces) == 1
    host[:], gain[0] = 7, 9.0
    for _ in range(2):
        assert_equal(apply(vector(1, 1)), [67, 72])
    assert len(traces) == 2


def test_operators_on_closed_over_arrays_are_traced(device):
    weights, total = dk.ones(2), dk.ones(2)

    @dk.jit
    def accumulate(x):
        nonlocal total
        total += -(2 * weights) * x
        weights[0] = 5

    for _ in range(2):
        accumulate(dk.ones(2))
    assert_equal(total, [-11, -3])


def test_writes_happen_at_each_call_in_order(device):
    state = dk.zeros(3)

    @dk.jit
    def update(x):
        before = state + x
        dk.launch(increment, 3, state)
        dk.multiply(state, 2.0, out=state)
        x += 1
        x[0] = -1
        scratch = dk.asarray(np.zeros(3, "f4"))
        dk.launch(increment, 3, scratch)
        return before, dk.add(state, x), scratch

    x = vector(0, 0, 0)
    assert_equal([dk.asnumpy(each) for each in update(x)], [[0, 0, 0], [1, 3, 3], [1, 1, 1]])
    assert_equal([dk.asnumpy(each) for each in update(x)], [[1, 3, 3], [5, 8, 8], [1, 1, 1]])
    host = np.zeros(3, "f4")
    assert type(update(host)[0]) is np.ndarray
    assert_equal(host, [-1, 1, 1])


def test_results_belong_to_the_caller(device):
    state = dk.zeros(2)

    @dk.jit
    def step(x):
        dk.add(state, x, out=state)
        return state, dk.tanh(x), dk.tanh(x), dk.asarray(np.ones(2, "f4")), np.ones(2)

    first = step(vector(1, 1))
    kept = [dk.asnumpy(each).copy() for each in first]
    for each in step(vector(2, 2)):
        each[...] = 9
    dk.tree_map(assert_equal, list(first), kept)
    first[1][...] = 9
    assert_equal(first[2], kept[2])
    assert_equal([dk.asnumpy(each) for each in step(vector(0, 0))[::3]], [[3, 3], [1, 1]])


def test_a_new_shape_compiles_nothing_and_constant_retracing_warns_once(device, monkeypatch):
    def loss(w, batch):
        return dk.mean(dk.square(dk.tanh(batch @ w + 1.0) - 0.5))

    step, w = dk.jit(dk.value_and_grad(loss)), dk.zeros((3, 2))
    step(w, dk.zeros((2, 3)))
    monkeypatch.setattr(lookup, "obtain", lambda name, *given: pytest.fail(f"{name} is new"))
    with pytest.warns(RuntimeWarning, match="its argument batch keeps changing") as caught:
        for size in range(3, 100):
            assert_close(step(w, dk.zeros((size, 3)))[0], (np.tanh(1) - 0.5) ** 2)
    assert [each.filename for each in caught] == [__file__]
    assert len(step._traces.cache) == compiled.MOST_PROGRAMS


def test_a_few_shapes_do_not_warn(device):
    doubled = dk.jit(lambda x: x + x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for size in range(60):
            assert doubled(dk.zeros(size // 4 + 1)).shape == (size // 4 + 1,)


def test_it_composes_with_gradients_and_itself(device):
    def energy(x, k):
        return dk.sum(dk.jit(dk.sin)(x * k) * x)

    x, k = vector(0.5, 1.5), 2.0
    host = dk.asnumpy(x)
    first = np.sin(k * host) + k * host * np.cos(k * host)
    for gradient in (
        dk.jit(dk.grad(energy)),
        dk.grad(dk.jit(energy)),
        dk.jit(dk.grad(dk.jit(energy))),
    ):
        for _ in range(2):
            assert_close(gradient(x, k), first)
    assert_close(dk.jit(dk.grad(energy, 1))(x, k), np.sum(host**2 * np.cos(k * host)))
    assert_close(dk.grad(lambda x: dk.jit(lambda k: energy(x, k))(k))(x), first)
    assert_close(dk.jit(lambda x, g: dk.vjp(dk.jit(dk.exp), x)[1](g)[0])(x, x), np.exp(host) * host)
    assert_close(dk.jit(dk.vjp(dk.exp, x)[1])(x)[0], np.exp(host) * host)


def test_a_gradient_reaches_what_a_compiled_function_closes_over(device):
    state, x = {"w": vector(1)}, vector(3)
    apply = dk.jit(lambda x: dk.sum(x * state["w"]))
    apply(x)
    assert_equal(dk.grad(lambda w: state.update(w=w) or apply(x))(vector(2)), [3])


def test_a_tape_outside_sees_a_programs_writes(device):
    overwrite, saved = dk.jit(lambda x: dk.add(x, 1.0, out=x)), vector(1, 2)
    overwrite(saved)
    pullback = dk.vjp(lambda x: x * saved, vector(1, 1))[1]
    overwrite(saved)
    with pytest.raises(RuntimeError, match="overwritten"):
        pullback(saved)


def test_threads_share_one_compiled_function(device):
    step = dk.jit(lambda x, w: dk.softmax(x @ w) @ w.T + dk.sum(x))
    w = dk.asarray(np.eye(32, dtype="f4"))

    def work(start):
        x = dk.asarray(np.full((8, 32), start, "f4"))
        return {float(step(x, w)[0, 0]) for _ in range(50)}

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(8))) == [{256 * n + 1 / 32} for n in range(8)]


@dk.jit
def halved(x):
    return x / 2


class Model:
    @dk.jit(static_argnums=0)
    def __call__(self, x):
        return x * 3


def test_methods_copies_and_pickles(device):
    assert pickle.loads(pickle.dumps(halved)) is copy.deepcopy(halved) is halved
    twin = pickle.loads(pickle.dumps(dk.jit(dk.sum, static_argnums=1)))
    assert_equal(twin(Model()(halved(vector(2, 4))), 0), 9)


@needs_sycl
@pytest.mark.parametrize("ordered", [False, True])
def test_usm_arrays_on_a_queue_of_the_users(ordered):
    import dpctl

    queue = dpctl.SyclQueue("opencl:cpu", property=["in_order"] * ordered)
    step = dk.jit(lambda x: dk.sum(dk.softmax(x @ x.T) + dk.zeros(300, device=queue), 1))
    x = dk.asarray(np.ones((300, 300), "f4"), device=queue).get_array()
    for _ in range(20):
        result = step(x)
        assert (type(result), result.sycl_queue) == (type(x), queue)
        assert_close(result, np.ones(300))
    beside = dk.asarray(np.ones(300, "f4"), device="opencl:cpu") * 2
    assert_close(dk.jit(dk.multiply)(result, beside), np.full(300, 2))
