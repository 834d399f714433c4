"""The op behind `cond` and `switch`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dpkernels.core.tracer import is_array
from dpkernels.functions import statistics
from dpkernels.functions.elementwise.catalogue import astype, clip, copy, equal
from dpkernels.runtime import arrays, devices, modes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.block import Block
from dpkernels.runtime.programs.numbers import Number
from dpkernels.transforms.control import examples
from dpkernels.transforms.control.bodies import Body, Lowering, lifted, perform_nested, staged
from dpkernels.transforms.control.loop import Blank, present, spread
from dpkernels.transforms.graphs import derived
from dpkernels.transforms.graphs.equations import Graph
from dpkernels.transforms.graphs.holders import Copies, GraphOp, Saving

Index = Array | Number | int


class _Way(NamedTuple):
    block: Block
    shared: slice  # of the step's arrays
    numbers: slice


@dataclass
class _Choice:
    """It takes the results, the index if that is an array, and each branch's shared arrays; then
    the index if that is a run-time number, and each branch's numbers."""

    ways: Sequence[_Way]
    results: int
    index: int | None  # if it is fixed
    index_at: int

    def __call__(self, *given: Array) -> None:
        index = int(arrays.asnumpy(given[self.index_at])) if self.index is None else self.index
        block, shared, numbers = self.ways[min(max(index, 0), len(self.ways) - 1)]
        holders = [*given[: self.results], *given[shared], *block.scratch()]
        run = block.timed() if modes.current().profiles else block.run
        run(holders, [arrays.describe(each).pointer for each in holders], given[numbers])


def _body(function: Callable[[], list]) -> Body:
    return staged(lambda carry, slices: function())


