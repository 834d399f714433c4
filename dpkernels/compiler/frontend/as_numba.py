"""Arithmetic in numba's own types, so that a `@numba_dpex.kernel` gives numba-dpex's numbers."""

import builtins
import functools
import math
import operator
from collections.abc import Callable, Sequence

from numba import types

from dpkernels.compiler.lowering.emitter import Emitter, Value, is_float

Rule = Callable[..., Value | None]
_BUILTINS = ("max", "min", "abs", "round")
_DIVISIONS = (operator.mod, operator.imod, operator.floordiv, operator.ifloordiv, divmod)
_POWERS = (operator.pow, operator.ipow, pow)


def _in_numbas_types(
    function: Callable[..., object], own: Rule, by_numba: bool, e: Emitter, *values: Value
) -> Value | None:
    typing = e.context.typing_context
    kind, given = typing.resolve_value_type(function), tuple(value.dtype for value in values)
    plain = all(isinstance(value.type, (types.Number, types.Boolean)) for value in values)
    if not plain or (signature := typing.resolve_function_type(kind, given, {})) is None:
        return own(e, *values)
    operands = [e.cast(value, wanted) for value, wanted in zip(values, signature.args)]
    if by_numba:
        emit = e.context.get_function(kind, signature)
        return Value(signature.return_type, emit(e.builder, [each.ir for each in operands]))
    result = own(e, *operands)
    return result if function is divmod else result and e.cast(result, signature.return_type)


@functools.cache
def named(name: str, own: Rule) -> Rule:
    """The rule for a function of the language, if it is also Python's."""
    if name in _BUILTINS:
        return functools.partial(_in_numbas_types, getattr(builtins, name), own, True)
    if name in ("pow", "atan2", "hypot", "copysign", "fmod"):  # of one operand, the types agree
        return functools.partial(_in_numbas_types, getattr(math, name), own, False)
    return own


@functools.cache
def _through_our_library(function: Callable[..., object], own: Rule) -> Rule:
    return functools.partial(_in_numbas_types, function, own, False)


def operator_rule(
    function: Callable[..., object], kinds: Sequence[types.Type], own: Rule
) -> Rule | None:
    """None leaves it to numba, unless its code calls a function that PTX lacks."""
    divides = function in _DIVISIONS and any(map(is_float, kinds))
    lacking = divides or (function in _POWERS and is_float(kinds[1]))
    return _through_our_library(function, own) if lacking else None
