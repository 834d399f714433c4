"""Keys, and what is drawn from them. The calls are JAX's."""

import operator

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.core.placement import placed
from dpkernels.core.tracer import as_constant, is_array
from dpkernels.functions import reductions
from dpkernels.functions.arranging import moveaxis, unstack
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import Operand, astype, log, where
from dpkernels.functions.elementwise.evaluation import broadcast_shape
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.segments import take
from dpkernels.functions.ordering.extremes import argmax
from dpkernels.functions.ordering.sort import argsort
from dpkernels.functions.shapes import stack
from dpkernels.functions.views import checked_axes
from dpkernels.language import promotion
from dpkernels.language.expression import Symbol
from dpkernels.random.philox import drawn
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array, Axes, Shape
from dpkernels.runtime.programs.numbers import derive

_NUMBERS, _SPLITTING, _MIXING, _FOLDING, _FURTHER_DIGITS = range(5)  # a key's streams


def _as_64_bits(name: str, number: int) -> np.uint64:
    if not -(2**63) <= operator.index(number) < 2**64:
        raise OverflowError(f"{name}: {number} does not fit in 64 bits")
    return np.uint64(int(number) % 2**64)


_halves = fixed(lambda x: (x.astype("u4"), (x.astype("u8") >> 32).astype("u4")), "key")


def _words(name: str, number: int | Array, device: Device) -> Array:
    whole = arrays.asarray(
        number if is_array(number) else derive(_as_64_bits, name, number), device=device
    )
    if whole.ndim or whole.dtype.kind not in "iu":
        raise TypeError(f"{name}: expected one integer, got {whole.dtype} of shape {whole.shape}")
    return stack(_halves(whole))


def key(seed: int | Array, *, device: DeviceLike = None) -> Array:
    """Make a key from a seed. It is an array of the seed's low and high 32 bits."""
    beside = device is None and is_array(seed)
    return _words("key", seed, arrays.device_of(seed) if beside else devices.device(device))  # type: ignore[arg-type]


def _drawn(name: str, key: Array, stream: int, kind: str, shape: Axes, dtype: DTypeLike) -> Array:
    if key.shape != (2,) or key.dtype != np.uint32:
        raise TypeError(
            f"{name}: expected one key from dk.random.key or split, got {key.dtype} of shape "
            f"{key.shape}; use dk.vmap for several, or for NumPy's calls dk.random.default_rng()"
        )
    dtype = arrays.checked_dtype(np.float32 if dtype is None else dtype)
    if kind != "bits" and dtype.kind != "f":
        raise TypeError(f"{name}: dtype must be a float type, got {dtype}")
    return drawn(key, stream, kind, arrays.checked_shape(shape), dtype)


@placed("key")
def split(key: Array, num: Axes = 2) -> Array:
    """Make `num` independent keys from one, stacked along the first axis."""
    return _drawn("split", key, _SPLITTING, "bits", (*arrays.checked_shape(num), 2), np.uint32)


@placed("key", "data")
def fold_in(key: Array, data: int | Array) -> Array:
    """An independent key for each integer, such as a step's number."""
    mixed = _drawn("fold_in", key, _MIXING, "bits", 2, np.uint32)
    mixed = catalogue.bitwise_xor(mixed, _words("fold_in", data, arrays.device_of(key)))
    return _drawn("fold_in", mixed, _FOLDING, "bits", 2, np.uint32)


@placed("key")
def bits(key: Array, shape: Axes = (), dtype: DTypeLike = np.uint32) -> Array:
    """Random unsigned integers, as the generator makes them."""
    if np.dtype(dtype).kind != "u":
        raise TypeError(f"bits: dtype must be an unsigned type, got {np.dtype(dtype)}")
    word = np.uint64 if np.dtype(dtype).itemsize == 8 else np.uint32
    return astype(_drawn("bits", key, _NUMBERS, "bits", shape, word), dtype)


def _expect_within(name: str, shape: Shape, *parameters: object) -> None:
    shapes = [getattr(each, "shape", ()) for each in parameters]
    if broadcast_shape(name, [shape, *shapes]) != shape:
        raise ValueError(f"{name}: parameters of the shapes {shapes} do not fit the shape {shape}")


def _between(unit: Symbol, low: Symbol, high: Symbol) -> Symbol:
    found = unit * (high - low) + low
    return where(catalogue.isfinite(found), found, unit * high + (1 - unit) * low)


_stretched = fixed(_between, "uniform")


@placed("key", "minval", "maxval")
def uniform(
    key: Array,
    shape: Axes = (),
    dtype: DTypeLike = np.float32,
    minval: Operand = 0.0,
    maxval: Operand = 1.0,
) -> Array:
    """Uniform numbers that are at least `minval` and below `maxval`."""
    unit = _drawn("uniform", key, _NUMBERS, "uniform", shape, dtype)
    if type(minval) is type(maxval) is float and (minval, maxval) == (0, 1):
        return unit
    _expect_within("uniform", unit.shape, minval, maxval)
    found = astype(_stretched(unit, minval, maxval), unit.dtype)
    rounded_up = catalogue.equal(found, arrays.asarray(maxval, unit.dtype, arrays.device_of(key)))
    return astype(where(rounded_up, minval, found), unit.dtype)


@placed("key")
def normal(key: Array, shape: Axes = (), dtype: DTypeLike = np.float32) -> Array:
    """Numbers of mean 0 and variance 1."""
    return _drawn("normal", key, _NUMBERS, "normal", shape, dtype)


