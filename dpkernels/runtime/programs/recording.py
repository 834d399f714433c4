"""A recording: the steps that a function would take, over its arguments and new buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from dpkernels.runtime import modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Shape, Strided, c_strides
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.steps import Step
from dpkernels.runtime.programs.virtual import (
    Buffer,
    Role,
    Virtual,
    buffer_of,
    new_address,
    real_view,
)

T = TypeVar("T")
UPLOAD = object()  # the key of a step that copies a constant


class Recording:
    pins_flags = False  # whether a comparison of numbers gives Python's own True or False

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.numbers: list[Number] = []
        # The recording is valid while each `holds(*arrays)`, which is asked before any step runs.
        self.guards: dict[Callable[..., bool], tuple[Strided, ...]] = {}
        self.outside: list[Buffer] = []
        self.flags: dict[object, Strided] = {}  # by context; all its index checks share one
        self.uploads: dict[Buffer, Strided] = {}
        self.assigned: set[int] = set()  # the ids of objects whose settings the function has set
        self._captured: dict[tuple[object, ...], Buffer] = {}

    def saved(self) -> dict[str, int]:
        """How far the recording has come, in time that does not grow with it."""
        return {name: len(each) for name, each in vars(self).items() if type(each) in (list, dict)}

    def restore(self, saved: dict[str, int]) -> None:
        for name, length in saved.items():
            each = getattr(self, name)
            while len(each) > length:
                each.pop() if type(each) is list else each.popitem()

    @contextmanager
    def opened(self) -> Iterator[None]:
        with modes.changed(recording=self):
            yield

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """The steps taken meanwhile repeat earlier ones on purpose, to save memory."""
        start = len(self.steps)
        yield
        for step in self.steps[start:]:
            step.key = UPLOAD if step.key is UPLOAD else None

    def argument(self, array: Strided, path: tuple) -> Virtual:
        self.outside.append(buffer := Buffer(self, Role.ARGUMENT, array, path))
        return Virtual(array.on(buffer))

    def allocate(self, shape: Shape, dtype: np.dtype, device: Device) -> Virtual:
        geometry = (new_address(), shape, c_strides(shape), dtype, True, True, device)
        buffer = Buffer(self, Role.NEW, Strided(*geometry, None))
        return Virtual(Strided(*geometry, buffer))

    def own(self, array: Strided) -> Strided:
        """The array on a buffer of this recording; real memory is captured."""
        if buffer_of(array) is not None:
            return array
        key = (id(array.device), array.pointer, array.shape, array.strides, array.dtype)
        if key not in self._captured:
            self._captured[key] = Buffer(self, Role.CAPTURED, array.on(real_view(array)))
            self.outside.append(self._captured[key])
        return array.on(self._captured[key])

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

    def include(
        self,
        name: str,
        body: Callable[..., T],
        values: list,
        mutated: list,
        prepared: bool,
        theirs: object,
    ) -> T:
        """Record the call of an op. If the user wrote it, `theirs` is its function."""
        return body(values)

    def watch(self, *roots: object) -> None:
        """These functions of the user's are about to run, and will not when the program does."""

    def defer(self, task: Any, reducer: Any = None) -> bool:
        """Whether the recording takes an elementwise task as it is, to fuse it later."""
        return False

    def release(self) -> None:
        """Let go of the first call's arrays, and make any virtual array that was kept useless."""
        for buffer in self.outside:
            if buffer.role is Role.ARGUMENT:
                buffer.whole = buffer.whole.on(None)
        vars(self).clear()
