"""The steps that can be fused, with what the planner must know of each."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from dpkernels.functions.elementwise.evaluation import COPY, ELEMENTWISE, kinds_of
from dpkernels.functions.elementwise.statements import InputType
from dpkernels.functions.elementwise.tasks import Gathering, Multiplication, Reduction, Task
from dpkernels.runtime.geometry import Shape
from dpkernels.runtime.programs.steps import Step, StepKind
from dpkernels.runtime.programs.virtual import Buffer
from dpkernels.runtime.regions import Clusters
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.fusion.indices import Dimension
from dpkernels.transforms.fusion.nodes import Scalar
from dpkernels.transforms.jit.schedule import Deferred, Schedule, targets

_LONGEST_SHORT = 8
Version = tuple[Buffer, int]  # and the position of the step that wrote it last, or -1


def as_task(step: Step) -> Task | None:
    if type(step) is Deferred:
        return None if isinstance(step.form, Multiplication) else step.task
    if step.key == ("fill", 0):
        return Task(COPY._replace(name="zeros"), [np.False_], step.arrays, ELEMENTWISE)
    if step.key == "copy" and len({(x.shape, x.dtype) for x in step.arrays}) == 1:
        return Task(COPY, step.arrays[1:], step.arrays[:1], ELEMENTWISE)
    return None


def _is_plain(array: Strided) -> bool:
    whole = array.owner.whole
    is_typed = array.dtype == whole.dtype and not array.bfloat16
    return (
        is_typed
        and 0 not in array.shape
        and not (array.pointer - whole.pointer) % array.dtype.itemsize
    )


@dataclass(eq=False)
class Work:
    position: int
    step: Step
    task: Task
    before: dict[Buffer, int]  # the versions of its buffers
    dimensions: list[Dimension] = field(default_factory=list)

    @functools.cached_property
    def shape(self) -> Shape:
        form = self.task.form
        return form.shape if isinstance(form, Reduction) else self.task.targets[0].shape

    @functools.cached_property
    def reduced(self) -> list[int]:
        axes = self.task.form.axes if isinstance(self.task.form, Reduction) else ()
        return [n for n in axes if self.shape[n] > 1]

    @functools.cached_property
    def long_axes(self) -> list[int]:
        return [n for n, each in enumerate(self.dimensions) if each.size > 1 and not each.is_short]

    @functools.cached_property
    def has_loop(self) -> bool:
        return any(n in self.long_axes for n in self.reduced)

    @functools.cached_property
    def operands(self) -> list[Strided | Scalar]:
        """Arrays are broadcast to its shape; for the rows that it gathers, with a stride of 0."""
        if isinstance(self.task.form, Gathering):
            (x, records), rest = self.task.arrays, (0,) * (len(self.shape) - 1)
            rows = x.arranged(self.shape, (0, *x.broadcast(x.shape).strides[1:]))
            return [
                rows,
                records.arranged(self.shape, records.broadcast(records.shape).strides + rest),
            ]
        given = self.task.operands
        return [x.broadcast(self.shape) if type(x) is Strided else Scalar(x) for x in given]

    @functools.cached_property
    def views(self) -> list[Strided]:
        return [each for each in self.operands if type(each) is Strided]

    @functools.cached_property
    def kinds(self) -> tuple[InputType, ...]:
        return kinds_of(self.task.operands)

    def version(self, array: Strided) -> Version:
        return array.owner, self.before[array.owner]


class Memories:
    """Outside arrays that may overlap count as one memory. A program checks at each run that those
    which it writes overlap as they did, but a loop's body cannot know."""

    def __init__(self, steps: Sequence[Step]) -> None:
        used = dict.fromkeys(array.owner for step in steps for array in step.arrays)
        outside = [buffer for buffer in used if buffer.role.is_outside]
        clusters: Clusters[Buffer] = Clusters()
        for buffer in outside:
            is_known = buffer.recording.root is buffer.recording
            low, high = buffer.whole.byte_range() if is_known else (0, 1)
            clusters.add(low, high, buffer)
        self._first = {each: found.members[0] for found in clusters for each in found.members}

    def of(self, buffer: Buffer) -> Buffer:
        return self._first.get(buffer, buffer)


class _Links:
    """Which axes of tasks and buffers are one dimension."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self._dimensions: dict[Hashable, Dimension] = {}

    def _root(self, axis: Hashable) -> Hashable:
        while (parent := self._parents.setdefault(axis, axis)) != axis:
            self._parents[axis] = self._parents[parent]
            axis = self._parents[parent]
        return axis

    def link(self, work: Work) -> None:
        for view in (*work.views, *work.task.targets):
            whole = view.owner.whole
            own = {pair: n for n, pair in enumerate(zip(whole.shape, whole.strides))}
            for axis, (size, stride) in enumerate(zip(view.shape, view.strides)):
                if size > 1 and (along := own.get((size, stride))) is not None:
                    self._parents[self._root((work, axis))] = self._root((view.owner, along))

    def dimension(self, holder: Work | Buffer, axis: int, size: int) -> Dimension:
        return self._dimensions.setdefault(self._root((holder, axis)), Dimension(size))


def _find_dimensions(works: Sequence[Work]) -> None:
    links = _Links()
    for work in works:
        links.link(work)
    for work in works:
        work.dimensions = [links.dimension(work, n, size) for n, size in enumerate(work.shape)]
        for buffer in (array.owner for array in work.step.arrays):
            if len(shape := buffer.whole.shape) > 1:
                last = links.dimension(buffer, len(shape) - 1, shape[-1])
                last.is_feature, last.is_short = True, last.size <= _LONGEST_SHORT
    for work in works:
        if getattr(work.task.form, "operation", "").startswith("arg"):
            work.dimensions[-1].is_short = False


def analysed(schedule: Schedule, memories: Memories) -> dict[int, Work]:
    """By their positions."""
    works, opaque = {}, -1
    written: dict[Buffer, int] = collections.defaultdict(lambda: -1)
    for position, step in enumerate(schedule.steps):
        task = as_task(step)
        if task and all(_is_plain(x) and x.owner not in schedule.flags for x in step.arrays):
            before = {
                buffer: max(written[memories.of(buffer)], opaque if buffer.role.is_outside else -1)
                for buffer in (array.owner for array in step.arrays)
            }
            work = Work(position, step, task, before)
            if work.reduced or not getattr(task.form, "operation", "").startswith("arg"):
                works[position] = work
        written.update({memories.of(array.owner): position for array in targets(step)})
        opaque = position if step.kind is StepKind.OPAQUE else opaque
    _find_dimensions(list(works.values()))
    return works
