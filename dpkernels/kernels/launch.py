"""`launch`: validate, choose a work-group shape, and submit."""

import functools
import linecache
import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from dpkernels import compiler, settings
from dpkernels.errors import OutOfBoundsError
from dpkernels.kernels.kernel import Kernel, Loaded, adopt
from dpkernels.runtime import arrays, devices, writes
from dpkernels.runtime.interface import Device, Shape, Strided

MAX_ITEMS = 2**31 - 1024
_GPU_GROUP = 256
_CPU_GROUP = 4096
_CPU_GROUPS_PER_CORE = 16
_CPU_LANES = 16

_checking: ContextVar[bool] = ContextVar("checking", default=False)


@contextmanager
def bounds_checked() -> Iterator[None]:
    token = _checking.set(True)
    try:
        yield
    finally:
        _checking.reset(token)


class Integers(tuple):
    """A tuple argument that is known to hold Python integers, so a launch need not look."""

    __slots__ = ()


def _sizes(name: str, what: str, given: Any) -> Shape:
    if type(given) is int and given >= 0:
        return (given,)
    try:
        sizes = tuple(map(operator.index, given if hasattr(given, "__len__") else (given,)))
    except TypeError:
        raise TypeError(
            f"{name}: {what} must be an integer or a tuple of them, got {given!r}"
        ) from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(f"{name}: {what} must have 1 to 3 sizes, none negative, got {sizes}")
    return sizes


