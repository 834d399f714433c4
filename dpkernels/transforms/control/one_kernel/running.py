"""Where such a loop's buffers lie, and its launches."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dpkernels.errors import KernelUnavailableError
from dpkernels.kernels.submission import prepare
from dpkernels.runtime import arrays, modes
from dpkernels.runtime.backend import Run
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.recording import Recording
from dpkernels.runtime.programs.steps import Step
from dpkernels.runtime.programs.virtual import Buffer
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.control.bodies import Lowering
from dpkernels.transforms.control.iteration import paced
from dpkernels.transforms.control.one_kernel.source import Call, Condition, loop_kernel
from dpkernels.transforms.fusion.accumulators import GROUP
from dpkernels.transforms.fusion.instances import Instance, Signature
from dpkernels.transforms.fusion.tiling import is_short
from dpkernels.transforms.fusion.views import offset_of
from dpkernels.transforms.jit.schedule import Schedule

_MOST_ARRAYS, _MOST_NUMBERS = 48, 96
_EFFORT_OF_A_LAUNCH, _MOST_STEPS = {"cpu": 2e8, "gpu": 2e10}, 4096  # Ctrl-C waits for one
_ALIGNMENT = 64  # elements


class Course(NamedTuple):
    """Without a length, a loop takes that as its first number, unless it `is_conditional` on the
    first of its carry."""

    length: int | None
    reverse: bool
    is_conditional: bool


class Place(NamedTuple):
    """Where a buffer starts in one of the kernel's arrays."""

    array: int
    start: int = 0
    per_step: int = 0
    if_odd: int = 0


class _Half(NamedTuple):
    """A carry that takes turns in scratch memory."""

    carry: int
    place: Place
    itemsize: int
    nbytes: int


