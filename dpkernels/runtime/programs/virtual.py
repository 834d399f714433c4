"""Arrays that have a geometry and an address, but no memory until their program runs."""

from __future__ import annotations

import enum
import itertools
import operator
import types
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from dpkernels.errors import UntraceableError
from dpkernels.plumbing.callers import asked_by_user
from dpkernels.runtime import modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array, Shape, in_c_order
from dpkernels.runtime.programs.numbers import LeakError
from dpkernels.runtime.readers import readers
from dpkernels.runtime.strided import Reader, Strided
from dpkernels.runtime.traced import Traced

# Past 64 bits, so that no driver can be handed one, and too far apart to overlap.
new_address = itertools.count(1 << 65, 1 << 64).__next__


class Role(enum.Enum):
    ARGUMENT = "an array of the caller's, another at each run"
    CAPTURED = "an array that exists outside the program, the same at each run"
    NEW = "memory that each run allocates"
    CARRIED = "a loop's own memory, which its body is given with values in it, and may use up"

    @property
    def is_outside(self) -> bool:
        """Whether others can see it, and it may overlap other such memory."""
        return self is Role.ARGUMENT or self is Role.CAPTURED


@dataclass(slots=True, eq=False)
class Buffer:
    """The memory behind virtual arrays. Outside memory keeps its address of the first call, so
    that a recording sees which arguments overlap."""

    recording: modes.Recorder
    role: Role
    whole: Strided  # its owner is the real array while that is known, or an outer buffer
    path: tuple = ()  # of an argument, as subscripts
    example: Strided | None = None  # has values for it, if `whole` is at a made-up address


def buffer_of(array: Strided) -> Buffer | None:
    """None for real memory. Refuses an array of a recording that is not open."""
    owner = array.owner
    if type(owner) is not Buffer:
        return None
    recording = modes.current().recording
    while recording is not owner.recording:
        if recording is None:
            raise LeakError
        recording = recording.parent
    return owner


def refuse_reading(array: Strided) -> NoReturn:
    buffer_of(array)
    raise UntraceableError(
        "the values of a traced array are needed here, as for an if, a while, float(), a shape, a "
        "boolean mask, NumPy, dpnp or CuPy, but under dk.jit, in a loop's body or in a prepared op "
        "they are known only when the program runs; use dk's functions, such as dk.where, dk.cond, "
        "dk.while_loop and dk.scan, or return the array. To index a NumPy array by it, move that "
        "over with dk.asarray. An op that is not prepared may read its arrays"
    )


class Virtual(Traced):
    __slots__ = ("is_weak", "strided", "variable")

    def __init__(self, strided: Strided) -> None:
        self.strided, self.on_host, self.is_number = strided, False, False
        self.was_updated = False
        self.variable: object = None  # what stands for it in a graph
        self.is_weak = False  # whether it stands for Python's number, and takes others' types

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if not asked_by_user():
            return Virtual
        if self.strided.owner.recording.speculates:
            return self.home.array_class
        return self.dtype.type if self.is_number else Virtual

    @property
    def shape(self) -> Shape:
        return self.strided.shape

    @property
    def dtype(self) -> np.dtype:
        return self.strided.dtype

    @property
    def home(self) -> Device:
        return self.strided.device

    device = home

    @property
    def flags(self) -> types.SimpleNamespace:
        array = self.strided
        fortran = in_c_order(array.shape[::-1], array.strides[::-1])
        return types.SimpleNamespace(c_contiguous=array.contiguous, f_contiguous=fortran)

    def __repr__(self) -> str:
        return f"Traced({self.dtype}{list(self.shape)})"

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        refuse_reading(self.strided)

    __bool__ = __index__ = __int__ = __float__ = __complex__ = __array__ = __dlpack__ = _refuse
    __reduce_ex__ = item = tolist = _refuse
    __cuda_array_interface__ = __sycl_usm_array_interface__ = property(_refuse)


readers[Virtual] = Reader(operator.attrgetter("strided"), operator.attrgetter("strided.device"))


def rebased(array: Strided, whole: Strided) -> tuple[Shape, Shape, int, np.dtype]:
    """The arguments of `Backend.viewer` that make `array` from `whole`."""
    return array.shape, array.strides, array.pointer - whole.pointer, array.dtype


def real_view(array: Strided) -> Array:
    """The dpnp or CuPy array for real memory."""
    offset = array.pointer - array.device.pointer_of(array.owner)
    return array.device.viewer(array.shape, array.strides, offset, array.dtype)(array.owner)
