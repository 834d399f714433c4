"""Random elementwise expressions on special values: eager against NumPy, and fused against both."""

import math

import numpy as np
import pytest
from scipy import special

import dpkernels as dk
from tests.fuzz.budget import seeds

DTYPES = [np.dtype(code) for code in "?bBhHiIlLefdFD"]
NUMBERS = [True, 0, 1, 2, 3, -1, -2, 7, 300, 2**53 + 1, 2**63, -(10**20), 0.0, -0.0, 0.5, -2.5]
NUMBERS += [1e9, math.inf, math.nan, 1 + 2j]
OPS = {op.name[4:]: op for op in dk.ops.dk if hasattr(op, "expression") and op.name[4] != "_"}
SIZE = 203
FROM_SCIPY = "erfc", "erfinv", "digamma"


def inexact(x):
    return x.astype(np.result_type(x.dtype, "f2"))


def by_math(name, x):
    return np.vectorize(getattr(math, name), otypes=["f8"])(x)


def through_float64(function):
    return lambda x: function(x.astype("f8")).astype(inexact(x).dtype)


def gammaln(x):
    """SciPy's loggamma keeps its digits near the roots at 1 and 2, and its gammaln does not."""
    found = special.gammaln(np.where(np.isinf(x), np.inf, x))
    return np.where((x > 0.5) & (x < 2.5), special.loggamma(x + 0j).real, found)


def gelu(x):
    wide = x.astype("f8")
    return (0.5 * wide * by_math("erfc", -wide / 2**0.5)).astype(
        x.dtype if x.dtype.kind == "f" else "f8"
    )


def muladd(a, b, c):
    """A product of float16 stays in float32 until the sum is stored."""
    product = weakly("multiply", a, b)
    total = weakly("add", product, c)
    if product.dtype != "f2":
        return total
    product = weakly("multiply", *(np.asarray(x).astype("f2").astype("f4") for x in (a, b)))
    return weakly("add", product, c).astype(total.dtype)


def sign(x):
    """z / |z|, as in NumPy 2. The standard makes it NaN if either part is."""
    if x.dtype.kind != "c":
        return np.sign(x)
    wide = x.astype(np.clongdouble)
    found = np.where(x == 0, 0, wide / abs(wide))
    found = np.where(np.isinf(x.real) & ~np.isinf(x.imag), np.sign(x.real), found)
    found = np.where(np.isinf(x.imag) & ~np.isinf(x.real), 1j * np.sign(x.imag), found)
    return np.where(np.isnan(x), np.nan, found).astype(x.dtype)


def whole(name):
    return lambda x: getattr(np, name)(x) if x.dtype.kind == "f" else x


# Where NumPy lacks a function, or versions of it differ.
MODELS = {
    "erf": through_float64(lambda x: by_math("erf", x)),
    **{name: through_float64(getattr(special, name)) for name in FROM_SCIPY},
    "gammaln": through_float64(gammaln),
    "sigmoid": through_float64(lambda x: 1 / (1 + np.exp(-x))),
    "silu": through_float64(lambda x: x / (1 + np.exp(-x))),
    "softplus": through_float64(lambda x: np.logaddexp(x, 0)),
    "gelu": gelu,
    "rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "relu": lambda x: weakly("where", x <= 0, 0, x),
    "square": lambda x: np.square(weakly("multiply", x, 1)),
    "muladd": muladd,
    "clip": lambda x, low, high: weakly("minimum", weakly("maximum", x, low), high),
    "positive": np.copy,
    "reciprocal": lambda x: weakly("divide", 1, x),
    "round": np.round,
    "sign": sign,
    "signbit": lambda x: np.signbit(inexact(x)),
    **{name: whole(name) for name in ("floor", "ceil", "trunc")},
}
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")


def weakly(name, *operands):
    """NumPy 2's function, whichever NumPy is installed."""
    if name in MODELS:
        return MODELS[name](*operands)
    if name.startswith("logical"):
        return getattr(np, name)(*(np.asarray(each != 0) for each in operands))
    head = [np.asarray(operands[0] != 0)] if name == "where" else []
    values = operands[len(head) :]
    kinds = [np.asarray(each).dtype.kind if type(each) is not int else "i" for each in values]
    if name in COMPARISONS and set(kinds) <= set("biu"):
        return getattr(np, name)(*(np.asarray(each, object) for each in values)).astype(bool)
    typed = [each.dtype for each in values if isinstance(each, np.ndarray)]
    dtype = np.result_type(*typed) if typed else np.dtype(bool)
    rank = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
    if rank[widest := max(kinds, key=rank.get)] > rank[dtype.kind]:
        default = {"i": "i8", "f": "f8", "c": "c8" if dtype.kind == "f" else "c16"}[widest]
        dtype = np.result_type(dtype, default)
    if name == "divide" and dtype.kind in "biu":
        dtype = np.dtype("f8")
    if name in ("arctan2", "hypot", "copysign", "nextafter", "logaddexp"):
        dtype = np.result_type(dtype, "f2")
    for each in values:
        limits = dtype.kind in "iu" and type(each) is int and np.iinfo(dtype)
        if limits and not limits.min <= each <= limits.max:
            raise OverflowError
    return getattr(np, name)(*head, *(np.asarray(each).astype(dtype) for each in values))


