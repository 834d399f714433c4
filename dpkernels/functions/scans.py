"""Running sums and products, in a fixed order.

Each chunk of a row is scanned apart, and starts from the scan of the earlier chunks' totals.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from dpkernels import language as dl
from dpkernels.core.placement import placed
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_linear, keeps_leading_axes
from dpkernels.functions import creation, teams
from dpkernels.functions.arranging import along, flat_unless, flip, moveaxis
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import astype, contiguous, where
from dpkernels.functions.elementwise.evaluation import STREAM_BYTES
from dpkernels.functions.elementwise.op import ElementwiseOp, fixed
from dpkernels.functions.reducers.kernels import plus
from dpkernels.functions.shapes import concatenate
from dpkernels.kernels.kernel import Kernel, serial_kernel
from dpkernels.language import promotion
from dpkernels.language.expression import Symbol, apply
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_CHUNK = 8192
_SHARE, _BAND = 16, 16  # a member's elements of a tile; the members whose totals are summed apart
_LANE = np.arange(4, dtype=np.int32)


def _times(a: Lanes, b: Lanes) -> Lanes:
    return a * b


@functools.cache
def _kernel(combine: Callable[..., Lanes], dtype: np.dtype, tuning: str) -> Kernel:
    neutral, cooperates = dtype.type(1 if combine is _times else -0.0), tuning == "gpu"

    def scan_four(x: Memory, at: int, end: int, earlier: Lanes) -> Lanes:
        four, lane = dl.load(x, at, 4, 1, end - at, neutral), dl.load(_LANE, 0, 4)
        result = dl.full(4, combine(earlier, four[0]), x.dtype)
        result = dl.where(lane > 0, combine(result, four[1]), result)
        result = dl.where(lane > 1, combine(result, four[2]), result)
        return dl.where(lane > 2, combine(result, four[3]), result)

    def across(item: Item, team: int, own: Lanes, dtype: np.dtype) -> tuple:
        """What the earlier members hold, and what all do."""
        member, shared = item.get_local_id(0), dl.local_array(teams.LARGEST_TEAM + _BAND, dtype)
        shared[member], before, whole = own, dl.cast(neutral, dtype), dl.cast(neutral, dtype)
        dl.barrier(item)
        for other in range(member - member % _BAND, member):
            before = dl.cast(combine(before, shared[other]), dtype)
        if member % _BAND == _BAND - 1:
            shared[teams.LARGEST_TEAM + member // _BAND] = combine(before, own)
        dl.barrier(item)
        for band in range(team // _BAND):
            if band == member // _BAND:
                before = dl.cast(combine(whole, before), dtype)
            whole = dl.cast(combine(whole, shared[teams.LARGEST_TEAM + band]), dtype)
        return before, whole

    def scan_rows(
        item: Item, units: int, team: int, x: Memory, length: int, parts: int, totals: Memory,
        out: Memory,
    ) -> None:  # fmt: skip
        """With an empty `out`, it leaves each chunk's total in `totals`."""
        unit, member = item.get_id(0) // team, item.get_id(0) % team
        first = unit // parts * length + unit % parts * _CHUNK
        end = min(first + _CHUNK, (unit // parts + 1) * length) if unit < units else first
        start = running = dl.cast(neutral, x.dtype)
        if out.size and unit < units and unit % parts:
            start = totals[unit - 1]
        for tile in range(first, end, team * _SHARE):
            at = tile + member * _SHARE
            a = scan_four(x, at, end, neutral)
            b = scan_four(x, at + 4, end, a[3])
            c = scan_four(x, at + 8, end, b[3])
            d = scan_four(x, at + 12, end, c[3])
            before, whole = dl.cast(neutral, x.dtype), d[3]
            if cooperates and team > 1:
                before, whole = across(item, team, whole, x.dtype)
            if out.size:
                share, earlier = (a, b, c, d), combine(running, before)
                for n in range(4):
                    values = combine(combine(share[n], earlier), start)
                    if not cooperates and out.size * out.itemsize >= STREAM_BYTES:
                        dl.store(out, at + 4 * n, values, 1, end - at - 4 * n, True)
                    else:
                        dl.store(out, at + 4 * n, values, 1, end - at - 4 * n)
            running = dl.cast(combine(running, whole), x.dtype)
        if not out.size and member == 0 and unit < units:
            totals[unit] = running

    return serial_kernel(scan_rows, "cumprod" if combine is _times else "cumsum", sums=2 * _SHARE)


def _scanned(combine: Callable[..., Lanes], x: Array) -> Array:
    source = arrays.describe(contiguous(x))
    device, length, out = source.device, x.shape[-1], arrays.empty_like(x)
    parts, team = max(-(-length // _CHUNK), 1), teams.team_size(length, device.tuning)
    units, kernel = math.prod(x.shape[:-1]) * parts, _kernel(combine, x.dtype, device.tuning)

    def run(totals: Array, written: int) -> None:
        flat = [arrays.describe(y).flat(0, n) for y, n in ((totals, totals.size), (out, written))]
        given = (source.flat(0, x.size), length, parts, *flat)
        teams.launch_teams(kernel, units * bool(x.size), team, device.tuning, *given)

    totals = arrays.empty((units // parts, parts if parts > 1 else 0), x.dtype, device)
    if parts > 1:
        run(totals, 0)
        totals = _scanned(combine, totals)
    run(totals, x.size)
    return out


@custom_op("dk::_running_sums", prepared=True)
def _running_sums(x: Array) -> Array:
    """Along the last axis."""
    return _scanned(plus, x)


_FRACTION = 30  # bits of a logarithm in fixed point


def _logarithm(x: Symbol) -> Symbol:
    counts = catalogue.isfinite(x) & (x != 0)
    return (catalogue.log2(where(counts, abs(x), 1)) * 2.0**_FRACTION).astype("i8")


_logarithms = fixed(_logarithm, "cumprod")


@functools.cache
def _rescalings(dtype: np.dtype) -> tuple[ElementwiseOp, ElementwiseOp]:
    """From factors to those whose running products stay near 1, and from such products back."""
    reach = np.finfo(dtype).maxexp * 5 // 2

    def doubled(x: Symbol, times: Symbol) -> Symbol:
        times = catalogue.clip(times, -reach, reach).astype(dtype)
        third = catalogue.trunc(times / 3)
        return x * apply("exp2", times - 2 * third) * apply("exp2", third) * apply("exp2", third)

    def lowered(x: Symbol, sums: Symbol) -> Symbol:
        return doubled(x, (sums - _logarithm(x) >> _FRACTION) - (sums >> _FRACTION))

    return fixed(lowered, "cumprod"), fixed(
        lambda y, sums: doubled(y, sums >> _FRACTION), "cumprod"
    )


@custom_op("dk::_running_products", prepared=True)
def _running_products(x: Array) -> Array:
    """Later factors are multiplied apart from earlier ones, and as they are could overflow."""
    if x.dtype.kind != "f":
        return _scanned(_times, x)
    sums, (lowered, restored) = _running_sums(_logarithms(x)), _rescalings(x.dtype)
    return restored(_scanned(_times, lowered(x, sums)), sums)


def _absorbing(a: Symbol, b: Symbol) -> Symbol:
    """a * b for products of factors: a zero among them outweighs an overflow."""
    clash = ((a == 0) & catalogue.isinf(b)) | ((b == 0) & catalogue.isinf(a))
    return where(clash, 0, a) * where(clash, 0, b)


_joined = fixed(_absorbing, "cumprod")


def _shifted(x: Array, steps: int, fill: int, keep_all: bool = False) -> Array:
    """Moved to the right along the last axis."""
    steps = steps if keep_all else min(steps, x.shape[-1])
    front = creation.full((*x.shape[:-1], steps), fill, x.dtype, device=arrays.device_of(x))
    return concatenate([front, x if keep_all else along(x, -1, slice(x.shape[-1] - steps))], -1)


def _recurrence(factors: Array, terms: Array) -> Array:
    """y[i] = factors[i] * y[i - 1] + terms[i], by doubling. Nothing divides, so zeros are safe."""
    for level in range(max(terms.shape[-1] - 1, 1).bit_length()):
        terms = catalogue.add(_joined(factors, _shifted(terms, 1 << level, 0)), terms)
        factors = _joined(factors, _shifted(factors, 1 << level, 1))
    return terms


@_running_products.register_vjp
def _products_gradient(grad: Array, out: Array, x: Array) -> tuple:
    later = _recurrence(_shifted(flip(x, -1), 1, 0), flip(grad, -1))
    return (_joined(_shifted(out, 1, 1), flip(later, -1)),)


_running_products.register_jvp(
    lambda tangents, out, x: _recurrence(x, _joined(_shifted(out, 1, 1), tangents[0]))
)
_running_products.register_reference(lambda x: np.cumprod(x, -1))
_running_products.register_samples(lambda: [(np.array([[2, -1, 0, 3, 1], [1, 0, 2, 0, 4]], "f4"),)])
_running_sums.register_vjp(lambda grad, out, x: (flip(_running_sums(flip(grad, -1)), -1),))
_running_sums.register_reference(lambda x: np.cumsum(x, -1))
_running_sums.register_samples(lambda rng: [(rng.standard_normal((3, 77), np.float32),)])
declare_linear(_running_sums)
keeps_leading_axes(_running_sums)
keeps_leading_axes(_running_products)


def accumulating(name: str, x: Array, dtype: DTypeLike) -> tuple[Array, np.dtype]:
    """`x` in the type that is accumulated, and the type of the result."""
    widest = {"b": np.int64, "i": np.int64, "u": np.uint64}
    dtype = arrays.checked_dtype(widest.get(x.dtype.kind, x.dtype) if dtype is None else dtype)
    if dtype.kind == "c":
        raise TypeError(f"{name}: expected a real array, got {dtype}")
    return astype(astype(x, dtype), widest.get(dtype.kind, promotion.working(dtype))), dtype


def _cumulative(name: str, x: Array, axis: int | None, dtype: DTypeLike, initial: bool) -> Array:
    if axis is None and x.ndim > 1 and name.startswith("cumulative"):
        raise ValueError(f"{name}: an array of shape {x.shape} needs an axis")
    (x, axis), products = flat_unless(name, x, axis), name.endswith("prod")
    wide, dtype = accumulating(name, moveaxis(x, axis, -1), dtype)
    found = (_running_products if products else _running_sums)(wide)
    found = _shifted(found, 1, int(products), keep_all=True) if initial else found
    return moveaxis(astype(found, dtype), -1, axis)


@placed("x")
def cumulative_sum(
    x: Array, /, *, axis: int | None = None, dtype: DTypeLike = None, include_initial: bool = False
) -> Array:
    """Running sums, added in a fixed order. `include_initial` puts a 0 first."""
    return _cumulative("cumulative_sum", x, axis, dtype, include_initial)


@placed("x")
def cumulative_prod(
    x: Array, /, *, axis: int | None = None, dtype: DTypeLike = None, include_initial: bool = False
) -> Array:
    """Running products. `include_initial` puts a 1 first."""
    return _cumulative("cumulative_prod", x, axis, dtype, include_initial)


@placed("x")
def cumsum(x: Array, /, axis: int | None = None, dtype: DTypeLike = None) -> Array:
    """With no axis, of the flattened array."""
    return _cumulative("cumsum", x, axis, dtype, False)


@placed("x")
def cumprod(x: Array, /, axis: int | None = None, dtype: DTypeLike = None) -> Array:
    """With no axis, of the flattened array."""
    return _cumulative("cumprod", x, axis, dtype, False)
