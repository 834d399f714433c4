"""NumPy 2's type rules, whichever NumPy is installed. Python's int, float and complex are weak."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dpkernels.language.primitives import PRIMITIVES, Rule
from dpkernels.runtime.programs.numbers import example

ScalarType = np.dtype | type  # a class stands for Python's number, whose type is weak
BOOL = np.dtype(bool)
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


def type_of(value: object) -> Any:
    """A dtype, or for a Python number its class."""
    value = example(value)
    if hasattr(value, "dtype"):
        return value.dtype
    return next(kind for kind in (bool, int, float, complex) if isinstance(value, kind))


def is_weak(kind: ScalarType) -> bool:
    return isinstance(kind, type)


def strong(kind: ScalarType) -> np.dtype:
    return np.dtype(np.int64 if kind is int else kind)


def promote(kinds: Sequence[ScalarType]) -> np.dtype:
    typed = [kind for kind in kinds if not is_weak(kind)]
    weak = [strong(kind) for kind in kinds if is_weak(kind)]
    if not typed or not weak:
        return np.result_type(*typed, *weak)
    result, widest = np.result_type(*typed), np.result_type(*weak)
    if _RANKS[widest.kind] <= _RANKS[result.kind]:
        return result
    return np.result_type(result, np.complex64 if result.kind == "f" else widest)


def signature(name: str, kinds: Sequence[ScalarType]) -> tuple[list[np.dtype], np.dtype]:
    """The types that a primitive's operands are cast to, and the type of its result."""
    primitive = PRIMITIVES[name]
    if primitive.rule is Rule.LOGICAL:
        return [BOOL] * len(kinds), BOOL
    common = promote(kinds[1:] if primitive.rule is Rule.SELECT else kinds)
    if common.kind not in primitive.kinds:
        raise TypeError(f"{name} does not take {common} operands")
    if primitive.rule is Rule.SELECT:
        return [BOOL, common, common], common
    if primitive.rule is Rule.JOIN:
        joined = np.result_type(common, np.complex64)
        return [np.finfo(joined).dtype] * 2, joined
    if primitive.rule in (Rule.INEXACT, Rule.TEST):
        common = np.result_type(common, np.float16)
        if name == "nextafter" and common == np.float16:  # which is only a storage type
            raise TypeError("nextafter does not take float16 operands")
    elif primitive.rule is Rule.PART and common.kind == "c":
        return [common], np.finfo(common).dtype
    elif primitive.rule is Rule.DIVIDE and common.kind in "biu":
        common = np.dtype(np.float64)
    elif (
        primitive.rule is Rule.COMPARE
        and common.kind == "f"
        and all(strong(kind).kind in "iu" for kind in kinds)
    ):
        return list(
            map(strong, kinds)
        ), BOOL  # uint64 beside a signed type: float64 would round them
    return [common] * len(kinds), BOOL if primitive.rule in (Rule.COMPARE, Rule.TEST) else common


def working(dtype: np.dtype) -> np.dtype:
    """float16 is only a storage type."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def clipped(value: int, dtype: np.dtype) -> np.generic:
    return dtype.type(min(max(value, np.iinfo(dtype).min), np.iinfo(dtype).max))


def excess(value: int, dtype: np.dtype) -> np.int8:
    """-1, 0 or 1 for an integer below, within or above a type's range."""
    return np.int8((value > np.iinfo(dtype).max) - (value < np.iinfo(dtype).min))


def converted(value: Any, dtype: np.dtype) -> Any:
    """A number as the scalar that a kernel gets."""
    if dtype.char in "fd" and type(value) is float and -1e38 < value < 1e38:
        return dtype.type(value)
    if dtype.kind in "iu" and type(value) is int and excess(value, dtype):
        raise OverflowError(f"Python integer {value} is out of bounds for {dtype}")
    with np.errstate(over="ignore"):
        return np.float32(np.float16(value)) if dtype == np.float16 else dtype.type(value)
