"""Ops that hold graphs. Their rules replay the graphs under the transformation, and stage that."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dpkernels.core.tracer import (
    Level,
    first_example,
    innermost,
    is_inexact_array,
    levels_of,
    newest_level,
)
from dpkernels.errors import UntraceableError
from dpkernels.functions.elementwise.catalogue import copy
from dpkernels.runtime import arrays, writes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.recording import current_stage
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.batching import Batch, Batched
from dpkernels.transforms.forward import Dual, Forward
from dpkernels.transforms.graphs.equations import Graph
from dpkernels.transforms.ledger import current_ledger
from dpkernels.transforms.overlays import lies_within, viewed
from dpkernels.transforms.tape import Pull, Tape


class Saving(NamedTuple):
    results: list
    moving: Sequence[bool]  # which of them have a gradient
    pull: Pull  # gives one for each operand that needs it
    saved: list


class Copies:
    """Lets a graph that assigns to its inputs work on copies, which become further results."""

    def __init__(self, name: str, operands: Sequence, assigned: Sequence[int], start: int) -> None:
        """The operands from `start` on are the caller's own arrays, which may overlap."""
        found = {
            n: first_example(x)
            for n, x in enumerate(operands)
            if n >= start and arrays.is_device_array(innermost(x))
        }
        touched = [
            n for n in found if any(n == k or found[n].shares_elements(found[k]) for k in assigned)
        ]
        self.roots: list[int] = []
        self._views: dict[int, tuple[int, Strided, int]] = {}  # a root, and where in that
        for n in sorted(touched, key=lambda n: (-found[n].nbytes, not found[n].contiguous)):
            shared = [root for root in self.roots if found[root].shares_elements(found[n])]
            if not shared:
                self.roots.append(n)
                continue
            root, alike = shared[0], [*levels_of(operands[n])] == [*levels_of(operands[shared[0]])]
            is_same = found[n].same_elements(found[root])
            if shared[1:] or not alike or not (is_same or lies_within(found[n], found[root])):
                raise UntraceableError(
                    f"{name}: under grad, jvp or vmap, the function writes to an array that "
                    "overlaps another of its inputs; give it one array, and take views inside"
                )
            self._views[n] = root, found[n].on(None), None if is_same else found[root].pointer  # type: ignore[assignment]
        where = [
            (n, root, part.elements[1:], origin and part.pointer - origin)
            for n, (root, part, origin) in self._views.items()
        ]
        self.key = *self.roots, *where

    def call(self, function: Callable[..., list], values: Sequence) -> list:
        given = list(values)
        for n in self.roots:
            given[n] = copy(given[n])
        for n, (root, part, origin) in self._views.items():
            given[n] = given[root] if origin is None else viewed(given[root], part, origin)
        return [*function(*given), *(given[n] for n in self.roots)]


class GraphOp(ABC):
    """It takes flat operands, each an array or a number, and returns a list."""

    __name__: str
    has_effects = True
    graphs: dict[str, Graph]  # by title
    written: Sequence[int]  # the operands that its graphs write to
    assigned: Sequence[int]  # those of them that could be new values instead
    own_operands = 0  # the first, which the graphs do not get as they are

    @abstractmethod
    def run(self, operands: Sequence) -> list:
        """On plain arrays, which may be virtual."""

    @abstractmethod
    def on_copies(self, operands: Sequence, copies: Copies) -> list:
        """The results, and then the new values of the copies' roots."""

    @abstractmethod
    def batched(
        self, size: int, flags: list[bool], operands: list
    ) -> tuple[list, Sequence[bool]]: ...

    @abstractmethod
    def pushed(self, operands: list, tangents: list[Array | None]) -> tuple[list, list]: ...

    @abstractmethod
    def saving(self, operands: list, needs: list[bool]) -> Saving: ...

    def taped(self, tape: Tape, operands: Sequence) -> list:
        needs = list(map(tape.owns, operands))
        primals = [x.primal if flag else x for x, flag in zip(operands, needs)]
        if tape.is_checkpointing:
            results = self(*primals)
            return tape.add_graph(
                self, operands, results, list(map(is_inexact_array, results)), None
            )
        results, moving, pull, saved = self.saving(primals, needs)
        return tape.add_graph(self, operands, results, moving, (pull, saved))

    def _under(self, level: Level, operands: Sequence) -> list:
        level.expect_in_force(self.__name__)
        if isinstance(level, Tape):
            return self.taped(level, operands)
        flags = list(map(level.owns, operands))
        primals = [x.primal if flag else x for x, flag in zip(operands, flags)]
        if isinstance(level, Forward):
            tangents = [x.tangent if flag else None for x, flag in zip(operands, flags)]
            pairs = zip(*self.pushed(primals, tangents))
            return [x if tangent is None else Dual(x, level, tangent) for x, tangent in pairs]
        assert isinstance(level, Batch)
        pairs = zip(*self.batched(level.size, flags, primals))
        return [Batched(x, level) if flag else x for x, flag in pairs]

    def __call__(self, *given: object) -> list:
        ledger, stage, operands = current_ledger(), current_stage(), writes.current(given)
        level = newest_level(operands)
        if level is not None and stage is not None and level.depth < stage.depth:
            level = None
        if self.assigned and (ledger or level):
            copies = Copies(self.__name__, operands, self.assigned, self.own_operands)
            results = self.on_copies(operands, copies)
            count = len(results) - len(copies.roots)
            for position, value in zip(copies.roots, results[count:]):
                copy(value, operands[position])
            return results[:count]
        for position in self.written if ledger else ():
            ledger.before_effect(self.__name__, operands[position])  # type: ignore[union-attr, arg-type]
        with writes.followed_by(None):
            if level is not None:
                results = self._under(level, operands)
            else:
                results = self.run(operands) if stage is None else stage.equation(self, operands)
        if ledger is not None:
            ledger.note_allocation(results, operands)
        return results