def _padded(buffer: Buffer) -> int:
    return -(-math.prod(buffer.whole.shape) // _ALIGNMENT) * _ALIGNMENT


class Layout:
    """The kernel's arrays are those of an `Iteration`, and then scratch memory of each type."""

    def __init__(self, lowering: Lowering, body: Schedule, scanned: Sequence[Strided]) -> None:
        carried, results = len(lowering.inputs) - len(scanned), [x.owner for x in body.results]
        given = [*results, *lowering.inputs[carried:], *lowering.shared]
        self.dtypes = [buffer.whole.dtype for buffer in given]
        self.scratch: dict[np.dtype, int] = {}
        self.halves: list[_Half] = []
        steps = [0] * carried + [math.prod(buffer.whole.shape) for buffer in results[carried:]]
        steps += [whole.strides[0] for whole in scanned] + [0] * len(lowering.shared)
        self._places = {x: Place(n, 0, step) for n, (x, step) in enumerate(zip(given, steps))}
        for number, (old, new) in enumerate(zip(lowering.inputs[:carried], results)):
            if new is not old:
                size, dtype = _padded(old), old.whole.dtype
                self._places[old] = place = self._taken(dtype, 2 * size)._replace(if_odd=size)
                self._places[new] = Place(place.array, place.start + size, 0, -size)
                self.halves.append(_Half(number, place, dtype.itemsize, old.whole.nbytes))

        self._first_carry = lowering.inputs[:1]

    def condition(self) -> tuple[Place, Place]:
        """Where the flag lies, and the count of the turns that a launch had left."""
        return self._places[self._first_carry[0]], self._taken(np.dtype(np.int64), _ALIGNMENT)

    def _taken(self, dtype: np.dtype, size: int) -> Place:
        start = self.scratch.setdefault(dtype, 0)
        self.scratch[dtype] += size
        return Place(len(self.dtypes) + list(self.scratch).index(dtype), start)

    def place(self, array: Strided) -> Place:
        if not array.nbytes:
            return self._taken(array.dtype, 0)
        if array.owner not in self._places:
            self._places[array.owner] = self._taken(array.dtype, _padded(array.owner))
        place = self._places[array.owner]
        return place._replace(start=place.start + offset_of(array))


@dataclass(frozen=True)
class OneKernel:
    """It takes the same arguments as an `Iteration`."""

    step: Step
    table: Array
    arrays: int
    scratch: dict[np.dtype, int]
    halves: list[_Half]
    turns: int  # of one launch
    course: Course
    turns_left: Place | None

    def _copies(self, pointers: Sequence[int], step: int) -> Iterator[tuple[int, int, int]]:
        """The bytes of each carry, the half that has it before this step, and its own array."""
        for carry, place, itemsize, nbytes in self.halves:
            if nbytes:
                start = place.start + step % 2 * place.if_odd
                yield nbytes, pointers[place.array] + start * itemsize, pointers[carry]

    def _while_true(self, run: Callable[[int, int], object], pointers: Sequence[int]) -> int:
        """Returns the number of steps."""
        assert self.turns_left is not None
        device, left, done = self.step.device, np.zeros((), np.int64), 0
        for _ in paced(device, None):
            run(done, self.turns)
            device.read(pointers[self.turns_left.array] + 8 * self.turns_left.start, left)
            done += self.turns - int(left)
            if left:
                break
        return done

    def __call__(self, *given: Array) -> None:
        device, numbers = self.step.device, list(given[self.arrays :])
        length, reverse, is_conditional = self.course
        if length is None:
            length = 0 if is_conditional else max(int(numbers.pop(0)), 0)  # type: ignore[call-overload]
        scratch = [device.allocator((size or 1,), dtype)() for dtype, size in self.scratch.items()]
        pointers = [device.pointer_of(each) for each in (*given[: self.arrays], *scratch)]
        first, direction = (length - 1, -1) if reverse else (0, 1)
        table = device.pointer_of(self.table)
        run = functools.partial(self.step.runner(), table, *pointers, *numbers)
        with device.in_order():
            for nbytes, half, home in self._copies(pointers, first):
                device.copy(nbytes, half, home)
            for launch in paced(device, -(-length // self.turns)):
                done = launch * self.turns
                run(first + direction * done, min(self.turns, length - done))
            if is_conditional:
                length = self._while_true(run, pointers)
            for nbytes, half, home in self._copies(pointers, first + length):
                device.copy(nbytes, home, half)


def prepared(
    name: str, layout: Layout, parts: Sequence[Instance], once: int, way: str, course: Course
) -> tuple[Run, list[Number]] | None:
    """With the numbers that it takes. None if it would have too many arguments."""
    calls, words, numbers, device = [], [], [], parts[0].body.nest.device
    for part in parts:
        places = list(map(layout.place, part.arrays))
        calls.append(Call(Signature.of(part.body), tuple(place.array for place in places)))
        words.append(part.tiling.items(-1))
        words += [n for place, x in zip(places, part.arrays) for n in (*place[1:], x.shape[0])]
        words += part.sizes(-1)
        numbers += part.numbers()
    condition = left = None
    if course.is_conditional:
        flag, left = layout.condition()
        condition = Condition(flag.array, left.array)
        words += [flag.start, flag.if_odd, left.start]
    dtypes, direction = [*layout.dtypes, *layout.scratch], -1 if course.reverse else 1
    if len(dtypes) > _MOST_ARRAYS or len(numbers) > _MOST_NUMBERS:
        return None
    tilings, table = [x.tiling for x in parts], arrays.constant(np.array(words, np.int64), device)
    budget = _EFFORT_OF_A_LAUNCH[device.tuning if way == "apart" else "cpu"]
    turns = min(max(int(budget / sum(each.effort for each in tilings)), 1), _MOST_STEPS)
    blanks = [Strided(0, (0,), (1,), dtype, True, True, device, None) for dtype in dtypes]
    unknown = Number(Recording(), np.int64(0))
    kernel = loop_kernel(name, tuple(calls), once, len(dtypes), way, condition)
    given = (table, *blanks, *numbers, unknown, unknown, np.int64(direction))
    items = {"apart": tilings[0].items(-1), "group": GROUP, "alone": 1}[way]
    group, is_brief = (
        GROUP if way == "group" else None,
        is_short(tilings * min(course.length or turns, turns)),
    )
    step = prepare(kernel, items, kernel.parameters.bind(given, {}), group, is_brief).launch
    if modes.current().missing:
        raise KernelUnavailableError("a kernel is yet to be compiled")
    assert step is not None
    memory = len(layout.dtypes), layout.scratch, layout.halves
    run = OneKernel(step.stripped(), table, *memory, turns, course, left)
    return run, list(step.numbers[:-2])
