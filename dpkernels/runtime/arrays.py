"""Making, moving and viewing dpnp, usm_ndarray and CuPy arrays alike."""

import ctypes
import dataclasses
import functools
import importlib
import operator
import sys
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dpkernels.plumbing.trees import leaves
from dpkernels.runtime import devices, modes, profiling, writes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array, Axes, Shape, c_strides, in_c_order
from dpkernels.runtime.programs.numbers import Number, example
from dpkernels.runtime.programs.recording import current_recording, perform, staged
from dpkernels.runtime.programs.steps import Step, StepKind
from dpkernels.runtime.programs.virtual import Virtual, buffer_of, real_view, refuse_reading
from dpkernels.runtime.readers import describe, readers
from dpkernels.runtime.strided import Strided
from dpkernels.runtime.traced import Traced

T = TypeVar("T")
_SPARSE_BYTES = 1 << 16  # of gaps, that are sooner read along with a view than left out
_DLPACK_LIBRARIES = {2: "cupy", 13: "cupy", 14: "dpnp"}  # by DLDeviceType
_DTYPES = frozenset(
    map(
        np.dtype,
        ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"],
    )
)


def place_of(x: object) -> Device | None:
    """The device of a device array; None for anything else."""
    reader = readers[type(x)]
    return reader.locate(x) if reader else None


def is_device_array(x: object) -> bool:
    return readers[type(x)] is not None


def is_array(x: object) -> bool:
    return isinstance(x, np.ndarray) or is_device_array(x)


def is_usm_ndarray(x: object) -> bool:
    return type(x).__name__ == "usm_ndarray"


def checked_dtype(dtype: DTypeLike) -> np.dtype:
    if isinstance(dtype, np.dtype) and dtype in _DTYPES:
        return dtype
    if isinstance(dtype, str) and len(dtype.strip()) > 3:  # in short codes, the case has a meaning
        dtype = dtype.strip().lower()
    if "bfloat16" in str(dtype):
        raise TypeError("device arrays cannot hold bfloat16; convert to float32 or float16 first")
    native = np.dtype(np.int64 if dtype is int else dtype).newbyteorder("=")
    if native not in _DTYPES:
        raise TypeError(f"device arrays hold booleans and numbers up to 64 bits, got {native}")
    return native


def checked_shape(shape: Any) -> Shape:
    sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    if any(size < 0 for size in sizes):
        raise ValueError(f"a shape cannot have negative sizes, got {sizes}")
    return sizes


@staged
def allocate(shape: Shape, dtype: np.dtype, device: Device) -> Array:
    """`empty` for arguments that are known to be valid."""
    if dtype.char in "dD" and not device.limits.float64:
        raise TypeError(f"{device.filter_string} has no {dtype}; use single precision")
    recording, poison = current_recording(), modes.current().poison
    array = (
        recording.allocate(shape, dtype, device) if recording else device.allocator(shape, dtype)()
    )
    if poison is not None:
        fill(describe(array), poison & 1 if dtype.kind == "b" else poison)
    if (follower := writes.follower.get()) is not None:
        follower.note_allocation(array)
    return array


def fill(array: Strided, byte: int = 0) -> None:
    """Set every byte of a C-ordered array."""
    if count := array.nbytes:
        run = functools.partial(array.device.fill, byte, count)
        perform(Step("fill", array.device, run, [array], [0], key=("fill", byte)))


def copy_bytes(destination: Strided, source: Strided) -> None:
    """Between C-ordered arrays of one size, in one context."""
    if count := destination.nbytes:
        run = functools.partial(destination.device.copy, count)
        perform(Step("copy", destination.device, run, [destination, source], [0], key="copy"))


def empty(shape: Axes, dtype: DTypeLike = "float32", device: DeviceLike = None) -> Array:
    """A new C-ordered device array with arbitrary contents."""
    dtype = checked_dtype(np.float32 if dtype is None else dtype)
    return allocate(checked_shape(shape), dtype, devices.device(device))


def zeros(shape: Axes, dtype: DTypeLike = "float32", device: DeviceLike = None) -> Array:
    """A new C-ordered device array of zeros."""
    dtype = checked_dtype(np.float32 if dtype is None else dtype)
    return _zeroed(checked_shape(shape), dtype, devices.device(device))


@staged
def _zeroed(shape: Shape, dtype: np.dtype, device: Device) -> Array:
    fill(describe(array := allocate(shape, dtype, device)))
    return array


def blank_beside(x: Array, shape: Shape, dtype: np.dtype) -> Array:
    wraps = isinstance(x, Traced) and not is_device_array(x)
    return x.blank(shape, dtype) if wraps else allocate(shape, dtype, device_of(x))  # type: ignore[attr-defined]


