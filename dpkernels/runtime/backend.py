"""What SYCL and CUDA each provide. Nothing above the runtime knows which of them it has."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from dpkernels import settings
from dpkernels.errors import DeviceNotFoundError
from dpkernels.plumbing.pickling import Immutable
from dpkernels.runtime.geometry import Array, Shape

# Submits prepared work, given the pointer of each of its arrays and then its run-time numbers.
Run = Callable[..., object]
Report = Callable[[list[int]], None]  # raises what a list of words tells


array_class_hooks: list[Callable[[type], None]] = []  # each backend calls these as it loads


def single(dtype: np.dtype) -> np.dtype:
    return np.dtype({"d": "f", "D": "F"}.get(dtype.char, dtype))


class Command(NamedTuple):
    """A run, with its arguments as places among some values. Each pointer has an offset too."""

    run: Run
    pointers: Sequence[tuple[int, int]]
    numbers: Sequence[int]


Replayer = Callable[
    [Sequence[Command]], Run
]  # makes one run of several calls, which takes the values


def play(calls: Sequence[Command], values: Sequence[Any]) -> None:
    for run, pointers, numbers in calls:
        run(*[values[slot] + offset for slot, offset in pointers], *[values[n] for n in numbers])


@dataclass(frozen=True)
class Limits:
    group_size: int
    local_bytes: int
    compute_units: int
    float64: bool
    product_scratch: tuple[int, int] = (0, 0)  # the vendor's bytes for a short sum, and a long one
    argument_bytes: float = math.inf  # of one kernel
    exchange_slots: int = 0  # the values of local memory that a sum over a work-group takes
    matrix_units: bool = False  # NVIDIA's, from sm_80
    wide_vectors: bool = False  # AVX-512's


class Launcher(Protocol):
    """A kernel that the driver has built."""

    largest_group: int

    def bind(
        self,
        device: Device,
        values: Sequence[float],
        holes: Shape,
        groups: Shape,
        size: Shape,
        is_small: bool,
    ) -> Run:
        """The values at the positions `holes` are given anew at each run. A launch that
        `is_small` would take a CPU less time than waking its other cores."""


class Event(Protocol):
    def wait(self) -> None: ...


class BuildCache(Protocol):
    """Where a device may keep what its driver built, for later processes."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, built: bytes) -> None: ...


class Factor(NamedTuple):
    """How a stack of matrices is stored, in BLAS's terms for C order."""

    transposed: bool
    leading: int
    step: int


class Product(NamedTuple):
    """A stack of products of (m, k) by (k, n). The result is not transposed."""

    dtype: np.dtype
    stack: int
    m: int
    n: int
    k: int
    left: Factor
    right: Factor
    result: Factor
    scratch: int  # bytes
    scale: float = 1.0
    adds: bool = False  # to what the result holds
    precision: str = "float32"  # to which float32 factors may be rounded


class Triangles(NamedTuple):
    """A stack of systems T X = B, where T is (size, size) and B (size, columns), all in C order."""

    dtype: np.dtype
    stack: int
    size: int
    columns: int
    lower: bool  # the triangle that is read
    transposed: bool
    unit_diagonal: bool
    from_the_right: bool  # X T = B instead, with B of (columns, size)
    scratch: int  # bytes


class Fourier(NamedTuple):
    """A stack of unscaled transforms over 1 to 3 axes in C order, none of size 1."""

    dtype: np.dtype  # of the signal; if that is real, the spectrum has half of the last axis
    stack: int
    sizes: Shape
    inverse: bool


class Transformer(NamedTuple):
    run: Run  # for (source, target, scratch). An inverse real transform spoils its source
    scratch: int = 0  # bytes
    needs_alignment: bool = False  # of a real source, as if it were complex


