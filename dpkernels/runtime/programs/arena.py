"""Placing a program's temporary buffers in one allocation, by when each is alive."""

import bisect
from collections.abc import Collection, Sequence

from dpkernels.runtime.programs.steps import Step
from dpkernels.runtime.programs.virtual import Buffer

_ALIGNMENT = 256


class _Space:
    """Best fit among the gaps, which merge with their neighbours."""

    def __init__(self) -> None:
        self.size = 0
        self._by_length: list[tuple[int, int]] = []
        self._ends: dict[int, int] = {}
        self._starts: dict[int, int] = {}

    def _close(self, start: int) -> int:
        end = self._ends.pop(start)
        del (
            self._starts[end],
            self._by_length[bisect.bisect_left(self._by_length, (end - start, start))],
        )
        return end

    def take(self, length: int) -> int:
        fit = bisect.bisect_left(self._by_length, (length, 0))
        start = (
            self._by_length[fit][1] if fit < len(self._by_length) else self._starts.get(self.size)
        )
        if start is None:
            start = self.size
        elif (end := self._close(start)) > start + length:
            self.give_back(start + length, end)
        self.size = max(self.size, start + length)
        return start

    def give_back(self, start: int, end: int) -> None:
        if start in self._starts:
            self._close(start := self._starts[start])
        if end in self._ends:
            end = self._close(end)
        self._ends[start], self._starts[end] = end, start
        bisect.insort(self._by_length, (end - start, start))


def _length(buffer: Buffer) -> int:
    return max(-(-buffer.whole.nbytes // _ALIGNMENT), 1) * _ALIGNMENT


def plan(steps: Sequence[Step], buffers: Collection[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the size of the arena."""
    last = {array.owner: number for number, step in enumerate(steps) for array in step.arrays}
    space, offsets = _Space(), {}
    for number, step in enumerate(steps):
        used = [each for each in dict.fromkeys(a.owner for a in step.arrays) if each in buffers]
        for buffer in used:
            if buffer not in offsets:
                offsets[buffer] = space.take(_length(buffer))
        for buffer in used:
            if last[buffer] == number:
                space.give_back(offsets[buffer], offsets[buffer] + _length(buffer))
    return offsets, space.size
