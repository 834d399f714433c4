"""The SYCL backend: dpctl's devices and queues, and dpnp's arrays."""

from __future__ import annotations

import collections
import ctypes
import functools
import math
import mmap
import operator
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import dpctl
import dpctl.memory
import dpctl.utils
import dpnp
import numpy as np

from dpkernels.plumbing.interrupts import uninterrupted
from dpkernels.runtime import pool
from dpkernels.runtime.backend import (
    BuildCache,
    Device,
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
from dpkernels.runtime.geometry import Array, Shape
from dpkernels.runtime.sycl import (
    blas,
    commands,
    direct,
    fourier,
    host_lapack,
    intel_gpu,
    lapack,
    machine_code,
    mkl,
    opencl,
    queue_copies,
)

# usm_ndarray moved from dpctl to dpnp, and dpnp became asynchronous, after the pinned versions.
usm_ndarray: Any = (dpnp if "dpnp.tensor" in sys.modules else dpctl).tensor.usm_ndarray

_ORDER_MANAGER = getattr(dpctl.utils, "SequentialOrderManager", None)


class DeviceMemory(dpctl.memory.MemoryUSMDevice):
    __slots__ = ("token",)  # for the pool


class SharedMemory(dpctl.memory.MemoryUSMShared):
    __slots__ = ("token",)


class HostMemory(dpctl.memory.MemoryUSMHost):
    __slots__ = ("token",)


MEMORY_CLASSES: dict[str, type[dpctl.memory.MemoryUSMDevice]] = {
    "device": DeviceMemory,
    "shared": SharedMemory,
    "host": HostMemory,
}
_USM_PRECEDENCE = list(MEMORY_CLASSES)
_ONE_THREAD_BYTES = 1 << 19  # below this, a CPU's queue takes longer to wake than to copy
_HUGE_PAGE_BYTES = 1 << 21

wrap = dpnp.ndarray._create_from_usm_ndarray
memory_pool = pool.Pool()
queue_copies.stop_leak()
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def _refuse_after_fork() -> None:
    if _forked:
        raise RuntimeError(
            "a SYCL device cannot be used after fork(): its threads are gone. Start processes "
            "with multiprocessing.get_context('spawn')"
        )


class SyclDevice(Device):
    target, array_class = "spirv", dpnp.ndarray
    pointer_of = operator.attrgetter("_array_obj._pointer")

    def __init__(self, queue: dpctl.SyclQueue, usm_type: str) -> None:
        root = hardware = queue.sycl_device
        while root.parent_device is not None:
            root = root.parent_device
        self.name = hardware.name.strip()
        self.vendor = hardware.vendor
        self.driver_version = hardware.driver_version
        self.filter_string = root.filter_string
        self.queue = queue
        self.kind = hardware.device_type.name
        self.preference = root.default_selector_score
        self._is_intel_gpu = self.kind == "gpu" and "Intel" in self.vendor
        self.context = _shared_context(queue.sycl_context, hardware)
        self.limits = Limits(
            hardware.max_work_group_size,
            hardware.local_mem_size,
            hardware.max_compute_units,
            hardware.has_aspect_fp64,
            argument_bytes=intel_gpu.ARGUMENT_BYTES if self._is_intel_gpu else math.inf,
            exchange_slots=intel_gpu.EXCHANGE_SLOTS * self._is_intel_gpu,
            wide_vectors=self.kind == "cpu" and hardware.native_vector_width_float >= 16,
        )
        self._largest_allocation = hardware.max_mem_alloc_size if self.kind == "gpu" else math.inf
        self._usm_type = usm_type
        self.ravels_in_place = dpnp.__version__.startswith("0.15")
        self.handle = queue.addressof_ref()
        self._direct_bytes = _ONE_THREAD_BYTES if self.kind == "cpu" else 0
        self._rings: dict[int, pool.Ring] = collections.defaultdict(pool.Ring)
        self._per_thread = threading.local()
        self._driver = opencl.driver_of(hardware)
        self._is_direct = isinstance(self._driver, opencl.Driver)
        if self.kind == "cpu" and not self._is_direct:
            self.slow_launches = str(self._driver)
        self.waits_for_library = None if _ORDER_MANAGER is None else self.synchronize

    @staticmethod
    def discover() -> list[Device]:
        # dpctl's wheels can list a CUDA or HIP device, but cannot run a kernel on one.
        usable = ("opencl", "level_zero")
        return [on_hardware(found) for found in dpctl.get_devices() if found.backend.name in usable]

    def beside(self, other: Device) -> Device:
        assert isinstance(other, SyclDevice)
        other.synchronize()
        usm_type = min(self._usm_type, other._usm_type, key=_USM_PRECEDENCE.index)
        return on_queue(self.queue, usm_type)

    def synchronize(self) -> None:
        """Our own commands have always finished."""
        _refuse_after_fork()
        if _ORDER_MANAGER is not None and (events := _ORDER_MANAGER[self.queue].submitted_events):
            dpctl.SyclEvent.wait_for(events)

    def free_idle_memory(self) -> None:
        memory_pool.clear()

    def call_library(self, name: str, *arguments: object, **keywords: object) -> Array:
        _refuse_after_fork()
        for each in (*arguments, *keywords.values()):
            if isinstance(each, dpnp.ndarray) and _span(each) > self._largest_allocation:
                raise ValueError(
                    f"{name}: on {self.filter_string} this is dpnp's work, whose kernels may wrap "
                    f"around in an array of over {self._largest_allocation:,} bytes; work on parts"
                )
        if name in host_lapack.OF_STACKS and self._has_mkl():
            factorise = functools.partial(host_lapack.OF_STACKS[name], **keywords)
            return cast(Array, self._on_the_host(factorise, cast(Array, arguments[0])))
        with uninterrupted():
            if name.startswith("linalg."):
                return lapack.call(name.partition(".")[2], self.queue, *arguments, **keywords)
            result = operator.attrgetter(name)(dpnp)(*arguments, **keywords)
            self.queue.wait()  # which also frees the queue's record of the call
        return result

    def free_bytes(self) -> int:
        import psutil

        if self.kind == "cpu":
            return psutil.virtual_memory().available
        hardware = self.queue.sycl_device
        free = dpctl.utils.intel_device_info(hardware).get("free_memory", hardware.global_mem_size)
        return int(min(free, self._largest_allocation))

    def _allocate(self, nbytes: int) -> dpctl.memory.MemoryUSMDevice:
        try:
            memory = MEMORY_CLASSES[self._usm_type](nbytes, queue=self.queue, alignment=64)
        except (dpctl.memory.USMAllocationError, OverflowError):
            problem = f"cannot allocate {nbytes:,} bytes on {self.filter_string}"
            if nbytes > self._largest_allocation:
                raise MemoryError(
                    f"{problem}, where one array, or one set of tables, holds at most "
                    f"{self._largest_allocation:,}. Split it, or if the device has the memory, use "
                    "Level Zero and set UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS=1"
                ) from None
            if not memory_pool.held:
                raise MemoryError(problem) from None
            memory_pool.clear()
            return self._allocate(nbytes)
        if nbytes >= _HUGE_PAGE_BYTES and self.kind == "cpu" and sys.platform == "linux":
            _ask_for_huge_pages(memory._pointer, nbytes)
        return memory

    def allocator(self, shape: Shape, dtype: np.dtype) -> Callable[[], Array]:
        nbytes, code = math.prod(shape) * dtype.itemsize, dtype.str  # a code is parsed sooner
        if nbytes < pool.SMALLEST_BYTES:
            size = 1 << (max(nbytes, 64) - 1).bit_length()
            take = functools.partial(self._rings[size].take, size, self._allocate)
        else:
            take = functools.partial(
                memory_pool.take, (self.queue, self._usm_type), nbytes, self._allocate
            )

        def allocate() -> Array:
            if _forked:
                _refuse_after_fork()
            return wrap(usm_ndarray(shape, code, None, take()))

        return allocate

    def viewer(
        self, shape: Shape, strides: Shape, offset: int, dtype: np.dtype
    ) -> Callable[[Array], Array]:
        code, itemsize = dtype.str, dtype.itemsize

        def view(array: dpnp.ndarray) -> Array:
            whole = array._array_obj
            memory = whole.usm_data
            start = (whole._pointer - memory._pointer + offset) // itemsize
            part = usm_ndarray(shape, code, strides=strides or None, buffer=memory, offset=start)
            if not whole.flags.writable:
                part.flags.writable = False
            return wrap(part)

        return (lambda array: self.allocator(shape, dtype)()) if 0 in shape else view

    def _catch_up_with_all(self) -> None:
        if _forked or _ORDER_MANAGER is not None:
            self.synchronize()
        if not self._is_direct:
            commands.catch_up()

    def fill(self, byte: int, count: int, pointer: int) -> None:
        self._catch_up_with_all()
        if count < self._direct_bytes:
            ctypes.memset(pointer, byte, count)
        else:
            commands.fill_bytes(self.handle, pointer, byte, count)

    def copy(self, count: int, destination: int, source: int) -> None:
        self._catch_up_with_all()
        if count < self._direct_bytes:
            ctypes.memmove(destination, source, count)
        else:
            commands.copy_bytes(self.handle, destination, source, count)

    def write(self, pointer: int, host: np.ndarray) -> None:
        self.copy(host.nbytes, pointer, host.ctypes.data)
        commands.catch_up()

    def read(self, pointer: int, host: np.ndarray) -> None:
        self.copy(host.nbytes, host.ctypes.data, pointer)
        commands.catch_up()

    def load(
        self,
        code: bytes,
        symbol: str,
        value_formats: str,
        pointers: int,
        sums: int,
        cache: BuildCache,
    ) -> Launcher:
        if isinstance(driver := self._driver, opencl.Driver):
            program = machine_code.built(driver, code, cache)
            return direct.Launcher(
                driver, program, symbol, value_formats, pointers, self.limits.group_size
            )
        options, hardware = "", self.queue.sycl_device
        if self._is_intel_gpu:
            narrowest = min(hardware.sub_group_sizes)
            code, options = intel_gpu.prepared(code, sums, hardware.backend.name, narrowest)
        kernel = commands.built(self.queue, code, symbol, options)
        # On a GPU, a kernel that needs many registers runs in smaller groups.
        largest = (
            self.limits.group_size if self.kind == "cpu" else commands.largest_group(kernel.handle)
        )
        return commands.Launcher(kernel, value_formats, pointers, largest)

    def _has_mkl(self) -> bool:
        return self.kind == "cpu" and mkl.library() is not None

    def multiplier(self, product: Product) -> Run | None:
        is_able = self._has_mkl() and product.dtype.char in mkl.PREFIXES
        return blas.multiplier(product, self._catch_up_with_all) if is_able else None

    def triangular_solver(self, systems: Triangles) -> Run | None:
        return blas.triangular_solver(systems, self._catch_up_with_all) if self._has_mkl() else None

    def cholesky(self, dtype: np.dtype, stack: int, size: int) -> Run | None:
        wait = self._catch_up_with_all
        return host_lapack.cholesky(dtype, stack, size, wait) if self._has_mkl() else None

    def transformer(self, transform: Fourier) -> Transformer | None:
        return fourier.transformer(transform, self._catch_up_with_all) if self._has_mkl() else None

    def eig(self, matrix: Array) -> tuple[Array, Array]:
        if not self._has_mkl():
            raise NotImplementedError(
                f"eig: dpnp has no solver for general matrices on {self.filter_string}; use eigh "
                "for a symmetric one, or np.linalg.eig(dk.asnumpy(x))"
            )
        values, vectors = self._on_the_host(host_lapack.eig, matrix)
        return values, vectors

    def _on_the_host(
        self, factorise: Callable[[np.ndarray], Sequence[np.ndarray]], matrix: Array
    ) -> tuple[Array, ...]:
        self.read(self.pointer_of(matrix), host := np.empty(matrix.shape, matrix.dtype))
        results = []
        for found in factorise(host):
            results.append(self.allocator(found.shape, found.dtype)())
            self.write(self.pointer_of(results[-1]), found)
        return tuple(results)

    def replayer(self) -> Replayer | None:
        return (
            None
            if self._is_direct
            else functools.partial(functools.partial, commands.play_in_order)
        )

    def in_order(self) -> AbstractContextManager:
        return nullcontext() if self._is_direct else commands.in_order()

    def event(self) -> dpctl.SyclEvent:
        return dpctl.SyclEvent()  # which is complete, as our calls are

    def catch_up(self) -> None:
        commands.catch_up()

    def reporting(self, run: Run, pointers: int, length: int, report: Report, at_once: bool) -> Run:
        def reporting_run(*given: float) -> None:
            if (record := vars(self._per_thread).pop("record", None)) is None:
                record = self._allocate(8 * length), np.empty(length, np.int64)
                self.fill(0, 8 * length, record[0]._pointer)
            (memory, words), address = record, record[0]._pointer
            run(*given[:pointers], address, *given[pointers:])
            self.read(address, words)
            if words[0]:
                report(words.tolist())
            self._per_thread.record = memory, words  # only one that is known to be clean

        return reporting_run


def _span(array: dpnp.ndarray) -> int:
    bare = array._array_obj
    return bare.itemsize * sum(abs(step) * (n - 1) for n, step in zip(bare.shape, bare.strides))


def _ask_for_huge_pages(pointer: int, nbytes: int) -> None:
    start = -(-pointer // mmap.PAGESIZE) * mmap.PAGESIZE
    length = ctypes.c_size_t(pointer + nbytes - start)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, mmap.MADV_HUGEPAGE)


@functools.cache
def _shared_context(context: object, hardware: dpctl.SyclDevice) -> object:
    return object()


@functools.lru_cache(maxsize=256)
def on_queue(queue: dpctl.SyclQueue, usm_type: str = "device") -> SyclDevice:
    return SyclDevice(queue, usm_type)


def on_hardware(hardware: dpctl.SyclDevice) -> SyclDevice:
    """The device with the queue that dpnp itself uses for it."""
    return on_queue(dpctl.get_device_cached_queue(hardware), "device")


discover = SyclDevice.discover
for _hook in array_class_hooks:
    _hook(dpnp.ndarray)
