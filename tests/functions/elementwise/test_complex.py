"""Complex functions beside NumPy's, which are C99's, and their derivatives."""

import cmath
import itertools

import numpy as np
import pytest

import dpkernels as dk
from tests.support import assert_close, assert_equal

NAMES = """exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh arcsin arccos arctan
arcsinh arccosh arctanh""".split()  # noqa: SIM905
# Where the standard differs from some C libraries, or from NumPy's formula.
BY_THE_STANDARD = {
    "expm1": [(np.inf, 0.0, np.inf, 0.0), (-np.inf, np.nan, -1, 0), (np.nan, 0.0, np.nan, 0)],
    "tanh": [(0.0, np.inf, 0, np.nan), (np.inf, 2, 1, 0), (np.inf, np.nan, 1, 0)],
    "arccosh": [(0.0, np.nan, np.nan, np.pi / 2)],
}


def grid(values, dtype):
    found = np.empty((len(values), len(values)), dtype)
    found.real, found.imag = np.meshgrid(values, values)
    return found.ravel()


def every_function(z):
    return [getattr(dk, name)(z) for name in NAMES]


@pytest.fixture(params=["c8", "c16"])
def dtype(request):
    return dk.default_device().narrowed(request.param)


def test_values_over_the_whole_range(dtype, rng):
    limits = np.finfo(dtype)
    sizes = [0.0, 1e-30, 1e-9, 0.3, 0.5, 1, 1.001, 2, 30, 88.9, 1e9, 1e25, limits.max / 2]
    z = grid([*sizes, *np.negative(sizes), *rng.standard_normal(9)], dtype)
    for name, got in zip(NAMES, dk.fuse(every_function)(z)):
        with np.errstate(all="ignore"):
            wide = z.astype("c16")
            wanted = getattr(np, name)(wide)
            if name == "sqrt":  # on Windows, NumPy halves the roots of the largest numbers
                wanted = np.vectorize(cmath.sqrt)(wide)
            if name in ("log1p", "expm1"):
                series = wide + wide * wide / (2 if name == "expm1" else -2)
                wanted = np.where(abs(wide) < 1e-8, series, wanted)
            wanted = wanted.astype(dtype)
            counts = np.isfinite(wanted) & ((name != "exp2") | (abs(z) < 3))
            counts &= (name != "expm1") | (z.real < 700)
            errors = abs(got - wanted)[counts] / (abs(wanted[counts]) + limits.tiny / limits.eps)
        assert errors.max() < 16 * limits.eps, (name, z[counts][errors.argmax()])


def test_infinities_nans_and_signed_zeros(dtype):
    z = grid([0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, np.inf, -np.inf, np.nan], dtype)
    for name, got in zip(NAMES, dk.fuse(every_function)(z)):
        for x, y, *wanted in BY_THE_STANDARD.get(name, ()):
            (at,) = (n for n, each in enumerate(z) if repr(complex(each)) == repr(complex(x, y)))
            np.testing.assert_allclose([got[at].real, abs(got[at].imag)], wanted, 1e-6)
        with np.errstate(all="ignore"):
            wanted = getattr(np, name)(z)
        for part in (np.real, np.imag):
            ours, theirs, counts = part(got), part(wanted), np.isfinite(z)
            if name not in ("expm1", "exp2", "log1p", "tanh", "tan", "arccosh"):
                close = np.isclose(abs(ours), abs(theirs), 1e-5, 1e-6, equal_nan=True)
                assert close.all(), (name, z[~close], got[~close], wanted[~close])
                counts = ~np.isnan(z) & (np.isfinite(z) | name.startswith(("arc", "log", "sqrt")))
            counts &= ~np.isnan(theirs) & ((theirs != 0) | (name not in ("expm1", "log1p")))
            assert_equal(np.signbit(ours[counts]), np.signbit(theirs[counts]))


