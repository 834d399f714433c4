"""Timing launches on copies of the memory that they write, so that the caller's stays as it is."""

import math
import time
from collections.abc import Mapping, Sequence

from dpkernels.kernels.submission import Submission
from dpkernels.runtime.shadows import Shadows
from dpkernels.runtime.strided import Strided

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 50
_SECONDS_PER_CONFIG = 0.05
_HOPELESS = 3  # times the best, after the second round


def _seconds(submission: Submission, scratch: Shadows) -> float:
    if (launch := submission.launch) is None:
        return math.inf
    device, pointers = launch.device, [scratch.of(each).pointer for each in launch.arrays]
    scratch.restore()
    start = device.mark()
    launch.run(*pointers)
    seconds = device.seconds_between(start, device.mark())
    device.synchronize()  # which raises a fault
    return seconds


def timed(
    submissions: Mapping[int, Submission],
    given: Sequence[Strided],
    written: set[int],
) -> dict[int, float]:
    """The best time of each. They take turns, and every run starts from the caller's values."""
    scratch, best = Shadows(), dict.fromkeys(submissions, math.inf)
    for number in [*written, *range(len(given))]:
        scratch.cover(given[number], number in written)
    running, end = list(submissions), time.perf_counter() + _SECONDS_PER_CONFIG * len(best)
    for finished in range(1, _MOST_ROUNDS + 1):
        for number in running:
            best[number] = min(best[number], _seconds(submissions[number], scratch))
        if finished > 1:
            running = [n for n in running if best[n] <= _HOPELESS * min(best.values())]
        if len(running) == 1 or (finished >= _FEWEST_ROUNDS and time.perf_counter() > end):
            break
    return best
