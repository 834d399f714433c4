"""Long sums of products, as one call in a kernel.

numba's compile time follows the length of the Python source, at milliseconds a statement. An
expression of sums and products reaches the compiler as a table instead, and is unrolled in
microseconds a term.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from dpkernels.language.expression import Expression, Symbol, index_of

_OPERATIONS = {"add": ("add", "+"), "multiply": ("mul", "*")}


class FormulaTable(TypedDict):
    """A formula as JSON's data."""

    lengths: list[int]
    steps: list[tuple]
    results: Sequence[int]


class Term(Symbol):
    """A symbol that follows algebra and not IEEE: x * 0 is 0, so a zero costs nothing."""

    __slots__ = ()

    def combined(self, name: str, operands: Sequence[Any]) -> Any:
        if name == "negative":
            return self * -1.0
        first, second = operands
        if name == "subtract":
            return first + -second
        other = second if first is self else first
        if type(other) is not Term:
            other = float(other)
            if other == (name == "multiply"):
                return self
            if other == 0:
                return 0.0
        return Term(self.steps, (name, *sorted((self.index, index_of(self.steps, other)))), False)

    def __iadd__(self, other: Symbol | complex) -> Term:
        return self.combined("add", (self, other))


@dataclass(frozen=True, eq=False)
class Formula:
    """An expression from tuples of scalars or vectors to one flat tuple, callable in a kernel.

    Every result has the lanes of the widest argument.
    """

    expression: Expression
    lengths: tuple[int, ...]
    names: tuple[str, ...]

    @staticmethod
    def trace(
        function: Callable[..., Iterable[Any]], *lengths: int, names: Sequence[str] = ()
    ) -> Formula:
        """Record what `function` does to lists of terms with the given lengths."""
        bounds = list(itertools.accumulate(lengths, initial=0))

        def flat(*terms: Term) -> list[Any]:
            values = function(*(list(terms[low:high]) for low, high in itertools.pairwise(bounds)))
            return [each if type(each) is Term else float(each) for each in values]

        traced = Expression.trace(flat, bounds[-1], symbol=Term)
        names = names or list(inspect.signature(function).parameters)
        if len(names) < len(lengths):
            names = [
                *names[:-1],
                *(f"{names[-1]}{n}" for n in range(len(lengths) - len(names) + 1)),
            ]
        return Formula(traced.part([], traced.results), lengths, tuple(names[: len(lengths)]))

    def __call__(self, *arguments: Sequence[object]) -> list[object]:
        """Evaluate on numbers, NumPy arrays or the terms of another trace."""
        return list(self.expression(*itertools.chain(*arguments)))

    def pullback(self, wanted: Sequence[int]) -> Formula:
        """The formula from (*arguments, cotangents of the results) to the wanted gradients."""
        places, results = self._places(), self.expression.results
        chosen = [n for a in wanted for n, (argument, _) in enumerate(places) if argument == a]
        traced = self.expression.pullback(results, chosen, Term)
        lengths, names = (*self.lengths, len(results)), (*self.names, "grad")
        return Formula(traced.part([], traced.results), lengths, names)

    def _places(self) -> list[tuple[int, int]]:
        return [(a, element) for a, length in enumerate(self.lengths) for element in range(length)]

    def table(self) -> FormulaTable:
        """As plain data, for the compiler."""
        places = self._places()

        def row(name: str, *details: Any) -> tuple:
            if name == "input":
                return name, *places[details[0]]
            if name == "constant":
                return name, float(details[0].value)
            return _OPERATIONS[name][0], *details

        steps = [row(*step) for step in self.expression.steps]
        return FormulaTable(
            lengths=list(self.lengths), steps=steps, results=self.expression.results
        )

    def listing(self, name: str) -> str:
        """As a Python function, for a person."""
        steps, results = self.expression.steps, self.expression.results
        texts = [f"{self.names[argument]}[{element}]" for argument, element in self._places()]
        lines = [f"\ndef {name}({', '.join(self.names)}):"]
        for operation, *operands in steps[len(texts) :]:
            if operation == "constant":
                texts.append(repr(operands[0].value))
                continue
            sign, target = _OPERATIONS[operation][1], f"t{len(lines)}"
            lines.append(f"    {target} = {texts[operands[0]]} {sign} {texts[operands[1]]}")
            texts.append(target)
        return "\n".join([*lines, f"    return ({''.join(f'{texts[n]}, ' for n in results)})\n"])
