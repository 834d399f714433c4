"""The CUDA backend: CuPy's arrays, its memory pool and its current stream."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import operator
import types
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

import cupy
import numpy as np
from cupy.cuda import runtime

from dpkernels.errors import CompileError
from dpkernels.runtime.backend import (
    BuildCache,
    Device,
    Event,
    Fourier,
    Launcher,
    Limits,
    Product,
    Replayer,
    Report,
    Run,
    Transformer,
    Triangles,
    array_class_hooks,
)
from dpkernels.runtime.cuda import (
    blas,
    captures,
    driver,
    factorisations,
    faults,
    fourier,
    graphs,
    installation,
    launcher,
)
from dpkernels.runtime.cuda.nodes import building
from dpkernels.runtime.geometry import Array, Shape
from dpkernels.runtime.strided import Strided

_WARPS_IN_A_GROUP = 32
_FIRST_WITH_TF32 = 8
_FASTER = {"linalg.cholesky": factorisations.cholesky}

T = TypeVar("T")

if int(cupy.__version__.partition(".")[0]) < 14:
    installation.load_wheels(cupy.cuda.driver.get_build_version() // 1000)


class CudaDevice(Device):
    kind = "gpu"
    target = "ptx"
    preference = math.inf
    pointer_of = operator.attrgetter("data.ptr")

    array_class = cupy.ndarray

    def __init__(self, number: int) -> None:
        properties = runtime.getDeviceProperties(number)
        self.name = properties["name"].decode()
        self.vendor = "NVIDIA Corporation"
        self.driver_version = installation.described_version(runtime.driverGetVersion())
        self.filter_string = f"cuda:gpu:{number}"
        self.context = object()
        self.limits = Limits(
            properties["maxThreadsPerBlock"],
            properties["sharedMemPerBlockOptin"],
            properties["multiProcessorCount"],
            True,
            blas.scratch_bytes(properties["major"]),
            launcher.ARGUMENT_BYTES,
            _WARPS_IN_A_GROUP,
            matrix_units=properties["major"] >= _FIRST_WITH_TF32,
        )
        self._number, self._capability = number, properties["major"]
        self._alone = runtime.getDeviceCount() == 1
        self._memset = self.on_own_card(runtime.memsetAsync)
        self._memcpy = self.on_own_card(runtime.memcpyAsync)
        self._wait = self.on_own_card(runtime.streamSynchronize)
        self._is_capturing = self.on_own_card(captures.is_capturing)
        self._faults = faults.Records(number, self.on_own_card(runtime.deviceSynchronize))

    @property
    def queue(self) -> cupy.cuda.Stream:  # type: ignore[override]
        """The current stream."""
        return cupy.cuda.get_current_stream(self._number)

    @functools.cached_property
    def _primary_context(self) -> int:
        return driver.created(
            "cuDevicePrimaryCtxRetain", driver.created("cuDeviceGet", self._number)
        )

    def on_own_card(self, function: Callable[..., T]) -> Callable[..., T]:
        """Not through `cupy.cuda.Device`, whose way back opens a context on the first card."""

        def switched(*arguments: object) -> T:
            before = cupy.cuda.driver.ctxGetCurrent()
            if before and runtime.getDevice() == self._number:
                return function(*arguments)
            cupy.cuda.driver.ctxSetCurrent(self._primary_context)
            try:
                return function(*arguments)
            finally:
                cupy.cuda.driver.ctxSetCurrent(before)

        return function if self._alone else switched

    def free_bytes(self) -> int:
        idle = self.on_own_card(cupy.get_default_memory_pool().free_bytes)()
        return self.on_own_card(runtime.memGetInfo)()[0] + idle

    def scratch(self, nbytes: int) -> Callable[[], Array]:
        def allocate() -> Array:
            captures.keep_with_graph(array := cupy.ndarray(nbytes, np.uint8))
            return array

        return self.on_own_card(allocate)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        current = self.queue
        if self._is_capturing(current.ptr):
            self.on_own_card(lambda: cupy.cuda.Stream(non_blocking=True).use())()
        try:
            yield
        finally:
            self.on_own_card(current.use)()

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
        if building.chain is None:
            self._memset(pointer, byte, count, self.queue.ptr)
        else:
            building.chain.fill(byte, count, pointer)

    def copy(self, count: int, destination: int, source: int) -> None:
        if building.chain is None:
            self._memcpy(destination, source, count, runtime.memcpyDeviceToDevice, self.queue.ptr)
        else:
            building.chain.copy(count, destination, source)

    def _transfer(self, destination: int, source: int, count: int, direction: int) -> None:
        """The host's memory may be pinned, and a copy is then still under way when it returns."""
        if self._is_capturing(stream := self.queue.ptr):
            raise RuntimeError(
                "cannot copy between the host and a device while the current stream is captured, "
                "as for a NumPy argument or for the check of a lookup's indices; do that outside"
            )
        self._memcpy(destination, source, count, direction, stream)
        self._wait(stream)

    def write(self, pointer: int, host: np.ndarray) -> None:
        self._transfer(pointer, host.ctypes.data, host.nbytes, runtime.memcpyHostToDevice)

    def read(self, pointer: int, host: np.ndarray) -> None:
        self._transfer(host.ctypes.data, pointer, host.nbytes, runtime.memcpyDeviceToHost)
        self._faults.raise_any()

    def reporting(self, run: Run, pointers: int, length: int, report: Report, at_once: bool) -> Run:
        record = self.on_own_card(self._faults.of)(report, length)
        address = ctypes.addressof(record)

        def reporting_run(*given: float) -> None:
            if record[0]:
                self._faults.raise_any()
            run(*given[:pointers], address, *given[pointers:])
            if at_once and building.chain is None:
                self.synchronize()

        return reporting_run

    def load(
        self,
        code: bytes,
        symbol: str,
        value_formats: str,
        pointers: int,
        sums: int,
        cache: BuildCache,
    ) -> Launcher:
        if self._capability < installation.OLDEST_CAPABILITY:
            raise RuntimeError(f"{self.name} is older than sm_70, the oldest that dpkernels runs")
        try:
            return self.on_own_card(launcher.Launcher)(code, symbol, value_formats, pointers)
        except cupy.cuda.driver.CUDADriverError as error:
            raise CompileError(str(error)) from error

    def multiplier(self, product: Product) -> Run | None:
        if not self.limits.matrix_units:
            product = product._replace(precision="float32")
        run = self.on_own_card(blas.multiplier)(product, self._number)
        return run and self.on_own_card(run)

    def triangular_solver(self, systems: Triangles) -> Run | None:
        run = self.on_own_card(blas.triangular_solver)(systems, self._number)
        return run and self.on_own_card(run)

    def transformer(self, transform: Fourier) -> Transformer:
        found = self.on_own_card(fourier.transformer)(transform, self._number)
        return found._replace(run=self.on_own_card(found.run))

    def eig(self, matrix: Array) -> tuple[Array, Array]:
        if not hasattr(cupy.linalg, "eig"):
            raise NotImplementedError("eig: general matrices need CuPy 14, and CUDA 12.6 or later")
        values, vectors = self.on_own_card(cupy.linalg.eig)(matrix)
        return values, vectors

    def call_library(self, name: str, *arguments: object, **keywords: object) -> Array:
        function = functools.partial(
            _FASTER.get(name) or operator.attrgetter(name)(cupy), **keywords
        )
        return self.on_own_card(function)(*arguments)

    def synchronize(self) -> None:
        self._wait(self.queue.ptr)
        self._faults.raise_any()

    def free_idle_memory(self) -> None:
        self.on_own_card(cupy.get_default_memory_pool().free_all_blocks)()

    def replayer(self) -> Replayer:
        return lambda calls: self.on_own_card(graphs.Replay(calls))

    @staticmethod
    def discover() -> list[Device]:
        return [numbered(number) for number in range(runtime.getDeviceCount())]

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.synchronize()
            raise

    def event(self) -> Event:
        stream = self.queue

        def wait() -> None:
            self._wait(stream.ptr)
            self._faults.raise_any()

        return types.SimpleNamespace(wait=wait)

    def mark(self) -> object:
        return self.on_own_card(self.queue.record)()

    def seconds_between(self, start: cupy.cuda.Event, end: cupy.cuda.Event) -> float:
        for event in (start, end):
            self.on_own_card(event.synchronize)()
        return self.on_own_card(cupy.cuda.get_elapsed_time)(start, end) / 1e3


@functools.cache
def numbered(number: int) -> CudaDevice:
    return CudaDevice(number)


discover = CudaDevice.discover
for _hook in array_class_hooks:
    _hook(cupy.ndarray)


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