class Switch(GraphOp):
    """Its operands are the index, and what the branches close over."""

    own_operands = 1

    def __init__(self, name: str, branches: Sequence[tuple[Graph, Sequence[int]]]) -> None:
        """With each graph come the positions of its inputs among the operands."""
        self.__name__, self._branches = name, branches
        self.graphs = {f"branch {n}": graph for n, (graph, _) in enumerate(branches)}
        self.written = sorted(
            {at[n] for graph, at in branches for n in graph.positions(graph.written)}
        )
        self.assigned = sorted(
            {at[n] for graph, at in branches for n in graph.positions(graph.assigned)}
        )
        self._replays = [functools.partial(self._replay, *branch) for branch in branches]

    @staticmethod
    def _replay(graph: Graph, positions: Sequence[int], *operands: object) -> list:
        return graph.replay(*(operands[n] for n in positions))

    def _staged(self, function: Callable[[derived.Flat], list]) -> list[Body]:
        return [_body(functools.partial(function, replay)) for replay in self._replays]

    def run(self, operands: Sequence) -> list:
        index = operands[0]
        lowerings = [Lowering(functools.partial(each, *operands), (), ()) for each in self._replays]
        results = [
            arrays.allocate(x.shape, x.dtype, x.device) for x in lowerings[0].schedule.results
        ]
        read, number = [index] * is_array(index), [index] * (type(index) is Number)
        places = [arrays.device_of(x) for x in (*results, *read)] or [devices.default_device()]
        count, start = len(results), len(results) + len(read)

        def finish() -> tuple[_Choice, list[Number]]:
            end = start + sum(len(each.shared) for each in lowerings)
            ways, at, numbers = [], start, list(number)
            for lowering in lowerings:
                block, own = lowering.finished()
                shared, first = slice(at, at := at + len(lowering.shared)), end + len(numbers)
                ways.append(_Way(block, shared, slice(first, first + len(own))))
                numbers += own
            return _Choice(
                ways, count, None if read or number else int(index), count if read else end
            ), numbers

        perform_nested(self.__name__, places[0], read, results, lowerings, finish)
        return results

    def on_copies(self, operands: Sequence, copies: Copies) -> list:
        bodies = self._staged(lambda replay: copies.call(replay, lifted(operands)))
        return switched(self.__name__, operands[0], bodies)

    def batched(self, size: int, flags: list[bool], operands: list) -> tuple[list, Sequence[bool]]:
        if flags[0]:
            results = self._by_example(size, flags, operands)
            return results, [True] * len(results)
        found: list[list[bool]] = []

        def branch(forced: Sequence[bool], replay: derived.Flat) -> list:
            results, marks = derived.batched(replay, size, flags, lifted(operands), forced)
            found.append(marks)
            return results

        bodies = self._staged(functools.partial(branch, ()))
        joined = list(map(any, zip(*found)))
        if any(marks != joined for marks in found):
            bodies = self._staged(functools.partial(branch, joined))
        return switched(self.__name__, operands[0], bodies), joined

    def _by_example(self, size: int, flags: list[bool], operands: list) -> list:
        """Each branch that some example takes runs for all of them."""
        examples.expect_no_effects(self.__name__, self.written)
        index, outputs = operands[0], self._branches[0][0].outputs
        wide = astype(index, np.uint64 if index.dtype.kind == "u" else np.int64)
        index, every = clip(wide, 0, len(self._branches) - 1), [True] * len(outputs)
        blanks = [Blank((size, *x.shape), x.dtype, arrays.device_of(index)) for x in outputs]  # type: ignore[misc, arg-type]
        results = [blank.zeros() for blank in blanks]

        def taken(replay: derived.Flat, active: Array) -> list:
            given = examples.with_donors(active, lifted(operands), flags)
            return derived.batched(replay, size, flags, given, every)[0]

        for number, replay in enumerate(self._replays if size else ()):
            active = equal(index, number)
            ways = (
                _body(lambda: [x.zeros() for x in blanks]),
                _body(functools.partial(taken, replay, active)),
            )
            found = switched(self.__name__, statistics.any(active), ways)
            results = [examples.selected(active, new, old) for new, old in zip(found, results)]
        return results

    def _with_optional(
        self, index: Index, function: Callable[[derived.Flat], tuple[list, list]]
    ) -> tuple[list, list]:
        """The function gives arrays, and more that may be None for zero in some branches."""
        found: list[list[Blank | None]] = []
        counts: list[int] = []

        def branch(wanted: Sequence[Blank | None] | None, replay: derived.Flat) -> list:
            results, optional = function(replay)
            counts.append(len(results))
            found.append(own := [None if x is None else Blank.like(x) for x in optional])
            pairs = zip(optional, wanted or own)
            return results + [blank.zeros() if x is None else x for x, blank in pairs if blank]

        bodies = self._staged(functools.partial(branch, None))
        joined = [next(filter(None, column), None) for column in zip(*found)]
        if any(present(own) != present(joined) for own in found):
            bodies = self._staged(functools.partial(branch, joined))
        results = switched(self.__name__, index, bodies)
        return results[: counts[0]], spread(results[counts[0] :], present(joined))

    def pushed(self, operands: list, tangents: list[Array | None]) -> tuple[list, list]:
        return self._with_optional(
            operands[0], lambda replay: derived.pushed(replay, lifted(operands), lifted(tangents))
        )

    def _apart(self, operands: Sequence) -> list:
        return [copy(x) if n in self.written else x for n, x in enumerate(operands)]

    def saving(self, operands: list, needs: list[bool]) -> Saving:
        """Only the operands are saved, and the branch runs again on the way back. So a loop around
        it stores nothing for the branches that were not taken."""
        found: list[list[bool]] = []

        def probe(replay: derived.Flat) -> list:
            found.append(derived.linearised(replay, lifted(operands), needs)[1].moving)
            return []

        def pull(saved: list, cotangents: list[Array | None]) -> list[Array | None]:
            def gradients(replay: derived.Flat) -> tuple[list, list]:
                _, backward = derived.linearised(replay, self._apart(lifted(saved)), needs)
                return [], backward.pull(backward.saved, lifted(cotangents))

            return self._with_optional(saved[0], gradients)[1]

        self._staged(probe)
        saved = self._apart(operands)
        return Saving(self(*operands), list(map(any, zip(*found))), pull, saved)


def switched(name: str, index: Index, bodies: Sequence[Body]) -> list:
    operands = {derived.identity(x): x for body in bodies for x in body.captured}
    positions = {key: n for n, key in enumerate(operands, 1)}
    branches = [
        (body.graph, [positions[derived.identity(x)] for x in body.captured]) for body in bodies
    ]
    return Switch(name, branches)(index, *operands.values())
