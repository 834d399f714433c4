"""Timing launches on copies of the memory that they write, so that the caller's stays as it is."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dpkernels.kernels.submission import Submission
from dpkernels.runtime import arrays
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Strided

_ALIGNMENT = 64
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 50
_SECONDS_PER_CONFIG = 0.05
_HOPELESS = 3  # times the best, after the second round


class _Copy(NamedTuple):
    low: int
    high: int
    shift: int  # from an address in the original to its place in `memory`
    memory: Strided


class _Scratch:
    """Arrays that overlap share one copy, so that they still overlap in a trial."""

    def __init__(self, device: Device, given: Sequence[Strided], written: set[int]) -> None:
        spans: list[tuple[int, int, bool]] = []
        for (low, high), writes in sorted(
            (array.byte_range(), number in written) for number, array in enumerate(given)
        ):
            if spans and low < spans[-1][1]:
                start, end, earlier = spans.pop()
                low, high, writes = start, max(high, end), writes or earlier
            spans.append((low, high, writes))
        self._device, self._copies = device, []
        for low, high, writes in spans:
            if writes and low < high:
                room = arrays.allocate((high - low + _ALIGNMENT,), np.dtype(np.uint8), device)
                memory = arrays.describe(room)
                shift = memory.pointer + (low - memory.pointer) % _ALIGNMENT - low
                self._copies.append(_Copy(low, high, shift, memory))

    def restore(self) -> None:
        for low, high, shift, _ in self._copies:
            self._device.copy(high - low, low + shift, low)

    def pointer_of(self, array: Strided) -> int:
        at = array.pointer
        return at + sum(copy.shift for copy in self._copies if copy.low <= at < copy.high)


def _seconds(submission: Submission, scratch: _Scratch) -> float:
    if (launch := submission.launch) is None:
        return math.inf
    device, pointers = launch.device, list(map(scratch.pointer_of, launch.arrays))
    scratch.restore()
    start = device.mark()
    launch.run(*pointers)
    seconds = device.seconds_between(start, device.mark())
    device.synchronize()  # which raises a fault
    return seconds


def timed(
    submissions: Mapping[int, Submission],
    device: Device,
    given: Sequence[Strided],
    written: set[int],
) -> dict[int, float]:
    """The best time of each. They take turns, and every run starts from the caller's values."""
    scratch, best = _Scratch(device, given, written), dict.fromkeys(submissions, math.inf)
    running, end = list(submissions), time.perf_counter() + _SECONDS_PER_CONFIG * len(best)
    for finished in range(1, _MOST_ROUNDS + 1):
        for number in running:
            best[number] = min(best[number], _seconds(submissions[number], scratch))
        if finished > 1:
            running = [n for n in running if best[n] <= _HOPELESS * min(best.values())]
        if len(running) == 1 or (finished >= _FEWEST_ROUNDS and time.perf_counter() > end):
            break
    return best
