"""A flag that a kernel sets on meeting a bad index, so that valid input costs one small read."""

import threading
from typing import Any

import numpy as np

from dpkernels.runtime import arrays
from dpkernels.runtime.interface import Device

_per_thread = threading.local()


class Alarm:
    """A kernel writes 1 to `flag[0]`, and touches nothing at the bad index."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._idle = vars(_per_thread).setdefault("flags", {})
        # Taken out while in use: after an exception it is dropped, and cannot ring for a later
        # call.
        self.flag = self._idle.pop(device._context, None)
        if self.flag is None or self.flag.device is not device:
            self.flag = arrays.describe(arrays.zeros(1, np.int32, device))

    def rang(self) -> bool:
        host = np.empty(1, np.int32)
        self._device._read(self.flag, host)
        if not host[0]:
            self._idle[self._device._context] = self.flag
        return bool(host[0])


def expect_integers(caller: str, name: str, indices: Any) -> None:
    if indices.dtype.kind not in "iu":
        raise TypeError(f"{caller}: {name} must hold integers, got {indices.dtype}")


def out_of_range(caller: str, name: str, indices: Any, low: int, high: int) -> IndexError:
    """The error for the first index outside low..high-1."""
    host = arrays.asnumpy(indices)
    at = np.unravel_index(np.argmax((host < low) | (host >= high)), host.shape)
    where = ", ".join(map(str, at))
    return IndexError(f"{caller}: {name}[{where}] is {host[at]}, out of range for a size of {high}")
