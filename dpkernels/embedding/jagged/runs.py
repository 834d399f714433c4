"""Copying runs of rows end to end, which is what choosing or reordering jagged rows comes to.

Run j fills the places from `offsets[j]` to `offsets[j + 1]` with the rows from `starts[j]` on.
"""

import functools
import math

import numpy as np

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_linear
from dpkernels.embedding.jagged.offsets import located, row_holding
from dpkernels.functions.creation import iota
from dpkernels.functions.elementwise.catalogue import (
    copy,
    minimum,
    subtract,
    where,
    written_densely,
)
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.alarm import Alarm, expect_in_range
from dpkernels.functions.indexing.grouping import RowIndex
from dpkernels.functions.indexing.segments import sum_rows, take_rows
from dpkernels.functions.indexing.sorting import MAX_KEYS, POSITION_BITS, POSITION_MASK
from dpkernels.functions.ordering.keys import flat
from dpkernels.functions.views import broadcast_to
from dpkernels.kernels.kernel import serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.transforms.batching import over_first_axis

_TILES = {"cpu": (16, 16384), "gpu": (1, 4)}  # a vector's lanes, and a work-item's elements
_LISTED = {"cpu": 1 << 16, "gpu": 1}  # a work-item's runs
_AHEAD = 8


@serial_kernel
def fill_runs(
    item: Item, values: Memory, size: int, starts: Memory, offsets: Memory, width: int, span: int,
    out: Memory, lanes: dl.constexpr, numbers: dl.constexpr,
) -> None:  # fmt: skip
    """With `numbers`, which counts the lanes, each value is its own position."""
    at = item.get_id(0) * span
    end, run = min(at + span, out.size), row_holding(offsets, 0, offsets.size, at // width)
    while at < end:
        stop = min(offsets[run + 1] * width, end) if run < starts.size else end
        if lanes > 1 and numbers is None and run < starts.size:
            dl.prefetch(values, starts[min(run + _AHEAD, starts.size - 1)] * width, 2 * lanes, True)
        shift = (starts[run] - offsets[run]) * width if 0 <= run < starts.size else size
        if numbers is not None:
            for place in range(at, stop, lanes):
                found = dl.load(numbers, 0, lanes) + dl.cast(place + shift, out.dtype)
                if place + lanes <= end:
                    dl.store(out, place, found)
                else:
                    dl.store(out, place, found, 1, stop - place)
        elif stop + lanes <= end and stop + shift + lanes <= size:
            for place in range(at, stop, lanes):  # the next run overwrites what sticks out
                dl.store(out, place, dl.load(values, place + shift, lanes))
        else:
            for place in range(at, stop, lanes):
                held = dl.load(values, place + shift, lanes, 1, max(size - place - shift, 0))
                dl.store(out, place, held, 1, stop - place)
        at, run = max(at, stop), run + 1


@custom_op("dk::_copy_runs", prepared=True)
def copy_runs(values: Array, starts: Array, offsets: Array, count: int) -> Array:
    """`count` rows, of which those past the last offset are zeros. No start may be negative."""
    out = arrays.empty((count, *values.shape[1:]), values.dtype, arrays.device_of(values))
    _fill(out, values, starts, offsets)
    return out


@custom_op("dk::_copy_runs_into", mutates=("out",), prepared=True)
def copy_runs_into(out: Array, values: Array, starts: Array, offsets: Array) -> None:
    apart = copy(values) if arrays.describe(out).overlaps(arrays.describe(values)) else values
    with written_densely(out) as dense:
        _fill(dense, apart, starts, offsets)


def _fill(out: Array, values: Array, starts: Array, offsets: Array) -> None:
    (lanes, span), width = _TILES[arrays.device_of(out).tuning], max(math.prod(values.shape[1:]), 1)
    given = (flat(values), values.size, flat(starts), flat(offsets), width, span, flat(out))
    launch(fill_runs, -(-out.size // span), *given, 1 if values.dtype.kind == "c" else lanes, None)


@custom_op("dk::_number_runs", prepared=True)
def number_runs(starts: Array, offsets: Array, count: int, dtype: np.dtype) -> Array:
    """Where each of `count` places comes from, for runs that fill them all."""
    device = arrays.device_of(starts)
    out, (lanes, span) = arrays.empty(count, dtype, device), _TILES[device.tuning]
    given = (None, 0, flat(starts), flat(offsets), 1, span, out)
    launch(fill_runs, -(-count // span), *given, lanes, np.arange(max(lanes, 2), dtype=dtype))
    return out


_record = fixed(lambda row, at: row << POSITION_BITS | at, "record")
_source = fixed(
    lambda row, rows, start, place, end: where(row < rows, minimum(start + place, end), end),
    "source_of_position",
)


def _origins(starts: Array, offsets: Array, count: int, end: int) -> RowIndex:
    """The same choice row by row, in ops that have every rule."""
    if count > POSITION_MASK or end >= MAX_KEYS:
        raise ValueError(
            f"a gradient or dk.vmap that chooses {count:,} jagged values from {end:,} is past the "
            "limit of 2**31 - 1 chosen values and 2**32 - 1 given ones"
        )
    rows, places = located(offsets, count)
    numbers = iota(count, arrays.device_of(offsets))
    own_starts = take_rows(starts, RowIndex(_record(rows, numbers), len(starts)))
    return RowIndex(_record(_source(rows, len(starts), own_starts, places, end), numbers), end)


def _row_by_row(values: Array, starts: Array, offsets: Array, count: int) -> Array:
    return take_rows(values, _origins(starts, offsets, count, len(values)))


@copy_runs.register_vjp
def _gradient(
    grad: Array, out: Array, x: Array, starts: Array, offsets: Array, count: int
) -> tuple:
    return sum_rows(grad, _origins(starts, offsets, count, len(x))), None, None, None


@number_runs.register_reference
def _numbers_reference(starts: np.ndarray, offsets: np.ndarray, *_: object) -> np.ndarray:
    return np.repeat(starts - offsets[:-1], np.diff(offsets)) + np.arange(offsets[-1])


@copy_runs.register_reference
def _reference(x: np.ndarray, starts: np.ndarray, offsets: np.ndarray, count: int) -> np.ndarray:
    out = np.zeros((count, *x.shape[1:]), x.dtype)
    out[: offsets[-1]] = x[_numbers_reference(starts, offsets)]
    return out


declare_linear(copy_runs)
copy_runs.register_batch(
    lambda size, flags, *given: over_first_axis(_row_by_row, size, flags, given)
)
_RUNS = np.array([5, 0, 2, 1]), np.array([0, 3, 3, 9, 11])
copy_runs.register_samples(lambda rng: [(rng.standard_normal((8, 5), np.float32), *_RUNS, 13)])
number_runs.register_samples(lambda: [(*_RUNS, 11, np.dtype(np.int64))])


copy_runs_into.register_samples(lambda: [(np.zeros(13, np.int64), np.arange(8), *_RUNS)])


@serial_kernel
def list_runs(
    item: Item, offsets: Memory, ids: Memory, rows: int, step: int, span: int, wanted: Memory,
    starts: Memory, lengths: Memory, alarm: Memory, compares: dl.constexpr,
) -> None:  # fmt: skip
    first, bad = item.get_id(0) * span, False
    for at in range(first, min(first + span, ids.size)):
        if span > 1:
            dl.prefetch(
                offsets,
                dl.int64(dl.load(ids, min(at + 2 * _AHEAD, ids.size - 1), 1)) * step,
                2,
                True,
            )
        row = dl.int64(dl.load(ids, at, 1))
        inside = dl.uint64(row) < dl.uint64(rows)
        start = dl.load(offsets, row * step * inside, 1)
        length = dl.load(offsets, (row + 1) * step * inside, 1) - start
        bad |= not inside
        dl.store(starts, at, start)
        if compares:
            bad |= dl.load(wanted, at + 1, 1) - dl.load(wanted, at, 1) != length
        else:
            dl.store(lengths, at, length)
    if bad:
        alarm[0] = 1


def _explain(names: tuple[str, ...], rows: int, ids: Array, *offsets: Array) -> None:
    expect_in_range(names[0], names[1], 0, rows, ids)
    if offsets:
        given, wanted = map(arrays.asnumpy, offsets)
        due = np.cumsum([0, *np.diff(given)[arrays.asnumpy(ids)]])
        for at in np.flatnonzero(wanted != due)[:1]:
            raise ValueError(
                f"{names[0]}: {names[2]} has {wanted[at]} at the end of row {at - 1}, but the "
                f"other arguments make it {due[at]}"
            )


def _listed(
    offsets: Array, ids: Array, wanted: Array | None, rows: int, names: tuple[str, ...]
) -> tuple[Array, Array | None]:
    device, step = arrays.device_of(offsets), (offsets.size - 1) // max(rows, 1)
    if not offsets.size:
        raise ValueError(f"{names[0]}: the offsets need an entry per row, and one more")
    if wanted is not None and wanted.size != ids.size + 1:
        raise ValueError(
            f"{names[0]}: {names[2]} describes {wanted.size - 1} rows, and not {ids.size}"
        )
    starts, alarm, span = (
        arrays.empty(ids.size, np.int64, device),
        Alarm(device),
        _LISTED[device.tuning],
    )
    lengths = arrays.empty_like(starts) if wanted is None else None
    given = (flat(offsets), flat(ids), rows, step, span, None if wanted is None else flat(wanted))
    launch(list_runs, -(-ids.size // span), *given, starts, lengths, alarm.flag, lengths is None)
    evidence = (ids,) if wanted is None else (ids, offsets, wanted)
    alarm.check(functools.partial(_explain, names, rows), *evidence)
    return starts, lengths


@custom_op("dk::_chosen_runs", prepared=True)
def chosen_runs(offsets: Array, ids: Array, rows: int, names: tuple[str, str]) -> tuple:
    """The starts and lengths of the runs at `ids`, when checked offsets are cut into `rows` runs.
    `names` has those of the caller and of the ids."""
    return _listed(offsets, ids, None, rows, names)


@custom_op("dk::_starts_of_runs", prepared=True)
def chosen_starts(offsets: Array, ids: Array, wanted: Array, names: tuple[str, str, str]) -> Array:
    """The starts of the rows at `ids`, whose lengths must be those of the `wanted` offsets."""
    return _listed(offsets, ids, wanted, offsets.size - 1, names)[0]


def _chosen_by_rows(offsets: Array, ids: Array, rows: int, names: tuple[str, str]) -> tuple:
    step, chosen = (offsets.size - 1) // max(rows, 1), RowIndex.of(*names, ids, rows)
    ends = offsets[::step] if step else broadcast_to(offsets[:1], (rows + 1,))
    starts = take_rows(ends[:-1], chosen)
    return starts, subtract(take_rows(ends[1:], chosen), starts)


chosen_runs.register_batch(
    lambda size, flags, *given: over_first_axis(_chosen_by_rows, size, flags, given)
)
chosen_runs.register_samples(lambda: [(_RUNS[1], np.array([3, 0, 3]), 4, ("sample", "ids"))])
chosen_starts.register_samples(
    lambda: [(_RUNS[1], np.array([3, 0]), np.array([0, 2, 5]), ("a", "b", "c"))]
)
