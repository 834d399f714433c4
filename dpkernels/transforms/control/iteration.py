"""Running a loop: its body's block, again and again, over buffers that take turns."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dpkernels.plumbing import interrupts
from dpkernels.runtime import arrays, modes, profiling
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.block import Block
from dpkernels.runtime.strided import Strided

_SECONDS_AHEAD = 0.02  # of work that the host may have submitted, which Ctrl-C must wait for


class Turns(NamedTuple):
    """What becomes of the block's first slots: those of the carry, the slices and its results."""

    carried: int
    scanned: int
    made: Sequence[Strided]  # the results that are in new memory
    results: Sequence[int]  # the slot of each of the body's results

    def rotation(self, sizes: Sequence[int]) -> list[tuple[int, int]]:
        """(to, from) for each slot whose memory changes after an iteration. A new carry's slot
        gets the memory of an old one of that size, which is now free."""
        following = list(self.results[: self.carried])
        free = [slot for slot in range(self.carried) if slot not in following]
        moves = list(enumerate(following))
        for slot in (each for each in following if each >= self.carried):
            old = next(each for each in free if sizes[each] == sizes[slot])
            free.remove(old)
            moves.append((slot, old))
        return [(to, source) for to, source in moves if to != source]


def paced(device: Device, length: int | None) -> Iterator[int]:
    """The iterations, between which signals are handled."""
    due, stride, since = 1, 1, time.perf_counter()
    for number in itertools.count() if length is None else range(length):
        if number == due:
            device.catch_up()
            since, before = time.perf_counter(), since
            stride = 2 * stride if since - before < _SECONDS_AHEAD else max(stride // 2, 1)
            due += stride
        if interrupts.arrived:
            interrupts.deliver()
        yield number


class Iteration:
    """It takes the carry, the stacked results, the scanned arrays and the shared ones; then the
    length, if that is a run-time number, and the block's numbers. With no length, it runs while the
    first of the carry is true."""

    def __init__(
        self,
        device: Device,
        block: Block,
        turns: Turns,
        shared: int,
        length: int | None,
        reverse: bool,
        takes_length: bool,
    ) -> None:
        self._device, self._block, self._turns = device, block, turns
        self._length, self._reverse, self._takes_length = length, reverse, takes_length
        self._count = len(turns.results) + turns.scanned + shared

    def __call__(self, *given: Array) -> None:
        (carried, scanned, made, results), block, device = self._turns, self._block, self._device
        numbers, length = list(given[self._count :]), self._length
        if self._takes_length:
            length = max(int(numbers.pop(0)), 0)  # type: ignore[call-overload]
        carry, stacks, rest = (
            given[:carried],
            given[carried : len(results)],
            given[len(results) : self._count],
        )
        stacked = dict(zip(results[carried:], stacks))
        new = [
            stacked[slot] if slot in stacked else each.device.allocator(each.shape, each.dtype)()
            for slot, each in enumerate(made, carried + scanned)
        ]
        holders = [*carry, *rest[:scanned], *new, *rest[scanned:], *block.scratch()]
        found = list(map(arrays.describe, holders))
        pointers, rotation = (
            [x.pointer for x in found],
            self._turns.rotation([x.nbytes for x in found]),
        )
        steps = []
        for slot in (*range(carried, carried + scanned), *stacked):
            step = found[slot].strides[0] * found[slot].dtype.itemsize
            pointers[slot] += step * (found[slot].shape[0] - 1) * self._reverse
            steps.append((slot, -step if self._reverse else step))
        run, flag = block.timed() if modes.current().profiles else block.run, np.ones((), bool)
        read = profiling.timed("read", device, device.read)
        with device.in_order() if block.only_submits else _stopping(device):
            for _ in paced(device, length):
                if length is None:
                    read(pointers[0], flag)
                    if not flag:
                        break
                run(holders, pointers, numbers)
                for slot, step in steps:
                    pointers[slot] += step
                for to, pointer, holder in [(to, pointers[n], holders[n]) for to, n in rotation]:
                    pointers[to], holders[to] = pointer, holder
        _bring_home(carry, holders[:carried])


@contextlib.contextmanager
def _stopping(device: Device) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        device.synchronize()
        raise


def _bring_home(homes: Sequence[Array], places: Sequence[Array]) -> None:
    """A value that lies in another's home leaves it first."""
    moves = []
    for home, place in zip(homes, places):
        if place is not home:
            source = arrays.describe(place)
            if any(place is other for other in homes):
                aside = arrays.describe(source.device.allocator(source.shape, source.dtype)())
                arrays.copy_bytes(aside, source)
                source = aside
            moves.append((arrays.describe(home), source))
    for target, source in moves:
        arrays.copy_bytes(target, source)
