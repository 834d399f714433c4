"""Reading and writing planes across one axis, at distinct places that are known only on the device.

They cost the planes, whatever the size and the strides of the array.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import Part, declare_linear, declare_reads, keeps_leading_axes
from dpkernels.functions.elementwise.catalogue import contiguous, copy, full
from dpkernels.functions.elementwise.evaluation import assign
from dpkernels.functions.indexing.alarm import Alarm, expect_integers
from dpkernels.functions.indexing.segments import row_lanes
from dpkernels.functions.indexing.sorting import MAX_KEYS, POSITION_BITS
from dpkernels.functions.views import broadcast_to, normal_sample, stacked, strides_in
from dpkernels.kernels.kernel import builtin_kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Shape

_READ, _WRITE, _ADD = range(3)


@serial_kernel
def move_planes(
    item: Item, x: Memory, start: int, steps: tuple, sizes: tuple, records: Memory, part: Memory,
    lanes: dl.constexpr, way: dl.constexpr,
) -> None:  # fmt: skip
    """`x` has the axes (example, before, place, after), and `part` is dense in the same."""
    line, at, column = item.get_id(0), item.get_id(1), item.get_id(2) * lanes
    before, places, count, width = sizes
    example = line // before
    place = records[example * count + at] >> POSITION_BITS
    there = start + example * steps[0] + line % before * steps[1] + place * steps[2]
    there, here = there + column * steps[3], (line * count + at) * width + column
    inside = (width - column) * (place < places)
    if way == _READ:
        dl.store(part, here, dl.load(x, there, lanes, steps[3], inside), 1, width - column)
    else:
        values = dl.load(part, here, lanes, 1, inside)
        if way == _ADD:
            values += dl.load(x, there, lanes, steps[3], inside)
        dl.store(x, there, values, steps[3], inside)


def _part_shape(x: Array, records: Array, axis: int) -> Shape:
    return *x.shape[:axis], records.shape[-1], *x.shape[axis + 1 :]


def _move(x: Array, records: Array, axis: int, part: Array, way: int) -> None:
    """The records' leading axes are the first of `x`, and each example there has its own places."""
    leading, found = records.ndim - 1, arrays.describe(x)
    if x.shape[:leading] != records.shape[:-1] or part.shape != _part_shape(x, records, axis):
        raise ValueError(f"indexing: places {records.shape} do not fit {x.shape} and {part.shape}")
    cuts = (0, leading, axis, axis + 1, x.ndim)
    examples, before, places, width = sizes = tuple(
        math.prod(x.shape[first:end]) for first, end in itertools.pairwise(cuts)
    )
    if (steps := strides_in(sizes, found) if x.size else (0,) * 4) is None:
        _move(dense := copy(x), records, axis, part, way)
        return None if way == _READ else assign(x, dense)
    (low, high), count = found.reach(), records.shape[-1]
    lanes = 1 if x.dtype.kind == "c" else row_lanes(width, found.device.tuning)
    flat = (arrays.describe(contiguous(each)).flat(0, each.size) for each in (records, part))
    extent = (examples * before, count, -(-width // lanes))
    geometry = -low, steps, (before, places, count, width)
    return launch(move_planes, extent, found.flat(low, high), *geometry, *flat, lanes, way)


@custom_op("dk::_planes", prepared=True)
def planes(x: Array, records: Array, axis: int) -> Array:
    """A record whose key is the axis's size gives zeros."""
    out = arrays.allocate(_part_shape(x, records, axis), x.dtype, arrays.device_of(x))
    _move(x, records, axis, out, _READ)
    return out


@custom_op("dk::_with_planes", prepared=True)
def with_planes(x: Array, records: Array, axis: int, part: Array, adds: bool) -> Array:
    _move(out := copy(x), records, axis, part, _ADD if adds else _WRITE)
    return out


@custom_op("dk::_put_planes", mutates="x", prepared=True)
def put_planes(x: Array, records: Array, axis: int, part: Array) -> None:
    if (found := arrays.describe(x)).repeats_elements():
        raise ValueError("indexing: cannot write to a broadcast view, whose elements share memory")
    records, part = (copy(y) if arrays.describe(y).overlaps(found) else y for y in (records, part))
    _move(x, records, axis, part, _WRITE)


def _zeros(shape: Shape, like: Array) -> Array:
    return broadcast_to(full((), 0, like.dtype, arrays.device_of(like)), shape)


@planes.register_vjp
def _planes_gradient(grad: Array, out: Array, x: Array, records: Array, axis: int) -> tuple:
    def alone() -> Array:
        return with_planes(_zeros(x.shape, grad), records, axis, grad, False)

    return Part(alone, lambda total: with_planes(total, records, axis, grad, True)), None, None


@with_planes.register_vjp
def _with_planes_gradient(
    grad: Array, out: Array, x: Array, records: Array, axis: int, part: Array, adds: bool,
    needs: Sequence[bool],
) -> tuple:  # fmt: skip
    of_part = planes(grad, records, axis) if needs[3] else None
    if needs[0] and not adds:
        grad = with_planes(grad, records, axis, _zeros(part.shape, grad), False)
    return grad, None, None, of_part, None


@planes.register_batch
def _planes_batch(size: int, batched: tuple, x: Array, records: Array, axis: int) -> Array:
    return planes(stacked(size, batched[0], x), stacked(size, batched[1], records), axis + 1)


def _for_batch(
    size: int, batched: tuple, x: Array, records: Array, axis: int, part: Array
) -> tuple:
    x, records, part = (stacked(size, batched[n], y) for n, y in ((0, x), (1, records), (3, part)))
    return x, records, axis + 1, part


with_planes.register_batch(lambda *given: with_planes(*_for_batch(*given[:-1]), given[-1]))
put_planes.register_batch(lambda *given: put_planes(*_for_batch(*given)))
with_planes.register_jvp(
    lambda moved, out, x, records, axis, part, adds: with_planes(
        moved[0], records, axis, moved[3], adds
    )
)
put_planes.rules.pure = lambda *given: with_planes(*given, False)
declare_linear(planes)
declare_reads(with_planes, lambda moving: {1})


def _lines(records: np.ndarray, x: np.ndarray, axis: int) -> Iterator[tuple[tuple, tuple]]:
    """For each record that names a plane, the index of that in `x`, and in the part."""
    for (*example, at), record in np.ndenumerate(records):
        first = (*example, *[slice(None)] * (axis - len(example)))
        if (place := record >> POSITION_BITS) < x.shape[axis]:
            yield (*first, place), (*first, at)


@planes.register_reference
def _planes_reference(x: np.ndarray, records: np.ndarray, axis: int) -> np.ndarray:
    out = np.zeros(_part_shape(x, records, axis), x.dtype)
    for there, here in _lines(records, x, axis):
        out[here] = x[there]
    return out


@put_planes.register_reference
def _put_reference(
    x: np.ndarray, records: np.ndarray, axis: int, part: np.ndarray, adds: bool = False
) -> None:
    for there, here in _lines(records, x, axis):
        x[there] = x[there] + part[here] if adds else part[here]


@with_planes.register_reference
def _with_reference(
    x: np.ndarray, records: np.ndarray, axis: int, part: np.ndarray, adds: bool
) -> np.ndarray:
    _put_reference(out := x.copy(), records, axis, part, adds)
    return out


def _sample(rng: np.random.Generator) -> tuple:
    records = np.array([4, 5, 0], np.int64) << POSITION_BITS
    return normal_sample(rng, 2, 5, 19), records, 1, normal_sample(rng, 2, 3, 19)


planes.register_samples(lambda rng: [_sample(rng)[:3]])
with_planes.register_samples(lambda rng: [(*_sample(rng), adds) for adds in (False, True)])
put_planes.register_samples(lambda rng: [_sample(rng)])


@builtin_kernel
def make_slice_records(
    item: Item, starts: Memory, reach: int, step: int, count: int, size: int, records: Memory,
    alarm: Memory,
) -> None:  # fmt: skip
    at = item.get_id(0)
    start = dl.int64(starts[at // count])
    place: Lanes = start + at % count * step + (size if start < 0 else 0)
    wrapped = start < 0 and starts[at // count] > 0
    if place < 0 or place >= size or (start < 0) != (start + reach < 0) or wrapped:
        alarm[0], place = 1, size
    records[at] = place << POSITION_BITS


def _expect_inside(reach: int, step: int, size: int, starts: Array) -> None:
    for start in map(int, arrays.asnumpy(starts).ravel()):
        chosen = range(size)[start : start + reach : step]
        if len(chosen) != len(range(0, reach, step)) or not -size <= start < size:
            raise IndexError(
                f"the slice {start}:{start + reach} is out of bounds for an axis of size {size}; "
                "one that starts at a traced integer cannot be cut short"
            )


@custom_op("dk::_slice_records", prepared=True)
def slice_records(start: Array, reach: int, step: int, size: int) -> Array:
    """For `start : start + reach : step` in an axis, along a new last axis of `start`."""
    expect_integers("indexing", "a slice's start", start)
    if size >= MAX_KEYS:
        raise ValueError(f"indexing: a traced slice needs an axis below {MAX_KEYS:,}, got {size:,}")
    starts, count = (
        arrays.describe(contiguous(start)).flat(0, start.size),
        len(range(0, reach, step)),
    )
    records, alarm = (
        arrays.empty((*start.shape, count), np.int64, starts.device),
        Alarm(starts.device),
    )
    flat = arrays.describe(records).flat(0, records.size)
    launch(make_slice_records, records.size, starts, reach, step, count, size, flat, alarm.flag)
    alarm.check(functools.partial(_expect_inside, reach, step, size), start)
    return records


keeps_leading_axes(slice_records)
slice_records.register_reference(
    lambda start, reach, step, size: (
        (start.astype(np.int64)[..., None] % size + np.arange(0, reach, step)) << POSITION_BITS
    )
)
slice_records.register_samples(lambda rng: [(np.array([2, -7]), 5, 2, 9)])
