from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dpkernels as dk
from tests.operators.test_registry import unique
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
    for index in (3, [0, 3], ([0], [-5]), (0, 0, 0)):
        with pytest.raises(IndexError):
            dk.vjp(lambda x, index=index: x[index], np.ones((3, 4), "f4"))


def test_gradients_share_no_memory(device):
    x = dk.zeros(4)
    first, second = dk.grad(lambda a, b: dk.sum(a + b), (0, 1))(x, x)
    dk.add(first, 1.0, out=first)
    assert_equal(second, np.ones(4))


def test_nothing_gives_a_silent_zero(device):
    @dk.custom_op(unique())
    def ruleless(x: dk.Array) -> dk.Array:
        return dk.copy(x)

    x, saved, leaked = dk.asarray([1, 2], "f4"), dk.asarray([3, 4], "f4"), []

    def overwrites(x):
        y = x * saved
        dk.add(saved[:1], 1.0, out=saved[:1])
        return dk.sum(y)

    for function, error, message in [
        (lambda x: dk.sum(ruleless(x)), NotImplementedError, "no gradient rule"),
        (overwrites, RuntimeError, "overwritten"),
        (lambda x: dk.sum(dk.add(x, x, out=saved)), TypeError, "cannot be differentiated"),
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