def empty_like(x: Array, dtype: DTypeLike = None, *, device: DeviceLike = None) -> Array:
    """A new C-ordered array with the shape, type, queue and kind of memory of `x`."""
    place = device_of(x) if device is None else devices.device(device)
    dtype = checked_dtype(place.narrowed(x.dtype) if dtype is None else dtype)
    elsewhere = place is not device_of(x)
    array = allocate(x.shape, dtype, place) if elsewhere else blank_beside(x, x.shape, dtype)
    return bare(array) if is_usm_ndarray(x) else array


def device_of(x: Array) -> Device:
    """The device that holds `x`, with its queue. For NumPy arrays, the default device."""
    if isinstance(x, (np.ndarray, np.generic)):
        return devices.default_device()
    return x.home if isinstance(x, Traced) else place_of(x) or describe(x).device


def write(array: Strided, host: np.ndarray) -> None:
    """Overwrite real, C-ordered memory."""
    if host.size:
        profiling.timed("write", array.device, array.device.write)(array.pointer, host)


def constant(host: np.ndarray, device: Device) -> Array:
    """A real array, even while recording, which later calls may read on any stream."""
    with modes.changed(recording=None, poison=None), device.aside():
        return upload(host, device)


def unmasked(x: T) -> T:
    masked = sys.modules.get("numpy.ma")
    members = leaves(x) if masked and type(x) in (list, tuple) else [x]
    if masked and any(issubclass(kind, masked.MaskedArray) for kind in set(map(type, members))):
        raise TypeError("a masked array would lose its mask; use its .filled()")
    return x


@staged
def upload(host: np.ndarray, device: Device) -> Array:
    host = np.asarray(unmasked(host), dtype=checked_dtype(host.dtype), order="C")
    array = allocate(host.shape, host.dtype, device)
    if recording := current_recording():
        recording.upload(describe(array), describe(constant(host, device)))
    else:
        write(describe(array), host)
    return array


def _write_number(array: Array, number: complex) -> None:
    found = describe(array)
    found.device.write(found.pointer, np.asarray(number, array.dtype))


@staged
def _holding(number: Number, dtype: np.dtype, device: Device) -> Array:
    if type(number) is not Number:  # a graph that is replayed with its value
        return upload(np.asarray(number, dtype), device)
    array = allocate((), checked_dtype(dtype), device)
    perform(
        Step("write", device, _write_number, [describe(array)], [0], [number], StepKind.LIBRARY)
    )
    return array


def on_host(x: Array | ArrayLike) -> np.ndarray:
    """Python's integers are int64, also on Windows, where NumPy 1 makes them int32."""
    host = np.asanyarray(unmasked(x))
    narrow = host.dtype == np.int32 and (type(x) is range or int in map(type, leaves(x)))
    return host.astype(np.int64) if narrow else host


def asarray(x: Array | ArrayLike, dtype: DTypeLike = None, device: DeviceLike = None) -> Array:
    """`x` as a dpnp or CuPy array. A device array that already fits is not copied.

    With no `dtype`, a device that lacks float64 takes such values as float32.
    """
    dtype = None if dtype is None else checked_dtype(dtype)
    if isinstance(x, Traced) and (device is None or devices.device(device) == x.home):
        return x if dtype is None or dtype == x.dtype else x.astype(dtype)
    if not is_device_array(x):
        place = devices.device(device)
        host = on_host(example(x)) if dtype is None else np.asarray(unmasked(example(x)), dtype)
        if dtype is None:
            host = host.astype(place.narrowed(checked_dtype(host.dtype)), copy=False)
        return _holding(x, host.dtype, place) if type(x) is Number else upload(host, place)
    array = native(x)
    home = device_of(array)
    place = home if device is None else devices.device(device)
    if place.context is not home.context:
        return asarray(asnumpy(x), dtype, place)
    if place is not home and place.queue != home.queue:
        home.synchronize()
        array = native(bare(array).to_device(place.queue))
    if dtype is None or dtype == array.dtype:
        return array
    if current_recording() or isinstance(writes.current(array), Traced):
        return Virtual.astype(array, dtype)  # type: ignore[attr-defined]
    return profiling.timed("asarray", place, place.call_library)("asarray", array, dtype)


def _call_into(name: str, out: Array, *given: Array) -> None:
    device = device_of(out)
    found = device.call_library("ascontiguousarray", device.call_library(name, *given), out.dtype)
    device.copy(describe(out).nbytes, device.pointer_of(out), device.pointer_of(found))


