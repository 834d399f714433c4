"""The graph: a function's calls of ops, in order, which can be made again under any transformation.

Views and writes mean in a graph what they meant in the function.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dpkernels.core import statics
from dpkernels.core.definition import Definition
from dpkernels.core.tracer import open_levels
from dpkernels.plumbing.trees import leaves, substituted
from dpkernels.runtime import modes
from dpkernels.runtime.geometry import Shape
from dpkernels.runtime.programs.numbers import fresh
from dpkernels.runtime.programs.recording import current_recording, current_stage


@dataclass(slots=True, eq=False)
class Variable:
    """An array, or with no shape a Python number."""

    shape: Shape | None
    dtype: np.dtype | type
    memory: object = None  # the same for the views of one array


@dataclass(slots=True, eq=False)
class Equation:
    """`results = function(*arguments)`. A result that is None is no array, or is never used."""

    function: Callable[..., object]
    arguments: Sequence[statics.Recall]  # each gives a tree with variables among its leaves
    reads: Sequence[Variable]
    results: Sequence[Variable | None]
    precision: str = field(default_factory=modes.precision_now)

    @staticmethod
    def of(
        function: Callable[..., object],
        arguments: Iterable[object],
        results: Sequence[Variable | None],
    ) -> Equation:
        arguments = list(arguments)
        reads = [leaf for leaf in leaves(arguments) if type(leaf) is Variable]
        return Equation(function, list(map(statics.remembered, arguments)), reads, results)

    def evaluated(self, known: dict[Variable, object]) -> object:
        given = [
            substituted(recall(), lambda leaf: known[leaf] if type(leaf) is Variable else leaf)
            for recall in self.arguments
        ]
        with modes.with_precision(self.precision):
            if isinstance(self.function, Definition):
                return self.function.schema.invoke(self.function, given)
            return self.function(*given)


class Region(NamedTuple):
    """The equations of a "checkpoint", or those that compute its values "again"."""

    kind: str
    nodes: list[Equation | Region]


Node = Equation | Region


def equations_in(nodes: Iterable[Node]) -> Iterator[Equation]:
    for node in nodes:
        yield from equations_in(node.nodes) if isinstance(node, Region) else [node]


class Builder:
    """Collects equations, into the innermost region that is open."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._open = self.nodes

    def add(self, equation: Equation) -> None:
        self._open.append(equation)

    @contextlib.contextmanager
    def region(self, kind: str) -> Iterator[None]:
        outer, self._open = self._open, []
        outer.append(Region(kind, self._open))
        try:
            yield
        finally:
            self._open = outer


@contextlib.contextmanager
def checkpointed() -> Iterator[None]:
    """Whoever notes the calls that are made meanwhile keeps them without their results."""
    recording, stage = current_recording(), current_stage()
    with contextlib.ExitStack() as stack:
        for level in open_levels.get():
            if level.recording is recording:
                stack.enter_context(level.checkpointed())
        if stage is not None:
            stack.enter_context(stage.region("checkpoint"))
        yield


def repeating() -> contextlib.AbstractContextManager:
    return recording.repeating() if (recording := current_recording()) else contextlib.nullcontext()


@dataclass(eq=False, repr=False)
class Graph:
    inputs: Sequence[Variable]
    nodes: Sequence[Node]
    outputs: Sequence[Variable]
    written: frozenset[object] = frozenset()  # the memory that changes after it was made
    assigned: frozenset[object] = frozenset()  # of that, what an op with a pure form changes
    may_fail: bool = True  # or not end, for some values of its inputs

    def positions(self, memories: frozenset[object]) -> list[int]:
        return [n for n, each in enumerate(self.inputs) if each.memory in memories]

    @functools.cached_property
    def _readers(self) -> collections.Counter[Variable]:
        reads = (each for equation in equations_in(self.nodes) for each in equation.reads)
        return collections.Counter([*reads, *self.outputs])

    def replay(self, *values: object) -> list:
        """Call the ops again. Each value is kept only until its last reader has run."""
        known, readers = dict(zip(self.inputs, values, strict=True)), self._readers.copy()

        def run(nodes: Sequence[Node]) -> None:
            for node in nodes:
                if isinstance(node, Region):
                    with checkpointed() if node.kind == "checkpoint" else repeating():
                        run(node.nodes)
                    continue
                result = node.evaluated(known)
                made = zip(node.results, [result] if node.function is fresh else leaves(result))
                known.update({each: value for each, value in made if each and readers[each]})
                del result, made
                for each in node.reads:
                    readers[each] -= 1
                    if not readers[each]:
                        del known[each]

        run(self.nodes)
        return [known[each] for each in self.outputs]

    def __repr__(self) -> str:
        return "\n".join(_Printer().graph(self, "graph"))


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Variable, str] = {}

    def _declared(self, variables: Iterable[Variable | None]) -> str:
        def typed(variable: Variable) -> str:
            name = self._names.setdefault(variable, f"v{len(self._names)}")
            if variable.shape is None:
                return f"{name}: {getattr(variable.dtype, '__name__', '')}"
            return f"{name}: {variable.dtype}{list(variable.shape)}"

        return ", ".join(typed(each) if each else "_" for each in variables)

    def _spelled(self, value: object) -> str:
        if type(value) is Variable:
            return self._names[value]
        if isinstance(value, (tuple, list)):
            return f"({', '.join(map(self._spelled, value))})"
        if isinstance(value, np.ndarray):
            return f"constant{list(value.shape)}"
        return (
            getattr(value, "filter_string", None) or getattr(value, "__name__", None) or str(value)
        )

    def _nodes(self, nodes: Sequence[Node]) -> Iterator[str]:
        for node in nodes:
            if isinstance(node, Region):
                yield f"{node.kind}:"
                yield from (f"    {line}" for line in self._nodes(node.nodes))
                continue
            given = [recall() for recall in node.arguments]
            while given and given[-1] is None:
                given.pop()
            name = str(getattr(node.function, "__name__", "")).strip("_")
            made = f"{self._declared(node.results)} = " if node.results else ""
            is_rounded = node.precision != modes.PLAIN.precision
            yield f"{made}{name}{self._spelled(given)}" + f" in {node.precision}" * is_rounded
            for title, graph in getattr(node.function, "graphs", {}).items():
                yield from (f"    {line}" for line in self.graph(graph, title))

    def graph(self, graph: Graph, title: str) -> Iterator[str]:
        yield f"{title}({self._declared(graph.inputs)}):"
        yield from (f"    {line}" for line in self._nodes(graph.nodes))
        yield f"    return {self._spelled(graph.outputs)[1:-1]}"
