"""The array API's questions about types and devices."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.functions.creation import DEFAULT_TYPES
from dpkernels.language import promotion
from dpkernels.language.expression import NUMBERS
from dpkernels.runtime import devices
from dpkernels.runtime.backend import Device
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import example

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}
_STANDARD = "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8 c8 c16"
_MOST_AXES = 32

Typed = Array | DTypeLike
Kinds = DTypeLike | tuple[DTypeLike, ...]


class FloatInfo(NamedTuple):
    """NumPy's `finfo`, in Python's numbers."""

    eps: float
    epsneg: float
    max: float
    min: float
    resolution: float
    smallest_normal: float
    smallest_subnormal: float
    tiny: float
    bits: int
    dtype: np.dtype
    iexp: int
    machep: int
    maxexp: int
    minexp: int
    negep: int
    nexp: int
    nmant: int
    precision: int


_FLOAT_FIELDS = FloatInfo._fields.index("bits")


def _type_in(x: Typed) -> np.dtype:
    return np.dtype(x if isinstance(x, type) else getattr(x, "dtype", x))  # type: ignore[arg-type]


def can_cast(from_: Typed, to: DTypeLike, /) -> bool:
    """Whether one type promotes to the other."""
    return np.can_cast(_type_in(from_), np.dtype(to))


def finfo(type: Typed, /) -> FloatInfo:
    """The range and precision of a float type, or of an array's."""
    found = np.finfo(_type_in(type))
    sizes = (float(getattr(found, name)) for name in FloatInfo._fields[:_FLOAT_FIELDS])
    return FloatInfo._make(
        [*sizes, *(getattr(found, x) for x in FloatInfo._fields[_FLOAT_FIELDS:])]
    )


def iinfo(type: Typed, /) -> np.iinfo:
    """The range of an integer type, or of an array's."""
    return np.iinfo(_type_in(type))


def isdtype(dtype: DTypeLike, kind: Kinds) -> bool:
    """Whether a type is of a kind, such as "integral" or "real floating", or of any of several."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)  # type: ignore[arg-type]
    if not isinstance(kind, str):
        return np.dtype(dtype) == np.dtype(kind)
    if kind not in _KINDS:
        raise ValueError(f"isdtype: kind must be a type or one of {list(_KINDS)}, got {kind!r}")
    return np.dtype(dtype).kind in _KINDS[kind]


def result_type(*arrays_and_dtypes: Typed | complex) -> np.dtype:
    """NumPy 2's promotion, in which Python's numbers take the others' precision."""
    if not arrays_and_dtypes:
        raise ValueError("result_type: expected at least one array or type")
    given = map(example, arrays_and_dtypes)
    return promotion.promote(
        [promotion.type_of(x) if isinstance(x, NUMBERS) else _type_in(x) for x in given]
    )


class Info:
    """What `__array_namespace_info__` returns."""

    def capabilities(self) -> dict[str, int]:
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": _MOST_AXES,
        }

    def default_device(self) -> Device:
        return devices.default_device()

    def devices(self) -> tuple[Device, ...]:
        return tuple(devices.devices())

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, np.dtype]:
        devices.device(device)
        kinds = {"real floating": "f", "complex floating": "c", "integral": "i", "indexing": "i"}
        return {name: np.dtype(DEFAULT_TYPES[kind]) for name, kind in kinds.items()}

    def dtypes(self, *, device: DeviceLike = None, kind: Kinds = None) -> dict[str, np.dtype]:
        held = map(devices.device(device).narrowed, _STANDARD.split())
        return {each.name: each for each in held if kind is None or isdtype(each, kind)}
