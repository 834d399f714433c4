"""`take` and `segment_sum`, which are each other's gradients."""

import functools
import math
import operator
from typing import Any

import numpy as np

from dpkernels import language as dl
from dpkernels.core.placement import Placement
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_linear, folded, unfolded
from dpkernels.functions.elementwise.catalogue import astype, contiguous
from dpkernels.functions.indexing import runs
from dpkernels.functions.indexing.grouping import RowIndex
from dpkernels.functions.indexing.runs import CHUNK
from dpkernels.functions.indexing.sorting import POSITION_BITS, POSITION_MASK
from dpkernels.functions.shapes import checked_axes, reshape, swap_axes, transpose
from dpkernels.kernels.kernel import Kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language import promotion
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


def _lanes(width: int, tuning: str) -> int:
    if tuning == "gpu":
        return 1 if width % 4 else 4
    return 1 if width < 16 else 16 if width < 64 else 64


@functools.cache
def _take_kernel(lanes: int) -> Kernel:
    @serial_kernel
    def take_rows(item: Item, x: Memory, records: Memory, out: Memory) -> None:
        at, column, width = item.get_id(0), item.get_id(1) * lanes, x.shape[1]
        row = records[at] >> POSITION_BITS
        values = dl.load(x, row * width + column, lanes, 1, (width - column) * (row < x.shape[0]))
        dl.store(out, at * width + column, values, 1, width - column)

    return take_rows


@functools.cache
def _sum_kernels(lanes: int) -> tuple[Kernel, Kernel]:
    def add_row(total: Lanes, at: int, column: int, terms: tuple) -> Lanes:
        records, x = terms
        start = (dl.load(records, at, 1) & POSITION_MASK) * x.shape[1] + column
        return total + dl.load(x, start, lanes, 1, x.shape[1] - column)

    sum_chunk, sum_run = runs.summers(add_row, lanes, exact=False)

    @serial_kernel
    def sum_whole_chunks(item: Item, x: Memory, records: Memory, partials: Memory) -> None:
        chunk, column = item.get_id(0), item.get_id(1) * lanes
        if runs.is_one_run(records, chunk):
            sum_chunk(chunk, column, x.shape[1], (records, x), partials)

    @serial_kernel
    def sum_segments(
        item: Item, x: Memory, records: Memory, starts: Memory, partials: Memory, out: Memory
    ) -> None:
        segment, column, width = item.get_id(0), item.get_id(1) * lanes, x.shape[1]
        total = sum_run(starts[segment], starts[segment + 1], column, width, (records, x), partials)
        dl.store(out, segment * width + column, total, 1, width - column)

    return sum_whole_chunks, sum_segments


