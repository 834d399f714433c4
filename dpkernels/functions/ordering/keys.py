"""Signed integers that are ordered as an array's values are."""

import functools
from collections.abc import Callable

import numpy as np

from dpkernels import language as dl
from dpkernels.core.tracer import as_constant
from dpkernels.functions.arranging import moveaxis
from dpkernels.functions.elementwise.catalogue import contiguous
from dpkernels.language.types import Lanes
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.strided import Strided

Keyer = Callable[[Lanes], Lanes]


def key_type(dtype: np.dtype) -> type[np.signedinteger]:
    return np.int64 if dtype.itemsize == 8 else np.int32


@functools.cache
def keyer(dtype: np.dtype) -> Keyer:
    """A helper for kernels, from loaded values to their keys."""
    kind = key_type(dtype)
    least, most = kind(np.iinfo(kind).min), kind(np.iinfo(kind).max)

    def of_floats(x: Lanes) -> Lanes:
        bits = dl.bitcast(x, kind)
        return dl.cast(dl.where(x == x, dl.where(bits < 0, least - bits, bits), most), kind)

    def of_unsigned(x: Lanes) -> Lanes:
        return dl.cast(dl.cast(x, kind) ^ least, kind)

    def of_others(x: Lanes) -> Lanes:
        return dl.cast(x, kind)

    return {"f": of_floats, "u": of_unsigned}.get(dtype.kind, of_others)


def compared(name: str, x: Array, axis: int) -> Array:
    """The values alone, with the axis last."""
    if x.dtype.kind == "c":
        raise TypeError(f"{name}: complex numbers have no order")
    return moveaxis(as_constant(x), axis, -1)


def flat(x: Array) -> Strided:
    return arrays.describe(contiguous(x)).flat(0, x.size)


def with_ties(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.integers(-20, 20, shape).astype(np.float32)
