"""A flag that a kernel sets on meeting a bad index, so that valid input costs one small read."""

from collections.abc import Callable

import numpy as np

from dpkernels.runtime import arrays
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.recording import current_recording, perform, staged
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


@staged
def checks_as_flag(beside: Array) -> Array:
    """As a compiled function's last call: its index checks so far neither wait for the device nor
    raise, and the result is not zero if one has failed. Uncompiled, they have raised by now."""
    device, flag = arrays.device_of(beside), arrays.empty(1, np.int32, arrays.device_of(beside))
    shared = Alarm(device).flag
    if (recording := current_recording()) is not None:
        recording.steps[:] = [
            step
            for step in recording.steps
            if step.kind is not StepKind.CHECK
            or step.relied_on
            or step.arrays[0].owner is not shared.owner
        ]
    arrays.copy_bytes(arrays.describe(flag), shared)
    return flag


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
