import math

import numpy as np
import pytest

import dpkernels as dk
from tests.support import assert_close, assert_equal


def random_view(rng, shape):
    """Equal views of a host and a device array, with random steps and axis order."""
    order = rng.permutation(len(shape))
    steps = rng.choice([1, 1, 2, -1, -3], len(shape))
    host = rng.integers(-9, 9, [shape[axis] * abs(steps[axis]) + 1 for axis in order]).astype("f4")
    index = tuple(slice(1, None, step) if step > 0 else slice(None, 0, step) for step in steps)
    back = tuple(np.argsort(order).tolist())
    placed = dk.transpose(dk.asarray(host), back)
    return host.transpose(back)[index], placed[index] if shape else placed


def test_muladd_over_random_shapes_and_strides(device, rng):
    for _ in range(150):
        shape = rng.choice([1, 2, 3, 5, 17, 33], rng.integers(0, 5)).tolist()
        shapes = [
            [n if rng.random() < 0.7 else 1 for n in shape][rng.integers(0, 2) :] for _ in range(3)
        ]
        (a, b, c), placed = zip(*(random_view(rng, each) for each in shapes))
        assert_equal(dk.muladd(*placed), a * b + c)
        _, out = random_view(rng, shape)
        assert dk.muladd(*placed, out=out) is out
        assert_equal(out, np.broadcast_to(a * b + c, shape))


@pytest.mark.parametrize(
    ("a", "b", "c", "result"),
    [
        ("f4", 2.5, 1, "f4"),
        ("f2", 2.0, "f2", "f2"),
        ("i1", 100, "i1", "i1"),
        ("i4", 0.5, 1, "f8"),
        ("u1", "i1", "f2", "f4"),
        ("f4", np.float64(2), 1, "f8"),
        ("i8", "u8", 1, "f8"),
        ("?", "?", "?", "?"),
        ("?", 3, True, "i8"),
        ("f4", 1j, "f4", "c8"),
        ("c16", "i4", 1.5, "c16"),
    ],
)
def test_numpy_2_promotion(device, a, b, c, result):
    a, b, c = (
        (np.arange(37) % 5).astype(each) if isinstance(each, str) else each for each in (a, b, c)
    )
    out = dk.muladd(a, b, c)
    assert out.dtype == result
    assert_equal(out, a.astype(result) * np.asarray(b, result) + np.asarray(c, result))


def test_integer_division_remainder_and_power(device):
    a, b = np.array([7, -7, 7, -7, 100], "i1"), np.array([2, 2, -2, -2, 3], "i1")
    found = dk.fuse(lambda a, b: (a // b, a % b, a ** abs(b), a / b, a < 1000))(a, b)
    for got, wanted in zip(found, (a // b, a % b, a ** abs(b), a / b, [True] * 5)):
        assert got.dtype == np.asarray(wanted).dtype
        assert_equal(got, wanted)


@pytest.mark.parametrize("target", [np.s_[:-1], np.s_[1:], np.s_[:0:-1]])
def test_an_out_that_overlaps_an_input(device, target):
    host = np.arange(20_001, dtype="f4")
    x = dk.asarray(host)
    dk.muladd(x[:-1], 2.0, x[:1], out=x[target])
    host[target] = host[:-1] * 2 + host[:1]
    assert_equal(x, host)


def test_out_in_fortran_order_or_on_the_host(device, rng):
    x = rng.standard_normal((40, 50), "f4")
    for out in (dk.empty((50, 40)).T, np.empty((40, 50), "f8", order="F")):
        assert dk.muladd(x, 2.0, x, out=out) is out
        assert_close(out, 3 * x)


def test_refusals(device):
    x = dk.zeros((2, 3))
    for call, error, message in [
        (lambda: dk.muladd(x, x.T, 1.0), ValueError, r"\(2, 3\), \(3, 2\)"),
        (lambda: dk.muladd(x, x, 1.0, out=dk.empty(3)), ValueError, "out has shape"),
        (lambda: dk.muladd(x, x, 1.0, out=dk.empty((2, 3), "i4")), TypeError, "cannot hold"),
        (
            lambda: dk.muladd(x, x, 1.0, out=dk.broadcast_to(x[0], (2, 3))),
            ValueError,
            "broadcast view",
        ),
        (lambda: dk.muladd(x, "2", 1.0), TypeError, "b must be an array or a number"),
        (lambda: dk.muladd(dk.zeros(2, "i1"), 300, 1), OverflowError, "300"),
        (lambda: dk.power(dk.zeros(2, "i4"), -1), ValueError, "negative"),
        (lambda: dk.fuse(lambda x: x if x > 0 else -x)(x), TypeError, "dk.where"),
        (lambda: dk.fuse(lambda x: math.exp(x))(x), TypeError, "dk.exp"),
        (lambda: dk.fuse(lambda y: y + np.ones(3))(x), TypeError, "as an argument"),
    ]:
        with pytest.raises(error, match=message):
            call()


@dk.fuse
def swiglu(x, gate):
    return x * gate / (1 + dk.exp(-gate))


def test_a_fused_function_is_one_launch_and_passes_opcheck(device, rng, monkeypatch):
    from dpkernels.functions import elementwise_launch

    x, gate = rng.standard_normal((5, 33), "f4"), rng.standard_normal(33, "f4")
    dk.opcheck(swiglu, x, gate)
    launches = []
    monkeypatch.setattr(
        elementwise_launch, "launch", lambda *given: launches.append(dk.launch(*given))
    )
    assert_close(swiglu(x, gate=gate), x * gate / (1 + np.exp(-gate)))
    assert len(launches) == 1


def test_several_outputs_numpy_calls_flags_and_scalars(device, rng):
    @dk.fuse
    def both(x, y, leak, flipped=False):
        kept = np.where(x > 0, x, (1 - leak) * x)
        return -kept if flipped else kept, np.tanh(x) + y

    x, y = rng.standard_normal(7, "f4"), rng.standard_normal((3, 7), "f4")
    (first, second), pullback = dk.vjp(lambda x, y: both(x, y, 0.75, flipped=True), x, y)
    assert first.dtype == "f4"
    assert_close(first, -np.where(x > 0, x, x / 4))
    assert_close(second, np.tanh(x) + y)
    assert_close(
        pullback((np.ones_like(x), np.ones_like(y)))[0],
        3 / np.cosh(x) ** 2 - np.where(x > 0, 1, 0.25),
    )


def test_a_changed_constant_reaches_a_fused_function(device):
    settings = {"scale": 2.0}
    scaled = dk.fuse(lambda x: x * settings["scale"])
    assert_equal(scaled(np.ones(1, "f4")), [2])
    settings["scale"] = 3.0
    assert_equal(scaled(np.ones(1, "f4")), [3])


@pytest.mark.parametrize(
    ("op", "slopes"),
    [(dk.sigmoid, [0, 0]), (dk.silu, [0, 1]), (dk.softplus, [0, 1]), (dk.gelu, [0, 1])],
)
def test_activations_have_finite_gradients_far_out(device, op, slopes):
    assert_close(
        dk.grad(lambda x: dk.sum(op(x)))(np.array([-200, 200], "f4")), np.array(slopes, float)
    )
