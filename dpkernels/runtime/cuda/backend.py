"""The CUDA backend: CuPy's arrays, its memory pool and its current stream."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import cupy
import numpy as np
from cupy.cuda import runtime

from dpkernels.errors import CompileError
from dpkernels.runtime.backend import Device, Launcher, Limits, Product, Replayer, Run, Shelf
from dpkernels.runtime.cuda import blas, graphs, installation, launcher
from dpkernels.runtime.geometry import Array, Shape, Strided

_STATIC_SHARED_BYTES = 48 << 10
_WARPS_IN_A_GROUP = 32

T = TypeVar("T")

if int(cupy.__version__.partition(".")[0]) < 14:
    installation.load_wheels(cupy.cuda.driver.get_build_version() // 1000)


class CudaDevice(Device):
    kind = "gpu"
    target = "ptx"
    preference = math.inf
    pointer_of = operator.attrgetter("data.ptr")

    def __init__(self, number: int) -> None:
        properties = runtime.getDeviceProperties(number)
        self.name = properties["name"].decode()
        self.vendor = "NVIDIA Corporation"
        self.driver_version = installation.described_version(runtime.driverGetVersion())
        self.filter_string = f"cuda:gpu:{number}"
        self.context = object()
        self.limits = Limits(
            properties["maxThreadsPerBlock"],
            _STATIC_SHARED_BYTES,
            properties["multiProcessorCount"],
            True,
            blas.SCRATCH_BYTES,
            launcher.ARGUMENT_BYTES,
            _WARPS_IN_A_GROUP,
        )
        self._number, self._capability = number, properties["major"]
        self._alone = runtime.getDeviceCount() == 1
        self._memset = self.on_own_card(runtime.memsetAsync)
        self._memcpy = self.on_own_card(runtime.memcpyAsync)

    @property
    def queue(self) -> cupy.cuda.Stream:  # type: ignore[override]
        """The current stream."""
        return cupy.cuda.get_current_stream(self._number)

    def on_own_card(self, function: Callable[..., T]) -> Callable[..., T]:
        def switched(*arguments: object) -> T:
            if runtime.getDevice() == self._number:
                return function(*arguments)
            with cupy.cuda.Device(self._number):
                return function(*arguments)

        return function if self._alone else switched

    def allocator(self, shape: Shape, dtype: np.dtype) -> Callable[[], Array]:
        # CuPy's OutOfMemoryError is a MemoryError.
        return self.on_own_card(functools.partial(cupy.ndarray, shape, dtype))

    def viewer(
        self, shape: Shape, strides: Shape, offset: int, dtype: np.dtype
    ) -> Callable[[Array], Array]:
        steps = tuple(stride * dtype.itemsize for stride in strides)

        def view(array: cupy.ndarray) -> Array:
            if 0 in shape:
                return self.allocator(shape, dtype)()
            return cupy.ndarray(shape, dtype, array.data + offset, steps)

        return view

    def fill(self, byte: int, count: int, pointer: int) -> None:
        self._memset(pointer, byte, count, self.queue.ptr)

    def copy(self, count: int, destination: int, source: int) -> None:
        self._memcpy(destination, source, count, runtime.memcpyDeviceToDevice, self.queue.ptr)

    def write(self, pointer: int, host: np.ndarray) -> None:
        # Pageable memory is staged before the call returns; pinned memory would still be in use.
        direction = runtime.memcpyHostToDevice
        self._memcpy(pointer, host.ctypes.data, host.nbytes, direction, self.queue.ptr)
        if not host.flags.owndata:
            self.synchronize()

    def read(self, pointer: int, host: np.ndarray) -> None:
        direction = runtime.memcpyDeviceToHost
        self._memcpy(host.ctypes.data, pointer, host.nbytes, direction, self.queue.ptr)

    def load(
        self, code: bytes, symbol: str, value_formats: str, pointers: int, sums: int, shelf: Shelf
    ) -> Launcher:
        if self._capability < installation.OLDEST_CAPABILITY:
            raise RuntimeError(f"{self.name} is older than sm_70, the oldest that dpkernels runs")
        try:
            return self.on_own_card(launcher.Launcher)(code, symbol, value_formats, pointers)
        except cupy.cuda.driver.CUDADriverError as error:
            raise CompileError(str(error)) from error

    def multiplier(self, product: Product) -> Run | None:
        run = blas.multiplier(product, self._number)
        return run and self.on_own_card(run)

    def call_library(self, name: str, *arguments: object, **keywords: object) -> Array:
        with cupy.cuda.Device(self._number):
            return operator.attrgetter(name)(cupy)(*arguments, **keywords)

    def synchronize(self) -> None:
        self.on_own_card(self.queue.synchronize)()

    def replayer(self) -> Replayer:
        return lambda calls: self.on_own_card(graphs.Replay(calls))

    def users_of(self, array: cupy.ndarray) -> tuple[int, int]:
        memory = array.data.mem
        return id(memory), sys.getrefcount(memory) - 2

    def mark(self) -> object:
        return self.on_own_card(self.queue.record)()

    def seconds_between(self, start: Any, end: Any) -> float:
        start.synchronize()
        end.synchronize()
        return cupy.cuda.get_elapsed_time(start, end) / 1e3


@functools.cache
def numbered(number: int) -> CudaDevice:
    return CudaDevice(number)


def discover() -> list[Device]:
    return [numbered(number) for number in range(runtime.getDeviceCount())]


def locate(array: cupy.ndarray) -> Device:
    return numbered(array.data.device_id)


sign: Callable[[cupy.ndarray], Hashable] = operator.attrgetter(
    "shape", "strides", "dtype", "data.device_id"
)


def describe(array: cupy.ndarray) -> Strided:
    dtype, data = array.dtype, array.data
    itemsize = dtype.itemsize
    return Strided(
        data.ptr,
        array.shape,
        tuple([step // itemsize for step in array.strides]),
        dtype,
        array.flags.c_contiguous,
        True,
        numbered(data.device_id),
        array,
    )