def by_library(name: str, shape: Shape, dtype: np.dtype, *given: Array) -> Array:
    """The result of dpnp's or CuPy's function, as a step that a program can hold."""
    out = allocate(shape, dtype, device := device_of(given[0]))
    run, listed = functools.partial(_call_into, name), list(map(describe, (out, *given)))
    perform(Step(name, device, run, listed, [0], kind=StepKind.LIBRARY))
    return out


def imported(x: Any) -> Array:
    """Any library's array, as NumPy's, CuPy's or dpnp's over the same memory."""
    if not hasattr(x, "__dlpack_device__"):
        raise TypeError(f"from_dlpack: a {type(x).__name__} does not support DLPack")
    library = _DLPACK_LIBRARIES.get(int(x.__dlpack_device__()[0]), "numpy")
    return importlib.import_module(library).from_dlpack(x)


def bare(x: Any) -> Any:
    """The usm_ndarray inside a dpnp array."""
    return x if type(x) is Virtual else x._array_obj


def native(x: Any) -> Array:
    """A usm_ndarray as a dpnp array, without a copy; any other array as it is."""
    if is_usm_ndarray(x):
        from dpkernels.runtime.sycl import backend as sycl

        return sycl.wrap(x)
    return x


def _download(array: Strided) -> np.ndarray:
    device, itemsize, (low, high) = array.device, array.dtype.itemsize, array.reach()
    if not array.contiguous and array.nbytes:
        steps, length = [stride * itemsize for stride in array.strides], (high - low) * itemsize
        if length <= 2 * array.nbytes + _SPARSE_BYTES:
            span = _download(array.flat(low, high))
            return np.ndarray(array.shape, array.dtype, span, -low * itemsize, steps).copy()
        if device.kind == "cpu":  # whose memory is the host's
            _download(array.flat(0, 1))  # which waits for whoever writes it
            memory = memoryview((ctypes.c_char * length).from_address(array.byte_range()[0]))
            return np.ndarray(array.shape, array.dtype, memory, -low * itemsize, steps).copy()
        gather = profiling.timed("ascontiguousarray", device, device.call_library)
        array = describe(gather("ascontiguousarray", real_view(array)))
    host = np.empty(array.shape, array.dtype)
    if host.size:
        profiling.timed("read", device, device.read)(array.pointer, host)
    return host


def description(x: Array | Strided | ArrayLike) -> np.ndarray:
    """The values of a small array that decides which steps are taken. A program holds for those
    values, and looks at them again before each run."""
    recording = current_recording()
    if recording is None or not is_device_array(x):
        return asnumpy(x)
    array = recording.own(describe(x))
    if (values := recording.uploads.get(array.owner)) and not recording.has_written(array):
        offset = array.pointer - array.owner.whole.pointer
        return _download(
            dataclasses.replace(array, pointer=values.pointer + offset, owner=values.owner)
        )
    if not array.owner.role.is_outside or array.owner.example or recording.has_written(array):
        refuse_reading(array)
    outer = array.on(array.owner.whole.owner)
    if recording.root is not recording:
        recording.described.append(array)
        with modes.changed(recording=recording.parent):
            return description(outer)
    host = _download(outer)
    kept = host.tobytes()
    recording.guards[lambda now: asnumpy(now).tobytes() == kept] = (array,)
    return host


def asnumpy(x: Array | Strided | ArrayLike, dtype: DTypeLike = None) -> np.ndarray:
    """`x` as a NumPy array. `dtype="bfloat16"` reads uint16 bits as ml_dtypes.bfloat16."""
    if not is_device_array(x):
        host = np.asarray(unmasked(x))
    elif type(x) is Virtual or current_recording():
        refuse_reading(describe(x))
    else:
        writes.expect_plain("asnumpy", array := describe(x))
        host = _download(array)
    if dtype is not None and "bfloat16" in str(dtype):
        import ml_dtypes

        if host.dtype not in (np.uint16, ml_dtypes.bfloat16):
            raise TypeError(f"asnumpy: bfloat16 is read from uint16 bits, got {host.dtype}")
        return host.view(ml_dtypes.bfloat16)
    return host if dtype is None else host.astype(dtype, copy=False)


def view(
    x: Array | Strided,
    shape: Shape,
    strides: Shape | None = None,
    offset: int = 0,
    dtype: DTypeLike = None,
) -> Array:
    """The memory of `x` with another geometry, which the caller knows to lie inside it."""
    found = describe(x)
    dtype = found.dtype if dtype is None else np.dtype(dtype)
    if 0 in shape:
        return allocate(shape, dtype, found.device)
    strides = c_strides(shape) if strides is None else strides
    start, dense = found.pointer + offset * found.dtype.itemsize, in_c_order(shape, strides)
    part = Strided(start, shape, strides, dtype, dense, found.writable, found.device, found.owner)
    return Virtual(part) if buffer_of(found) else real_view(part)
