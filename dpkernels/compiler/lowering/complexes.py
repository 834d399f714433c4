"""Complex scalars in the language's functions and operators, and `cmath`."""

import functools
import operator
from collections.abc import Callable

from numba import types

from dpkernels.compiler.lowering import arithmetic, complex_functions
from dpkernels.compiler.lowering.complex_functions import Pair
from dpkernels.compiler.lowering.emitter import RULES, Emitter, Value
from dpkernels.compiler.lowering.reals import Real, where

Rule = Callable[..., Value]


def _parts(e: Emitter, *values: Value) -> list[Real]:
    """In the precision that they share."""
    floats = [x.dtype for x in values if isinstance(x.dtype, (types.Float, types.Complex))]
    wide = any(each in (types.float64, types.complex128) for each in floats or [e.default_float])
    dtype, found = types.complex128 if wide else types.complex64, []
    for value in values:
        fields = e.context.make_complex(e.builder, dtype, e.cast(value, dtype).ir)
        found += [Real(e, Value(dtype.underlying_float, x)) for x in (fields.real, fields.imag)]
    return found


def _joined(pair: Pair) -> Value:
    e, dtype = pair[0].e, getattr(types, f"complex{2 * pair[0].limits.bits}")
    fields = e.context.make_complex(e.builder, dtype)
    fields.real, fields.imag = (part.value.ir for part in pair)
    return Value(dtype, fields._getvalue())


def _of_parts(function: Callable[..., Pair | Real]) -> Rule:
    def rule(e: Emitter, *values: Value) -> Value:
        found = function(*_parts(e, *values))
        return found.value if isinstance(found, Real) else _joined(found)

    return rule


@_of_parts
def _divide(a: Real, b: Real, c: Real, d: Real) -> Pair:
    """Smith's method, as in NumPy. numba's own ends the work-item on a zero divisor."""
    is_steep = abs(c) < abs(d)
    large, small = where(is_steep, d, c), where(is_steep, c, d)
    p, q, ratio = where(is_steep, b, a), where(is_steep, a, b), small / large
    below = large + small * ratio
    parts = p + q * ratio, where(is_steep, p * ratio - q, q - p * ratio)
    real, imaginary = (
        where((c == 0) & (d == 0), given / abs(c), part / below)
        for given, part in zip((a, b), parts)
    )
    return real, imaginary


_general_power = _of_parts(complex_functions.power)
_RULES = {
    **{name: _of_parts(function) for name, function in complex_functions.FUNCTIONS.items()},
    "isnan": _of_parts(lambda x, y: x.isnan() | y.isnan()),
    "isinf": _of_parts(lambda x, y: x.isinf() | y.isinf()),
    "isfinite": _of_parts(lambda x, y: x.isfinite() & y.isfinite()),
    "conjugate": _of_parts(lambda x, y: (x, -y)),
    "pow": _general_power,
}
OPERATORS: dict[object, Rule] = {
    **dict.fromkeys((operator.truediv, operator.itruediv), _divide),
    **dict.fromkeys((operator.pow, operator.ipow, pow), _general_power),
}


def _either(of_reals: Rule, of_complexes: Rule, e: Emitter, *values: Value) -> Value:
    is_complex = any(isinstance(value.dtype, types.Complex) for value in values)
    return (of_complexes if is_complex else of_reals)(e, *values)


for _name, _rule in _RULES.items():
    RULES[f"cmath.{_name}"] = _rule
    if _name != "direction":
        RULES[_name] = functools.partial(_either, RULES.get(_name, arithmetic.pos), _rule)
RULES["direction"] = _RULES["direction"]
RULES["cmath.phase"] = _of_parts(lambda x, y: y.atan2(x))
RULES["cmath.rect"] = _of_parts(lambda r, _, angle, __: (r * angle.cos(), r * angle.sin()))
RULES["cmath.polar"] = lambda e, z: e.pack([arithmetic.abs_(e, z), RULES["cmath.phase"](e, z)])
