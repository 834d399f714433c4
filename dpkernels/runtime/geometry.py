"""What an array is to the library, and where its elements lie."""

from __future__ import annotations

import math
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from dpkernels.plumbing.callers import asked_by_user
from dpkernels.plumbing.trees import attribute_names

if TYPE_CHECKING:
    from dpkernels.runtime.backend import Device

Shape = tuple[int, ...]
Axes = int | Sequence[int]
T = TypeVar("T", bound="Traced")


class Array(Protocol):
    """A dpnp, usm_ndarray, CuPy, NumPy or traced array. It annotates an op's arrays."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def ndim(self) -> int: ...

    @property
    def size(self) -> int: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class Traced:
    """Stands for an array under a transformation. `functions.methods` adds NumPy's operators."""

    __slots__ = ("__weakref__", "is_number", "on_host")
    __hash__ = None  # type: ignore[assignment]
    on_host: bool  # whether the plain function would have NumPy's array here, or a number
    is_number: bool  # whether it would have a number, which `+=` does not change

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type if self.is_number and asked_by_user() else type(self)

    def twin(self: T, on_host: bool, is_number: bool = False) -> T:
        """The same array, as another kind."""
        made = object.__new__(type(self))
        for name in attribute_names(self):
            setattr(made, name, getattr(self, name))
        made.on_host, made.is_number = on_host, is_number
        return made

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        raise NotImplementedError

    @property
    def home(self) -> Device:
        raise NotImplementedError

    def blank(self, shape: Shape, dtype: np.dtype) -> Array:
        """New memory that can hold values like its own."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __getitem__(self, index: object, /) -> Traced: ...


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
        origin = min(self.byte_range()[0], other.byte_range()[0]) - 64
        return np.shares_memory(self._as_numpy(origin), other._as_numpy(origin))

    def same_elements(self, other: Strided) -> bool:
        mine = (self.pointer, self.shape, self.strides, self.dtype)
        return mine == (other.pointer, other.shape, other.strides, other.dtype)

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


def ranges_overlap(first: tuple[int, int], second: tuple[int, int]) -> bool:
    return max(first[0], second[0]) < min(first[1], second[1])


def c_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def in_c_order(shape: Shape, strides: Shape) -> bool:
    dense = c_strides(shape)
    return 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, strides, dense))
