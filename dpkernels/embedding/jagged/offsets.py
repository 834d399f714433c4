"""Offsets: making them of lengths, checking them, and finding the row that holds a position."""

import functools
import math
from typing import NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import keeps_leading_axes
from dpkernels.embedding.lookup.narrowing import without_wrapping
from dpkernels.functions.creation import iota
from dpkernels.functions.elementwise.catalogue import astype, subtract
from dpkernels.functions.indexing.alarm import Alarm, expect_integers
from dpkernels.functions.ordering.keys import flat
from dpkernels.functions.scans import cumulative_sum
from dpkernels.functions.views import reshape
from dpkernels.kernels.kernel import serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays, modes
from dpkernels.runtime.geometry import Array

_CHECKED = {"cpu": (16, 1 << 16), "gpu": (1, 1)}  # a vector's lanes, and a work-item's offsets
_SPAN = {"cpu": 512, "gpu": 1}  # positions that share one search


NO_LIMIT = 2**62


class Bounds(NamedTuple):
    """Offsets rise from 0 or more to at most `end`, or with `exact` to just that."""

    caller: str
    name: str
    end: int
    of_what: str
    exact: bool = False
    of_lengths: bool = False
    from_zero: bool = False


@serial_kernel
def check_rise(
    item: Item, offsets: Memory, size: int, highest_first: int, least: int, end: int, out: Memory,
    alarm: Memory, lanes: dl.constexpr, span: dl.constexpr,
) -> None:  # fmt: skip
    base, first = item.get_id(0) * size, item.get_id(1) * span
    last, bad = offsets[base + size - 1], False
    for at in range(base + first, base + min(first + span, size), lanes):
        left = base + size - at
        here = dl.int64(dl.load(offsets, at, lanes, 1, left, last))
        following = dl.int64(dl.load(offsets, at + 1, lanes, 1, left - 1, last))
        bad |= dl.lane_max(dl.int32((here < 0) | (here > following))) > 0
        dl.store(out, at, min(max(here, 0), end), 1, left)
    if bad or offsets[base] > highest_first or not least <= last <= end:
        alarm[0] = 1


@serial_kernel
def add_up_lengths(
    item: Item, lengths: Memory, size: int, least: int, end: int, out: Memory, alarm: Memory
) -> None:
    line, total, signs = item.get_id(0), 0, 0
    for at in range(line * size, (line + 1) * size):
        dl.store(out, at + line, min(max(total, 0), end))
        length: Lanes = dl.int64(dl.load(lengths, at, 1))
        total += length
        signs |= length | total
    out[(line + 1) * size + line] = min(max(total, 0), end)
    if signs < 0 or not least <= total <= end:
        alarm[0] = 1


def _expect_within(bounds: Bounds, offsets: Array) -> None:
    where = f"{bounds.caller}: {bounds.name}"
    for row in arrays.asnumpy(offsets).reshape(-1, max(offsets.shape[-1], 1)):
        if (falls := np.flatnonzero(row[1:] < row[:-1])).size:
            at = falls[0]
            if bounds.of_lengths and row[at + 1] - row[at] > 0:
                raise ValueError(f"{where} add up to more than 2**63")
            raise ValueError(
                f"{where} must not be negative, but entry {at} is {row[at + 1] - row[at]}"
                if bounds.of_lengths
                else f"{where} must not fall, but entry {at + 1} is {row[at + 1]} after {row[at]}"
            )
        if row[0] < 0:
            raise ValueError(f"{where} must not be negative, but the first is {row[0]}")
        if row[0] and bounds.from_zero:
            raise ValueError(f"{where} must start at 0, got {row[0]}")
        if row[-1] > bounds.end or (bounds.exact and row[-1] < bounds.end):
            verb = "add up to" if bounds.of_lengths else "end at"
            raise ValueError(f"{where} {verb} {row[-1]}, and {bounds.of_what} is {bounds.end}")


