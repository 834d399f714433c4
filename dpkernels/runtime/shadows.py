"""Copies that take the writes of a trial run, so that the caller's arrays stay as they are."""

import dataclasses

import numpy as np

from dpkernels.runtime import arrays
from dpkernels.runtime.regions import Clusters
from dpkernels.runtime.strided import Strided

_BYTES = np.dtype(np.uint8)
_ALIGNMENT = 64


def _bytes(array: Strided, low: int, length: int) -> Strided:
    """Some addresses of the allocation that holds the array."""
    return Strided(low, (length,), (1,), _BYTES, True, True, array.device, array.owner)


class Shadows:
    """Arrays that overlap share one copy, so that they still overlap. For real memory."""

    def __init__(self) -> None:
        self._covered: Clusters[None] = Clusters()
        self._copies: dict[int, tuple[Strided, Strided]] = {}  # original and copy, by address

    def cover(self, array: Strided, written: bool) -> None:
        """An array that is only read gets a copy if it overlaps one that has. Copies may move."""
        low, high = array.byte_range()
        if low == high or not ((earlier := self._covered.near(low, high)) or written):
            return
        if len(earlier) == 1 and earlier[0].low <= low and high <= earlier[0].high:
            return
        self._covered.add(low, high, None)
        (cluster,) = self._covered.near(low, high)
        original = _bytes(array, cluster.low, cluster.high - cluster.low)
        room = arrays.describe(
            arrays.allocate((original.nbytes + _ALIGNMENT,), _BYTES, array.device)
        )
        copy = _bytes(room, room.pointer + cluster.low % _ALIGNMENT, original.nbytes)
        arrays.copy_bytes(copy, original)
        for old, part in (self._copies.pop(each.low) for each in earlier):
            arrays.copy_bytes(
                _bytes(copy, copy.pointer + old.pointer - cluster.low, part.nbytes), part
            )
        self._copies[cluster.low] = original, copy

    def of(self, array: Strided) -> Strided:
        """Its copy, if it has been covered with one."""
        for cluster in self._covered.near(*array.byte_range()):
            copy = self._copies[cluster.low][1]
            pointer = copy.pointer + array.pointer - cluster.low
            return dataclasses.replace(array, pointer=pointer, owner=copy.owner)
        return array

    def restore(self) -> None:
        for original, copy in self._copies.values():
            copy.device.copy(copy.nbytes, copy.pointer, original.pointer)
