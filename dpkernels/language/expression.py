"""An elementwise function as a graph of primitives: tracing it, and deriving its derivatives."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.errors import UntraceableError
from dpkernels.language import complex_rules
from dpkernels.language.primitives import (
    BINARY_OPERATORS,
    PRIMITIVES,
    PYTHON_NUMBERS,
    install_operators,
    on_numbers,
)
from dpkernels.plumbing.callers import asked_by_user
from dpkernels.runtime.programs.numbers import Number, derive, example

# ("input", number), ("constant", Constant), ("cast", step, dtype) or (primitive, *steps)
Node = tuple[Any, ...]
NUMBERS = (*PYTHON_NUMBERS, np.generic)


class Constant:
    """A number that equals only its like: NaN equals NaN, and 0, 0.0 and -0.0 all differ."""

    def __init__(self, value: complex | np.generic) -> None:
        self.value, self._key = value, (type(value), repr(value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class Symbol:
    """An array or a number inside a function that `fuse` is tracing."""

    __slots__ = ("index", "is_array", "overwritten", "steps")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, steps: dict[Node, int], step: Node, is_array: bool) -> None:
        self.steps, self.is_array, self.overwritten = steps, is_array, False
        self.index = steps.setdefault(step, len(steps))

    def combined(self, name: str, operands: Sequence[Any]) -> Any:
        """The primitive `name` of operands, among which this is the first symbol."""
        if name == "power" and type(operands[1]) is int and 1 <= operands[1] <= 4:
            # The product starts at 1, which turns booleans into integers.
            return functools.reduce(functools.partial(apply, "multiply"), [self] * operands[1], 1)
        step = (name, *[index_of(self.steps, operand) for operand in operands])
        return Symbol(self.steps, step, any(type(x) is Symbol and x.is_array for x in operands))

    def _unless_array(self, asked: bool) -> None:
        if asked and not self.is_array:
            raise TypeError(
                "in a fused function a number is known only when the kernel runs, so it has no "
                "text and no class; pass a flag or a string, or decide this outside"
            )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        self._unless_array(asked_by_user())
        return type(self)

    def __str__(self) -> str:
        self._unless_array(True)
        return repr(self)

    def __bool__(self) -> bool:
        raise TypeError(
            "a fused function cannot use Python's if, and, or, min or max on an array; "
            "use dk.where(condition, a, b), &, |, dk.minimum or dk.maximum"
        )

    def __float__(self) -> float:
        raise TypeError(
            "a fused function cannot turn an array into a number; use dk.exp, not math.exp"
        )

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: object, **options: object
    ) -> Any:
        name = {"true_divide": "divide", "fabs": "absolute"}.get(ufunc.__name__, ufunc.__name__)
        if name == "square" and method == "__call__":
            return apply("power", self, 2)
        if method != "__call__" or options or name not in PRIMITIVES:
            raise TypeError(f"np.{ufunc.__name__}.{method} is not available in a fused function")
        return apply(name, *operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: object) -> Any:
        if function is not np.where:
            raise TypeError(f"np.{function.__name__} is not available in a fused function")
        return apply("where", *operands)

    def astype(self, dtype: DTypeLike) -> Symbol:
        step = ("cast", index_of(self.steps, self), np.dtype(dtype))
        return Symbol(self.steps, step, self.is_array)

    if TYPE_CHECKING:

        def __neg__(self) -> Symbol: ...

        def __add__(self, other: Symbol | complex) -> Symbol: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __pow__ = __lt__ = __le__ = __gt__ = __ge__ = __add__
        __floordiv__ = __mod__ = __and__ = __or__ = __rshift__ = __add__
        __invert__ = __abs__ = __neg__


def index_of(steps: dict[Node, int], value: object) -> int:
    if isinstance(value, Symbol) and value.steps is steps:
        if value.overwritten:
            raise TypeError(
                "a fused function changed an array in place, as by y += 1, and then used it under "
                "another name; write y = y + 1"
            )
        return value.index
    if type(value) is Number:
        raise UntraceableError(
            "a fused function closes over a number that dk.jit traces; pass it as an argument"
        )
    if not isinstance(value, NUMBERS):
        raise TypeError(
            "a fused function computes on its arguments and on numbers, "
            f"got {type(value).__name__}; "
            "pass every array as an argument"
        )
    return steps.setdefault(("constant", Constant(value)), len(steps))


def apply(name: str, *operands: Any) -> Any:
    """A primitive on symbols, or on numbers and NumPy arrays."""
    for operand in operands:
        if isinstance(operand, Symbol):
            return operand.combined(name, operands)
    if all(type(example(operand)) in PYTHON_NUMBERS for operand in operands):
        return derive(on_numbers, name, *operands)
    with np.errstate(all="ignore"):
        return PRIMITIVES[name].numpy(*operands)


def _in_place(name: str, target: Symbol, other: object) -> Symbol:
    result = apply(name, target, other)
    target.overwritten = target.is_array
    return result


install_operators(Symbol, apply)
for _method, _name in BINARY_OPERATORS.items():
    setattr(Symbol, f"__i{_method}__", lambda a, b, name=_name: _in_place(name, a, b))


def operands_of(step: Node) -> tuple[int, ...]:
    return () if step[0] in ("input", "constant") else step[1:2] if step[0] == "cast" else step[1:]


class Expression(NamedTuple):
    inputs: int
    steps: tuple[Node, ...]
    results: tuple[int, ...]
    returns_tuple: bool

    @staticmethod
    def trace(
        function: Callable[..., Any],
        inputs: int,
        numbers: Collection[int] = (),
        symbol: type[Symbol] = Symbol,
    ) -> Expression:
        """`numbers` are the inputs that are known not to be arrays."""
        steps: dict[Node, int] = {}
        given = [symbol(steps, ("input", n), n not in numbers) for n in range(inputs)]
        result = function(*given)
        if any(each.overwritten for each in given):
            raise TypeError(
                "a fused function cannot change an argument in place, as by x += 1; write "
                "x = x + 1, and to keep the result in x, call the function with out=x"
            )
        several = isinstance(result, (tuple, list))
        results = tuple([index_of(steps, each) for each in (result if several else [result])])
        return Expression(inputs, tuple(steps), results, several)

    def values(self, arguments: Sequence[Any]) -> list[Any]:
        values: list[Any] = []
        for step in self.steps:
            operands = [values[index] for index in operands_of(step)]
            if step[0] == "input":
                values.append(arguments[step[1]])
            elif step[0] == "constant":
                values.append(step[1].value)
            elif step[0] == "cast":
                (value,) = operands
                values.append(
                    value.astype(step[2]) if hasattr(value, "astype") else step[2].type(value)
                )
            else:
                values.append(apply(step[0], *operands))
        return values

    def __call__(self, *arguments: object) -> Any:
        """Evaluate with NumPy, or inline into another trace."""
        values = self.values(arguments)
        results = tuple(values[index] for index in self.results)
        return results if self.returns_tuple else results[0]

    def ancestors(self, results: Sequence[int]) -> list[int]:
        live = set(results)
        for index in reversed(range(len(self.steps))):
            if index in live:
                live.update(operands_of(self.steps[index]))
        return sorted(live)

    @property
    def makes_complex(self) -> bool:
        """Whether real inputs give it complex values."""
        return any(
            step[0] == "_complex"
            or (step[0] == "cast" and step[2].kind == "c")
            or (step[0] == "constant" and isinstance(step[1].value, (complex, np.complexfloating)))
            for step in self.steps
        )

    def part(self, given: Sequence[int], results: Sequence[int]) -> Expression:
        """From the inputs, and then the values of the steps `given`, to `results`."""
        places = {index: place for place, index in enumerate([*range(self.inputs), *given])}
        steps: list[Node] = [("input", place) for place in range(len(places))]
        live = set(results)
        for index in reversed(range(len(self.steps))):
            if index in live and index not in places:
                live.update(operands_of(self.steps[index]))
        for index in sorted(live - set(places)):
            step, places[index] = self.steps[index], len(steps)
            moved = [places[operand] for operand in operands_of(step)]
            steps.append((step[0], *moved, *step[1 + len(moved) :]))
        found = tuple(places[index] for index in results)
        return Expression(self.inputs + len(given), tuple(steps), found, self.returns_tuple)

    def inlined(self, steps: dict[Node, int], inputs: Sequence[int | None]) -> list[int]:
        """Add the live steps to those of another expression. Returns the results' places there."""
        places: dict[int, Any] = dict(enumerate(inputs))
        for index in self.ancestors(self.results):
            if index >= self.inputs:
                step = self.steps[index]
                moved = [places[operand] for operand in operands_of(step)]
                places[index] = steps.setdefault(
                    (step[0], *moved, *step[1 + len(moved) :]), len(steps)
                )
        return [places[index] for index in self.results]

    def over(self, used: Sequence[int]) -> Expression:
        """With only these inputs, which must include all that its results read."""
        steps: dict[Node, int] = {("input", n): n for n in range(len(used))}
        places = {number: place for place, number in enumerate(used)}
        results = self.inlined(steps, [places.get(number) for number in range(self.inputs)])
        return Expression(len(used), tuple(steps), tuple(results), self.returns_tuple)

    def with_numbers_as_inputs(self, literals: Collection[Constant]) -> tuple[Expression, tuple]:
        """And those numbers, which come last. Their values then share one kernel."""
        lifted = [
            index
            for index in self.ancestors(self.results)
            if (step := self.steps[index])[0] == "constant"
            and step[1] not in literals
            and not isinstance(step[1].value, (bool, np.bool_))
        ]
        return self.part(lifted, self.results), tuple(self.steps[n][1].value for n in lifted)

    def separated(self, weak: Sequence[bool]) -> tuple[Expression, Expression]:
        """What depends on Python numbers alone, which are the `weak` inputs; and the rest, which
        takes those values as further inputs."""
        on_host: set[int] = set()
        needed = set(self.results)
        for index in self.ancestors(self.results):
            name, *details = step = self.steps[index]
            if name == "input":
                alone = weak[details[0]]
            elif name == "constant":
                alone = type(details[0].value) in PYTHON_NUMBERS
            else:
                alone = name != "cast" and on_host.issuperset(details)
            if alone:
                on_host.add(index)
            else:
                needed.update(operands_of(step))
        passed = sorted(index for index in on_host & needed if operands_of(self.steps[index]))
        return self.part([], passed)._replace(returns_tuple=True), self.part(passed, self.results)

    def pullback(
        self,
        results: Sequence[int],
        wanted: Sequence[int],
        symbol: type[Symbol] = Symbol,
        is_complex: bool = False,
    ) -> Expression:
        """From (*inputs, a cotangent for each of `results`) to the gradients of the wanted
        inputs."""
        rules = complex_rules.GRADIENTS if is_complex else {}

        def gradients(*symbols: Any) -> list[Any]:
            values = self.values(symbols)
            adjoints: dict[int, Any] = {}

            def add(index: int, gradient: Any) -> None:
                if isinstance(gradient, Symbol):
                    adjoints[index] = adjoints[index] + gradient if index in adjoints else gradient

            for index, cotangent in zip(results, symbols[self.inputs :]):
                add(index, cotangent)
            for index, step in reversed(list(enumerate(self.steps))):
                if index not in adjoints or step[0] in ("input", "constant"):
                    continue
                if step[0] == "cast":
                    add(step[1], adjoints[index] if step[2].kind in "fc" else 0)
                elif derivative := rules.get(step[0], PRIMITIVES[step[0]].derivative):
                    operands = [values[operand] for operand in step[1:]]
                    for pair in zip(
                        step[1:], derivative(apply, adjoints[index], values[index], *operands)
                    ):
                        add(*pair)
            return [adjoints.get(number, 0.0) for number in wanted]

        return Expression.trace(gradients, self.inputs + len(results), symbol=symbol)

    def pushforward(
        self, moving: Sequence[int], symbol: type[Symbol] = Symbol, is_complex: bool = False
    ) -> Expression:
        """From (*inputs, a tangent for each `moving` input) to the results' tangents.

        A primitive's Jacobian is diagonal, so its gradient rule serves for tangents too.
        """
        rules = complex_rules.TANGENTS if is_complex else {}

        def tangents(*symbols: Any) -> list[Any]:
            values = self.values(symbols)
            found = dict(zip(moving, symbols[self.inputs :]))
            for index in self.ancestors(self.results):
                name, *details = step = self.steps[index]
                moved = [(n, found[at]) for n, at in enumerate(operands_of(step)) if at in found]
                terms = []
                if moved and name == "cast":
                    terms = [moved[0][1].astype(details[1])] if details[1].kind in "fc" else []
                elif moved and (derivative := rules.get(name, PRIMITIVES[name].derivative)):
                    operands = [values[at] for at in details]
                    terms = [derivative(apply, t, values[index], *operands)[n] for n, t in moved]
                if terms := [term for term in terms if isinstance(term, Symbol)]:
                    found[index] = functools.reduce(operator.add, terms)
            return [found.get(index, 0.0) for index in self.results]

        return Expression.trace(tangents, self.inputs + len(moving), symbol=symbol)
