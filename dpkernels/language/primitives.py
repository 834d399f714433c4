"""The elementwise primitives: each one's type rule, kernel expression, NumPy form and
derivative."""

import enum
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dpkernels.language import special
from dpkernels.language.types import Lanes

PYTHON_NUMBERS = (bool, int, float, complex)
_ALL = "biufc"


class Rule(enum.Enum):
    SAME = "computes in the promoted type"
    INEXACT = "computes in the smallest float type that holds the promoted one"
    DIVIDE = "turns integers into float64"
    PART = "gives a complex number's real type"
    COMPARE = "compares in the promoted type"
    TEST = "asks a question of a float"
    LOGICAL = "computes on truth values"
    JOIN = "makes a complex number of two real ones"
    SELECT = "promotes all but its condition"


class Primitive(NamedTuple):
    rule: Rule
    expression: str
    numpy: Callable[..., Lanes]
    # (call, gradient, result, *operands) -> one gradient per operand; None if it is piecewise flat
    derivative: Callable[..., tuple] | None = None
    kinds: str = "biuf"


def _inexact(x: Lanes) -> np.ndarray:
    return np.asarray(x, np.result_type(np.asarray(x).dtype, np.float16))


def _from_math(name: str) -> Callable[..., Lanes]:
    return lambda x: np.vectorize(getattr(math, name), otypes=[_inexact(x).dtype])(x)


def _sign(x: Lanes) -> Lanes:
    """NumPy 1 has another for complex numbers."""
    return x / np.where(x == 0, 1, np.abs(x)) if np.iscomplexobj(x) else np.sign(x)


def _joined(real: Lanes, imaginary: Lanes) -> np.ndarray:
    found = np.empty(np.broadcast(real, imaginary).shape, np.result_type(real, imaginary, "c8"))
    found.real, found.imag = real, imaginary
    return found


def _extreme_derivative(f: Lanes, g: Lanes, y: Lanes, a: Lanes, b: Lanes) -> tuple:
    """A tie shares the gradient."""
    share = f("where", a == b, 0.5 * g, g)
    return f("where", a == y, share, 0), f("where", b == y, share, 0)


def _power_derivative(f: Lanes, g: Lanes, y: Lanes, a: Lanes, b: Lanes) -> tuple:
    """x**0 is flat, and so is 0**b: neither may become 0 * inf. Only the points where that would
    happen are set apart, as a further derivative needs the formula at all others."""
    if isinstance(b, (int, float)):
        return (g * b * a ** (b - 1) if b else 0), 0
    a, b = f("_promoted", a, y), f("_promoted", b, y)
    flat = f("logical_and", b == 0, f("logical_not", f("isfinite", 1 / a)))
    base = f("where", flat, 1, a)
    return g * b * base ** (b - 1), g * y * f("log", f("where", a == 0, 1, a))


def _angle_derivative(f: Lanes, g: Lanes, y: Lanes, a: Lanes, b: Lanes) -> tuple:
    """a * a + b * b would overflow, or vanish, long before the derivative does."""
    length = _unless_zero(f, f("hypot", a, b))
    return g * (b / length / length), -g * (a / length / length)


def _unless_zero(f: Lanes, length: Lanes) -> Lanes:
    """At the origin, lengths and angles have the gradient 0, by convention."""
    return f("where", length == 0, 1, length)


def _logaddexp_derivative(f: Lanes, g: Lanes, y: Lanes, a: Lanes, b: Lanes) -> tuple:
    """Equal infinities share the gradient, as other equals do."""
    lead = f("where", f("logical_and", a == b, f("isinf", y)), 0, a - b)
    return g * f("sigmoid", lead), g * f("sigmoid", -lead)


def _bell(f: Lanes, x: Lanes) -> Lanes:
    """The sigmoid's slope. y * (1 - y) is all rounding error where y is near 1."""
    return f("sigmoid", x) * f("sigmoid", -x)


def _math(name: str, derivative: Callable[..., Lanes], kernel_name: str = "") -> Primitive:
    function = _from_math(name) if name.startswith("erf") else getattr(np, name)
    return Primitive(
        Rule.INEXACT,
        f"math.{kernel_name or name}({{0}})",
        function,
        lambda f, g, y, x: (g * derivative(f, y, x),),
        "biuf" if name.startswith("erf") else _ALL,
    )