def _expect_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"bernoulli: p must be from 0 to 1, got {p}")


def _with_further_digits(name: str, key: Array, shape: Axes) -> list[Array]:
    """Two float32 that stand for first + second * 2**-24. One alone misjudges rare events."""
    streams = (_NUMBERS, _FURTHER_DIGITS)
    return [_drawn(name, key, stream, "uniform", shape, np.float32) for stream in streams]


def _is_below(first: Symbol, second: Symbol, p: Symbol) -> Symbol:
    head, steps = catalogue.floor(p * 2.0**24), first * 2.0**24
    return (steps < head) | ((steps == head) & (second + 2.0**-25 < p * 2.0**24 - head))


_below = fixed(_is_below, "bernoulli")


@placed("key", "p")
def bernoulli(key: Array, p: Operand = 0.5, shape: Axes | None = None) -> Array:
    """Flags that are true with probability `p`."""
    drawn = _with_further_digits(
        "bernoulli", key, getattr(p, "shape", ()) if shape is None else shape
    )
    _expect_within("bernoulli", drawn[0].shape, p)
    if not is_array(p):
        derive(_expect_probability, p)
    return _below(*drawn, astype(p, np.float32) if getattr(p, "dtype", None) == "f2" else p)  # type: ignore[arg-type]


def _upper_half(a: Symbol, b: Symbol) -> Symbol:
    """Of the 128-bit product."""
    mask = 2**32 - 1
    middle = (a >> 32) * (b & mask) + ((a & mask) * (b & mask) >> 32)
    other = (a & mask) * (b >> 32) + (middle & mask)
    return (a >> 32) * (b >> 32) + (middle >> 32) + (other >> 32)


def _evenly_below(word: Symbol, high: Symbol, low: Symbol, span: Symbol) -> Symbol:
    """A word past the last whole multiple of the span would favour small remainders. There, the
    span is multiplied by a fraction of 128 further bits."""
    rest, part = word % span, high * span
    scaled = _upper_half(high, span) + (part + _upper_half(low, span) < part)
    return where(word - rest <= ~(span - 1), rest, scaled)


_evenly = fixed(_evenly_below, "randint")


def _span(low: int, high: int, dtype: np.dtype) -> np.uint64:
    limits = np.iinfo(dtype)
    if not limits.min <= low < high <= limits.max + 1 or high - low == 2**64:
        raise ValueError(f"randint: {dtype} has no range from {low} up to {high}")
    return np.uint64(high - low)


@placed("key", "minval", "maxval")
def randint(
    key: Array, shape: Axes, minval: int | Array, maxval: int | Array, dtype: DTypeLike = np.int64
) -> Array:
    """Uniform integers that are at least `minval` and below `maxval`.

    Where bounds that are arrays leave no such integer, the result is `minval`.
    """
    dtype, words = arrays.checked_dtype(dtype), bits(key, shape, np.uint64)
    kinds = [dtype, *(promotion.strong(promotion.type_of(x)) for x in (minval, maxval))]
    if any(kind.kind not in "iu" for kind in kinds):
        raise TypeError(f"randint: the type and the bounds must be integers, got {kinds}")
    _expect_within("randint", words.shape, minval, maxval)
    if is_array(minval) or is_array(maxval):
        low, high = (arrays.asarray(x, device=arrays.device_of(key)) for x in (minval, maxval))
        start = astype(low, np.uint64)
        span = where(catalogue.less(low, high), catalogue.subtract(astype(high, "u8"), start), 1)
    else:
        span, start = derive(_span, minval, maxval, dtype), derive(_as_64_bits, "randint", minval)
    if dtype.itemsize < 8 or (type(span) is np.uint64 and span <= 2**32):  # even within 2**-32
        return astype(catalogue.add(catalogue.remainder(words, span), start), dtype)
    further = _drawn("randint", key, _FURTHER_DIGITS, "bits", (2, *words.shape), np.uint64)
    return astype(catalogue.add(_evenly(words, *unstack(further), span), start), dtype)


@placed("key")
def permutation(key: Array, x: int | Array, axis: int = 0) -> Array:
    """Shuffle `range(x)`, or an array along an axis."""
    if not getattr(x, "ndim", 0):
        checked_axes("permutation", axis, 1)
        return argsort(bits(key, operator.index(x), np.uint64))  # type: ignore[arg-type]
    return take(x, permutation(key, len(moveaxis(x, axis, 0))), axis)  # type: ignore[arg-type]


def _perturbed(x: Symbol, top: Symbol, first: Symbol, second: Symbol) -> Symbol:
    """Plus Gumbel's noise, which far from 0 would be lost in rounding."""
    rest = catalogue.minimum((1 - first) - second * 2.0**-24, 1 - 2.0**-24)
    return x - where(catalogue.isfinite(top), top, 0) - log(-catalogue.log1p(-rest))


_with_gumbel = fixed(_perturbed, "categorical")


@placed("key", "logits")
def categorical(key: Array, logits: Array, axis: int = -1, shape: Axes | None = None) -> Array:
    """Indices along an axis, with the probabilities softmax(logits)."""
    rows = moveaxis(as_constant(logits), axis, -1)
    whole = (*arrays.checked_shape(rows.shape[:-1] if shape is None else shape), rows.shape[-1])
    _expect_within("categorical", whole, rows)
    rows = astype(rows, promotion.working(reductions.inexact_type(rows)))
    top = reductions.max(rows, -1, True) if rows.size else 0.0
    return argmax(_with_gumbel(rows, top, *_with_further_digits("categorical", key, whole)), -1)
