"""Arrays that have a geometry and an address, but no memory until their program runs."""

from __future__ import annotations

import enum
import itertools
import types
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from dpkernels.runtime import modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array, Shape, Strided, Traced, in_c_order
from dpkernels.runtime.programs.numbers import LeakError, ValueNeededError

if TYPE_CHECKING:
    from dpkernels.runtime.programs.recording import Recording

# Past 64 bits, so that no driver can be handed one, and too far apart to overlap.
new_address = itertools.count(1 << 65, 1 << 64).__next__


class Role(enum.Enum):
    ARGUMENT = "an array of the caller's, another at each run"
    CAPTURED = "an array that exists outside the program, the same at each run"
    NEW = "memory that each run allocates"


@dataclass(slots=True, eq=False)
class Buffer:
    """The memory behind virtual arrays. Outside memory keeps its address of the first call, so
    that a recording sees which arguments overlap."""

    recording: Recording | None
    role: Role
    whole: Strided  # its owner is the real array, while that is known
    path: tuple = ()  # of an argument, as subscripts


def buffer_of(array: Strided) -> Buffer | None:
    """None for real memory. Refuses an array of any recording but the current one."""
    owner = array.owner
    if type(owner) is not Buffer:
        return None
    if owner.recording is None or owner.recording is not modes.current().recording:
        raise LeakError
    return owner


def refuse_reading(array: Strided) -> NoReturn:
    buffer_of(array)
    raise ValueNeededError(
        "the values of a traced array are needed here, as for an if, float(), a shape, a boolean "
        "mask, NumPy, dpnp or CuPy, but under dk.jit or in a prepared op they are known only when "
        "the program runs; use dk's functions, such as dk.where, or return the array. An op that "
        "is not prepared may read its arrays"
    )


class Virtual(Traced):
    __slots__ = ("strided",)

    def __init__(self, strided: Strided) -> None:
        self.strided, self.on_host, self.is_number = strided, False, False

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


def rebased(array: Strided, whole: Strided) -> tuple[Shape, Shape, int, np.dtype]:
    """The arguments of `Backend.viewer` that make `array` from `whole`."""
    return array.shape, array.strides, array.pointer - whole.pointer, array.dtype


def real_view(array: Strided) -> Array:
    """The dpnp or CuPy array for real memory."""
    offset = array.pointer - array.device.pointer_of(array.owner)
    return array.device.viewer(array.shape, array.strides, offset, array.dtype)(array.owner)