class Backend(ABC):
    kind: str
    target: str
    context: object  # the same for devices that can use each other's arrays and kernels
    limits: Limits
    array_class: type
    pointer_of: Callable[[Array], int]
    slow_launches: str | None = None  # why a CPU has no direct route to its driver
    waits_for_library: Callable[[], None] | None = None  # before a launch, if dpnp is asynchronous
    ravels_in_place = False  # whether `ravel` may give a view of an array that is not in C order

    @abstractmethod
    def allocator(self, shape: Shape, dtype: np.dtype) -> Callable[[], Array]: ...

    @abstractmethod
    def viewer(
        self, shape: Shape, strides: Shape, offset: int, dtype: np.dtype
    ) -> Callable[[Array], Array]:
        """Makes views that start `offset` bytes from an array's first element."""

    @abstractmethod
    def fill(self, byte: int, count: int, pointer: int) -> None: ...

    @abstractmethod
    def copy(self, count: int, destination: int, source: int) -> None: ...

    @abstractmethod
    def write(self, pointer: int, host: np.ndarray) -> None: ...

    @abstractmethod
    def read(self, pointer: int, host: np.ndarray) -> None: ...

    @abstractmethod
    def load(
        self,
        code: bytes,
        symbol: str,
        value_formats: str,
        pointers: int,
        sums: int,
        cache: BuildCache,
    ) -> Launcher:
        """Each work-item keeps about `sums` 32-bit words in registers. Raises CompileError."""

    @abstractmethod
    def multiplier(self, product: Product) -> Run | None:
        """The vendor's BLAS, for (left, right, result, scratch); None if out of direct reach, or
        if it lacks the type."""

    @abstractmethod
    def triangular_solver(self, systems: Triangles) -> Run | None:
        """Likewise, for (triangles, right sides, scratch). Solutions replace the right sides."""

    def cholesky(self, dtype: np.dtype, stack: int, size: int) -> Run | None:
        """Likewise. It overwrites lower triangles with their factors, or marks them with NaN."""
        return None

    @abstractmethod
    def transformer(self, transform: Fourier) -> Transformer | None:
        """Likewise, the vendor's FFT."""

    @abstractmethod
    def eig(self, matrix: Array) -> tuple[Array, Array]:
        """The complex eigenvalues and eigenvectors of one general matrix in C order."""

    @abstractmethod
    def call_library(self, name: str, *arguments: object, **keywords: object) -> Array:
        """Call a function that dpnp and CuPy both have, and return when kernels may follow it."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for our work, and for the array library's."""

    @abstractmethod
    def free_idle_memory(self) -> None:
        """Give back what the pool keeps for later arrays."""

    @abstractmethod
    def replayer(self) -> Replayer | None:
        """None if the device gains nothing from having several steps at once."""

    @abstractmethod
    def reporting(self, run: Run, pointers: int, length: int, report: Report, at_once: bool) -> Run:
        """`run` takes one pointer more, to `length` words of zeros. If its kernel sets the first,
        `report` gets them: `at_once`, or at the latest with the next read or wait."""

    @abstractmethod
    def free_bytes(self) -> int:
        """The memory that new arrays could take now, as far as the driver tells."""

    def scratch(self, nbytes: int) -> Callable[[], Array]:
        """An allocator of a program's temporary memory."""
        return self.allocator((nbytes,), np.dtype(np.uint8))

    def aside(self) -> AbstractContextManager:
        """Work that is done now and once, even inside a capture of the user's."""
        return nullcontext()

    @abstractmethod
    def in_order(self) -> AbstractContextManager:
        """Meanwhile this thread's submissions need not wait. If an exception ends the block, none
        of them is left running."""

    def catch_up(self) -> None:  # noqa: B027
        """Inside `in_order`, wait if the driver itself puts no bound on what is outstanding."""

    @abstractmethod
    def event(self) -> Event:
        """For the work submitted so far."""

    def mark(self) -> object:
        """The device's clock, once the work submitted so far is done."""
        return time.perf_counter()

    def seconds_between(self, start: Any, end: Any) -> float:
        return end - start


class Device(Backend, Immutable):
    """A device, together with the queue and the kind of memory that new arrays get.

    Two objects are equal when they name the same hardware.
    """

    name: str
    vendor: str
    driver_version: str
    filter_string: str
    queue: Any
    preference: float  # among the devices that match a filter, the highest comes first

    @property
    def tuning(self) -> str:
        return settings.tuning() or ("cpu" if self.kind == "cpu" else "gpu")

    def narrowed(self, dtype: DTypeLike) -> np.dtype:
        """The type here of a result that NumPy would give as `dtype`."""
        return np.dtype(dtype) if self.limits.float64 else single(np.dtype(dtype))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self.filter_string == other.filter_string

    def __hash__(self) -> int:
        return hash(self.filter_string)

    def __repr__(self) -> str:
        return f"<Device {self.filter_string}: {self.name}>"

    def __reduce__(self) -> tuple[Callable[[str], Device], tuple[str]]:
        return self.named, (self.filter_string,)

    @staticmethod
    @abstractmethod
    def discover() -> list[Device]:
        """Those of this backend."""

    @classmethod
    def named(cls, filter_string: str) -> Device:
        for device in cls.discover():
            if device.filter_string == filter_string:
                return device
        raise DeviceNotFoundError(f"no device matches {filter_string!r}")

    def beside(self, other: Device) -> Device:
        """Where results go when arrays from here meet arrays from `other`, in one context."""
        return self
