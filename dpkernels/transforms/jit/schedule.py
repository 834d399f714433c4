"""What the passes work on: the steps of a graph's equations, in order, over buffers.

A view is no step, only a geometry on its buffer, so reshapes and transposes are folded from the
start.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from dpkernels.functions.elementwise.evaluation import ELEMENTWISE
from dpkernels.functions.elementwise.tasks import Form, Named, Task
from dpkernels.language.expression import operands_of
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.steps import Step, StepKind
from dpkernels.runtime.programs.virtual import Buffer, Role
from dpkernels.runtime.strided import Strided


@dataclass(slots=True, eq=False)
class Pending(Step):
    """A step that has no kernel yet."""

    def launch(self) -> None:
        raise NotImplementedError

    def shown(self) -> tuple[Sequence[object], str]:
        """Its numbers, and a remark for a person."""
        return self.numbers, ""


@dataclass(slots=True, eq=False)
class Deferred(Pending):
    """A task. Its arrays are its array operands, and then its targets."""

    function: Named | None = None
    scalars: Sequence[object] = ()  # for each operand, its number or None
    form: Form = ELEMENTWISE

    @staticmethod
    def of(task: Task) -> Deferred:
        """Without the inputs that no result depends on."""
        function, operands, targets, form = task
        name, inputs, expression = function
        if form is ELEMENTWISE:
            used = [n for n in expression.ancestors(expression.results) if n < expression.inputs]
            function = Named(name, tuple(inputs[n] for n in used), expression.over(used))
            operands = [operands[n] for n in used]
        read = [each for each in operands if type(each) is Strided]
        scalars = [None if type(each) is Strided else each for each in operands]
        written = range(len(read), len(read) + len(targets))
        spelled = tuple(
            id(each) if type(each) is Number else (type(each), repr(each)) for each in scalars
        )
        key, name = (function.expression, spelled, form), name.rpartition("::")[2]
        return Deferred(
            name, targets[0].device, unlowered, [*read, *targets], written,
            key=key, function=function, scalars=scalars, form=form,
        )  # fmt: skip

    @property
    def task(self) -> Task:
        assert self.function is not None
        read = iter(self.arrays)
        operands = [next(read) if each is None else each for each in self.scalars]
        return Task(self.function, operands, list(read), self.form)

    def launch(self) -> None:
        self.form.launch(self.task)

    def shown(self) -> tuple[Sequence[object], str]:
        scale = getattr(self.form, "scale", 1)
        return [each for each in self.scalars if each is not None] + [scale] * (scale != 1), ""


def elementwise(step: Step) -> Task | None:
    return step.task if type(step) is Deferred and step.form is ELEMENTWISE else None


def is_copy(task: Task) -> bool:
    """Of one array, perhaps to another type."""
    steps = task.function.expression.steps
    only_moves = all(each[0] == "positive" for each in steps if operands_of(each))
    return only_moves and len(task.operands) == len(task.arrays) == len(task.targets) == 1


@dataclass(slots=True, eq=False)
class Nested(Step):
    """A loop or a branch, whose own steps have no kernels yet. `finish` gives them those, and
    returns the step's function with the numbers that this takes."""

    bodies: Callable[[], Sequence[Schedule]] = tuple
    finish: Callable[[], tuple[Callable[..., object], Sequence[Number]]] | None = None

    def finished(self) -> Step:
        assert self.finish is not None
        run, numbers = self.finish()
        return Step(self.name, self.device, run, self.arrays, self.written, numbers, self.kind)


def unlowered(*given: object) -> None:
    raise AssertionError("this step runs only once it is lowered")


def targets(step: Step) -> list[Strided]:
    return [step.arrays[n] for n in step.written]


def sources(step: Step) -> list[Strided]:
    return [array for n, array in enumerate(step.arrays) if n not in step.written]


def has_effects(step: Step) -> bool:
    """Whether it may change memory that the caller can see."""
    return step.kind is StepKind.OPAQUE or any(a.owner.role.is_outside for a in targets(step))


def relocated(array: Strided, moved: Mapping[Buffer, Strided]) -> Strided:
    """On other memory of the same layout, if its buffer is among the moved."""
    if (new := moved.get(array.owner)) is None:
        return array
    pointer = new.pointer + array.pointer - array.owner.whole.pointer
    return dataclasses.replace(array, pointer=pointer, owner=new.owner)


def rebuilt(step: Step, moved: Mapping[Buffer, Strided]) -> Step:
    if not any(array.owner in moved for array in step.arrays):
        return step
    return dataclasses.replace(step, arrays=[relocated(array, moved) for array in step.arrays])


def fills_buffer(array: Strided) -> bool:
    whole = array.owner.whole
    return array.contiguous and (array.pointer, array.nbytes) == (whole.pointer, whole.nbytes)


@dataclass(frozen=True)
class Schedule:
    steps: Sequence[Step]
    results: Sequence[Strided]
    flags: frozenset[Buffer] = frozenset()  # of the index checks

    def with_steps(
        self, steps: Sequence[Step], moved: Mapping[Buffer, Strided] | None = None
    ) -> Schedule:
        return Schedule(steps, [relocated(each, moved or {}) for each in self.results], self.flags)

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
            stem = "t" if buffer.role is Role.NEW else buffer.role.name.lower()
            self._names[buffer] = f"{stem}{self._counts[stem]}"
            self._counts[stem] += 1
        offset = (array.pointer - buffer.whole.pointer) // array.dtype.itemsize
        strides = "" if array.contiguous else f" by {list(array.strides)}"
        start = f"+{offset}" if offset else ""
        return f"{self._names[buffer]}{start}: {array.dtype}{list(array.shape)}{strides}"

    def lines(self, schedule: Schedule) -> Iterator[str]:
        for step in schedule.steps:
            scalars, remark = step.shown() if isinstance(step, Pending) else (step.numbers, "")
            given = [*map(self._array, sources(step)), *map(repr, scalars)]
            made = ", ".join(map(self._array, targets(step)))
            opaque = "opaque " * (step.kind is StepKind.OPAQUE and type(step) is not Nested)
            yield f"{made}{' = ' * bool(made)}{opaque}{step.name}({', '.join(given)}){remark}"
            for body in step.bodies() if type(step) is Nested else ():
                yield from (f"    {line}" for line in self.lines(body))
        yield f"return {', '.join(map(self._array, schedule.results))}"
