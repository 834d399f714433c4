"""A launch's arguments as a signature, which chooses the binary, and the numbers that it takes."""

import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dpkernels.compiler.request import Argument
from dpkernels.errors import UntraceableError
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device
from dpkernels.runtime.programs.numbers import derive, example
from dpkernels.runtime.strided import Strided
from dpkernels.runtime.traced import Traced


class Integers(tuple):
    """A tuple argument that is known to hold Python integers, so a launch need not look."""

    __slots__ = ()


def _int64(value: int) -> int:
    if not -(2**63) <= value < 2**63:
        raise OverflowError(f"{value} does not fit in int64")
    return int(value)


_REAL, _IMAGINARY = operator.attrgetter("real"), operator.attrgetter("imag")


def local_memory(value: object) -> tuple[str, tuple[int, ...]] | None:
    """The type and the shape of a `LocalAccessor`: ours, or numba-dpex's."""
    if type(value).__name__ != "LocalAccessor":
        return None
    fields = {name.lstrip("_"): field for name, field in vars(value).items()}
    return np.dtype(fields["dtype"]).name, tuple(fields["shape"])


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
    if local := local_memory(value):
        return ("local", *local)
    cure = "; copy it over with dk.asarray" if isinstance(value, np.ndarray) else ""
    if isinstance(value, list):
        cure = "; make it a tuple, or an array with dk.asarray"
    elif isinstance(value, (str, type, np.dtype)) or callable(value):
        cure = "; to make it a compile-time constant, annotate the parameter with dl.constexpr"
    if isinstance(value, Traced):
        cure = "; under grad, jvp or vmap, launch it from a dk.custom_op"
    raise (UntraceableError if isinstance(value, Traced) else TypeError)(
        f"expected a device array, a number or a tuple of numbers, got {kind.__name__}{cure}"
    )


def described(signature: tuple, device: Device, floats: str) -> tuple[list[Argument], str]:
    """The signature as the compiler's data, and what Python's floats are in such a launch: as the
    kernel asks, unless an argument is float64 or the device has no such type."""

    def names(part: type | tuple) -> Argument:
        if isinstance(part, type):
            wide = floats in ("float64", "numba")
            python = {
                int: "int64",
                float: "float64" if wide else "float" if floats == "python" else "float32",
                complex: "complex128" if wide else "complex64",
            }
            return Argument("scalar", python.get(part) or device.narrowed(part).name)
        match part:
            case ("tuple", *members):
                return Argument("tuple", members=list(map(names, members)))
            case ("array", dtype, rank, contiguous):
                return Argument("array", str(dtype), rank, contiguous)
            case ("local", dtype, shape):
                return Argument("local", dtype, len(shape), shape=shape)
        return Argument("none")

    if floats == "python" and not device.limits.float64:
        floats = "float32"
    if floats != "numba" and re.search("float64|complex128", str(list(map(names, signature)))):
        floats = "float64"
    return list(map(names, signature)), floats


class Arguments(NamedTuple):
    device: Device
    signature: tuple
    values: list[Any]
    arrays: dict[str, Strided]


def read(kernel_name: str, names: Iterable[str], given: Mapping[str, object]) -> Arguments:
    signature, found = [], {}
    values: list[Any] = []
    for name in names:
        if (reader := arrays.readers[type(argument := given[name])]) is None:
            try:
                signature.append(_scalar(argument, values))
            except (TypeError, OverflowError) as error:
                raise type(error)(f"{kernel_name}: argument {name}: {error}") from None
            continue
        array = found[name] = reader.describe(argument)
        sizes = array.shape or (1,)
        values += sizes if array.contiguous else sizes + array.strides
        dtype = "bfloat16" if array.bfloat16 else array.dtype
        signature.append(("array", dtype, len(sizes), array.contiguous))
    device = devices.common_device(kernel_name, [(name, x.device) for name, x in found.items()])
    if device is None:
        raise TypeError(f"{kernel_name}: a launch needs a device array, which says where it runs")
    return Arguments(device, tuple(signature), values, found)
