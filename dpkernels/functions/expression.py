"""An elementwise function as a graph of primitives: tracing it, and deriving its gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dpkernels.functions.primitives import PRIMITIVES, install_operators

# ("input", number), ("constant", type, repr, value), ("cast", step, dtype) or (primitive, *steps)
Step = tuple[Any, ...]
NUMBERS = (bool, int, float, complex, np.generic)


class Symbol:
    """An array inside a function that `fuse` is tracing."""

    __slots__ = ("index", "steps")

    def __init__(self, steps: dict[Step, int], step: Step) -> None:
        self.steps = steps
        self.index = steps.setdefault(step, len(steps))

    def __bool__(self) -> bool:
        raise TypeError(
            "a fused function cannot use Python's if, and, or, min or max on an array; "
            "use dk.where(condition, a, b), &, |, dk.minimum or dk.maximum"
        )

    def __float__(self) -> float:
        raise TypeError(
            "a fused function cannot turn an array into a number; use dk.exp, not math.exp"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        name = {"true_divide": "divide", "fabs": "absolute"}.get(ufunc.__name__, ufunc.__name__)
        if name == "square" and method == "__call__":
            return apply("multiply", self, self)
        if method != "__call__" or options or name not in PRIMITIVES:
            raise TypeError(f"np.{ufunc.__name__}.{method} is not available in a fused function")
        return apply(name, *operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        if function is not np.where:
            raise TypeError(f"np.{function.__name__} is not available in a fused function")
        return apply("where", *operands)

    def astype(self, dtype: Any) -> Symbol:
        return Symbol(self.steps, ("cast", self.index, np.dtype(dtype)))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def _index_of(steps: dict[Step, int], value: Any) -> int:
    if type(value) is Symbol and value.steps is steps:
        return value.index
    if not isinstance(value, NUMBERS):
        raise TypeError(
            "a fused function computes on its arguments and on numbers, "
            f"got {type(value).__name__}; "
            "pass every array as an argument"
        )
    return steps.setdefault(("constant", type(value), repr(value), value), len(steps))


def apply(name: str, *operands: Any) -> Any:
    """A primitive on symbols, or on numbers and NumPy arrays."""
    steps = next((operand.steps for operand in operands if type(operand) is Symbol), None)
    if steps is None:
        weak = all(type(operand) in (bool, int, float, complex) for operand in operands)
        with np.errstate(all="ignore"):
            result = PRIMITIVES[name].numpy(*operands)
        return result.item() if weak else result
    if name == "power" and type(operands[1]) is int and 1 <= operands[1] <= 4:
        return functools.reduce(functools.partial(apply, "multiply"), operands[:1] * operands[1])
    return Symbol(steps, (name, *[_index_of(steps, operand) for operand in operands]))


install_operators(Symbol, apply)


def operands_of(step: Step) -> tuple[int, ...]:
    return () if step[0] in ("input", "constant") else step[1:2] if step[0] == "cast" else step[1:]


class Expression(NamedTuple):
    inputs: int
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    returns_tuple: bool

    @staticmethod
    def trace(function: Callable[..., Any], inputs: int) -> Expression:
        steps: dict[Step, int] = {}
        result = function(*[Symbol(steps, ("input", number)) for number in range(inputs)])
        several = isinstance(result, (tuple, list))
        results = tuple([_index_of(steps, each) for each in (result if several else [result])])
        return Expression(inputs, tuple(steps), results, several)

    def values(self, arguments: Sequence[Any]) -> list[Any]:
        values: list[Any] = []
        for step in self.steps:
            operands = [values[index] for index in operands_of(step)]
            if step[0] == "input":
                values.append(arguments[step[1]])
            elif step[0] == "constant":
                values.append(step[3])
            elif step[0] == "cast":
                (value,) = operands
                values.append(
                    value.astype(step[2]) if hasattr(value, "astype") else step[2].type(value)
                )
            else:
                values.append(apply(step[0], *operands))
        return values

    def __call__(self, *arguments: Any) -> Any:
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

    def pullback(self, results: Sequence[int], wanted: Sequence[int]) -> Expression:
        """From (*inputs, a cotangent for each of `results`) to the gradients of the wanted
        inputs."""

        def gradients(*symbols: Any) -> list[Any]:
            values = self.values(symbols)
            adjoints: dict[int, Any] = {}

            def add(index: int, gradient: Any) -> None:
                if type(gradient) is Symbol:
                    adjoints[index] = adjoints[index] + gradient if index in adjoints else gradient

            for index, cotangent in zip(results, symbols[self.inputs :]):
                add(index, cotangent)
            for index, step in reversed(list(enumerate(self.steps))):
                if index not in adjoints or step[0] in ("input", "constant"):
                    continue
                if step[0] == "cast":
                    add(step[1], adjoints[index] if step[2].kind == "f" else 0)
                elif derivative := PRIMITIVES[step[0]].derivative:
                    operands = [values[operand] for operand in step[1:]]
                    for pair in zip(
                        step[1:], derivative(apply, adjoints[index], values[index], *operands)
                    ):
                        add(*pair)
            return [adjoints.get(number, 0.0) for number in wanted]

        return Expression.trace(gradients, self.inputs + len(results))
