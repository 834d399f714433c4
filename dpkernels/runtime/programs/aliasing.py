"""What a program that writes to outside memory must know of it before each run."""

import collections
import dataclasses
from collections.abc import Sequence

from dpkernels.runtime import writes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.virtual import Buffer, Role
from dpkernels.runtime.readers import describe
from dpkernels.runtime.regions import Clusters
from dpkernels.runtime.strided import Strided

_REMEMBERED = 4  # sets of addresses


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
        self._admitted = collections.deque([[0] * len(ordered)], _REMEMBERED)

    def _overlaps(self, shifts: list[int]) -> set[tuple[int, int, int]]:
        clusters: Clusters[int] = Clusters()
        for number, ((low, high), shift) in enumerate(zip(self._ranges, shifts)):
            clusters.add(low + shift, high + shift, number)
        return {
            (min(members), member, shifts[member] - shifts[min(members)])
            for members in (cluster.members for cluster in clusters)
            if len(members) > 1 and not self._targets.isdisjoint(members)
            for member in members
        }

    def __call__(self, *given: Array) -> bool:
        shifts = [w.device.pointer_of(each) - w.pointer for w, each in zip(self._wholes, given)]
        shifts += [0] * (len(self._wholes) - len(given))
        writable = all(describe(given[n]).writable for n in self._targets if n < len(given))
        if not writable:
            return False
        if shifts not in tuple(self._admitted):
            if self._overlaps(shifts) != self._pattern:
                return False
            self._admitted.appendleft(shifts)
        if writes.observers:
            for place, array in self._written:
                writes.note(dataclasses.replace(array, pointer=array.pointer + shifts[place]))
        return True
