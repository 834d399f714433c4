"""Making, moving and viewing dpnp, usm_ndarray and CuPy arrays alike."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from dpkernels.runtime import devices
from dpkernels.runtime.interface import Device, Shape, Strided, c_strides

_DTYPES = frozenset(
    map(
        np.dtype,
        ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"],
    )
)

_describers: dict[type, Callable[[Any], Strided] | None] = {Strided: lambda found: found}
_locators: dict[Callable[[Any], Strided], Callable[[Any], Device]] = {}
_poison: ContextVar[int | None] = ContextVar("poison", default=None)


def _find_describer(kind: type) -> Callable[[Any], Strided] | None:
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        if package == "cupy" and base.__name__ == "ndarray":
            from dpkernels.runtime.cuda import backend as cuda

            _locators[cuda.describe] = cuda.locate
            return cuda.describe
        if package in ("dpnp", "dpctl") and base.__name__ in ("dpnp_array", "usm_ndarray"):
            from dpkernels.runtime.sycl import backend as sycl

            _locators[sycl.describe_dpnp] = lambda x: sycl.locate(x.get_array())
            return sycl.describe_dpnp if base.__name__ == "dpnp_array" else sycl.describe_usm
    return None


def describer(kind: type) -> Callable[[Any], Strided] | None:
    """The function that describes device arrays of this type; None for any other type."""
    if kind not in _describers:
        _describers[kind] = _find_describer(kind)
    return _describers[kind]


def place_of(x: Any) -> Device | None:
    """The device of a device array, sooner than `describe` finds it; None for anything else."""
    describe = describer(type(x))
    return None if describe is None else _locators.get(describe, _described_place)(x)


def _described_place(x: Any) -> Device:
    return describe(x).device


def is_device_array(x: Any) -> bool:
    return describer(type(x)) is not None


def is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) or is_device_array(x)


def is_usm_ndarray(x: Any) -> bool:
    return type(x).__name__ == "usm_ndarray"


def describe(x: Any) -> Strided:
    function = describer(type(x))
    if function is None:
        raise TypeError(f"expected a dpnp, usm_ndarray or CuPy array, got {type(x).__name__}")
    return function(x)


def checked_dtype(dtype: Any) -> np.dtype:
    if isinstance(dtype, np.dtype) and dtype in _DTYPES:
        return dtype
    if isinstance(dtype, str) and len(dtype.strip()) > 3:  # in short codes, the case has a meaning
        dtype = dtype.strip().lower()
    if "bfloat16" in str(dtype):
        raise TypeError("device arrays cannot hold bfloat16; convert to float32 or float16 first")
    native = np.dtype(dtype).newbyteorder("=")
    if native not in _DTYPES:
        raise TypeError(f"device arrays hold booleans and numbers up to 64 bits, got {native}")
    return native


def _checked_shape(shape: Any) -> Shape:
    sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    if any(size < 0 for size in sizes):
        raise ValueError(f"a shape cannot have negative sizes, got {sizes}")
    return sizes


@contextmanager
def poisoning(byte: int) -> Iterator[None]:
    """Fill new arrays with a byte, so that an element which nothing writes shows."""
    token = _poison.set(byte)
    try:
        yield
    finally:
        _poison.reset(token)


def allocate(shape: Shape, dtype: np.dtype, device: Device) -> Any:
    """`empty` for arguments that are known to be valid."""
    array = device._empty(shape, dtype)
    if (byte := _poison.get()) is not None:
        filling = np.full(math.prod(shape) * dtype.itemsize, byte, np.uint8)
        device._write(describe(array), filling & 1 if dtype.kind == "b" else filling)
    return array


def empty(shape: Any, dtype: Any = "float32", device: Any = None) -> Any:
    """A new C-ordered device array with arbitrary contents."""
    return allocate(_checked_shape(shape), checked_dtype(dtype), devices.device(device))


def zeros(shape: Any, dtype: Any = "float32", device: Any = None) -> Any:
    """A new C-ordered device array of zeros."""
    array = empty(shape, dtype, device)
    found = describe(array)
    found.device._clear(found)
    return array


def empty_like(x: Any, dtype: Any = None) -> Any:
    """A new C-ordered array with the shape, type, queue and kind of memory of `x`."""
    array = empty(x.shape, x.dtype if dtype is None else dtype, device_of(x))
    return array.get_array() if is_usm_ndarray(x) else array


def device_of(x: Any) -> Device:
    """The device that holds `x`, with its queue. For NumPy arrays, the default device."""
    if isinstance(x, (np.ndarray, np.generic)):
        return devices.default_device()
    if hasattr(x, "_primal"):  # a traced array
        return device_of(x._primal)
    return place_of(x) or describe(x).device


def upload(host: np.ndarray, device: Device) -> Any:
    if isinstance(host, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask on a device; use its .filled()")
    host = np.asarray(host, dtype=checked_dtype(host.dtype), order="C")
    array = device._empty(host.shape, host.dtype)
    device._write(describe(array), host)
    return array


def asarray(x: Any, dtype: Any = None, device: Any = None) -> Any:
    """`x` as a dpnp or CuPy array. A device array that already fits is not copied."""
    if hasattr(x, "_primal") and (device is None or devices.device(device) == device_of(x)):
        return x if dtype is None else x.astype(dtype)
    if not is_device_array(x):
        dtype = None if dtype is None else checked_dtype(dtype)
        return upload(np.asanyarray(x, dtype=dtype), devices.device(device))
    home = device_of(x)
    place = home if device is None else devices.device(device)
    if place._context is not home._context:
        return asarray(asnumpy(x), dtype, place)
    array = native(x)
    if place is not home and place.queue != home.queue:
        home._await_library()
        array = native(array.get_array().to_device(place.queue))
    if dtype is not None and checked_dtype(dtype) != array.dtype:
        return place._call_library("asarray", array, checked_dtype(dtype))
    return array


def native(x: Any) -> Any:
    """A usm_ndarray as a dpnp array, without a copy; any other array as it is."""
    if is_usm_ndarray(x):
        from dpkernels.runtime.sycl import backend as sycl

        return sycl.wrap(x)
    return x


def asnumpy(x: Any, dtype: Any = None) -> np.ndarray:
    """`x` as a NumPy array. `dtype="bfloat16"` reads uint16 bits as ml_dtypes.bfloat16."""
    if is_device_array(x):
        found = describe(x)
        host = np.empty(found.shape, found.dtype)
        if host.size:
            if not found.contiguous:
                found = describe(found.device._call_library("ascontiguousarray", native(x)))
            found.device._read(found, host)
    else:
        host = np.asarray(x)
    if dtype is not None and "bfloat16" in str(dtype):
        import ml_dtypes

        if host.dtype not in (np.uint16, ml_dtypes.bfloat16):
            raise TypeError(f"asnumpy: bfloat16 is read from uint16 bits, got {host.dtype}")
        return host.view(ml_dtypes.bfloat16)
    return host if dtype is None else host.astype(dtype, copy=False)


def view(
    x: Any, shape: Shape, strides: Shape | None = None, offset: int = 0, dtype: Any = None
) -> Any:
    """The memory of `x` with another geometry, which the caller knows to lie inside it."""
    found = describe(x)
    dtype = found.dtype if dtype is None else np.dtype(dtype)
    if 0 in shape:
        return found.device._empty(shape, dtype)
    strides = c_strides(shape) if strides is None else strides
    return found.device._view(found, shape, strides, offset, dtype)


def byte_range(x: Any) -> tuple[int, int]:
    """The addresses that a NumPy or device array spans."""
    if not isinstance(x, np.ndarray):
        return describe(x).byte_range()
    ends = [(size - 1) * stride for size, stride in zip(x.shape, x.strides)]
    low = x.ctypes.data + sum(end for end in ends if end < 0)
    return low, low + (sum(map(abs, ends)) + x.itemsize if x.size else 0)
