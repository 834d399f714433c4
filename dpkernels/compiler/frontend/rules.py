"""Which calls and operators the language has a rule of its own for."""

import functools
import operator
from collections.abc import Callable, Sequence

from numba import types

from dpkernels.compiler.frontend import as_numba
from dpkernels.compiler.lowering import arithmetic, complexes, cooperation, integers
from dpkernels.compiler.lowering.emitter import Emitter, Value, element_of
from dpkernels.compiler.lowering.kernel_types import (
    WHOLE_NUMBERS,
    Method,
    Operation,
    Vector,
)
from dpkernels.compiler.lowering.tiles.layout import Bound, Tile, piece_by_piece

Rule = Callable[..., Value | None]
_REAL = (*WHOLE_NUMBERS, types.Float, Vector, Tile)
TESTS = (operator.is_, operator.is_not, operator.eq, operator.ne)  # these may be given None
_OPERATORS: dict[Callable[..., object], Rule] = {
    **arithmetic.OPERATORS,
    int: integers.to_integer,
    divmod: integers.divide_with_remainder,
    bool: lambda e, x: e.cast(x, types.boolean),
    operator.not_: lambda e, x: arithmetic.invert(e, e.cast(x, types.boolean)),
}


@functools.cache
def _cast_rule(dtype: types.Type) -> Rule:
    return lambda e, value: e.cast(value, element_of(dtype))


@functools.cache
def _method_rule(method: Method) -> Rule:
    return functools.partial(cooperation.call_method, method.method)


def rule_for(
    function: Callable[..., object], kinds: Sequence[types.Type], numbas_types: bool
) -> Rule | None:
    """The language's own rule for a call or an operator. None leaves it to numba."""
    key, plain = getattr(function, "typing_key", function), tuple(map(present, kinds))
    if plain != tuple(kinds) and key in (bool, operator.not_, *TESTS):
        return None
    rule = _general_rule(function, plain)
    if rule and numbas_types and not any(isinstance(kind, (Vector, Tile)) for kind in plain):
        language = isinstance(function, (Operation, Method, types.NumberClass))
        return rule if language else as_numba.operator_rule(key, plain, rule)
    whole = all(isinstance(kind, WHOLE_NUMBERS) for kind in plain)
    elements = (kind.dtype if isinstance(kind, (Vector, Tile)) else kind for kind in plain)
    if rule and not whole and all(isinstance(kind, WHOLE_NUMBERS) for kind in elements):
        return integers.FOR_VECTORS.get(rule, rule)
    return integers.IN_PLACE_OF.get(rule, rule) if rule and whole else rule


def present(kind: types.Type) -> types.Type:
    """The type of a result that a helper may have left out."""
    return kind.type if isinstance(kind, types.Optional) else kind


def _general_rule(
    function: types.Type | Callable[..., object], kinds: tuple[types.Type, ...]
) -> Rule | None:
    if isinstance(function, Operation):
        return function.rule
    if isinstance(function, Method):
        return _method_rule(function)
    if not kinds or not all(isinstance(kind, (*_REAL, types.Complex)) for kind in kinds):
        return None
    key = function.typing_key if isinstance(function, types.Function) else function
    if any(isinstance(kind, types.Complex) for kind in kinds):
        return complexes.OPERATORS.get(key)
    if isinstance(function, types.NumberClass) and isinstance(function.dtype, _REAL):
        return _cast_rule(function.dtype) if len(kinds) == 1 else None
    if isinstance(kinds[0], Tile) and key is bool:
        return None
    if isinstance(kinds[0], Vector) and key in (operator.getitem, bool):
        return None if key is bool else arithmetic.lane
    return _OPERATORS.get(key)


def applied(rule: Rule, e: Emitter, values: list[Value], keywords: dict[str, Value]) -> Value:
    has_tiles = any(isinstance(each.type, Tile) for each in (*values, *keywords.values()))
    if has_tiles and not isinstance(rule, Bound):
        return piece_by_piece(rule, e, values, keywords)
    return rule(e, *values, **keywords) or Value(types.none, e.context.get_dummy_value())
