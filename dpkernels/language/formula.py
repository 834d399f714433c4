"""Long straight-line sums of products, as one call in a kernel.

numba's compile time follows the length of the Python source, at milliseconds a statement. A
formula reaches the compiler as a table instead, and is unrolled in microseconds a term.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

# ("input", argument, element), ("constant", value), ("add", step, step) or ("mul", step, step)
Step = tuple[Any, ...]


class Term:
    """A value inside a formula that is being traced. It takes +, - and *."""

    __slots__ = ("index", "steps")

    def __init__(self, steps: dict[Step, int], step: Step) -> None:
        self.steps = steps
        self.index = steps.setdefault(step, len(steps))

    def _combine(self, operation: str, other: Term | float) -> Term:
        if not isinstance(other, Term):
            other = Term(self.steps, ("constant", float(other)))
        return Term(self.steps, (operation, *sorted((self.index, other.index))))

    def __add__(self, other: Term | float) -> Term:
        return self if not isinstance(other, Term) and other == 0 else self._combine("add", other)

    def __mul__(self, other: Term | float) -> Any:
        if not isinstance(other, Term) and other in (0, 1):
            return self if other else 0.0
        return self._combine("mul", other)

    def __neg__(self) -> Term:
        return self * -1.0

    def __sub__(self, other: Term | float) -> Term:
        return self + -other

    def __rsub__(self, other: float) -> Term:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__
    __array_ufunc__ = None


@dataclass(frozen=True, eq=False)
class Formula:
    """A function from tuples of scalars or vectors to one flat tuple, callable in a kernel.

    Every result has the lanes of the widest argument.
    """

    lengths: tuple[int, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @staticmethod
    def trace(function: Callable[..., Iterable[Any]], *lengths: int) -> Formula:
        """Record what `function` does to lists of terms with the given lengths."""
        steps: dict[Step, int] = {}
        arguments = [
            [Term(steps, ("input", argument, element)) for element in range(length)]
            for argument, length in enumerate(lengths)
        ]
        results = [
            (value if isinstance(value, Term) else Term(steps, ("constant", float(value)))).index
            for value in function(*arguments)
        ]
        return Formula(lengths, *_without_dead_steps(list(steps), results))

    def _values(self, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        values: list[Any] = []
        for operation, *operands in self.steps:
            if operation == "input":
                values.append(arguments[operands[0]][operands[1]])
            elif operation == "constant":
                values.append(operands[0])
            else:
                left, right = values[operands[0]], values[operands[1]]
                values.append(left + right if operation == "add" else left * right)
        return values

    def __call__(self, *arguments: Sequence[Any]) -> list[Any]:
        """Evaluate on numbers, NumPy arrays or the terms of another trace."""
        values = self._values(arguments)
        return [values[index] for index in self.results]

    def pullback(self, wanted: Sequence[int]) -> Formula:
        """The formula from (*arguments, cotangents of the results) to the wanted gradients."""

        def gradients(*arguments: list[Any]) -> list[Any]:
            values = self._values(arguments)
            adjoints: list[Any] = [0.0] * len(values)
            for index, cotangent in zip(self.results, arguments[-1]):
                adjoints[index] = adjoints[index] + cotangent
            found = {}
            for index, (operation, *operands) in reversed(list(enumerate(self.steps))):
                if operation == "input":
                    found[tuple(operands)] = adjoints[index]
                elif operation != "constant":
                    for operand, other in (operands, operands[::-1]):
                        factor = values[other] if operation == "mul" else 1.0
                        adjoints[operand] = adjoints[operand] + adjoints[index] * factor
            return [found.get((a, e), 0.0) for a in wanted for e in range(self.lengths[a])]

        return Formula.trace(gradients, *self.lengths, len(self.results))


def _without_dead_steps(
    steps: list[Step], results: list[int]
) -> tuple[tuple[Step, ...], tuple[int, ...]]:
    live = set(results)
    for index in reversed(range(len(steps))):
        if index in live and steps[index][0] in ("add", "mul"):
            live.update(steps[index][1:])
    number = {old: new for new, old in enumerate(sorted(live))}
    kept = tuple(
        (step[0], number[step[1]], number[step[2]]) if step[0] in ("add", "mul") else step
        for step in map(steps.__getitem__, number)
    )
    return kept, tuple(number[index] for index in results)
