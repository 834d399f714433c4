"""What a program that writes to outside memory must know of it before each run."""

import dataclasses
from collections.abc import Iterator, Sequence

from dpkernels.runtime import arrays, writes
from dpkernels.runtime.geometry import Array, Strided
from dpkernels.runtime.programs.virtual import Buffer, Role


def clusters(ranges: Sequence[tuple[int, int]]) -> Iterator[list[int]]:
    """The positions of address ranges, grouped by chains of overlaps."""
    members: list[int] = []
    reach = 0
    for number in sorted(range(len(ranges)), key=ranges.__getitem__):
        low, high = ranges[number]
        if low >= reach and members:
            yield members
            members = []
        members.append(number)
        reach = max(reach, high)
    if members:
        yield members


class Admission:
    """Admits arguments that are writable where they are written, and overlap as the first did."""

    def __init__(self, outside: Sequence[Buffer], written: Sequence[Strided]) -> None:
        self.arguments = [each for each in outside if each.role is Role.ARGUMENT]
        ordered = self.arguments + [each for each in outside if each.role is Role.CAPTURED]
        places = {buffer: number for number, buffer in enumerate(ordered)}
        self._wholes = [dataclasses.replace(each.whole, owner=None) for each in ordered]
        self._ranges = [each.byte_range() for each in self._wholes]
        self._written = [(places[a.owner], dataclasses.replace(a, owner=None)) for a in written]
        self._targets = {place for place, _ in self._written}
        self._pattern = self._overlaps([0] * len(ordered))

    def _overlaps(self, shifts: list[int]) -> set[tuple[int, int, int]]:
        ranges = [(low + shift, high + shift) for (low, high), shift in zip(self._ranges, shifts)]
        return {
            (members[0], member, shifts[member] - shifts[members[0]])
            for members in clusters(ranges)
            if len(members) > 1 and not self._targets.isdisjoint(members)
            for member in members
        }

    def __call__(self, *given: Array) -> bool:
        shifts = [w.device.pointer_of(each) - w.pointer for w, each in zip(self._wholes, given)]
        shifts += [0] * (len(self._wholes) - len(given))
        writable = all(arrays.describe(given[n]).writable for n in self._targets if n < len(given))
        if not writable or self._overlaps(shifts) != self._pattern:
            return False
        if writes.watchers:
            for place, array in self._written:
                writes.note(dataclasses.replace(array, pointer=array.pointer + shifts[place]))
        return True
