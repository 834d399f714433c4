"""Small launches, which go straight to the CPU's driver and run in the calling thread.

A kernel object holds its arguments. So a prepared launch keeps a few, by the addresses that they
were last given, and most runs are one call of the driver. Large launches keep SYCL's queue: without
its scheduler, the driver can hang or crash when several threads wait for all cores.
"""

from __future__ import annotations

import functools
import operator
import struct
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_size_t, c_void_p
from typing import NoReturn

from dpkernels.errors import CompileError
from dpkernels.runtime.backend import Device, Run
from dpkernels.runtime.geometry import Shape
from dpkernels.runtime.sycl import commands, machine_code
from dpkernels.runtime.sycl.opencl import Driver, Handle, library

_MOST_READY = 3  # as many as the buffers that take turns in a loop over two past states
_RUNS_FOR_ONE_KERNEL = 4  # a launch that is seldom run gets no more
_MOST_SPARE = 8
_SIZES = {4: c_size_t(4), 8: c_size_t(8)}


class _Kernel:
    """A kernel object, and the arguments that it holds."""

    __slots__ = ("__weakref__", "handle", "pointers", "start", "values")
    start: Callable[[], int]

    def __init__(self, program: Handle, symbol: bytes, pointers: int, values: int) -> None:
        self.handle = library().clCreateKernel(program, symbol, None)
        if not self.handle:
            raise CompileError(f"its program has no kernel {symbol.decode()}")
        self.pointers: Sequence[object] = (None,) * pointers
        self.values: list[bytes] = [b""] * values
        weakref.finalize(self, library().clReleaseKernel, self.handle).atexit = False


class Launcher:
    def __init__(
        self,
        driver: Driver,
        program: Handle,
        symbol: str,
        formats: str,
        pointers: int,
        largest_group: int,
    ) -> None:
        self.driver, self.pointers, self.largest_group = driver, pointers, largest_group
        self.packers = [struct.Struct(code).pack for code in formats]
        self._new = functools.partial(_Kernel, program, symbol.encode(), pointers, len(formats))
        weakref.finalize(self, library().clReleaseProgram, program).atexit = False
        self.spare = [self._new()]
        self._program, self._symbol, self._formats = program, symbol.encode(), formats
        self._for_large: commands.Launcher | None = None

    def kernel(self) -> _Kernel:
        """One that no other thread has."""
        try:
            return self.spare.pop()
        except IndexError:
            return self._new()

    def take_back(self, ready: dict[tuple, _Kernel]) -> None:
        self.spare += list(ready.values())[: max(_MOST_SPARE - len(self.spare), 0)]

    def _on_all_cores(self, device: Device) -> commands.Launcher:
        if self._for_large is None:
            kernel = machine_code.for_sycl(self.driver, self._program, self._symbol, device.queue)
            details = self._formats, self.pointers, self.largest_group
            self._for_large = commands.Launcher(kernel, *details)
        return self._for_large

    def bind(
        self,
        device: Device,
        values: Sequence[float],
        holes: Shape,
        groups: Shape,
        size: Shape,
        is_small: bool,
    ) -> Run:
        if not is_small:
            return self._on_all_cores(device).bind(device, values, holes, groups, size, is_small)
        launch = _Launch(self, device, values, groups, size)
        ready, prepared, fail, wait = (
            launch.ready,
            launch.prepared,
            launch.fail,
            device.waits_for_library,
        )
        take, count = ready.pop, self.pointers
        places = [(n, hole, self.packers[hole]) for n, hole in enumerate(holes, count)]

        def run(*given: float) -> None:
            if wait:
                wait()
            kernel = take(given, None) or prepared(given)
            if code := kernel.start():
                fail(code)
            ready[given] = kernel

        def run_with_numbers(*given: float) -> None:
            if wait:
                wait()
            kernel = take(pointers := given[:count], None) or prepared(pointers)
            for n, hole, pack in places:
                if kernel.values[hole] != (packed := pack(given[n])):
                    launch.set_value(kernel, hole, packed)
            if code := kernel.start():
                fail(code)
            ready[pointers] = kernel

        return run_with_numbers if holes else run


class _Launch:
    """A run takes its kernel out of `ready`, so threads share none, and an exception drops it."""

    def __init__(
        self,
        launcher: Launcher,
        device: Device,
        values: Sequence[float],
        groups: Shape,
        size: Shape,
    ) -> None:
        self._launcher, self._device = launcher, device
        self._values = [pack(value) for pack, value in zip(launcher.packers, values)]
        self.ready: dict[tuple, _Kernel] = {}
        self._misses = 0
        # Not `__del__`: in a cycle the collector would have released the kernels by then.
        weakref.finalize(self, launcher.take_back, self.ready).atexit = False
        # OpenCL's first axis is SYCL's last.
        sizes = c_size_t * len(size)
        whole = sizes(*map(operator.mul, groups[::-1], size[::-1]))
        self._range = len(size), None, whole, sizes(*size[::-1]), 0, None, None

    def fail(self, code: int) -> NoReturn:
        self._device.synchronize()  # which raises after a fork
        name = self._device.filter_string
        raise RuntimeError(f"the driver of {name} refused a launch, with OpenCL's error {code}")

    def set_value(self, kernel: _Kernel, position: int, packed: bytes) -> None:
        index = self._launcher.pointers + position
        if code := library(True).clSetKernelArg(kernel.handle, index, _SIZES[len(packed)], packed):
            self.fail(code)
        kernel.values[position] = packed

    def _adopted(self) -> _Kernel:
        kernel, driver = self._launcher.kernel(), self._launcher.driver
        for position, (old, new) in enumerate(zip(kernel.values, self._values)):
            if old != new:
                self.set_value(kernel, position, new)
        enqueue = library(True).clEnqueueNDRangeKernel
        kernel.start = functools.partial(enqueue, driver.inline_queue, kernel.handle, *self._range)
        return kernel

    def prepared(self, pointers: tuple) -> _Kernel:
        """For addresses that no ready kernel has."""
        self._misses += 1
        room = _MOST_READY if self._misses > _RUNS_FOR_ONE_KERNEL else 1
        oldest = keys[0] if len(keys := tuple(self.ready)) >= room else None
        kernel = self.ready.pop(oldest, None) or self._adopted()  # type: ignore[arg-type]
        handle, set_pointer = kernel.handle, self._launcher.driver.set_pointer
        for index, old in enumerate(kernel.pointers):
            if old != pointers[index] and (
                code := set_pointer(handle, index, c_void_p(pointers[index]))
            ):
                self.fail(code)
        kernel.pointers = pointers
        return kernel