def _compare(name: str, symbol: str, kinds: str = "biuf") -> Primitive:
    return Primitive(Rule.COMPARE, f"{{0}} {symbol} {{1}}", getattr(np, name), None, kinds)


_SIGN = "dl.where({0} == {0}, dl.cast({0} > 0, {dtype}) - dl.cast({0} < 0, {dtype}), {0})"

PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(Rule.SAME, "{0} + {1}", np.add, lambda f, g, y, a, b: (g, g), _ALL),
    "subtract": Primitive(
        Rule.SAME, "{0} - {1}", np.subtract, lambda f, g, y, a, b: (g, -g), "iufc"
    ),
    "multiply": Primitive(
        Rule.SAME, "{0} * {1}", np.multiply, lambda f, g, y, a, b: (g * b, g * a), _ALL
    ),
    "divide": Primitive(
        Rule.DIVIDE, "{0} / {1}", np.divide, lambda f, g, y, a, b: (g / b, -g * y / b), _ALL
    ),
    "floor_divide": Primitive(Rule.SAME, "{0} // {1}", np.floor_divide, None, "iuf"),
    "remainder": Primitive(
        Rule.SAME, "{0} % {1}", np.remainder, lambda f, g, y, a, b: (g, -g * (a // b)), "iuf"
    ),
    "power": Primitive(Rule.SAME, "{0} ** {1}", np.power, _power_derivative, "iufc"),
    "negative": Primitive(Rule.SAME, "-{0}", np.negative, lambda f, g, y, x: (-g,), "iufc"),
    "positive": Primitive(Rule.SAME, "{0}", np.copy, lambda f, g, y, x: (g,), _ALL),
    "absolute": Primitive(
        Rule.PART, "abs({0})", np.absolute, lambda f, g, y, x: (g * f("sign", x),), _ALL
    ),
    "real": Primitive(
        Rule.PART, "{0}", lambda x: np.array(np.real(x)), lambda f, g, y, x: (g,), _ALL
    ),
    "imag": Primitive(
        Rule.PART, "dl.where(False, {0}, 0)", lambda x: np.array(np.imag(x)), None, _ALL
    ),
    "conjugate": Primitive(Rule.SAME, "{0}", np.conjugate, lambda f, g, y, x: (g,), "iufc"),
    "copysign": Primitive(
        Rule.INEXACT,
        "math.copysign({0}, {1})",
        np.copysign,
        lambda f, g, y, a, b: (g * f("sign", a) * f("copysign", 1, b), 0),
    ),
    "nextafter": Primitive(
        Rule.INEXACT, "math.nextafter({0}, {1})", np.nextafter, lambda f, g, y, a, b: (g, 0)
    ),
    "sign": Primitive(Rule.SAME, _SIGN, _sign, None, "iufc"),
    "maximum": Primitive(Rule.SAME, "max({0}, {1})", np.maximum, _extreme_derivative),
    "minimum": Primitive(Rule.SAME, "min({0}, {1})", np.minimum, _extreme_derivative),
    "floor": Primitive(Rule.SAME, "math.floor({0})", np.floor),
    "ceil": Primitive(Rule.SAME, "math.ceil({0})", np.ceil),
    "trunc": Primitive(Rule.SAME, "math.trunc({0})", np.trunc),
    "rint": Primitive(Rule.INEXACT, "np.rint({0})", np.rint, None, _ALL),
    "round": Primitive(Rule.SAME, "np.rint({0})", np.round, None, "iufc"),
    "exp": _math("exp", lambda f, y, x: y),
    "exp2": _math("exp2", lambda f, y, x: y * math.log(2))._replace(expression="np.exp2({0})"),
    "expm1": _math("expm1", lambda f, y, x: f("exp", x)),
    "log": _math("log", lambda f, y, x: 1 / x),
    "log2": _math("log2", lambda f, y, x: 1 / (x * math.log(2))),
    "log10": _math("log10", lambda f, y, x: 1 / (x * math.log(10))),
    "log1p": _math("log1p", lambda f, y, x: 1 / (1 + x)),
    "sqrt": _math("sqrt", lambda f, y, x: 0.5 / y),
    "sin": _math("sin", lambda f, y, x: f("cos", x)),
    "cos": _math("cos", lambda f, y, x: -f("sin", x)),
    "tan": _math("tan", lambda f, y, x: 1 + y * y),
    "arcsin": _math("arcsin", lambda f, y, x: 1 / f("sqrt", (1 - x) * (1 + x)), "asin"),
    "arccos": _math("arccos", lambda f, y, x: -1 / f("sqrt", (1 - x) * (1 + x)), "acos"),
    "arctan": _math("arctan", lambda f, y, x: 1 / (1 + x * x), "atan"),
    "sinh": _math("sinh", lambda f, y, x: f("cosh", x)),
    "cosh": _math("cosh", lambda f, y, x: f("sinh", x)),
    "tanh": _math("tanh", lambda f, y, x: 4 * _bell(f, 2 * x)),
    "arcsinh": _math("arcsinh", lambda f, y, x: 1 / f("hypot", x, 1), "asinh"),
    "arccosh": _math("arccosh", lambda f, y, x: 1 / f("sqrt", x - 1) / f("sqrt", x + 1), "acosh"),
    "arctanh": _math("arctanh", lambda f, y, x: 1 / ((1 - x) * (1 + x)), "atanh"),
    "logaddexp": Primitive(
        Rule.INEXACT,
        "max({0}, {1}) + math.log1p(math.exp(dl.where({0} == {1}, 0, -abs({0} - {1}))))",
        np.logaddexp,
        _logaddexp_derivative,
    ),
    "erf": _math("erf", lambda f, y, x: 2 / math.sqrt(math.pi) * f("exp", -x * x)),
    "erfc": _math("erfc", lambda f, y, x: -2 / math.sqrt(math.pi) * f("exp", -x * x)),
    "erfinv": Primitive(
        Rule.INEXACT,
        "inverse_erf({0})",
        lambda x: np.vectorize(special.inverse_erf_on_host, otypes=[_inexact(x).dtype])(x),
        lambda f, g, y, x: (g * (math.sqrt(math.pi) / 2) * f("exp", y * y),),
    ),
    "gammaln": Primitive(
        Rule.INEXACT,
        "math.lgamma({0})",
        lambda x: np.vectorize(special.log_gamma_on_host, otypes=[_inexact(x).dtype])(x),
        lambda f, g, y, x: (g * special.digamma(f, x),),
    ),
    "_complex": Primitive(Rule.JOIN, "complex({0}, {1})", _joined),
    # The plain formula's derivative is inf / inf for large negative x.
    "sigmoid": Primitive(
        Rule.INEXACT,
        "1 / (1 + math.exp(-{0}))",
        lambda x: 1 / (1 + np.exp(-_inexact(x))),
        lambda f, g, y, x: (g * _bell(f, x),),
    ),
    "arctan2": Primitive(Rule.INEXACT, "math.atan2({0}, {1})", np.arctan2, _angle_derivative),
    "hypot": Primitive(
        Rule.INEXACT,
        "math.hypot({0}, {1})",
        np.hypot,
        lambda f, g, y, a, b: (g * (a / _unless_zero(f, y)), g * (b / _unless_zero(f, y))),
    ),
    # The first operand, in the type that the two promote to.
    "_promoted": Primitive(
        Rule.SAME,
        "{0}",
        lambda x, y: np.where(True, x, y),
        lambda f, g, y, a, b: (g, 0),
        _ALL,
    ),
    "less": _compare("less", "<"),
    "less_equal": _compare("less_equal", "<="),
    "greater": _compare("greater", ">"),
    "greater_equal": _compare("greater_equal", ">="),
    "equal": _compare("equal", "==", _ALL),
    "not_equal": _compare("not_equal", "!=", _ALL),
    "isnan": Primitive(Rule.TEST, "math.isnan({0})", np.isnan, None, _ALL),
    "isinf": Primitive(Rule.TEST, "math.isinf({0})", np.isinf, None, _ALL),
    "isfinite": Primitive(Rule.TEST, "math.isfinite({0})", np.isfinite, None, _ALL),
    "logical_and": Primitive(Rule.LOGICAL, "{0} & {1}", np.logical_and),
    "logical_or": Primitive(Rule.LOGICAL, "{0} | {1}", np.logical_or),
    "logical_xor": Primitive(Rule.LOGICAL, "{0} ^ {1}", np.logical_xor),
    "logical_not": Primitive(Rule.LOGICAL, "~{0}", np.logical_not),
    "bitwise_and": Primitive(Rule.SAME, "{0} & {1}", np.bitwise_and, None, "biu"),
    "bitwise_or": Primitive(Rule.SAME, "{0} | {1}", np.bitwise_or, None, "biu"),
    "bitwise_xor": Primitive(Rule.SAME, "{0} ^ {1}", np.bitwise_xor, None, "biu"),
    "left_shift": Primitive(Rule.SAME, "{0} << {1}", np.left_shift, None, "iu"),
    "right_shift": Primitive(Rule.SAME, "{0} >> {1}", np.right_shift, None, "iu"),
    "invert": Primitive(Rule.SAME, "~{0}", np.invert, None, "biu"),
    "where": Primitive(
        Rule.SELECT,
        "dl.where({0}, {1}, {2})",
        np.where,
        lambda f, g, y, c, a, b: (0, f("where", c, g, 0), f("where", c, 0, g)),
        _ALL,
    ),
}

# Where a primitive's expression differs for booleans, integers or complex numbers.
EXACT_EXPRESSIONS = {
    ("add", "b"): "{0} | {1}",
    ("multiply", "b"): "{0} & {1}",
    ("absolute", "b"): "{0}",
    ("maximum", "b"): "{0} | {1}",
    ("minimum", "b"): "{0} & {1}",
    **{("power", kind): "integer_power({0}, {1})" for kind in "iu"},
    **{(name, kind): "{0}" for name in ("floor", "ceil", "trunc", "round") for kind in "biu"},
    **{("imag", kind): "{0} ^ {0}" for kind in "biu"},
    ("real", "c"): "{0}.real",
    ("imag", "c"): "{0}.imag",
    ("conjugate", "c"): "{0}.conjugate()",
    ("sign", "c"): "dl.direction({0})",
}
HELPERS = {"integer_power": special.integer_power, "inverse_erf": special.inverse_erf}

BINARY_OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide",
    "floordiv": "floor_divide", "mod": "remainder", "pow": "power",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "left_shift", "rshift": "right_shift",
}  # fmt: skip
OTHER_OPERATORS = {
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
    "eq": "equal", "ne": "not_equal",
    "neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert",
}  # fmt: skip


