"""`launch`: validate, choose a work-group shape, and submit."""

import functools
import linecache
import math
import operator
from typing import Any

import numpy as np

from dpkernels import compiler, settings
from dpkernels.errors import OutOfBoundsError, unbatched_write
from dpkernels.kernels.capture import Capture
from dpkernels.kernels.kernel import Kernel, Loaded, adopt
from dpkernels.runtime import arrays, devices, modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array, Axes, Shape, Traced
from dpkernels.runtime.programs.numbers import Number, ValueNeededError, derive, example
from dpkernels.runtime.programs.steps import Kind, Step, perform

MAX_ITEMS = 2**31 - 1024
_GPU_GROUP = 256
_CPU_GROUP = 4096
_CPU_GROUPS_PER_CORE = 16
_CPU_LANES = 16


class Integers(tuple):
    """A tuple argument that is known to hold Python integers, so a launch need not look."""

    __slots__ = ()


def _sizes(name: str, what: str, given: Any) -> Shape:
    if type(given) is int and given >= 0:
        return (given,)
    try:
        sizes = tuple(map(operator.index, given if hasattr(given, "__len__") else (given,)))
    except ValueNeededError:
        raise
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
    name: str, loaded: Loaded, device: Device, extent: Shape, local_size: Axes | None
) -> tuple[Shape, Shape]:
    if local_size is None:
        if loaded.cooperative:
            raise ValueError(
                f"{name} uses barriers, local memory or group operations, so it needs local_size="
            )
        cores = device.limits.compute_units if device.kind == "cpu" else None
        return _automatic_groups(extent, loaded.launcher.largest_group, cores)
    size = _sizes(name, "local_size", local_size)
    if len(size) != len(extent) or 0 in size or any(map(operator.mod, extent, size)):
        raise ValueError(f"{name}: local_size {size} must divide the range {extent} on every axis")
    if math.prod(size) > loaded.launcher.largest_group:
        raise ValueError(
            f"{name}: local_size {size} is too large; {device.filter_string} runs this kernel in "
            f"groups of at most {loaded.launcher.largest_group}"
        )
    return tuple(map(operator.floordiv, extent, size)), size


def _int64(value: int) -> int:
    if not -(2**63) <= value < 2**63:
        raise OverflowError(f"{value} does not fit in int64")
    return int(value)


_REAL, _IMAGINARY = operator.attrgetter("real"), operator.attrgetter("imag")


def _scalar(value: Any, values: list[Any]) -> type | tuple:
    """Append a by-value argument's numbers, and return its part of the signature."""
    kind = type(example(value))
    if kind is Integers:
        values += value
        return ("tuple",) + (int,) * len(value)
    if kind is float or kind is bool:
        values.append(value)
        return kind
    if issubclass(kind, int):
        values.append(derive(_int64, value))
        return int
    if kind is tuple and value:
        return ("tuple", *[_scalar(member, values) for member in value])
    if issubclass(kind, (complex, np.complexfloating)):
        values += [derive(_REAL, value), derive(_IMAGINARY, value)]
        return kind
    if issubclass(kind, (np.bool_, np.integer, np.floating)):
        values.append(derive(bool, value) if kind is np.bool_ else value)
        return np.float32 if kind is np.float16 else kind
    if value is None:
        return ("none",)
    if kind.__name__ == "LocalAccessor":  # numba-dpex's
        return ("local", np.dtype(value._dtype).name, tuple(value._shape))
    cure = "; copy it over with dk.asarray" if isinstance(value, np.ndarray) else ""
    if isinstance(value, Traced):
        cure = "; under grad, jvp or vmap, launch it from a dk.custom_op"
    raise TypeError(
        f"expected a device array, a number or a tuple of numbers, got {kind.__name__}{cure}"
    )


def _described(signature: tuple, device: Device) -> list:
    """The signature as the compiler's data. Python floats are single unless an argument is not."""

    def names(real: str, part: Any) -> list:
        if isinstance(part, type):
            python = {
                int: "int64",
                float: real,
                complex: "complex64" if real == "float32" else "complex128",
            }
            return ["scalar", python.get(part) or device.narrowed(part).name]
        if part[0] == "tuple":
            return ["tuple", *(names(real, member) for member in part[1:])]
        return ["array", str(part[1]), *part[2:]] if part[0] == "array" else list(part)

    single = [names("float32", part) for part in signature]
    wide = "float64" in str(single) or "complex128" in str(single)
    return [names("float64", part) for part in signature] if wide else single


def launch(kernel: Kernel, shape: Axes, *arguments: object, local_size: Axes | None = None) -> None:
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
        if (reader := arrays.readers[type(argument)]) is None:
            try:
                signature.append(_scalar(argument, values))
            except (TypeError, OverflowError) as error:
                raise type(error)(f"{name}: argument {parameter}: {error}") from None
            continue
        array = reader.describe(argument)
        sizes = array.shape or (1,)
        values += sizes if array.contiguous else sizes + array.strides
        dtype = "bfloat16" if array.bfloat16 else array.dtype
        signature.append(("array", dtype, len(sizes), array.contiguous))
        placed.append((parameter, array.device))
        found.append(array)
    device = devices.common_device(name, placed)
    if device is None:
        raise TypeError(f"{name}: a launch needs a device array, which says where it runs")
    mode = modes.current()
    checked = mode.checked or settings.debug()
    # An empty range still loads the kernel, so that a bundle made with an empty batch is complete.
    loaded = kernel._variant(device, len(extent), tuple(signature), checked, _described)
    if mode.mapped and loaded.written:
        raise unbatched_write(name)
    for position in loaded.written:
        if not found[position].writable:
            raise ValueError(f"{name} writes to {placed[position][0]}, which is read-only")
    if 0 in extent:
        return
    groups, size = _groups(name, loaded, device, extent, local_size)
    values[:0] = extent + size + groups if len(extent) > 1 else extent
    holes: Shape = ()
    numbers: list[Number] = []
    if mode.recording and loaded.capture.can_change:
        mode.recording.guards[loaded.capture.is_current] = ()
    if Number in map(type, values):
        holes = tuple([n for n, value in enumerate(values) if type(value) is Number])
        numbers = [values[n] for n in holes]
        values = [0 if type(value) is Number else value for value in values]
    run, written = loaded.launcher.bind(device, values, holes, groups, size), loaded.written
    key = (loaded.launcher, repr(values), holes, groups, size) if mode.recording else None
    if checked:
        faults = arrays.zeros(compiler.FAULT_RECORD_LENGTH, np.int64, device)
        written, key = [*written, len(found)], None
        found.append(arrays.describe(faults))
    perform(
        Step(name, device, run, found, written, numbers, key=key, listing=loaded.capture.listing)
    )
    if checked:
        report = functools.partial(_report_faults, name, loaded.capture)
        perform(Step(name, device, report, found[-1:], (), kind=Kind.OPAQUE))


def _report_faults(name: str, capture: Capture, faults: Array) -> None:
    _, site, index, length, tripped = arrays.asnumpy(faults)[:5].tolist()
    if not tripped:
        return
    problem = f"{name}: index {index} is out of bounds for an axis of size {length}"
    if site == -2:
        problem = f"{name}: a work-item stopped early, as on an index outside a tuple"
    number, offset = divmod(max(site, 0), compiler.SITES_PER_FUNCTION)
    filename, first_line = capture.places[number]
    line = first_line + offset
    source = linecache.getline(filename, line).strip()
    raise OutOfBoundsError(f'{problem}\n  File "{filename}", line {line}\n    {source}')