def test_the_sign_of_an_infinity_is_its_direction_unless_a_part_is_nan(dtype):
    z = grid([2, np.inf, -np.inf, np.nan], dtype)
    found = dk.asnumpy(dk.sign(z))
    assert_equal(found[[1, 2, 4, 8]], [1, -1, 1j, -1j])
    assert np.isnan(found[np.isnan(z)].view(z.real.dtype)).all()


def test_powers_signs_and_tests(dtype):
    z = grid([0.0, 1, -1, 0.5, -3], dtype)
    for exponent in (0, 1, 7, -2, 0.5, 1 + 2j):
        with np.errstate(all="ignore"):
            wanted = np.power(z, dtype.type(exponent))
        np.testing.assert_allclose(dk.power(z, exponent), wanted, 1e-5, 1e-6)
    assert_equal(dk.power(z, 7), z**7)
    assert_close(dk.sign(z), z / np.where(z == 0, 1, abs(z)))
    odd = grid([1.5, -2.5, np.inf, np.nan], dtype)
    for name in ("isnan", "isinf", "isfinite", "round", "logical_not"):
        np.testing.assert_array_equal(getattr(dk, name)(odd), getattr(np, name)(odd))
    assert_equal(dk.sum(np.array([complex(1, np.inf), 2], dtype)).real, 3)
    assert_equal(dk.full(2, 1 + 2j), np.full(2, 1 + 2j, "c8"))


@dk.kernel
def in_a_kernel(item, z, out):
    i = item.get_id(0)
    out[i, 0], out[i, 1] = cmath.exp(z[i]) + np.sqrt(z[i]), z[i] ** 2.5 / z[i] ** 2
    length, angle = cmath.polar(z[i])
    out[i, 2], out[i, 3] = cmath.rect(length, -angle), cmath.sqrt(z[i].real) + cmath.isnan(z[i])


def test_kernels_have_them_too(rng):
    z, out = grid(rng.standard_normal(5), "c8"), dk.empty((25, 4), "c8")
    dk.launch(in_a_kernel, 25, dk.asarray(z), out)
    wanted = [np.exp(z) + np.sqrt(z), np.sqrt(z), z.conj(), np.sqrt(z.real.astype("c8"))]
    assert_close(out, np.stack(wanted, 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda z, x: sum(every_function(z * x)),
        lambda z, x: abs(z) * dk.imag(dk.conj(z) * x) + dk.sign(z + x) * dk.real(z) + z**x / z,
        lambda z, x: abs(dk.exp(1j * dk.maximum(x, 0.5)) + 2) + dk.imag(x) + dk.abs(x),
    ],
)
def test_derivatives_agree_with_differences(function, rng):
    z, x = (
        (rng.uniform(0.2, 0.8, (7, 2)) @ [1, 1j]).astype("c8"),
        rng.uniform(0.6, 1, 7).astype("f4"),
    )
    op, given = dk.fuse(function).specialised((z, x), {})
    is_long = len(op.expression.steps) > 25
    dk.opcheck(op, *given, checks=["gradient", "jvp", *["second_gradient"] * (not is_long)])


def test_gradients_follow_jaxs_convention():
    assert dk.grad(lambda z: abs(z) ** 2)(3 + 4j) == pytest.approx(6 - 8j)
    assert dk.grad(lambda z: dk.real(dk.sin(z)))(1 + 1j) == pytest.approx(cmath.cos(1 + 1j))
    for jit, compute in itertools.product((dk.jit, lambda f: f), (dk.grad, dk.jacfwd)):
        slope = jit(compute(lambda t: dk.imag(dk.exp(2j * t))))(np.float32(0.3))
        assert slope.dtype == np.float32 and float(slope) == pytest.approx(2 * np.cos(0.6))
    with pytest.raises(TypeError, match="return its real part"):
        dk.grad(dk.sin)(1j)
    with pytest.raises(TypeError, match="jacfwd needs real arguments"):
        dk.jacfwd(dk.sin)(np.ones(2, "c8"))
