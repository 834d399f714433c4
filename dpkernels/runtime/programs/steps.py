"""A step is one prepared piece of device work."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dpkernels.runtime import profiling, writes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.programs.numbers import Number, example
from dpkernels.runtime.programs.virtual import buffer_of, real_view
from dpkernels.runtime.strided import Strided


class StepKind(enum.Enum):
    DEVICE = "takes pointers, and only submits work"
    LIBRARY = "takes arrays, and calls dpnp or CuPy"
    OPAQUE = "takes arrays, and may do anything"
    NESTED = "takes arrays, and runs steps of its own, which only write to those"
    CHECK = "if its first array is not zero, takes the others and raises what they show"


@dataclass(slots=True, eq=False)
class Step:
    name: str
    device: Device
    run: Callable[..., object]
    arrays: Sequence[Strided]
    written: Sequence[int]
    numbers: Sequence[Number] = ()
    kind: StepKind = StepKind.DEVICE
    key: object = None  # if set, equal for steps that compute the same from the same inputs
    listing: profiling.Listing | None = None
    relied_on: bool = False  # of a check: later steps are unsafe unless it has passed

    def announce_writes(self) -> None:
        for position in self.written if writes.observers else ():
            writes.note(self.arrays[position])

    def stripped(self) -> "Step":
        """All that running and timing it takes, which holds no array."""
        return Step(self.name, self.device, self.run, (), (), (), self.kind, None, self.listing)

    def runner(self) -> Callable[..., object]:
        if self.kind in (StepKind.OPAQUE, StepKind.NESTED, StepKind.CHECK):
            return self.run
        return profiling.timed(self.name, self.device, self.run, self.listing)


def execute(step: Step) -> None:
    numbers = list(map(example, step.numbers))
    for array in step.arrays:
        buffer_of(array)
    if step.kind is StepKind.DEVICE:
        step.runner()(*[array.pointer for array in step.arrays], *numbers)
    elif step.kind is not StepKind.CHECK:
        step.runner()(*map(real_view, step.arrays), *numbers)
    elif is_raised(step.device, step.arrays[0].pointer):
        step.run(*map(real_view, step.arrays[1:]))
        raise unexplained()


def is_raised(device: Device, flag: int) -> bool:
    host = np.empty(1, np.int32)
    profiling.timed("read", device, device.read)(flag, host)
    return bool(host[0])


def unexplained() -> RuntimeError:
    return RuntimeError(
        "a kernel met a bad index, but all are valid now; did another thread change them?"
    )
