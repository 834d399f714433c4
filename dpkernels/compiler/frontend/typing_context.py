"""The types of a kernel's values, by the language's rules and else by numba's."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import TypeVar

from llvmlite import ir
from numba import types
from numba.core.errors import NumbaError, TypingError
from numba.core.typing import BaseContext, Signature, signature
from numba_dpex.core.descriptor import dpex_kernel_target

from dpkernels.compiler.frontend import misuses
from dpkernels.compiler.frontend.rules import Rule, applied, present, rule_for
from dpkernels.compiler.lowering import cooperation
from dpkernels.compiler.lowering.emitter import Emitter, Value
from dpkernels.compiler.lowering.kernel_types import (
    WEAK,
    WHOLE_NUMBERS,
    Exact,
    Item,
    Method,
    Narrow,
    Operation,
    Vector,
    Weak,
    mixed_integers,
)
from dpkernels.compiler.lowering.tiles.layout import LocalTile

T = TypeVar("T")


@functools.lru_cache(maxsize=4096)
def _result_type(
    rule: Rule, kinds: tuple, keywords: tuple, default_float: types.Type
) -> types.Type:
    """A rule's result type, found by emitting it into a function that is thrown away."""
    context = dpex_kernel_target.target_context
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "trial")
    e = Emitter(context, ir.IRBuilder(function.append_basic_block()), default_float)

    def unknown(kind: types.Type) -> Value:
        return Value(kind, ir.Constant(context.get_value_type(kind), ir.Undefined))

    named = {name: unknown(kind) for name, kind in keywords}
    return applied(rule, e, [unknown(kind) for kind in kinds], named).type


def _loaded(kind: types.Type) -> types.Type:
    return types.float32 if isinstance(kind, Narrow) else kind


def _for_numba(kind: types.Type) -> types.Type:
    """What is left to numba takes Python's floats as float32, such as complex arithmetic, and
    a run-time index into a tuple that has both."""
    if isinstance(kind, types.BaseAnonymousTuple) and set(kind) == {WEAK, types.float32}:
        return types.UniTuple(types.float32, len(kind))
    return types.float32 if kind == WEAK else _loaded(kind)


def _as_index(kind: types.Type) -> types.Type:
    if isinstance(kind, types.BaseAnonymousTuple) and any(isinstance(k, Exact) for k in kind):
        return types.Tuple([_as_index(member) for member in kind])
    return types.int64 if isinstance(kind, Exact) else kind


def _expect_arguments(
    name: str,
    function: Callable[..., object],
    skipped: int,
    kinds: Sequence[types.Type],
    keywords: dict[str, types.Type],
) -> None:
    whole = inspect.signature(function)
    parameters = list(whole.parameters.values())[skipped:]
    try:
        whole.replace(parameters=parameters).bind(*kinds, **dict(keywords))
    except TypeError as error:
        listed = ", ".join(each.name for each in parameters)
        raise TypingError(f"wrong arguments for {name}({listed}): {error}") from None


def _or_refused(resolve: Callable[[], T], cause: Callable[[], str | None]) -> T:
    """numba's answer; where it has none, the reason in our words."""
    try:
        if (found := resolve()) is not None or (reason := cause()) is None:
            return found
    except NumbaError:
        if (reason := cause()) is None:
            raise
    raise TypingError(reason)


class Typing:
    """numba-dpex's typing context, seen through the language's rules."""

    def __init__(self, stock: BaseContext, default_float: types.Type, numbas_types: bool) -> None:
        self._stock, self.default_float, self._numbas_types = stock, default_float, numbas_types

    def __getattr__(self, name: str) -> object:
        return getattr(self._stock, name)

    def resolve_value_type(self, value: object) -> types.Type:
        if isinstance(value, Operation):
            return value
        if type(value) is float:
            return self.default_float
        if type(value) is complex and self.default_float != types.float64:
            return types.complex64
        if type(value) is tuple and value:
            literal = (type(member) is int and types.literal(member) for member in value)
            return types.Tuple(
                [kind or self.resolve_value_type(member) for kind, member in zip(literal, value)]
            )
        return self._stock.resolve_value_type(value)

    def resolve_getattr(self, kind: types.Type, name: str) -> types.Type:
        if isinstance(kind, LocalTile) and name == "T":
            return kind.turned()
        if not isinstance(kind, Item):
            found = self._stock.resolve_getattr(kind, name)
        elif name in cooperation.METHODS:
            found = Method(kind, name)
        else:
            found = {"dimensions": types.int64, "leader": types.boolean}.get(name)
        return _or_refused(lambda: found, lambda: misuses.attribute(kind, name))

    def resolve_function_type(
        self, function: types.Type, kinds: Sequence[types.Type], keywords: dict[str, types.Type]
    ) -> Signature | None:
        rule = rule_for(function, kinds, self._numbas_types)
        if rule is None:
            given = [_for_numba(_as_index(kind)) for kind in kinds]
            if isinstance(function, types.Dispatcher):
                given, helper = list(map(_loaded, kinds)), function.dispatcher.py_func
                _expect_arguments(helper.__name__, helper, 0, kinds, keywords)
            if function is operator.getitem:  # a tuple's members keep their types
                given[0] = _for_numba(kinds[0])
            if getattr(function, "typing_key", None) is range:
                misuses.expect_whole_bounds(list(map(present, kinds)))
            return _or_refused(
                lambda: self._stock.resolve_function_type(function, given, keywords),
                lambda: misuses.call(function, kinds),
            )
        receiver = (function.item,) if isinstance(function, Method) else ()
        named = tuple((name, present(kind)) for name, kind in dict(keywords).items())
        try:
            result = _result_type(
                rule, (*receiver, *map(present, kinds)), named, self.default_float
            )
        except TypeError:
            name = function.method if receiver else str(function)
            _expect_arguments(name, rule, 1 + len(receiver), kinds, keywords)
            raise
        return signature(result, *kinds)

    def resolve_static_getitem(self, value: types.Type, index: object) -> Signature | None:
        if isinstance(value, Vector):
            return signature(value.dtype, value, types.intp) if isinstance(index, int) else None
        return self._stock.resolve_static_getitem(value=value, index=index)

    def resolve_setitem(
        self, target: types.Type, index: types.Type, value: types.Type
    ) -> Signature | None:
        return _or_refused(
            lambda: self._stock.resolve_setitem(target, _as_index(index), value),
            lambda: misuses.writing(target, index, value),
        )

    def unify_pairs(self, first: types.Type, second: types.Type) -> types.Type | None:
        """A variable that holds a float32 at one time and an integer at another is a float32."""
        if first == second:
            return first
        first, second = _loaded(first), _loaded(second)
        if self._numbas_types:
            return self._stock.unify_pairs(first, second)
        for one, other in ((first, second), (second, first)):
            if isinstance(one, types.Float) and isinstance(other, (*WHOLE_NUMBERS, Weak)):
                return one
            if isinstance(one, types.Complex) and other == WEAK:
                return one
            if isinstance(one, types.Optional) and other != types.none:
                inner = self.unify_pairs(one.type, present(other))
                return inner and types.Optional(inner)
        tuples = all(isinstance(kind, types.BaseAnonymousTuple) for kind in (first, second))
        if tuples and len(first) == len(second):
            members = list(map(self.unify_pairs, first, second))
            return None if None in members else types.Tuple(members)
        mixed = mixed_integers([first, second], self.default_float)
        return mixed or self._stock.unify_pairs(first, second)

    def unify_types(self, *kinds: types.Type) -> types.Type | None:
        return functools.reduce(lambda a, b: a and self.unify_pairs(a, b), kinds)
