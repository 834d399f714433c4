"""`take` and `segment_sum`, which are each other's gradients, and the other sums by segment."""

import functools
import math
import operator

import numpy as np

from dpkernels import language as dl
from dpkernels.core.op import Op
from dpkernels.core.placement import Placement, placed
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_linear
from dpkernels.core.tracer import as_constant
from dpkernels.functions import reductions
from dpkernels.functions.elementwise.catalogue import astype, full, maximum
from dpkernels.functions.elementwise.evaluation import dense
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.elementwise.tasks import Gathering, Named, Task
from dpkernels.functions.indexing import runs
from dpkernels.functions.indexing.grouping import RowIndex
from dpkernels.functions.indexing.runs import CHUNK
from dpkernels.functions.indexing.sorting import POSITION_BITS, POSITION_MASK
from dpkernels.functions.reducers.kernels import neutral, plus
from dpkernels.functions.views import checked_axes, folded, reshape, swap_axes, transpose, unfolded
from dpkernels.kernels.kernel import Kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language import promotion
from dpkernels.language.expression import Expression
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.strided import Strided


def row_lanes(width: int, tuning: str) -> int:
    if tuning == "gpu":
        return 1 if width % 4 else 4
    return 1 if width < 16 else 16 if width < 64 else 64


@serial_kernel
def copy_rows(item: Item, x: Memory, records: Memory, out: Memory, lanes: dl.constexpr) -> None:
    at, column, width = item.get_id(0), item.get_id(1) * lanes, x.shape[1]
    row = records[at] >> POSITION_BITS
    values = dl.load(x, row * width + column, lanes, 1, (width - column) * (row < x.shape[0]))
    dl.store(out, at * width + column, values, 1, width - column)


@functools.cache
def _sum_kernels(lanes: int, largest_of: np.dtype | None) -> tuple[Kernel, Kernel]:
    combine = plus if largest_of is None else max
    start_value = 0 if largest_of is None else neutral("max", promotion.working(largest_of))

    def add_row(total: Lanes, at: int, column: int, terms: tuple) -> Lanes:
        records, x = terms
        start = (dl.load(records, at, 1) & POSITION_MASK) * x.shape[1] + column
        return combine(total, dl.load(x, start, lanes, 1, x.shape[1] - column))

    sum_chunk, sum_run = runs.summers(add_row, lanes, False, combine, start_value)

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