@custom_op("dk::_checked_offsets", prepared=True)
def _checked(offsets: Array, bounds: Bounds) -> Array:
    """As int64. They are clamped, as kernels may read them before a compiled function raises."""
    device, size = arrays.device_of(offsets), offsets.shape[-1]
    out, alarm = arrays.empty(offsets.shape, np.int64, device), Alarm(device)
    lanes, span = _CHECKED[device.tuning]
    extent = (math.prod(offsets.shape[:-1]), -(-size // span))
    ends = (0 if bounds.from_zero else bounds.end, bounds.end * bounds.exact, bounds.end)
    launch(check_rise, extent, flat(offsets), size, *ends, flat(out), alarm.flag, lanes, span)
    alarm.check(functools.partial(_expect_within, bounds), offsets)
    return out


_checked.register_reference(lambda offsets, bounds: offsets.astype(np.int64))
_checked.register_samples(lambda: [(np.array([1, 1, 4], np.int32), Bounds("sample", "x", 5, "n"))])
keeps_leading_axes(_checked)


def expect_vector(caller: str, name: str, values: Array) -> None:
    expect_integers(caller, name, values)
    if values.ndim != 1:
        raise ValueError(f"{caller}: {name} must be 1-D, got shape {values.shape}")


def checked_offsets(offsets: Array, bounds: Bounds) -> Array:
    expect_vector(bounds.caller, bounds.name, offsets)
    if not offsets.size:
        raise ValueError(f"{bounds.caller}: {bounds.name} needs an entry per row, and one more")
    return _checked(offsets, bounds)


def _expect_sums_within(bounds: Bounds, lengths: Array) -> None:
    sums = np.cumsum(arrays.asnumpy(lengths), -1, np.int64)
    _expect_within(bounds, np.concatenate([np.zeros((*sums.shape[:-1], 1), np.int64), sums], -1))


@custom_op("dk::_offsets_of_lengths", prepared=True)
def _summed(lengths: Array, bounds: Bounds) -> Array:
    """One core adds a batch's lengths up and checks them sooner than several can."""
    device, (*lines, size) = arrays.device_of(lengths), lengths.shape
    if device.tuning == "gpu":
        return _checked(
            cumulative_sum(lengths, axis=-1, dtype=np.int64, include_initial=True), bounds
        )
    out, alarm = arrays.empty((*lines, size + 1), np.int64, device), Alarm(device)
    ends = (bounds.end * bounds.exact, bounds.end)
    launch(add_up_lengths, math.prod(lines), flat(lengths), size, *ends, flat(out), alarm.flag)
    alarm.check(functools.partial(_expect_sums_within, bounds), lengths)
    return out


_summed.register_reference(lambda lengths, bounds: np.cumsum([0, *lengths], dtype=np.int64))
_summed.register_samples(lambda: [(np.array([1, 0, 4], np.int32), Bounds("sample", "x", 5, "n"))])
keeps_leading_axes(_summed)


def offsets_of(lengths: Array, bounds: Bounds) -> Array:
    expect_integers(bounds.caller, bounds.name, lengths)
    return _summed(reshape(lengths, (lengths.size,)), bounds._replace(of_lengths=True))


def size_of(caller: str, name: str, given: int | None, offsets: Array) -> int:
    """The rows of a result: as given, or else the last offset, for which it waits."""
    if given is not None:
        if given < 0:
            raise ValueError(f"{caller}: {name} must not be negative, got {given}")
        return int(given)
    if modes.current().recording:
        raise TypeError(
            f"{caller}: under dk.jit the result's size must be known, so pass {name}; "
            "rows past the data are zeros"
        )
    return int(arrays.asnumpy(offsets[-1:])[0])


def row_holding(offsets: Memory, base: int, size: int, position: int) -> int:
    """The last of `size` offsets from `base` on that is at most the position, or -1."""
    low, high = 0, size
    while low < high:
        middle = (low + high) >> 1
        if offsets[base + middle] <= position:
            low = middle + 1
        else:
            high = middle
    return low - 1


@serial_kernel
def find_rows(
    item: Item, offsets: Memory, size: int, count: int, span: int, rows: Memory, starts: Memory
) -> None:
    line, first = item.get_id(0), item.get_id(1) * span
    row = row_holding(offsets, line * size, size, first)
    for at in range(first, min(first + span, count)):
        while row + 1 < size and offsets[line * size + row + 1] <= at:
            row += 1
        rows[line * count + at] = row
        starts[line * count + at] = dl.int64(offsets[line * size + row]) if row >= 0 else at


@custom_op("dk::_jagged_rows", prepared=True)
def _rows_and_starts(offsets: Array, count: int) -> tuple[Array, Array]:
    device, lines = arrays.device_of(offsets), offsets.shape[:-1]
    rows, starts = (arrays.empty((*lines, count), np.int64, device) for _ in range(2))
    span = _SPAN[device.tuning]
    given = (flat(offsets), offsets.shape[-1], count, span)
    launch(find_rows, (math.prod(lines), -(-count // span)), *given, flat(rows), flat(starts))
    return rows, starts


@_rows_and_starts.register_reference
def _rows_reference(offsets: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    rows = np.searchsorted(offsets, np.arange(count), "right") - 1
    return rows, np.where(rows < 0, np.arange(count), offsets[rows])


_rows_and_starts.register_samples(lambda: [(np.array([2, 2, 5, 600, 600]), 700)])
keeps_leading_axes(_rows_and_starts)


def located(offsets: Array, count: int) -> tuple[Array, Array]:
    """For each of `count` positions, its row and its place in that row. Positions from the last
    offset on have the row after the last."""
    rows, starts = _rows_and_starts(offsets, count)
    return rows, subtract(iota(count, arrays.device_of(offsets)), starts)


def _in_type_of(model: Array, caller: str, found: Array) -> Array:
    if model.dtype.kind not in "iu" or model.dtype.itemsize == 8:
        return astype(found, model.dtype)
    problem = f"{caller}: the result would reach {{value}}, past {model.dtype}; pass int64"
    return without_wrapping(found, model.dtype, OverflowError, problem)


@custom_op("fbgemm::offsets_range", composite=True, prepared=True)
def offsets_range(offsets: Array, range_size: int) -> Array:
    """0, 1, 2, ..., starting again at each offset."""
    expect_vector("offsets_range", "offsets", offsets)
    size = size_of("offsets_range", "range_size", range_size, offsets)
    starts = _checked(offsets, Bounds("offsets_range", "offsets", size, "range_size"))
    return _in_type_of(offsets, "offsets_range", located(starts, size)[1])


@custom_op("fbgemm::asynchronous_complete_cumsum", composite=True, prepared=True)
def asynchronous_complete_cumsum(t_in: Array) -> Array:
    """0 and the running sums, of a vector or of each row of a matrix."""
    if t_in.ndim not in (1, 2):
        raise ValueError(
            f"asynchronous_complete_cumsum: t_in must be 1-D or 2-D, got shape {t_in.shape}"
        )
    sums = cumulative_sum(t_in, axis=-1, include_initial=True)
    return _in_type_of(t_in, "asynchronous_complete_cumsum", sums)


@custom_op("fbgemm::asynchronous_inclusive_cumsum", composite=True, prepared=True)
def asynchronous_inclusive_cumsum(t_in: Array) -> Array:
    """The running sums of all elements, in their shape."""
    sums = cumulative_sum(reshape(t_in, (t_in.size,)))
    return reshape(_in_type_of(t_in, "asynchronous_inclusive_cumsum", sums), t_in.shape)


@custom_op("fbgemm::asynchronous_exclusive_cumsum", composite=True, prepared=True)
def asynchronous_exclusive_cumsum(t_in: Array) -> Array:
    """The sum of all earlier elements, in their shape."""
    sums = cumulative_sum(reshape(t_in, (t_in.size,)), include_initial=True)[:-1]
    return reshape(_in_type_of(t_in, "asynchronous_exclusive_cumsum", sums), t_in.shape)


offsets_range.register_samples(lambda: [(np.array([0, 2, 2, 5], np.int32), 7)])
for _op in (
    asynchronous_complete_cumsum,
    asynchronous_inclusive_cumsum,
    asynchronous_exclusive_cumsum,
):
    _op.register_samples(lambda rng: [(rng.integers(0, 9, (3, 7), np.int32),)])
