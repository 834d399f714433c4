"""What a backend provides: a device, and a description of where an array's elements lie."""

from __future__ import annotations

import math
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpkernels import settings
from dpkernels.plumbing.pickling import Immutable

Shape = tuple[int, ...]

# (device, values, pointers, number of groups per axis, group size per axis)
Submit = Callable[["Device", Sequence[Any], Sequence[int], Shape, Shape], None]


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

    def overlaps(self, other: Strided) -> bool:
        return ranges_overlap(self.byte_range(), other.byte_range())

    def _as_numpy(self) -> np.ndarray:
        """An array at the same address, to ask NumPy about its geometry and never to be read."""
        steps = tuple(stride * self.dtype.itemsize for stride in self.strides)
        layout = {"shape": self.shape, "strides": steps, "typestr": self.dtype.str}
        interface = {**layout, "data": (self.pointer, True), "version": 3}
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))

    def shares_elements(self, other: Strided) -> bool:
        """Exact, where `overlaps` also holds for views that interleave."""
        return self.overlaps(other) and np.shares_memory(self._as_numpy(), other._as_numpy())

    def repeats_elements(self) -> bool:
        """Whether an axis steps within the reach of the finer ones, as no slice's does."""
        reach = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape)):
            if size > 1 and stride <= reach:
                return 0 not in self.shape
            reach += stride * (size - 1)
        return False


def ranges_overlap(first: tuple[int, int], second: tuple[int, int]) -> bool:
    return max(first[0], second[0]) < min(first[1], second[1])


def c_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


@dataclass(frozen=True)
class Limits:
    group_size: int
    local_bytes: int
    compute_units: int
    float64: bool


class Device(Immutable, ABC):
    """A device, together with the queue and the kind of memory that new arrays get.

    Two objects are equal when they name the same hardware.
    """

    name: str
    vendor: str
    driver_version: str
    filter_string: str
    queue: Any

    _kind: str
    _target: str
    _context: Any  # equal for devices that can use each other's arrays and programs
    _limits: Limits

    @property
    def tuning(self) -> str:
        return settings.tuning() or ("cpu" if self._kind == "cpu" else "gpu")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self.filter_string == other.filter_string

    def __hash__(self) -> int:
        return hash(self.filter_string)

    def __repr__(self) -> str:
        return f"<Device {self.filter_string}: {self.name}>"

    def __reduce__(self) -> tuple[Callable[[str], Device], tuple[str]]:
        from dpkernels.runtime.devices import device

        return device, (self.filter_string,)

    def _beside(self, other: Device) -> Device:
        """Where results go when arrays from here meet arrays from `other`, in one context."""
        return self

    def _await_library(self) -> None:
        """Wait for the array library's pending work, where our kernels would overtake it."""

    @abstractmethod
    def _call_library(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        """Call a function that dpnp and CuPy both have, and return when kernels may follow it."""

    @abstractmethod
    def _empty(self, shape: Shape, dtype: np.dtype) -> Any: ...

    @abstractmethod
    def _clear(self, array: Strided) -> None: ...

    @abstractmethod
    def _write(self, array: Strided, host: np.ndarray) -> None: ...

    @abstractmethod
    def _read(self, array: Strided, host: np.ndarray) -> None: ...

    @abstractmethod
    def _view(
        self, array: Strided, shape: Shape, strides: Shape, offset: int, dtype: np.dtype
    ) -> Any: ...

    @abstractmethod
    def _load(self, code: bytes, value_formats: str, pointers: int) -> tuple[Submit, int]:
        """Build a kernel. Returns its launcher and the largest work-group that it can run."""

    @abstractmethod
    def _synchronize(self) -> None: ...