def _as_rows(x: Strided) -> tuple[Strided, int, int]:
    """`x` as a C-ordered matrix, the lanes to walk it with, and the vectors in a row."""
    width = math.prod(x.shape[1:])
    lanes = 1 if x.dtype.kind == "c" else row_lanes(width, x.device.tuning)
    return dense(x).arranged((x.shape[0], width)), lanes, -(-width // lanes)


def _with_rows(name: str, x: Array, rows: int) -> Strided:
    if x.shape[:1] != (rows,):
        raise ValueError(f"{name}: expected {rows} rows, got an array of shape {x.shape}")
    return arrays.describe(x)


def _launch_copies(task: Task) -> None:
    (x, records), target = task.arrays, _as_rows(task.targets[0])[0]
    matrix, lanes, vectors = _as_rows(x)
    launch(copy_rows, (target.shape[0], vectors), matrix, records, target, lanes)


_TAKE = Named("take", ("x", "records"), Expression.trace(lambda x, records: (x, records), 2))


@custom_op("dk::_take_rows", prepared=True)
def take_rows(x: Array, index: RowIndex) -> Array:
    operands = [_with_rows("take", x, index.rows), arrays.describe(index.records)]
    out = arrays.allocate((index.size, *x.shape[1:]), x.dtype, arrays.device_of(x))
    Task(_TAKE, operands, [arrays.describe(out)], Gathering(_launch_copies)).submit()
    return out


@custom_op("dk::_sum_rows", prepared=True)
def sum_rows(x: Array, index: RowIndex) -> Array:
    if x.dtype.kind in "biu":
        x = astype(x, np.uint64 if x.dtype.kind == "u" else np.int64)
    return _by_segment("segment_sum", x, index, None)


@custom_op("dk::_max_rows", prepared=True)
def max_rows(x: Array, index: RowIndex) -> Array:
    if x.dtype.kind in "bc":
        raise TypeError(f"segment_max: expected real numbers, got {x.dtype}")
    return _by_segment("segment_max", x, index, x.dtype)


def _by_segment(name: str, x: Array, index: RowIndex, largest_of: np.dtype | None) -> Array:
    matrix, lanes, vectors = _as_rows(_with_rows(name, x, index.size))
    device, width, chunks = arrays.device_of(x), matrix.shape[1], index.size // CHUNK
    partials = arrays.allocate((chunks * width,), promotion.working(x.dtype), device)
    out = arrays.allocate((index.rows, *x.shape[1:]), x.dtype, device)
    (whole_chunks, segments), groups = _sum_kernels(lanes, largest_of), index.grouped()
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


def _segments_batch(op: Op, size: int, batched: tuple, x: Array, index: RowIndex) -> Array:
    if not batched[1]:  # the examples are further columns, and share one sort
        return swap_axes(op(swap_axes(x, 0, 1), index), 0, 1)
    return unfolded(size, index.rows, op(folded(size, batched[0], x), index.joined(size, True)))


@max_rows.register_reference
def _max_rows_reference(x: np.ndarray, index: RowIndex) -> np.ndarray:
    out = np.full((index.rows, *x.shape[1:]), neutral("max", x.dtype))
    np.maximum.at(out, index.to_numpy(), x)
    return out


def _shared_out(values: Array, out: Array, x: Array, index: RowIndex) -> Array:
    """Among the rows that attain their segment's maximum."""
    attains = reductions.attains(as_constant(x), take_rows(as_constant(out), index))
    ties = sum_rows(astype(attains, promotion.working(x.dtype)), index)
    return reductions.shared(attains, values, take_rows(ties, index))


sum_rows.register_batch(functools.partial(_segments_batch, sum_rows))
max_rows.register_batch(functools.partial(_segments_batch, max_rows))
max_rows.register_vjp(lambda grad, out, x, i: (_shared_out(take_rows(grad, i), out, x, i), None))
max_rows.register_jvp(lambda moved, out, x, i: sum_rows(_shared_out(moved[0], out, x, i), i))


def _sample(rng: np.random.Generator, length: int) -> list[tuple]:
    ids = arrays.asarray(np.minimum(rng.integers(0, 40, 300), 4))
    return [(rng.standard_normal((length, 19), np.float32), RowIndex.of("sample", "ids", ids, 6))]


take_rows.register_reference(lambda x, index: x.reshape(index.rows, *x.shape[1:])[index.to_numpy()])
take_rows.register_vjp(lambda grad, out, x, index: (sum_rows(grad, index), None))
sum_rows.register_vjp(lambda grad, out, x, index: (take_rows(grad, index), None))
declare_linear(take_rows, sum_rows)
take_rows.register_samples(lambda rng: _sample(rng, 6))
sum_rows.register_samples(lambda rng: _sample(rng, 300))
max_rows.register_samples(lambda rng: _sample(rng, 300))


def _segments(name: str, data: Array, ids: Array, count: int | None) -> tuple[Array, RowIndex]:
    if ids.shape != data.shape[: ids.ndim] or not ids.ndim:
        raise ValueError(
            f"{name}: segment_ids of shape {ids.shape} do not fit data of shape {data.shape}"
        )
    if count is None:
        count = max(int(arrays.asnumpy(ids).max()) + 1, 0) if ids.size else 0
    if operator.index(count) < 0:
        raise ValueError(f"{name}: num_segments must not be negative, got {count}")
    rows = data if ids.ndim == 1 else reshape(data, (ids.size, *data.shape[ids.ndim :]))
    return rows, RowIndex.of(name, "segment_ids", ids, int(count))


def segment_sum(data: Array, segment_ids: Array, num_segments: int | None = None) -> Array:
    """Row k of the result is the sum of the rows of `data` whose id is k. Ids need no order."""
    call = Placement("segment_sum", data=data, segment_ids=segment_ids)
    data, ids = call.arrays
    return call.result(sum_rows(*_segments("segment_sum", data, ids, num_segments)))


_mean = fixed(lambda total, count: total / maximum(count, 1), "segment_mean")


@placed("data", "segment_ids")
def segment_mean(data: Array, segment_ids: Array, num_segments: int | None = None) -> Array:
    """As `segment_sum`, for the mean. An empty segment gives 0."""
    rows, index = _segments("segment_mean", data, segment_ids, num_segments)
    dtype, device = reductions.inexact_type(rows), arrays.device_of(rows)
    counts = sum_rows(full((index.size, *[1] * (rows.ndim - 1)), 1, np.int64, device), index)
    wide = promotion.working(dtype)
    return astype(
        _mean(sum_rows(astype(rows, wide), index), astype(counts, np.finfo(wide).dtype)), dtype
    )


@placed("data", "segment_ids")
def segment_max(data: Array, segment_ids: Array, num_segments: int | None = None) -> Array:
    """As `segment_sum`, for the maximum. An empty segment gives -inf, or the least integer."""
    return max_rows(*_segments("segment_max", data, segment_ids, num_segments))


def take(x: Array, indices: Array, axis: int | None = None) -> Array:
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
