"""A flag that a kernel sets on meeting a bad index, so that valid input costs one small read."""

from collections.abc import Callable

import numpy as np

from dpkernels.runtime import arrays
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.recording import current_recording, perform
from dpkernels.runtime.programs.steps import Step, StepKind


class Alarm:
    """A kernel writes 1 to `flag[0]`, and touches nothing at the bad index."""

    def __init__(self, device: Device) -> None:
        recording = current_recording()
        flags = recording.flags if recording and recording.stage is None else {}
        if device.context not in flags:
            flags[device.context] = arrays.describe(arrays.zeros(1, np.int32, device))
        self.flag = flags[device.context]

    def check(
        self, explain: Callable[..., None], *evidence: Array, relied_on: bool = False
    ) -> None:
        """If the flag is set, `explain(*evidence)` raises what is wrong with them, if anything.

        A compiled function looks later, unless the next kernels rely on valid input.
        """
        read = [self.flag, *map(arrays.describe, evidence)]
        perform(
            Step(
                "check",
                self.flag.device,
                explain,
                read,
                (),
                kind=StepKind.CHECK,
                relied_on=relied_on,
            )
        )


def expect_integers(caller: str, name: str, indices: Array) -> None:
    if indices.dtype.kind not in "iu":
        raise TypeError(f"{caller}: {name} must hold integers, got {indices.dtype}")


def expect_in_range(caller: str, name: str, low: int, high: int, indices: Array) -> None:
    host = arrays.asnumpy(indices)
    if (outside := (host < low) | (host >= high)).any():
        at = np.unravel_index(np.argmax(outside), host.shape)
        where = ", ".join(map(str, at))
        raise IndexError(
            f"{caller}: {name}[{where}] is {host[at]}, out of range for a size of {high}"
        )
