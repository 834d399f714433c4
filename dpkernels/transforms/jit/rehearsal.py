"""Running the steps traced so far, to learn the shapes of an opaque op's results.

Outside memory is copied before it is written, so that the caller sees nothing of it.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Strided, ranges_overlap
from dpkernels.runtime.programs.steps import Step, execute
from dpkernels.runtime.programs.virtual import Buffer, Role

_BYTES = np.dtype(np.uint8)
_ALIGNMENT = 64


def _bytes(array: Strided, low: int, high: int) -> Strided:
    """The addresses low..high of the allocation that holds the array."""
    return Strided(low, (high - low,), (1,), _BYTES, True, True, array.device, array.owner)


class Rehearsal:
    """For use outside any recording."""

    def __init__(self) -> None:
        self.done = 0
        self._memory: dict[Buffer, Strided] = {}
        self._copies: dict[tuple[int, int], Strided] = {}  # by the addresses that they stand for

    def _copy(self, real: Strided) -> tuple[int, int]:
        """Make one copy stand for the array and for all that overlap it."""
        touched = [span for span in self._copies if ranges_overlap(span, real.byte_range())]
        lows, highs = zip(real.byte_range(), *touched)
        low, high = span = min(lows), max(highs)
        if span not in self._copies:
            room = arrays.describe(arrays.allocate((high - low + _ALIGNMENT,), _BYTES, real.device))
            start = room.pointer + low % _ALIGNMENT
            arrays.copy_bytes(copy := _bytes(room, start, start + high - low), _bytes(real, *span))
            for first, end in touched:
                part = _bytes(copy, start + first - low, start + end - low)
                arrays.copy_bytes(part, self._copies.pop((first, end)))
            self._copies[span] = copy
        return span

    def real(self, array: Strided, written: bool) -> Strided:
        buffer, whole = array.owner, array.owner.whole
        if buffer.role is Role.NEW:
            if buffer not in self._memory:
                self._memory[buffer] = arrays.describe(
                    arrays.allocate(whole.shape, whole.dtype, whole.device)
                )
            origin, memory = whole.pointer, self._memory[buffer]
        else:
            real = array.on(whole.owner)
            copied = any(ranges_overlap(span, real.byte_range()) for span in self._copies)
            if not array.nbytes or not (written or copied):
                return real
            span = self._copy(real)
            origin, memory = span[0], self._copies[span]
        return dataclasses.replace(
            array, pointer=memory.pointer + array.pointer - origin, owner=memory.owner
        )

    def arrays_of(self, step: Step) -> list[Strided]:
        for n, array in enumerate(step.arrays):  # one array's copy may take in another's
            self.real(array, n in step.written)
        return [self.real(array, False) for array in step.arrays]

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            execute(dataclasses.replace(step, arrays=self.arrays_of(step)))