ON_NUMBERS = {
    name: getattr(operator, f"__{method}__")
    for method, name in {**BINARY_OPERATORS, **OTHER_OPERATORS}.items()
}


def on_numbers(name: str, *numbers: complex) -> complex:
    """A primitive on Python numbers: Python's own operator, or else NumPy's function.

    Where floats overflow or are divided by zero, the answer is IEEE's, as on a device.
    """
    if name in ON_NUMBERS:
        try:
            return ON_NUMBERS[name](*numbers)
        except ArithmeticError:
            if name not in ("divide", "power") and float not in map(type, numbers):
                raise
            numbers = tuple(number + 0.0 for number in numbers)
    given = [
        np.array(n, (np.float64 if abs(n) >> 63 else np.int64) if type(n) is int else None)
        for n in numbers
    ]
    with np.errstate(all="ignore"):
        return PRIMITIVES[name].numpy(*given).item()


def install_operators(cls: type, call: Callable[..., Lanes]) -> None:
    """Give a class Python's operators, as `call(primitive, *operands)`."""
    for method, name in {**BINARY_OPERATORS, **OTHER_OPERATORS}.items():
        setattr(cls, f"__{method}__", lambda *operands, name=name: call(name, *operands))
    for method, name in BINARY_OPERATORS.items():
        setattr(cls, f"__r{method}__", lambda a, b, name=name: call(name, b, a))
