"""The SYCL backend: dpctl's devices and queues, and dpnp's arrays."""

from __future__ import annotations

import copyreg
import ctypes
import functools
import math
import mmap
import os
import sys
from collections.abc import Sequence
from typing import Any

import dpctl
import dpctl.memory
import dpctl.program
import dpctl.utils
import dpnp
import numpy as np

from dpkernels.plumbing.interrupts import uninterrupted
from dpkernels.runtime import arrays, pool
from dpkernels.runtime.interface import Device, Limits, Shape, Strided, Submit
from dpkernels.runtime.sycl import commands

# usm_ndarray moved from dpctl to dpnp, and dpnp became asynchronous, after the pinned versions.
usm_ndarray: Any = (dpnp if "dpnp.tensor" in sys.modules else dpctl).tensor.usm_ndarray
_ORDER_MANAGER = getattr(dpctl.utils, "SequentialOrderManager", None)

_MEMORY_CLASSES = {
    "device": dpctl.memory.MemoryUSMDevice,
    "shared": dpctl.memory.MemoryUSMShared,
    "host": dpctl.memory.MemoryUSMHost,
}
_USM_PRECEDENCE = list(_MEMORY_CLASSES)
_HUGE_PAGE_BYTES = 1 << 21

wrap = dpnp.ndarray._create_from_usm_ndarray
memory_pool = pool.Pool()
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
    _target = "spirv"

    def __init__(self, queue: Any, usm_type: str) -> None:
        root = hardware = queue.sycl_device
        while root.parent_device is not None:
            root = root.parent_device
        self.name = hardware.name.strip()
        self.vendor = hardware.vendor
        self.driver_version = hardware.driver_version
        self.filter_string = root.filter_string
        self.queue = queue
        self._kind = hardware.device_type.name
        self._context = _shared_context(queue.sycl_context, hardware)
        self._limits = Limits(
            hardware.max_work_group_size,
            hardware.local_mem_size,
            hardware.max_compute_units,
            hardware.has_aspect_fp64,
        )
        self._usm_type = usm_type
        self._handle = queue.addressof_ref()

    def _beside(self, other: Device) -> Device:
        assert isinstance(other, SyclDevice)
        other._await_library()
        usm_type = min(self._usm_type, other._usm_type, key=_USM_PRECEDENCE.index)
        return on_queue(self.queue, usm_type)

    def _await_library(self) -> None:
        _refuse_after_fork()
        if _ORDER_MANAGER is not None and (events := _ORDER_MANAGER[self.queue].submitted_events):
            dpctl.SyclEvent.wait_for(events)

    def _call_library(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        _refuse_after_fork()
        with uninterrupted():
            result = getattr(dpnp, name)(*arguments, **keywords)
            self.queue.wait()  # which also frees the queue's record of the call
        return result

    def _allocate(self, nbytes: int) -> Any:
        try:
            memory = _MEMORY_CLASSES[self._usm_type](nbytes, queue=self.queue, alignment=64)
        except (dpctl.memory.USMAllocationError, OverflowError):
            if not memory_pool.held:
                raise MemoryError(
                    f"cannot allocate {nbytes:,} bytes on {self.filter_string}"
                ) from None
            memory_pool.clear()
            return self._allocate(nbytes)
        if nbytes >= _HUGE_PAGE_BYTES and self._kind == "cpu" and sys.platform == "linux":
            _ask_for_huge_pages(memory._pointer, nbytes)
        return memory

    def _empty(self, shape: Shape, dtype: np.dtype) -> Any:
        _refuse_after_fork()
        if dtype.char in "dD" and not self._limits.float64:
            raise TypeError(f"{self.filter_string} has no {dtype}; use single precision")
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < pool.SMALLEST_BYTES:
            memory = self._allocate(max(nbytes, 16))
        else:
            memory = memory_pool.take((self.queue, self._usm_type), nbytes, self._allocate)
        return wrap(usm_ndarray(shape, dtype, buffer=memory))

    def _clear(self, array: Strided) -> None:
        self._await_library()
        count = math.prod(array.shape) * array.dtype.itemsize
        commands.clear_bytes(self._handle, array.pointer, count)

    def _write(self, array: Strided, host: np.ndarray) -> None:
        self._await_library()
        commands.copy_bytes(self._handle, array.pointer, host.ctypes.data, host.nbytes)

    def _read(self, array: Strided, host: np.ndarray) -> None:
        self._await_library()
        commands.copy_bytes(self._handle, host.ctypes.data, array.pointer, host.nbytes)

    def _view(
        self, array: Strided, shape: Shape, strides: Shape, offset: int, dtype: np.dtype
    ) -> Any:
        memory = array.owner.usm_data
        start = (array.pointer - memory._pointer + offset * array.dtype.itemsize) // dtype.itemsize
        view = usm_ndarray(shape, dtype, strides=strides or None, buffer=memory, offset=start)
        if not array.writable:
            view.flags.writable = False
        return wrap(view)

    def _load(self, code: bytes, value_formats: str, pointers: int) -> tuple[Submit, int]:
        kernel = dpctl.program.create_program_from_spirv(self.queue, code).get_sycl_kernel("entry")
        launcher = commands.Launcher(kernel, value_formats, pointers)

        def submit(
            device: Any, values: Sequence[Any], addresses: Sequence[int], groups: Shape, size: Shape
        ) -> None:
            device._await_library()
            launcher(device._handle, values, addresses, groups, size)

        return submit, self._limits.group_size

    def _synchronize(self) -> None:
        self._await_library()


def _ask_for_huge_pages(pointer: int, nbytes: int) -> None:
    start = -(-pointer // mmap.PAGESIZE) * mmap.PAGESIZE
    length = ctypes.c_size_t(pointer + nbytes - start)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, mmap.MADV_HUGEPAGE)


@functools.cache
def _shared_context(context: Any, hardware: Any) -> object:
    return object()


@functools.lru_cache(maxsize=256)
def on_queue(queue: Any, usm_type: str = "device") -> SyclDevice:
    return SyclDevice(queue, usm_type)


def on_hardware(hardware: Any) -> SyclDevice:
    """The device with the queue that dpnp itself uses for it."""
    return on_queue(dpctl.get_device_cached_queue(hardware), "device")


def discover() -> list[Device]:
    # dpctl's wheels can list a CUDA or HIP device, but cannot run a kernel on one.
    usable = ("opencl", "level_zero")
    return [on_hardware(found) for found in dpctl.get_devices() if found.backend.name in usable]


_USM_TYPES = {memory_class: name for name, memory_class in _MEMORY_CLASSES.items()}


def locate(array: Any) -> Device:
    return on_queue(array.sycl_queue, _USM_TYPES.get(type(array.usm_data)) or array.usm_type)


def describe_usm(array: Any) -> Strided:
    flags = array.flags
    return Strided(
        array._pointer,
        array.shape,
        array.strides,
        array.dtype,
        flags.c_contiguous,
        flags.writable,
        locate(array),
        array,
    )


def describe_dpnp(array: Any) -> Strided:
    return describe_usm(array.get_array())


def _restored(host: np.ndarray, device: Device, bare: bool) -> Any:
    array = arrays.upload(host, device)
    return array.get_array() if bare else array


def _reduce_array(array: Any) -> tuple[Any, ...]:
    return _restored, (arrays.asnumpy(array), arrays.device_of(array), type(array) is usm_ndarray)


# Neither library can pickle or deep-copy its arrays, and models and their results are made of them.
copyreg.pickle(dpnp.ndarray, _reduce_array)
copyreg.pickle(usm_ndarray, _reduce_array)
