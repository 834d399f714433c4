import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pytest

import dpkernels as dk
from tests.samples import unique
from tests.support import assert_close, assert_equal


def test_nesting_to_the_third_order_without_confusing_levels(device):
    assert dk.grad(dk.grad(dk.grad(lambda x: x**4)))(np.float32(2)) == 48
    assert dk.grad(lambda x: x * dk.grad(lambda y: x + y)(np.float32(1)))(np.float32(1)) == 1


def test_trees_aux_and_unused_arguments(device):
    params = {"w": [dk.asarray([1, 2], "f4")], "unused": (np.ones(3, "f4"),), "none": None}

    def loss(params, scale):
        return dk.sum(params["w"][0] ** 2) * scale, {"seen": params["w"][0] + 1}

    (value, aux), (gradient, for_scale) = dk.value_and_grad(loss, (0, 1), has_aux=True)(
        params, np.float32(3)
    )
    assert (dk.asnumpy(value), for_scale) == (15, 5)
    assert_equal(aux["seen"], [2, 3])
    assert type(gradient["w"][0]) is type(params["w"][0])
    assert_equal(gradient["w"][0], [6, 12])
    assert_equal(gradient["unused"][0], [0, 0, 0])
    assert gradient["none"] is None


@pytest.mark.parametrize("place", [np.asarray, dk.asarray])
def test_operators_on_either_side_of_an_array(device, rng, place):
    c, x = rng.uniform(1, 2, (2, 3, 3)).astype("f4")
    constant = place(c)

    def function(x):
        return dk.sum(
            constant * x
            + (constant - x) / constant
            + constant / x
            + constant @ x
            - x @ constant
            + (constant < x)
        )

    assert_close(dk.grad(function)(x), c - 1 / c - c / x**2 + c.sum(0)[:, None] - c.sum(1))


INDICES = [
    np.s_[1],
    np.s_[..., ::-2],
    np.s_[None, :, -1],
    np.s_[[2, 0, 2]],
    np.s_[:, np.array([[1], [-1]])],
    np.s_[[0, 1], :, [4, 4]],
    np.s_[:, [0, 1], [[2], [3]]],
    np.s_[1, :, [0, 0]],
    np.s_[np.eye(3, 4, dtype=bool)],
    np.s_[[]],
    np.s_[:, [0, 1], ..., [1, 2]],
    np.s_[True, 1, :, (0, 4)],
]


@pytest.mark.parametrize("index", INDICES, ids=range(len(INDICES)))
def test_indexing(device, rng, index):
    x = rng.standard_normal((3, 4, 5), "f4")
    out, pullback = dk.vjp(lambda x: x[index], x)
    assert out.shape == x[index].shape
    assert_equal(out, x[index])
    cotangent, wanted = rng.standard_normal(out.shape, "f4"), np.zeros_like(x)
    np.add.at(wanted, index, cotangent)
    assert_close(pullback(cotangent)[0], wanted)


def test_a_bad_index_into_a_traced_array(device):
    for index in (3, [0, 3], ([0], [-5]), (0, 0, 0), (np.array(3), []), ([], dk.asarray(-5))):
        with pytest.raises(IndexError):
            dk.vjp(lambda x, index=index: x[index], np.ones((3, 4), "f4"))
    assert dk.vjp(lambda x: x[np.array(2), []], np.ones((3, 4), "f4"))[0].shape == (0,)


def test_gradients_share_no_memory(device):
    x = dk.zeros(4)
    first, second = dk.grad(lambda a, b: dk.sum(a + b), (0, 1))(x, x)
    dk.add(first, 1.0, out=first)
    assert_equal(second, np.ones(4))


def test_nothing_gives_a_silent_zero(device):
    @dk.custom_op(unique())
    def ruleless(x: dk.Array) -> dk.Array:
        return dk.copy(x)

    x, leaked = dk.asarray([1, 2], "f4"), []
    for function, error, message in [
        (lambda x: dk.sum(ruleless(x)), NotImplementedError, "no gradient rule"),
        (lambda x: dk.asnumpy(x).sum(), TypeError, "stop_gradient"),
        (lambda x: leaked.append(x) or x, TypeError, "scalar"),
    ]:
        with pytest.raises(error, match=message):
            dk.grad(function)(x)
    with pytest.raises(RuntimeError, match="outlived"):
        leaked[0] + 1
    with pytest.raises(TypeError, match="floating-point"):
        dk.grad(dk.sum)(np.arange(3))
    assert_equal(dk.grad(lambda x: dk.sum(x * dk.stop_gradient(x)))(x), [1, 2])


def test_threads_keep_their_own_tapes(device):
    def second_derivative(n):
        return [float(dk.grad(dk.grad(lambda x: x * x * x))(np.float32(n))) for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(second_derivative, range(8))) == [[6.0 * n] * 10 for n in range(8)]


