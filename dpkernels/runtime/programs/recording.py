"""A recording: the steps that a function would take, over its arguments and new buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import ParamSpec, Protocol, TypeVar, cast

import numpy as np

from dpkernels.runtime import modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array, Shape, c_strides
from dpkernels.runtime.programs.numbers import Number, expect_live
from dpkernels.runtime.programs.steps import Step, execute
from dpkernels.runtime.programs.virtual import (
    Buffer,
    Role,
    Virtual,
    buffer_of,
    new_address,
    real_view,
)
from dpkernels.runtime.strided import Strided

P = ParamSpec("P")
T = TypeVar("T")
UPLOAD = object()  # the key of a step that copies a constant


class Stager(Protocol):
    """Notes a function's calls as the equations of a graph."""

    depth: int  # among the transformations

    def equation(self, function: Callable[..., T], arguments: tuple) -> T:
        """Make the call, and note it."""

    def step(self, step: Step) -> None:
        """Note work that is done outside any op, such as a launch."""

    def lifted(self, value: T) -> T:
        """An array from outside, traced or not, as one of the graph's inputs."""

    def region(self, kind: str) -> AbstractContextManager:
        """Group the equations that are noted meanwhile."""

    def note_excerpt(self, array: Array, is_pending: bool) -> None:
        """A copy that stands where NumPy gives a view, so a write to it must be assigned back."""

    def difference(self, first: object, second: object) -> int | None:
        """Of two integers, if the equations that made them show it to be constant."""


class Recording(modes.Recorder):
    stage: Stager | None = None  # while the user's code runs, and not inside an equation

    def __init__(self, nested: bool = False) -> None:
        """A `nested` one is for a loop's body or a branch, inside the current recording if any."""
        self.parent = parent = current_recording() if nested else None
        self.root = root = cast(Recording | None, parent and parent.root) if nested else self
        self.steps: list[Step] = []
        self.numbers: list[Number] = []
        # The recording is valid while each `holds(*arrays)`, which is asked before any step runs.
        self.guards: dict[Callable[..., bool], tuple[Strided, ...]] = {}
        self.assigned: set[int] = set()  # the ids of objects whose settings the function has set
        if root is not None:
            self.guards, self.assigned = root.guards, root.assigned
        self.outside: list[Buffer] = []
        self.flags: dict[object, Strided] = {}  # by context; all its index checks share one
        self.uploads: dict[Buffer, Strided] = {}
        self.described: list[Strided] = []  # whose values have decided which steps are taken
        self.captured: dict[tuple[object, ...], Buffer] = {}

    @contextmanager
    def opened(self) -> Iterator[None]:
        with modes.changed(recording=self):
            yield

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """The steps taken meanwhile repeat earlier ones on purpose, to save memory."""
        start = len(self.steps)
        with self.stage.region("again") if self.stage else nullcontext():
            yield
        for step in self.steps[start:]:
            step.key = UPLOAD if step.key is UPLOAD else None

    def argument(self, array: Strided, path: tuple, role: Role = Role.ARGUMENT) -> Virtual:
        self.outside.append(buffer := Buffer(self, role, array, path))
        return Virtual(array.on(buffer))

    def allocate(self, shape: Shape, dtype: np.dtype, device: Device) -> Virtual:
        geometry = (new_address(), shape, c_strides(shape), dtype, True, True, device)
        buffer = Buffer(self, Role.NEW, Strided(*geometry, None))
        return Virtual(Strided(*geometry, buffer))

    def own(self, array: Strided) -> Strided:
        """The array on a buffer of this recording. Other memory is captured."""
        if (buffer := buffer_of(array)) is not None and buffer.recording is self:
            return array
        key = (id(array.device), buffer, *array.elements)
        if key not in self.captured:
            whole = array.on(real_view(array)) if buffer is None else array
            self.captured[key] = Buffer(self, Role.CAPTURED, whole)
            self.outside.append(self.captured[key])
        return array.on(self.captured[key])

    def add(self, step: Step) -> None:
        step.arrays = [self.own(array) for array in step.arrays]
        self.steps.append(step)
        step.announce_writes()

    def upload(self, array: Strided, values: Strided) -> None:
        """Each run starts the array from these values, which the program keeps."""
        self.uploads[array.owner] = values
        if array.nbytes:
            run = functools.partial(array.device.copy, array.nbytes)
            self.add(Step("copy", array.device, run, [array, values], [0], key=UPLOAD))

    def has_written(self, array: Strided) -> bool:
        changing = (step for step in self.steps if step.key is not UPLOAD)
        return any(step.arrays[n].overlaps(array) for step in changing for n in step.written)

    def watch(self, *roots: object) -> None:
        """These functions of the user's are about to run, and will not when the program does."""

    def defer(self, task: tuple) -> bool:
        """Whether the recording takes a task as it is, to fuse it later."""
        return False

    def include(self, op: object, values: list, body: Callable[[list], T]) -> T:
        """Record the call of an op, whose work is `body(values)`."""
        return body(values)

    def release(self) -> None:
        """Let go of the first call's arrays."""
        for buffer in self.outside:
            if buffer.role is Role.ARGUMENT:
                buffer.whole = buffer.whole.on(None)

    def discard(self) -> None:
        """Keep nothing alive for the sake of a virtual array that was stored."""
        self.release()
        vars(self).clear()


def current_recording() -> Recording | None:
    return modes.current().recording  # type: ignore[return-value]


def current_stage() -> Stager | None:
    return None if (recording := current_recording()) is None else recording.stage


def staged(function: Callable[P, T]) -> Callable[P, T]:
    """For device work that is no op. In a graph a call, which is by position, is one equation."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        if (stage := current_stage()) is None:
            return function(*arguments, **keywords)
        return stage.equation(call, arguments)

    return call


def perform(step: Step) -> None:
    """Run the step now, or add it to the open recording."""
    if step.numbers:
        expect_live(step.numbers)
    if (recording := current_recording()) is None:
        step.announce_writes()
        execute(step)
    elif recording.stage is None:
        recording.add(step)
    else:
        recording.stage.step(step)
