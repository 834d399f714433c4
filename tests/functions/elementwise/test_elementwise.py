import math

import numpy as np
import pytest

import dpkernels as dk
from tests.samples import random_view, swiglu
from tests.support import assert_close, assert_equal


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


def test_a_fused_function_is_one_launch_and_passes_opcheck(device, rng):
    x, gate = rng.standard_normal((5, 33), "f4"), rng.standard_normal(33, "f4")
    dk.opcheck(swiglu, x, gate)
    assert_close(swiglu(x, gate=gate), x * gate / (1 + np.exp(-gate)))
    x, gate = dk.asarray(x), dk.asarray(gate)
    with dk.profile() as profile:
        swiglu(x, gate=gate)
    assert [event.name for event in profile.events] == ["swiglu"]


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


def test_out_beside_its_own_transpose(device):
    a = dk.asarray([[0, 1], [2, 3]], "f4")
    assert_equal(dk.add(a, a.T, out=a), [[0, 3], [3, 6]])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: x**-12,
        lambda x, k: x / 10**k,
        lambda x, k: x * 2**-k + (k > 0) + (k > 1),
        lambda x, k: x * (k**20 % 7) * (-k // 3),
        lambda x, k: x ** (k - 21) * dk.sigmoid(x * 0 + k / 60),
    ],
)
def test_python_numbers_keep_pythons_arithmetic_when_fused(device, function):
    x = np.array([0.5, 2, 3])
    assert_close(dk.fuse(function)(x, 20), function(x, 20).astype(float), 1e-14)


@pytest.mark.parametrize("number", [math.inf, math.nan, -0.0, 1e20])
def test_a_fused_constant_takes_the_type_of_each_array_beside_it(device, number):
    def both(single, double):
        return single * number, double * number

    arrays = np.ones(3, "f4"), np.ones(3, "f8")
    for got, x in zip(dk.fuse(both)(*arrays), arrays):
        assert got.dtype == x.dtype and str(got) == str(np.full(3, number, x.dtype))


def test_numbers_alone(device):
    assert_close(
        dk.fuse(lambda x, k: x * dk.sigmoid(k))(np.ones(1), 0.3), [0.574442516811659], 1e-14
    )
    assert (dk.divide(1, 0), dk.add(True, True)) == (np.inf, True)
    assert np.isnan(dk.power(-8.0, 0.5))
    with pytest.raises(ZeroDivisionError):
        dk.fuse(lambda x, k: x * (1 // k))(np.ones(1), 0)


@pytest.mark.parametrize(("power", "slopes"), [(-1, [-0.25, -4]), (0, [0, 0]), (-2, [-0.25, -16])])
def test_gradients_of_integer_powers(device, power, slopes):
    x = np.array([2, 0.5], "f4")
    for raised in (lambda x: x**power, lambda x: dk.power(x, np.full(2, power, "i1"))):
        assert_equal(dk.grad(lambda x, raised=raised: dk.sum(raised(x)))(x), slopes)


def test_a_power_at_its_special_points(device):
    two, zero = np.float32(2), np.float32(0)
    assert dk.grad(dk.grad(dk.power, 0), 1)(two, zero) == 0.5
    assert dk.grad(dk.grad(dk.power, 1), 0)(two, zero) == 0.5
    assert dk.grad(dk.power, (0, 1))(zero, zero) == (0, 0)
    assert dk.grad(dk.power, (0, 1))(zero, two) == (0, 0)
    assert dk.grad(dk.power)(np.float32(100), np.uint8(0)) == 0


def test_integers_of_both_signs_compare_exactly(device):
    big, signed = np.array([2**53 + 1, 2**64 - 1], "u8"), np.array([2**53, -1])
    found = dk.fuse(lambda a, b, k: (a == b, a > b, a > k, b < 2**63, -k < a))(big, signed, -1)
    assert_equal(np.array(found), [[False] * 2, *[[True] * 2] * 4])


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8"])
def test_the_least_integer_wraps_inside_a_fused_function(device, dtype):
    def wrapped(x):
        return abs(x) < 0, -x < 0, abs(x) * 1.0, -x * 1.0

    def divided(x):  # which has no vectors
        return abs(x) // 7, -x // 7, *wrapped(x)

    x = np.array([np.iinfo(dtype).min, -9, 0, 9, np.iinfo(dtype).max], dtype)
    for function in (wrapped, divided):
        dk.tree_map(assert_equal, dk.fuse(function)(x), function(x))


def test_complex_division_by_zero_writes_every_element(device):
    top, bottom = np.full(40, 1 + 1j, "c8"), np.arange(40).astype("c8")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(dk.divide(top, bottom), top / bottom, 1e-6)


def test_stable_formulas_stay_stable(device):
    def slope(op, *x):
        return dk.grad(op)(*map(np.float32, x))

    assert_equal(dk.grad(dk.logsumexp)(np.full(4, -1e9, "f4")), [0.25] * 4)
    assert_close(dk.softplus(np.array([0, 5, 4e9], "u4")), np.logaddexp([0, 5, 4e9], 0), 1e-15)
    for got, wanted in [
        (slope(dk.sigmoid, 20), math.exp(-20)),
        (slope(dk.tanh, 10), 4 * math.exp(-20)),
        (slope(dk.arctan2, 3e20, 4e20), 0.16e-20),
        (slope(dk.arcsin, 1 - 2**-20), (2**-19 - 2**-40) ** -0.5),
        (dk.gelu(np.float32(-6)), -3 * math.erfc(18**0.5)),
    ]:
        assert got == pytest.approx(wanted, rel=1e-5, abs=0)
    many = np.zeros(70_000, "f2")
    assert np.abs(dk.vjp(dk.log_softmax, many)[1](many + 1)[0]).max() < 0.01


def test_writes_inside_a_fused_function(device):
    def aliased(x, k):
        y = z = x * 2
        y += k
        return y * z

    def alone(x, k):
        twice = k
        twice *= 2
        y = +x
        y += twice
        return y * k

    def on_its_argument(x, k):
        x += k
        return x

    x = np.ones(2, "f4")
    assert_equal(dk.fuse(alone)(x, 2.0), [10, 10])
    for function, message in (
        (aliased, "in place"),
        (on_its_argument, "argument in place"),
        (lambda x, k: dk.add(x, k, out=x), "out="),
    ):
        with pytest.raises(TypeError, match=message):
            dk.fuse(function)(x, 2.0)


def test_a_nan_constant_is_compiled_once(device, monkeypatch):
    from dpkernels.functions.elementwise import generator

    masked = dk.fuse(lambda x: dk.where(x > 0, x, float("nan")))
    masked(np.ones(1, "f4"))
    monkeypatch.setattr(generator, "generate", lambda *given: pytest.fail("a miss"))
    assert_equal(masked(np.zeros(1, "f4")), [np.nan])
