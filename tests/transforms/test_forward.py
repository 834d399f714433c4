"""`jvp` and the Jacobians. Each built-in op's rule is checked by the fuzzers."""

import numpy as np
import pytest

import dpkernels as dk
from tests.support import assert_close, assert_equal
from tests.transforms import plainly
from tests.transforms.plainly import assert_trees_close

JACOBIANS = [dk.jacfwd, dk.jacrev]


def network(params, x):
    hidden = dk.layer_norm(dk.tanh(x @ params["w"]), params["gain"])
    return {"shares": dk.softmax(hidden), "top": (hidden.max(), hidden[1:, ::2].T)}


def test_trees_against_differences(device, rng):
    def draw():
        shapes = {"w": (4, 3), "gain": (3,)}
        return {name: rng.standard_normal(s) for name, s in shapes.items()}, rng.random((2, 4))

    primals, tangents = draw(), draw()
    wanted = plainly.jvp(network, primals, tangents)
    assert_trees_close(dk.jvp(network, primals, tangents), wanted, 1e-7)


def test_numbers_constants_and_aux():
    def function(x, n, y):
        x += 1
        return (x**n * y, dk.floor(x), x > 0, 7.0), {"x": x}

    value, tangent, aux = dk.jvp(function, (2.0, 3, 5.0), (1, None, None), has_aux=True)
    assert [x.item() for x in tangent] == [135, 0, False, 0]
    assert (value[0], aux["x"], type(aux["x"])) == (135, 3, np.ndarray)


def test_a_tangent_has_its_results_shape_type_and_memory():
    x, wide = dk.asarray(np.ones(1, "f4")), dk.zeros((2, 3), "f8")
    _, (spread, same) = dk.jvp(lambda x: (x + wide, x + 1), (x,), (x,))
    assert (spread.shape, spread.dtype) == ((2, 3), np.float64)
    spread[0] += 1
    same += 1
    assert_equal(spread, [[2] * 3, [1] * 3])
    assert_equal(x, [1])


def test_levels_stay_apart():
    def derivative(function):
        return lambda x: dk.jvp(function, (x,), (1.0,))[1]

    for outer in (derivative, dk.grad):
        for inner in (derivative, dk.grad):
            assert outer(lambda x, d=inner: x * d(lambda y: x + y)(1.0))(1.0) == 1
            assert outer(lambda x, d=inner: x * d(lambda y: x * y)(2.0))(3.0) == 6
            assert outer(lambda x, d=inner: d(lambda y: x)(x) + x)(3.0) == 1


@pytest.mark.parametrize(
    ("primals", "tangents", "error", "message"),
    [
        (np.ones(2), np.ones(2), TypeError, "must be tuples"),
        ((np.ones(2),), (), TypeError, "a tree like the primals"),
        ((np.ones(2),), ([1.0, 1.0],), TypeError, "must be an array, got list"),
        ((np.ones(2),), (np.ones(1),), ValueError, r"shape \(1,\), and its primal \(2,\)"),
        ((np.ones(2),), (np.ones(2, "f4"),), TypeError, "float32, and its primal float64"),
        ((np.ones(2, "i8"),), (np.ones(2),), TypeError, "or complex arrays, got int64"),
    ],
)
def test_bad_arguments(primals, tangents, error, message):
    with pytest.raises(error, match=message):
        dk.jvp(dk.exp, primals, tangents)


def test_what_would_lose_a_tangent_raises():
    with pytest.raises(TypeError, match="cannot leave"):
        dk.jvp(np.asarray, (dk.zeros(2),), (dk.zeros(2),))


def test_a_tangent_passes_through_complex_numbers():
    x = np.array([2, -3], "f4")
    assert_close(dk.jvp(lambda x: dk.abs(x * 1j), (x,), (x,))[1], [2, 3])


@pytest.mark.parametrize("jacobian", JACOBIANS)
def test_a_jacobian_is_a_tree_of_trees(device, rng, jacobian):
    params, x = {"w": rng.standard_normal((4, 3)), "gain": rng.random(3)}, rng.random((2, 4))
    found = jacobian(network, (0, 1))(params, x)
    assert found["top"][0][0]["gain"].shape == (3,)
    of_w = plainly.jacobian(lambda w: network({**params, "w": w}, dk.asarray(x))["top"][1])
    of_x = plainly.jacobian(lambda x: network(dk.tree_map(dk.asarray, params), x)["shares"])
    assert_close(found["top"][1][0]["w"], of_w(params["w"]), 1e-7)
    assert_close(found["shares"][1], of_x(x), 1e-7)


@pytest.mark.parametrize("jacobian", JACOBIANS)
def test_jacobians_of_numbers_constants_and_nothing(jacobian):
    scratch = dk.zeros(2)

    def function(x, unused, empty):
        dk.add(scratch, 1, out=scratch)
        return [x**3, 2.0, empty], x + 1

    found, aux = jacobian(function, (0, 1, 2), has_aux=True)(2.0, np.ones(2), np.ones(0))
    assert [[x.tolist() for x in row] for row in found] == [
        [12, [0, 0], []],
        [0, [0, 0], []],
        [[]] * 3,
    ]
    assert aux == 3 and float(scratch[0]) == 1
    with pytest.raises(TypeError, match="floating-point results, got bool"):
        jacobian(lambda x: x > 0)(1.0)


@pytest.mark.parametrize("wrap", [plainly.jit, dk.jit])
def test_a_hessian(device, rng, wrap):
    a, x = rng.standard_normal((3, 3)), rng.standard_normal(3)
    found = wrap(dk.hessian(lambda p: p["x"] @ a @ p["x"] * p["s"] ** 2))({"x": x, "s": 2.0})
    assert_close(found["x"]["x"], 4 * (a + a.T), 1e-12)
    assert_trees_close([found["x"]["s"], found["s"]["x"]], [4 * (a + a.T) @ x] * 2, 1e-12)
    assert_close(found["s"]["s"], 2 * x @ a @ x, 1e-12)


@pytest.mark.parametrize("outer", JACOBIANS)
@pytest.mark.parametrize("inner", JACOBIANS)
def test_jacobians_nest_in_any_order(rng, outer, inner):
    x, ids = rng.standard_normal(3), np.array([2, 0, 2])
    first = inner(lambda x: dk.sin(x[ids]) * dk.logsumexp(x))
    assert_close(outer(first)(x), plainly.jacobian(first)(x), 1e-7)
