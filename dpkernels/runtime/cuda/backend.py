"""The CUDA backend: CuPy's arrays, its memory pool and its current stream."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from dpkernels.runtime.interface import Device, Limits, Shape, Strided, Submit

OLDEST_CAPABILITY = 7
_STATIC_SHARED_BYTES = 48 << 10


def _on_own_card(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def switched(device: CudaDevice, *arguments: Any) -> Any:
        if runtime.getDevice() == device._number:
            return method(device, *arguments)
        with cupy.cuda.Device(device._number):
            return method(device, *arguments)

    return switched


class CudaDevice(Device):
    _kind = "gpu"
    _target = "ptx"

    def __init__(self, number: int) -> None:
        properties = runtime.getDeviceProperties(number)
        version = runtime.driverGetVersion()
        self.name = properties["name"].decode()
        self.vendor = "NVIDIA Corporation"
        self.driver_version = f"CUDA {version // 1000}.{version % 1000 // 10}"
        self.filter_string = f"cuda:gpu:{number}"
        self._number = number
        self._capability = properties["major"]
        self._context = object()
        self._limits = Limits(
            properties["maxThreadsPerBlock"],
            _STATIC_SHARED_BYTES,
            properties["multiProcessorCount"],
            True,
        )

    @property
    def queue(self) -> Any:  # type: ignore[override]
        """The current stream."""
        return cupy.cuda.get_current_stream(self._number)

    @_on_own_card
    def _empty(self, shape: Shape, dtype: np.dtype) -> Any:
        return cupy.ndarray(shape, dtype)  # CuPy's OutOfMemoryError is a MemoryError

    def _call_library(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        with cupy.cuda.Device(self._number):
            return getattr(cupy, name)(*arguments, **keywords)

    @_on_own_card
    def _clear(self, array: Strided) -> None:
        if count := math.prod(array.shape) * array.dtype.itemsize:
            runtime.memsetAsync(array.pointer, 0, count, self.queue.ptr)

    @_on_own_card
    def _copy(self, destination: int, source: int, count: int, direction: int) -> None:
        if count:
            runtime.memcpyAsync(destination, source, count, direction, self.queue.ptr)

    def _write(self, array: Strided, host: np.ndarray) -> None:
        # Pageable memory is staged before the call returns; pinned memory would still be in use.
        self._copy(array.pointer, host.ctypes.data, host.nbytes, runtime.memcpyHostToDevice)
        if not host.flags.owndata:
            self._synchronize()

    def _read(self, array: Strided, host: np.ndarray) -> None:
        self._copy(host.ctypes.data, array.pointer, host.nbytes, runtime.memcpyDeviceToHost)

    def _view(
        self, array: Strided, shape: Shape, strides: Shape, offset: int, dtype: np.dtype
    ) -> Any:
        data = array.owner.data
        start = data + (array.pointer - data.ptr + offset * array.dtype.itemsize)
        return cupy.ndarray(shape, dtype, start, tuple(step * dtype.itemsize for step in strides))

    @_on_own_card
    def _load(self, code: bytes, value_formats: str, pointers: int) -> tuple[Submit, int]:
        if self._capability < OLDEST_CAPABILITY:
            raise RuntimeError(f"{self.name} is older than sm_70, the oldest that dpkernels runs")
        module = cupy.cuda.Module()
        module.load(code + b"\0")
        function = module.get_function("entry")
        # CuPy passes a Python int as int64 and a Python float as float64.
        scalar_types = {"f": np.float32, "d": np.float64, "Q": np.uint64}
        typed = [
            (pointers + index, scalar_types[kind])
            for index, kind in enumerate(value_formats)
            if kind != "q"
        ]

        def submit(
            device: Any, values: Sequence[Any], addresses: Sequence[int], groups: Shape, size: Shape
        ) -> None:
            if runtime.getDevice() != self._number:
                return _on_own_card(submit)(device, values, addresses, groups, size)
            arguments = [*addresses, *values]
            for index, scalar_type in typed:
                arguments[index] = scalar_type(arguments[index])
            # Only the grid's x axis is long, and a block's z axis is short: the kernel unfolds
            # both.
            function((math.prod(groups),), (size[-1], math.prod(size[:-1])), tuple(arguments))

        driver = cupy.cuda.driver
        attribute = driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        return submit, driver.funcGetAttribute(attribute, function.ptr)

    @_on_own_card
    def _synchronize(self) -> None:
        self.queue.synchronize()


@functools.cache
def numbered(number: int) -> CudaDevice:
    return CudaDevice(number)


def discover() -> list[Device]:
    return [numbered(number) for number in range(runtime.getDeviceCount())]


def locate(array: Any) -> Device:
    return numbered(array.data.device_id)


def describe(array: Any) -> Strided:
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
