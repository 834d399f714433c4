"""The call of a compiled function under another transformation.

Each rule is a compiled function too, of a replay of the graph. So it is staged once for each
signature, and may itself be transformed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

from dpkernels.core.definition import Definition
from dpkernels.plumbing.trees import Tree
from dpkernels.runtime.geometry import Array
from dpkernels.transforms.graphs import derived
from dpkernels.transforms.graphs.equations import Graph, equations_in
from dpkernels.transforms.graphs.holders import Copies, GraphOp, Saving
from dpkernels.transforms.tape import Tape

Compile = Callable[[Callable[..., object]], Callable[..., Tree]]


def _has_updating_rule(function: object) -> bool:
    if isinstance(function, GraphCall):
        return function._updates
    return isinstance(function, Definition) and bool(function.rules.updates)


class GraphCall(GraphOp):
    def __init__(self, name: str, graph: Graph, compile: Compile) -> None:
        self.__name__, self.graphs, self._compile = name, {name: graph}, compile
        self.written, self.assigned = (
            graph.positions(graph.written),
            graph.positions(graph.assigned),
        )
        self._replay, self._updates = (
            graph.replay,
            any(_has_updating_rule(each.function) for each in equations_in(graph.nodes)),
        )
        self._rules: dict[Hashable, Callable[..., Tree]] = {}

    def _rule(self, key: Hashable, function: Callable[..., object]) -> Callable[..., Tree]:
        if key not in self._rules:
            self._rules[key] = self._compile(function)
        return self._rules[key]

    def run(self, operands: Sequence) -> list:
        return self._rule("plain", self._replay)(*operands)

    def on_copies(self, operands: Sequence, copies: Copies) -> list:
        return self._rule(copies.key, functools.partial(copies.call, self._replay))(list(operands))

    def batched(self, size: int, flags: list[bool], operands: list) -> tuple[list, Sequence[bool]]:
        function = functools.partial(derived.batched, self._replay, size, flags)
        return self._rule(("vmap", size, *flags), function)(operands)

    def pushed(self, operands: list, tangents: list[Array | None]) -> tuple[list, list]:
        return self._rule("jvp", functools.partial(derived.pushed, self._replay))(
            operands, tangents
        )

    def taped(self, tape: Tape, operands: Sequence) -> list:
        """A rule that updates an array must get that array, which only this tape can hand it."""
        return self._replay(*operands) if self._updates else super().taped(tape, operands)

    def saving(self, operands: list, needs: list[bool]) -> Saving:
        replay, compile = self._replay, self._compile

        def forward(values: list) -> tuple:
            results, backward = derived.linearised(replay, values, needs)
            return results, backward.moving, compile(backward.pull), backward.saved

        return Saving(*self._rule(("vjp", *needs), forward)(operands))