def special_values(rng, dtype):
    if dtype.kind == "c":
        values = np.empty(SIZE, dtype)
        values.real, values.imag = (special_values(rng, values.real.dtype) for _ in range(2))
        return values
    if dtype.kind == "b":
        return rng.random(SIZE) < 0.5
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        edges = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, limits.max, limits.min, limits.tiny]
        edges += [0.5, 2.5, 88, -104, 1000.25, -60000]
        ordinary = 3 * rng.standard_normal(SIZE)
    else:
        limits = np.iinfo(dtype)
        edges = [0, 1, 2, limits.min, limits.max, limits.max - 1, min(2**53 + 1, limits.max)]
        edges += [min(2**53, limits.max), max(-1, limits.min)]
        ordinary = rng.integers(max(limits.min, -9), 10, SIZE)
    chosen = rng.choice(np.array(edges, dtype), SIZE)
    return np.where(rng.random(SIZE) < 0.5, chosen, ordinary.astype(dtype))


def assert_same(got, wanted, what, operands, half=False):
    assert got.dtype == wanted.dtype, what
    right = got == wanted
    if got.dtype.kind in "fc":
        limits = np.finfo(got.dtype)
        relative = max(limits.eps * (300 if limits.bits > 16 else 16), 0.02 * half)
        floor = limits.tiny * (1e4 if limits.bits > 16 else 4)
        right |= np.isclose(got, wanted, relative, floor, equal_nan=True)
        if got.dtype.kind == "c":  # how an overflow splits between the parts is not defined
            right |= ~np.isfinite(got) & ~np.isfinite(wanted)
    at = np.argmin(right)
    given = [each[at] if np.ndim(each) else each for each in operands]
    assert right.all(), f"{what} of {given} is {got[at]}, not {wanted[at]}"


def grow(rng, nodes, program, names):
    """Append the result of one op, which must be NumPy's or a refusal."""
    name = names.pop()
    for _ in range(20):
        count = OPS[name].expression.inputs
        sources = [int(len(nodes) * rng.random() ** 0.7) for _ in range(count)]
        if count > 1 and rng.random() < 0.4:
            sources[rng.integers(count)] = [NUMBERS[rng.integers(len(NUMBERS))]]
        operands = [each[0] if isinstance(each, list) else nodes[each] for each in sources]
        try:
            got = OPS[name](*operands)
        except TypeError as error:
            assert "does not take" in str(error)
            continue
        except (OverflowError, ValueError) as error:
            with pytest.raises(type(error)):
                weakly(name, *operands)
            continue
        try:
            wanted = weakly(name, *operands)
        except ValueError:  # an integer array of negative exponents, which is a stated limit
            continue
        kinds = [getattr(each, "dtype", each) for each in operands]
        assert_same(got, wanted, f"{name}{kinds}", operands)
        computed = sources[-1] in range(len(nodes) - len(program), len(nodes))
        if name in ("signbit", "copysign") and computed and np.isnan(operands[-1]).any():
            continue  # fused, a NaN may be made with the other sign
        nodes.append(got)
        program.append((name, sources))
        return


@seeds(4)
def test_eager_and_fused_expressions_agree_with_numpy(device, seed):
    rng = np.random.default_rng(seed)
    order = np.random.default_rng(seed // 4).permutation(sorted(OPS)).tolist()
    names = order[seed % 4 :: 4]  # a round takes every op once
    inputs = [special_values(rng, DTYPES[n]) for n in rng.integers(len(DTYPES), size=4)]
    inputs.append(special_values(rng, np.dtype(rng.choice(["f4", "f8"]))))
    nodes, program = list(inputs), []
    with np.errstate(all="ignore"), dk.runtime.modes.changed(poison=0x55):
        while names:
            grow(rng, nodes, program, names)
        numbers = [each[0] for _, sources in program for each in sources if isinstance(each, list)]
        as_arguments = rng.random(len(numbers)) < 0.5

        @dk.fuse
        def whole_program(*given):
            values, passed = list(given[: len(inputs)]), iter(given[len(inputs) :])
            chosen = iter(zip(numbers, passed, as_arguments))

            def number():
                constant, argument, as_argument = next(chosen)
                return argument if as_argument else constant

            for name, sources in program:
                value = OPS[name](
                    *(number() if isinstance(n, list) else values[n] for n in sources)
                )
                half = nodes[len(values)].dtype == "f2"  # which `fuse` keeps in float32
                values.append(value.astype("f2") if half else value)
            return values[len(inputs) :]

        fused = whole_program(*inputs, *numbers)
        for got, wanted, step in zip(fused, nodes[len(inputs) :], program, strict=True):
            assert_same(got, wanted, f"fused {step}", nodes)
    assert len(program) > len(OPS) // 6
