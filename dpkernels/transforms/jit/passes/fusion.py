"""Fusing elementwise neighbours into one launch.

From the last step to the first, each joins the group that first reads its results, and is then
computed at that group's elements. A result that anything else reads is still written. A reduction
of rows ends a group, and takes only what nothing else reads.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from dpkernels.functions.elementwise.tasks import ElementwiseTask, Named
from dpkernels.language.expression import Expression, operands_of
from dpkernels.runtime.geometry import Shape, c_strides, in_c_order
from dpkernels.runtime.programs.steps import Step
from dpkernels.runtime.programs.virtual import Buffer
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.jit.schedule import Elementwise, Schedule, has_effects, sources, targets

# Compile time grows faster than a kernel's length, and a GPU's parameters are few.
MOST_OPERATIONS, MOST_ARRAYS, MOST_NUMBERS = 64, 12, 32
_CHEAP = {"cast", "add", "subtract", "multiply", "divide", "negative", "positive", "where"}
_NAMED_MEMBERS = 4

Remap = Callable[[Strided], Strided | None]


def _in_shape(array: Strided, shape: Shape, strides: Sequence[int]) -> Strided:
    steps = tuple(0 if size == 1 else step for size, step in zip(shape, strides))
    return dataclasses.replace(
        array, shape=shape, strides=steps, contiguous=in_c_order(shape, steps)
    )


def _remap(made: Strided, read: Strided) -> Remap | None:
    """Given how a group reads a step's result, how it would read arrays of that result's shape."""
    if (read.pointer, read.dtype) != (made.pointer, made.dtype):
        return None
    axes = {
        (n, step): axis for axis, (n, step) in enumerate(zip(made.shape, made.strides)) if n > 1
    }
    order = [axes.get(pair, -1) if pair[1] else None for pair in zip(read.shape, read.strides)]
    if sorted(n for n in order if n is not None) == sorted(axes.values()):
        return lambda x: _in_shape(x, read.shape, [0 if n is None else x.strides[n] for n in order])
    if not read.contiguous or read.nbytes != made.nbytes:
        return None

    def reshaped(x: Strided) -> Strided | None:
        if not any(x.strides):
            return _in_shape(x, read.shape, [0] * len(read.shape))
        return _in_shape(x, read.shape, c_strides(read.shape)) if x.contiguous else None

    return reshaped


def _geometry(array: Strided) -> tuple:
    return array.owner, array.pointer, array.strides, array.dtype.char


def _operations(expression: Expression) -> list[str]:
    return [step[0] for step in expression.steps if operands_of(step)]


class _Group:
    """Tasks that run as one at `position`, latest first, with all their arrays in its shape."""

    def __init__(self, position: int, step: Step) -> None:
        self.position, self.step = position, step
        self.members: list[ElementwiseTask] = []
        self.reads: dict[tuple, Strided] = {}
        self.stored: list[Strided] = []
        self._operations = self._numbers = 0
        if type(step) is Elementwise:
            function, operands, made = step.task
            self._reducer = step.reducer
            self.shape = step.reducer.shape if step.reducer else made[0].shape
            spread = [x.broadcast(self.shape) if type(x) is Strided else x for x in operands]
            self._add(ElementwiseTask(function, spread, made), made)

    def _add(self, task: ElementwiseTask, stored: Sequence[Strided]) -> None:
        self.members.append(task)
        for target in task.targets:
            self.reads.pop(_geometry(target), None)
        self.reads.update({_geometry(x): x for x in task.operands if type(x) is Strided})
        self.stored += stored
        self._operations += len(_operations(task.function.expression)) or 1
        self._numbers += sum(type(x) is not Strided for x in task.operands)

    def absorb(self, task: ElementwiseTask, needed: Sequence[bool]) -> bool:
        """Take the task if it can be taken. `needed` marks the results that others read."""
        function, operands, made = task
        owners, operations = {each.owner: each for each in made}, _operations(function.expression)
        views = [x for x in self.reads.values() if x.owner in owners]
        if not views or any(each.owner in owners for each in self.stored):
            return False
        if (remap := _remap(owners[views[0].owner], views[0])) is None:
            return False
        if math.prod(self.shape) != math.prod(made[0].shape) and (
            any(needed) or not _CHEAP.issuperset(operations)
        ):
            return False
        own: list[Any] = [
            remap(x.broadcast(made[0].shape)) if type(x) is Strided else x
            for x in (*operands, *made)
        ]
        if any(each is None for each in own):
            return False
        moved = ElementwiseTask(function, own[: len(operands)], own[len(operands) :])
        read = [x for x in moved.operands if type(x) is Strided]
        arrays = (
            len(self.reads.keys() | set(map(_geometry, read)))
            - len(views)
            + len(self.stored)
            + sum(needed)
        )
        if (
            not set(map(_geometry, views)) <= set(map(_geometry, moved.targets))
            or any(
                x.overlaps(y) and not x.same_elements(y.broadcast(self.shape))
                for x in read
                for y in self.stored
            )
            or self._operations + len(operations) > MOST_OPERATIONS
            or self._numbers + len(operands) - len(read) > MOST_NUMBERS
            or arrays > MOST_ARRAYS
            or (self._reducer and (any(needed) or not all(map(self._reducer.accepts, read))))
        ):
            return False
        self._add(moved, [target for target, kept in zip(moved.targets, needed) if kept])
        return True

    def fused(self) -> Step:
        if len(self.members) < 2:
            return self.step
        members = self.members[::-1]
        known: dict[object, int] = {}
        inputs: list[tuple[str, object]] = []
        places: list[list[int | tuple]] = []  # of each member's operands: an input, or a geometry
        for function, operands, _ in members:
            places.append([])
            for name, operand in zip(function.inputs, operands):
                key = _geometry(operand) if type(operand) is Strided else None
                places[-1].append(key or len(inputs))
                if key is None or (key in self.reads and key not in known):
                    known[key] = len(inputs)
                    inputs.append((name, operand))
        steps: dict[tuple, int] = {("input", n): n for n in range(len(inputs))}
        written = {}
        for (function, _, made), given in zip(members, places):
            indices = [place if type(place) is int else known[place] for place in given]
            for target, index in zip(made, function.expression.inlined(steps, indices)):
                # Each result is rounded to its own type, as if it had been stored.
                rounded = steps.setdefault(("cast", index, target.dtype), len(steps))
                written[id(target)] = rounded
                if made is not self.members[0].targets:
                    known[_geometry(target)] = rounded
        results = tuple(written[id(target)] for target in self.stored)
        names = list(dict.fromkeys(task.function.name.rpartition("::")[2] for task in members))
        name = "_".join(each.strip("_") for each in names[:_NAMED_MEMBERS]) + "_etc" * (
            len(names) > _NAMED_MEMBERS
        )
        expression = Expression(len(inputs), tuple(steps), results, True)
        function = Named(name, tuple(name for name, _ in inputs), expression)
        task = ElementwiseTask(function, [each for _, each in inputs], self.stored)
        return Elementwise.of(task, self._reducer)


def _memory(array: Strided) -> Buffer | None:
    """Outside arrays may overlap, so they count as one memory."""
    return None if array.owner.role.is_outside else array.owner


def with_fused_steps(schedule: Schedule) -> Schedule:
    changes: dict[Buffer | None, list[int]] = collections.defaultdict(list)
    for position, step in enumerate(schedule.steps):
        for memory in {*map(_memory, targets(step)), *[None] * has_effects(step)}:
            changes[memory].append(position)

    def unchanged(array: Strided, start: int, end: int) -> bool:
        positions = changes[_memory(array)]
        return bisect.bisect_right(positions, start) == bisect.bisect_left(positions, end)

    groups: list[_Group] = []
    readers: dict[Buffer, set[_Group]] = collections.defaultdict(set)
    for position, step in reversed(list(enumerate(schedule.steps))):
        made, group = targets(step), None
        whole = all(a.owner in schedule.values and a.same_elements(a.owner.whole) for a in made)
        if type(step) is Elementwise and whole and not step.reducer:
            later = (each for array in made for each in readers[array.owner])
            group = min(later, key=lambda each: each.position, default=None)
        if (
            group
            and group.step.device is step.device
            and all(unchanged(x, position, group.position) for x in sources(step))
        ):
            needed = [
                a.owner in schedule.returned or bool(readers[a.owner] - {group}) for a in made
            ]
            group = group if group.absorb(step.task, needed) else None  # type: ignore[attr-defined]
        else:
            group = None
        if group is None:
            groups.append(group := _Group(position, step))
        for array in step.arrays:
            readers[array.owner].add(group)
    return schedule.with_steps([group.fused() for group in reversed(groups)])