def _as_rows(name: str, x: Array, rows: int) -> tuple[Any, int, int]:
    """`x` as a C-ordered matrix, the lanes to walk it with, and the vectors in a row."""
    if x.shape[:1] != (rows,):
        raise ValueError(f"{name}: expected {rows} rows, got an array of shape {x.shape}")
    width = math.prod(x.shape[1:])
    lanes = 1 if x.dtype.kind == "c" else _lanes(width, arrays.device_of(x).tuning)
    return arrays.view(contiguous(x), (rows, width)), lanes, -(-width // lanes)


@custom_op("dk::_take_rows", prepared=True)
def take_rows(x: Array, index: RowIndex) -> Array:
    matrix, lanes, vectors = _as_rows("take", x, index.rows)
    out = arrays.allocate((index.size, *x.shape[1:]), x.dtype, arrays.device_of(x))
    target = arrays.view(out, (index.size, matrix.shape[1]))
    launch(_take_kernel(lanes), (index.size, vectors), matrix, index.records, target)
    return out


@custom_op("dk::_sum_rows", prepared=True)
def sum_rows(x: Array, index: RowIndex) -> Array:
    if x.dtype.kind in "biu":
        x = astype(x, np.uint64 if x.dtype.kind == "u" else np.int64)
    matrix, lanes, vectors = _as_rows("segment_sum", x, index.size)
    device, width, chunks = arrays.device_of(x), matrix.shape[1], index.size // CHUNK
    partials = arrays.allocate((chunks * width,), promotion.working(x.dtype), device)
    out = arrays.allocate((index.rows, *x.shape[1:]), x.dtype, device)
    (whole_chunks, segments), groups = _sum_kernels(lanes), index.grouped()
    launch(whole_chunks, (chunks, vectors), matrix, groups.records, partials)
    flat = arrays.describe(out).flat(0, out.size)
    launch(segments, (index.rows, vectors), matrix, *groups, partials, flat)
    return out


@sum_rows.register_reference
def _sum_rows_reference(x: np.ndarray, index: RowIndex) -> np.ndarray:
    out = np.zeros((index.rows, *x.shape[1:]), x.dtype)
    np.add.at(out, index.to_numpy(), x)
    return out


@take_rows.register_batch
def _take_batch(size: int, batched: tuple[bool, bool], x: Array, index: RowIndex) -> Array:
    joined = index.joined(size, batched[1], apart=batched[0])
    rows = take_rows(folded(size, True, x) if batched[0] else x, joined)
    return unfolded(size, index.records.shape[-1], rows)


@sum_rows.register_batch
def _sum_batch(size: int, batched: tuple[bool, bool], x: Array, index: RowIndex) -> Array:
    if not batched[1]:  # the examples are further columns, and share one sort
        return swap_axes(sum_rows(swap_axes(x, 0, 1), index), 0, 1)
    sums = sum_rows(folded(size, batched[0], x), index.joined(size, True))
    return unfolded(size, index.rows, sums)


def _sample(rng: np.random.Generator, length: int) -> list[tuple]:
    ids = arrays.asarray(np.minimum(rng.integers(0, 40, 300), 4))
    return [(rng.standard_normal((length, 19), np.float32), RowIndex.of("sample", "ids", ids, 6))]


take_rows.register_reference(lambda x, index: x.reshape(index.rows, *x.shape[1:])[index.to_numpy()])
take_rows.register_vjp(lambda grad, out, x, index: (sum_rows(grad, index), None))
sum_rows.register_vjp(lambda grad, out, x, index: (take_rows(grad, index), None))
declare_linear(take_rows, sum_rows)
take_rows.register_samples(lambda rng: _sample(rng, 6))
sum_rows.register_samples(lambda rng: _sample(rng, 300))


def segment_sum(data: Array, segment_ids: Array, num_segments: int | None = None) -> Array:
    """Row k of the result is the sum of the rows of `data` whose id is k. Ids need no order."""
    call = Placement("segment_sum", data=data, segment_ids=segment_ids)
    data, ids = call.arrays
    if ids.shape != data.shape[: ids.ndim] or not ids.ndim:
        raise ValueError(
            f"segment_sum: segment_ids of shape {ids.shape} do not fit data of shape {data.shape}"
        )
    if num_segments is None:
        num_segments = max(int(arrays.asnumpy(ids).max()) + 1, 0) if ids.size else 0
    if operator.index(num_segments) < 0:
        raise ValueError(f"segment_sum: num_segments must not be negative, got {num_segments}")
    index = RowIndex.of("segment_sum", "segment_ids", ids, int(num_segments))
    rows = data if ids.ndim == 1 else reshape(data, (ids.size, *data.shape[ids.ndim :]))
    return call.result(sum_rows(rows, index))


def take(x: Array, indices: Array, axis: int | None = None) -> Any:
    """`x` at the indices along an axis, or of the flattened array, as `np.take`."""
    call = Placement("take", x=x, indices=indices)
    x, indices = call.arrays
    if axis is None:
        x, axis = x if x.ndim == 1 else reshape(x, (x.size,)), 0
    (axis,) = checked_axes("take", axis, x.ndim)
    before, after = range(axis), range(axis + 1, x.ndim)
    index = RowIndex.of("take", "indices", indices, x.shape[axis], wrap=True)
    taken = take_rows(transpose(x, [axis, *before, *after]) if axis else x, index)
    if axis:
        taken = transpose(taken, [*range(1, axis + 1), 0, *after])
    if axis or indices.ndim != 1:
        taken = reshape(taken, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    return call.result(taken)
