"""Where an array's elements lie."""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Shape, c_strides, in_c_order, ranges_overlap


@dataclass(slots=True)
class Strided:
    """An array's address and geometry. Strides count elements; `owner` keeps the memory alive."""

    pointer: int
    shape: Shape
    strides: Shape
    dtype: np.dtype
    contiguous: bool
    writable: bool
    device: Device
    owner: Any
    bfloat16: bool = False

    def reach(self) -> tuple[int, int]:
        """The lowest element offset that the array touches, and one past the highest."""
        if self.contiguous or 0 in self.shape:
            return 0, math.prod(self.shape)
        ends = [(size - 1) * stride for size, stride in zip(self.shape, self.strides)]
        return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + 1

    def byte_range(self) -> tuple[int, int]:
        low, high = self.reach()
        return self.pointer + low * self.dtype.itemsize, self.pointer + high * self.dtype.itemsize

    def flat(self, low: int, high: int) -> Strided:
        """The elements at offsets low..high, as a vector."""
        pointer = self.pointer + low * self.dtype.itemsize
        return Strided(
            pointer, (high - low,), (1,), self.dtype, True, self.writable, self.device, self.owner
        )

    def on(self, owner: object) -> Strided:
        """The same elements, with another owner."""
        return Strided(
            self.pointer, self.shape, self.strides, self.dtype, self.contiguous, self.writable,
            self.device, owner, self.bfloat16,
        )  # fmt: skip

    def broadcast(self, shape: Shape) -> Strided:
        """In a shape that it broadcasts to. Axes of size one get a stride of zero."""
        moving = (0 if size == 1 else step for size, step in zip(self.shape, self.strides))
        strides = (*[0] * (len(shape) - len(self.shape)), *moving)
        dense = self.contiguous and math.prod(shape) == math.prod(self.shape)
        return Strided(
            self.pointer, shape, strides, self.dtype, dense, self.writable, self.device, self.owner
        )

    def arranged(self, shape: Shape, strides: Shape | None = None) -> Strided:
        """From the same first element, by default in C order."""
        strides = c_strides(shape) if strides is None else strides
        return Strided(
            self.pointer, shape, strides, self.dtype, in_c_order(shape, strides), self.writable,
            self.device, self.owner,
        )  # fmt: skip

    def stripped_of_repeats(self) -> Strided:
        """Without the axes along which it is broadcast."""
        moving = [n for n, stride in enumerate(self.strides) if stride]
        return self.permuted(moving)

    def permuted(self, order: Sequence[int]) -> Strided:
        return self.arranged(*(tuple(x[n] for n in order) for x in (self.shape, self.strides)))

    def overlaps(self, other: Strided) -> bool:
        return ranges_overlap(self.byte_range(), other.byte_range())

    def _as_numpy(self, origin: int) -> np.ndarray:
        """An array at a like address, to ask NumPy about its geometry and never to be read."""
        steps = tuple(stride * self.dtype.itemsize for stride in self.strides)
        layout = {"shape": self.shape, "strides": steps, "typestr": self.dtype.str}
        interface = {**layout, "data": (self.pointer - origin, True), "version": 3}
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))

    def shares_elements(self, other: Strided) -> bool:
        """Exact, where `overlaps` also holds for views that interleave."""
        if not self.overlaps(other):
            return False
        if self.contiguous and other.contiguous:
            return True
        origin = min(self.byte_range()[0], other.byte_range()[0]) - 64
        return np.shares_memory(self._as_numpy(origin), other._as_numpy(origin))

    @property
    def elements(self) -> tuple[int, Shape, Shape, np.dtype]:
        """Equal for arrays of the same elements, in the same order."""
        return self.pointer, self.shape, self.strides, self.dtype

    def same_elements(self, other: Strided) -> bool:
        return self.elements == other.elements

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def repeats_elements(self) -> bool:
        """Whether an axis steps within the reach of the finer ones, as no slice's does."""
        reach = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape)):
            if size > 1 and stride <= reach:
                return 0 not in self.shape
            reach += stride * (size - 1)
        return False


class Reader(NamedTuple):
    """How to look at one type of device array."""

    describe: Callable[[Any], Strided]
    locate: Callable[[Any], Device]
    sign: Callable[[Any], Hashable] | None = None  # all but its address, if programs can take it