@functools.lru_cache(maxsize=4096)
def _automatic_groups(extent: Shape, largest: int, cores: int | None) -> tuple[Shape, Shape]:
    """The number and size of groups, which cover the range with some padding.

    A CPU (`cores`) gets several groups a core, and whole vectors along the fastest axis.
    """
    room = min(_GPU_GROUP, largest)
    if cores is not None:
        share = math.prod(extent) // (cores * _CPU_GROUPS_PER_CORE)
        room = min(max(share, 1), _CPU_GROUP, largest)
        room -= room % _CPU_LANES if room > _CPU_LANES else 0
    size: list[int] = []
    for length in reversed(extent):
        size.insert(0, min(length if cores else 1 << (length - 1).bit_length(), room))
        room //= size[0]
    return tuple(-(-length // members) for length, members in zip(extent, size)), tuple(size)


def _groups(
    name: str, loaded: Loaded, device: Device, extent: Shape, local_size: Any
) -> tuple[Shape, Shape]:
    if local_size is None:
        if loaded.cooperative:
            raise ValueError(
                f"{name} uses barriers, local memory or group operations, so it needs local_size="
            )
        cores = device._limits.compute_units if device._kind == "cpu" else None
        return _automatic_groups(extent, loaded.largest_group, cores)
    size = _sizes(name, "local_size", local_size)
    if len(size) != len(extent) or 0 in size or any(map(operator.mod, extent, size)):
        raise ValueError(f"{name}: local_size {size} must divide the range {extent} on every axis")
    if math.prod(size) > loaded.largest_group:
        raise ValueError(
            f"{name}: local_size {size} is too large; {device.filter_string} runs this kernel in "
            f"groups of at most {loaded.largest_group}"
        )
    return tuple(map(operator.floordiv, extent, size)), size


def _scalar(value: Any, values: list[Any]) -> Any:
    """Append a by-value argument's numbers, and return its part of the signature."""
    kind = type(value)
    if kind is Integers:
        values += value
        return ("tuple",) + (int,) * len(value)
    if kind is int and not -(2**63) <= value < 2**63:
        raise OverflowError(f"{value} does not fit in int64")
    if kind in (int, float, bool):
        values.append(value)
        return kind
    if kind is tuple and value:
        return ("tuple", *[_scalar(member, values) for member in value])
    if isinstance(value, (complex, np.complexfloating)):
        values += [float(value.real), float(value.imag)]
        return kind
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        values.append(value.item())
        return np.float32 if kind is np.float16 else kind
    if isinstance(value, int):
        return _scalar(int(value), values)
    if value is None:
        return ("none",)
    if kind.__name__ == "LocalAccessor":  # numba-dpex's
        return ("local", np.dtype(value._dtype).name, tuple(value._shape))
    cure = "; copy it over with dk.asarray" if isinstance(value, np.ndarray) else ""
    raise TypeError(
        f"expected a device array, a number or a tuple of numbers, got {kind.__name__}{cure}"
    )


def _described(signature: tuple) -> list:
    """The signature as the compiler's data. Python floats are single unless an argument is not."""

    def names(real: str, part: Any) -> list:
        if isinstance(part, type):
            python = {
                int: "int64",
                float: real,
                complex: "complex64" if real == "float32" else "complex128",
            }
            return ["scalar", python.get(part) or np.dtype(part).name]
        if part[0] == "tuple":
            return ["tuple", *(names(real, member) for member in part[1:])]
        return ["array", str(part[1]), *part[2:]] if part[0] == "array" else list(part)

    single = [names("float32", part) for part in signature]
    wide = "float64" in str(single) or "complex128" in str(single)
    return [names("float64", part) for part in signature] if wide else single


def launch(kernel: Any, shape: Any, *arguments: Any, local_size: Any = None) -> None:
    """Run `kernel` once for each point of a range with 1 to 3 axes, the last varying fastest.

    It runs where its arrays live. On SYCL it has finished on return; on CUDA it is queued on
    CuPy's current stream.
    """
    if type(kernel) is not Kernel:
        kernel = adopt(kernel)
    name, parameters = kernel.__name__, kernel._parameters
    if len(arguments) != len(parameters):
        raise TypeError(f"{name} takes ({', '.join(parameters)}), got {len(arguments)} arguments")
    extent = _sizes(name, "the range", shape)
    if math.prod(extent) > MAX_ITEMS:
        raise ValueError(
            f"{name}: the range {extent} has more than {MAX_ITEMS:,} work-items; "
            "let each handle several elements"
        )
    signature, placed, found = [], [], []
    values: list[Any] = []
    for parameter, argument in zip(parameters, arguments):
        kind = type(argument)
        describe = None if kind is int or kind is Strided else arrays.describer(kind)
        if describe is None and kind is not Strided:
            try:
                signature.append(_scalar(argument, values))
            except (TypeError, OverflowError) as error:
                raise type(error)(f"{name}: argument {parameter}: {error}") from None
            continue
        array = describe(argument) if describe else argument
        sizes = array.shape or (1,)
        values += sizes if array.contiguous else sizes + array.strides
        dtype = "bfloat16" if array.bfloat16 else array.dtype
        signature.append(("array", dtype, len(sizes), array.contiguous))
        placed.append((parameter, array.device))
        found.append(array)
    device = devices.common_device(name, placed)
    if device is None:
        raise TypeError(f"{name}: a launch needs a device array, which says where it runs")
    checked = _checking.get() or settings.debug()
    # An empty range still loads the kernel, so that a bundle made with an empty batch is complete.
    loaded = kernel._variant(device, len(extent), tuple(signature), checked, _described)
    for position in loaded.written:
        if not found[position].writable:
            raise ValueError(f"{name} writes to {placed[position][0]}, which is read-only")
    if 0 in extent:
        return
    groups, size = _groups(name, loaded, device, extent, local_size)
    if writes.watchers:
        for position in loaded.written:
            writes.note(found[position])
    values[:0] = extent + size + groups if len(extent) > 1 else extent
    pointers = [array.pointer for array in found]
    if not checked:
        loaded.submit(device, values, pointers, groups, size)
        return
    faults = arrays.zeros(compiler.FAULT_RECORD_LENGTH, np.int64, device)
    loaded.submit(device, values, [*pointers, arrays.describe(faults).pointer], groups, size)
    _, site, index, length, tripped = arrays.asnumpy(faults)[:5].tolist()
    if tripped:
        raise _out_of_bounds(kernel, site, index, length)


def _out_of_bounds(kernel: Kernel, site: int, index: int, length: int) -> OutOfBoundsError:
    problem = f"{kernel.__name__}: index {index} is out of bounds for an axis of size {length}"
    if site == -2:
        problem = f"{kernel.__name__}: a work-item stopped early, as on an index outside a tuple"
    number, offset = divmod(max(site, 0), compiler.SITES_PER_FUNCTION)
    assert kernel._capture is not None
    filename, first_line = kernel._capture.places[number]
    line = first_line + offset
    source = linecache.getline(filename, line).strip()
    return OutOfBoundsError(f'{problem}\n  File "{filename}", line {line}\n    {source}')
