"""The graph that the passes work on: steps in order, over buffers.

A view is no step, only a geometry on its buffer, so reshapes and transposes are folded from the
start.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dpkernels.functions.elementwise.tasks import ElementwiseTask, Named, Reducer
from dpkernels.runtime.geometry import Strided
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.steps import Kind, Step
from dpkernels.runtime.programs.virtual import Buffer, Role


@dataclass(slots=True, eq=False)
class Elementwise(Step):
    """A step that has no kernel yet. Its arrays are its array operands, and then its targets."""

    function: Named | None = None
    scalars: Sequence[object] = ()  # for each operand, its number or None

    reducer: Reducer | None = None

    @staticmethod
    def of(task: ElementwiseTask, reducer: Reducer | None = None) -> Elementwise:
        """Without the inputs that no result depends on."""
        (name, inputs, expression), operands, targets = task
        used = [n for n in expression.ancestors(expression.results) if n < expression.inputs]
        function = Named(name, tuple(inputs[n] for n in used), expression.over(used))
        read = [each for n in used if type(each := operands[n]) is Strided]
        scalars = [None if type(operands[n]) is Strided else operands[n] for n in used]
        written = range(len(read), len(read) + len(targets))
        spelled = tuple(
            id(each) if type(each) is Number else (type(each), repr(each)) for each in scalars
        )
        key, name = (function.expression, spelled, reducer), name.rpartition("::")[2]
        return Elementwise(
            name, targets[0].device, _unlowered, [*read, *targets], written,
            key=key, function=function, scalars=scalars, reducer=reducer,
        )  # fmt: skip

    @property
    def task(self) -> ElementwiseTask:
        assert self.function is not None
        read = iter(self.arrays)
        operands = [next(read) if each is None else each for each in self.scalars]
        return ElementwiseTask(self.function, operands, list(read))


def _unlowered(*given: object) -> None:
    raise AssertionError("an elementwise step runs only once it is lowered")


def targets(step: Step) -> list[Strided]:
    return [step.arrays[n] for n in step.written]


def sources(step: Step) -> list[Strided]:
    return [array for n, array in enumerate(step.arrays) if n not in step.written]


def has_effects(step: Step) -> bool:
    """Whether it may change memory that the caller can see."""
    return step.kind is Kind.OPAQUE or any(a.owner.role is not Role.NEW for a in targets(step))


def rebuilt(step: Step, moved: Mapping[Buffer, Strided]) -> Step:
    """The step with some buffers replaced by other memory of the same layout."""
    if not any(array.owner in moved for array in step.arrays):
        return step

    def move(array: Strided) -> Strided:
        if (new := moved.get(array.owner)) is None:
            return array
        pointer = new.pointer + array.pointer - array.owner.whole.pointer
        return dataclasses.replace(array, pointer=pointer, owner=new.owner)

    return dataclasses.replace(step, arrays=list(map(move, step.arrays)))


@dataclass(frozen=True)
class Graph:
    steps: Sequence[Step]
    results: Sequence[Strided]
    flags: frozenset[Buffer] = frozenset()  # of the index checks

    def with_steps(self, steps: Sequence[Step]) -> Graph:
        return Graph(steps, self.results, self.flags)

    @functools.cached_property
    def returned(self) -> frozenset[Buffer]:
        return frozenset(array.owner for array in self.results)

    @functools.cached_property
    def values(self) -> frozenset[Buffer]:
        """The new buffers that are written once, and so hold one value for their whole life."""
        counts = collections.Counter(a.owner for step in self.steps for a in targets(step))
        return frozenset(
            each for each, count in counts.items() if count == 1 and each.role is Role.NEW
        )

    def as_text(self) -> str:
        return "\n".join(_Printer().lines(self))

    __repr__ = as_text


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Buffer, str] = {}
        self._counts: collections.Counter[str] = collections.Counter()

    def _array(self, array: Strided) -> str:
        buffer = array.owner
        if buffer not in self._names:
            stem = {Role.ARGUMENT: "argument", Role.CAPTURED: "captured", Role.NEW: "t"}[
                buffer.role
            ]
            self._names[buffer] = f"{stem}{self._counts[stem]}"
            self._counts[stem] += 1
        offset = (array.pointer - buffer.whole.pointer) // array.dtype.itemsize
        strides = "" if array.contiguous else f" by {list(array.strides)}"
        start = f"+{offset}" if offset else ""
        return f"{self._names[buffer]}{start}: {array.dtype}{list(array.shape)}{strides}"

    def lines(self, graph: Graph) -> Iterator[str]:
        for step in graph.steps:
            scalars = step.scalars if type(step) is Elementwise else step.numbers
            given = [*map(self._array, sources(step)), *(repr(n) for n in scalars if n is not None)]
            made = ", ".join(map(self._array, targets(step)))
            opaque = "opaque " * (step.kind is Kind.OPAQUE)
            yield f"{made}{' = ' * bool(made)}{opaque}{step.name}({', '.join(given)})"
        yield f"return {', '.join(map(self._array, graph.results))}"