def test_a_traced_array_that_a_rule_cannot_see_is_refused(device):
    @dk.custom_op(unique())
    def scaled(x: dk.Array, options: dict) -> dk.Array:
        return dk.multiply(x, options["scale"])

    @dk.custom_op(unique())
    def nested(x: dk.Array) -> dict:
        return {"twice": dk.add(x, x)}

    scaled.register_vjp(lambda grad, out, x, options: (grad * options["scale"], None))
    x = np.array([1, 2], "f4")
    with pytest.raises(TypeError, match="static argument"):
        dk.grad(lambda x: dk.sum(scaled(x, {"scale": x})))(x)
    with pytest.raises(TypeError, match="inside a dict"):
        dk.grad(lambda x: dk.sum(x * nested(x)["twice"]))(x)
    assert_equal(dk.grad(lambda scale: dk.sum(scaled(x, {"scale": scale})))(x), x)


def test_static_arguments_that_change_after_the_call(device, rng):
    @dataclasses.dataclass
    class Options:
        factors: list
        shift: np.ndarray

    @dk.custom_op(unique())
    def scaled(x: dk.Array, options: Options) -> dk.Array:
        return dk.multiply(x, options.factors[0] + float(options.shift[0]))

    scaled.register_vjp(lambda grad, out, x, options: (scaled(grad, options), None))
    weights = rng.standard_normal((3, 3), "f4")

    def function(x):
        axes, options = [0, 1], Options([2.0], np.ones(1))
        y = scaled(dk.transpose(x, axes), options)
        axes.reverse()
        options.factors[0], options.shift[0] = 50.0, 7.0
        return dk.sum(y * weights)

    assert_close(dk.grad(function)(weights), 3 * weights)
    with pytest.raises(TypeError, match="iterator"):
        dk.sum(weights, iter([0]))


@dk.kernel
def clear(item, x):
    x[item.get_id(0)] = 0


def test_a_launch_over_a_saved_array_leaves_the_gradient_right(device):
    def function(x, column):
        saved = dk.asarray([[3, 4], [5, 6]], "f4")
        y = x * saved[:, 0]
        dk.launch(clear, 2, saved[:, column])
        return dk.sum(y)

    for column in (0, 1):
        assert_equal(dk.grad(function)(np.ones(2, "f4"), column), [3, 5])


def test_many_writes_are_each_compared_with_few_arrays(device, monkeypatch):
    from dpkernels.runtime.strided import Strided

    def function(x, rows):
        for number in range(len(rows)):
            x = x * dk.add(dk.zeros(2), 1.0, out=rows[number])
        return dk.sum(x)

    looks, byte_range = [], Strided.byte_range
    monkeypatch.setattr(Strided, "byte_range", lambda array: looks.append(1) or byte_range(array))
    assert_equal(dk.grad(function)(np.ones(2, "f4"), dk.empty((300, 2))), [1, 1])
    assert len(looks) < 300 * 20


def test_operators_in_place(device):
    def alone(x):
        y, kept = x * x, x.astype("f4")
        y += np.ones(2)
        y *= x
        kept -= 1
        assert y.dtype == "f4"
        return dk.sum(y + x)

    def aliased(x, select):
        y = x * x
        other = select(y)
        y += 1
        return dk.sum(y * other)

    def of_numbers(x):
        y = x
        y += 1
        return x * y

    x = np.array([1, 2], "f4")
    assert_equal(dk.grad(alone)(x), [5, 14])
    assert_equal(dk.grad(lambda x: dk.sum(dk.grad(alone)(x)))(x), [6, 12])
    assert dk.grad(of_numbers)(2.0) == 5
    for select, wanted in (
        (lambda y: y, [8, 40]),
        (lambda y: y[:1], [18, 8]),
        (dk.stop_gradient, [4, 20]),
    ):
        assert_equal(dk.grad(aliased)(x, select), wanted)


def test_a_constant_gradient_is_traced_like_its_siblings(device):
    ones = np.ones(2, "f4")

    def function(x, w):
        gradients = dk.vjp(lambda x, w: x * x, x, w)[1](ones) + dk.vjp(dk.sum, x)[1](1.0)
        return sum(dk.sum(each * ones) for each in gradients)

    assert_equal(np.array(dk.grad(function, (0, 1))(ones, ones)), [[2, 2], [0, 0]])


def test_a_named_tuple_stays_one(device):
    class Pair(NamedTuple):
        same: Any
        twice: Any

    @dk.custom_op(unique())
    def pair(x: dk.Array) -> Pair:
        return Pair(dk.copy(x), dk.add(x, x))

    pair.register_vjp(lambda grad, out, x: (grad.same + 2 * grad.twice,))
    x = np.ones(2, "f4")
    assert_equal(dk.grad(lambda x: dk.sum(pair(x).twice))(x), [2, 2])
    assert type(dk.vjp(pair, x)[0]) is Pair
