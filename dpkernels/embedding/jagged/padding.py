"""Between jagged rows and padded ones. Each way is the other's gradient.

Several jagged axes are converted one at a time: the padded rows of one are the values of the next.
"""

import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_linear
from dpkernels.embedding.jagged.offsets import (
    Bounds,
    checked_offsets,
    expect_vector,
    row_holding,
    size_of,
)
from dpkernels.functions.elementwise.catalogue import add
from dpkernels.functions.elementwise.evaluation import STREAM_BYTES
from dpkernels.functions.ordering.keys import flat
from dpkernels.functions.views import stacked
from dpkernels.kernels.kernel import serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language import promotion
from dpkernels.language.types import Item, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import Number, derive

_TILES = {"cpu": (16, 256), "gpu": (4, 1)}  # the lanes of a vector, and a work-item's vectors


@serial_kernel
def pad_rows(
    item: Item, values: Memory, offsets: Memory, rows: int, count: int, width: int, room: int,
    padding: float, stream: bool, out: Memory, lanes: dl.constexpr, turns: dl.constexpr,
) -> None:  # fmt: skip
    """A row is one run of elements. Each line of offsets has values of its own."""
    number, first = item.get_id(0), item.get_id(1) * turns * lanes
    line = number // rows
    start = min(max(offsets[number + line], 0), count)
    source = (line * count + start) * width
    length = (min(offsets[number + line + 1], count) - start) * width
    for at in range(first, min(first + turns * lanes, room), lanes):
        found = dl.load(values, source + at, lanes, 1, max(length - at, 0), padding)
        if stream and at + lanes <= room:
            dl.store(out, number * room + at, found, 1, lanes, True)
        else:
            dl.store(out, number * room + at, found, 1, room - at)


@serial_kernel
def unpad_rows(
    item: Item, dense: Memory, offsets: Memory, rows: int, count: int, width: int, most: int,
    out: Memory, lanes: dl.constexpr, turns: dl.constexpr,
) -> None:  # fmt: skip
    number, first = item.get_id(0), item.get_id(1) * turns * lanes
    line, position = number // count, number % count
    row = row_holding(offsets, line * (rows + 1), rows + 1, position)
    place = position - offsets[line * (rows + 1) + max(row, 0)]
    held = width * (0 <= row < rows and 0 <= place < most)
    source = ((line * rows + row) * most + place) * width
    for at in range(first, min(first + turns * lanes, width), lanes):
        found = dl.load(dense, source + at, lanes, 1, max(held - at, 0))
        dl.store(out, number * width + at, found, 1, width - at)


def _tiled(x: Array, run: int) -> tuple[int, int, int]:
    """The lanes, the turns, and the work-items for a run of elements."""
    lanes, turns = _TILES[arrays.device_of(x).tuning]
    return lanes, turns, -(-run // (lanes * turns))


@custom_op("dk::_pad_rows", prepared=True)
def _padded(values: Array, offsets: Array, most: int, padding: float | Number) -> Array:
    """From (..., positions, *inner) to (..., rows, most, *inner), for offsets (..., rows + 1)."""
    *lines, rows = (*offsets.shape[:-1], offsets.shape[-1] - 1)
    count, *inner = values.shape[len(lines) :]
    width, device = math.prod(inner), arrays.device_of(values)
    out = arrays.empty((*lines, rows, most, *inner), values.dtype, device)
    *tile, parts = _tiled(values, most * width)
    filling = derive(promotion.working(values.dtype).type, padding)
    stream = device.tuning == "cpu" and arrays.describe(out).nbytes >= STREAM_BYTES
    given = (flat(values), flat(offsets), rows, count, width, most * width, filling, stream)
    launch(pad_rows, (math.prod(lines) * rows, parts), *given, flat(out), *tile)
    return out


@custom_op("dk::_unpad_rows", prepared=True)
def _unpadded(dense: Array, offsets: Array, count: int) -> Array:
    """Positions that `dense` has no place for are zeros."""
    lines, (rows, most, *inner) = offsets.shape[:-1], dense.shape[offsets.ndim - 1 :]
    if offsets.shape[-1] != rows + 1:
        raise ValueError(f"{rows} padded rows need {rows + 1} offsets, got {offsets.shape[-1]}")
    out = arrays.empty((*lines, count, *inner), dense.dtype, arrays.device_of(dense))
    *tile, parts = _tiled(dense, width := math.prod(inner))
    given = (flat(dense), flat(offsets), rows, count, width, most)
    launch(unpad_rows, (math.prod(lines) * count, parts), *given, flat(out), *tile)
    return out


@_padded.register_reference
def _padded_reference(
    values: np.ndarray, offsets: np.ndarray, most: int, padding: float
) -> np.ndarray:
    out = np.full((len(offsets) - 1, most, *values.shape[1:]), padding, values.dtype)
    for row, first, end in zip(out, offsets, offsets[1:]):
        row[: end - first] = values[first:end][:most]
    return out


@_unpadded.register_reference
def _unpadded_reference(dense: np.ndarray, offsets: np.ndarray, count: int) -> np.ndarray:
    out = np.zeros((count, *dense.shape[2:]), dense.dtype)
    for row, first, end in zip(dense, offsets, offsets[1:]):
        out[first:end][: len(row)] = row[: end - first]
    return out


@_padded.register_vjp
def _padded_vjp(grad: Array, out: Array, values: Array, offsets: Array, *_: object) -> tuple:
    return _unpadded(grad, offsets, values.shape[offsets.ndim - 1]), None, None, None


@_unpadded.register_vjp
def _unpadded_vjp(grad: Array, out: Array, dense: Array, offsets: Array, count: int) -> tuple:
    return _padded(grad, offsets, dense.shape[offsets.ndim], 0.0), None, None


_padded.register_jvp(lambda moved, out, x, offsets, most, _: _padded(moved[0], offsets, most, 0.0))
declare_linear(_unpadded)
for _op in (_padded, _unpadded):
    _op.register_batch(
        lambda size, batched, x, offsets, *rest, op=_op: op(
            stacked(size, batched[0], x), stacked(size, batched[1], offsets), *rest
        )
    )
_OFFSETS = np.array([1, 3, 3, 8])
_padded.register_samples(lambda rng: [(rng.standard_normal((9, 19), np.float32), _OFFSETS, 3, 2.0)])
_unpadded.register_samples(lambda rng: [(rng.standard_normal((3, 4, 19), np.float32), _OFFSETS, 9)])


def _levels(caller: str, name: str, given: list[Array], last: Bounds) -> list[Array]:
    """Each axis's offsets point among the rows of the next."""
    bounds = [
        Bounds(caller, f"{name}[{n}]", len(inner) - 1, f"the number of rows in {name}[{n + 1}]")
        for n, inner in enumerate(given[1:])
    ]
    bounds.append(last._replace(name=f"{name}[{len(given) - 1}]"))
    return [checked_offsets(*pair) for pair in reversed(list(zip(given, bounds)))][::-1]


def _expect_jagged(caller: str, name: str, offsets: list[Array], x: Array) -> None:
    if not offsets or any(each is None for each in offsets):
        raise ValueError(f"{caller}: {name} needs an array for each jagged axis, and at least one")
    for number, each in enumerate(offsets):
        expect_vector(caller, f"{name}[{number}]", each)
    if x.dtype.kind == "c":
        raise TypeError(f"{caller}: expected real numbers, got {x.dtype}")


def _expect_padding(caller: str, dtype: np.dtype, padding: float) -> float:
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= padding <= np.iinfo(dtype).max:
        raise ValueError(f"{caller}: padding_value {padding} does not fit values of {dtype}")
    return padding


@custom_op("fbgemm::jagged_to_padded_dense", composite=True)
def jagged_to_padded_dense(
    values: Array, offsets: list[Array], max_lengths: Sequence[int], padding_value: float = 0.0
) -> Array:
    """An array of (rows, *max_lengths, *values.shape[1:]). Longer rows are cut."""
    return _dense("jagged_to_padded_dense", values, offsets, max_lengths, padding_value)


@custom_op("fbgemm::jagged_to_padded_dense_forward", composite=True)
def jagged_to_padded_dense_forward(
    values: Array, offsets: list[Array], max_lengths: Sequence[int], padding_value: float = 0.0
) -> Array:
    """The same as `jagged_to_padded_dense`."""
    return _dense("jagged_to_padded_dense_forward", values, offsets, max_lengths, padding_value)


@custom_op("fbgemm::jagged_2d_to_dense", composite=True)
def jagged_2d_to_dense(values: Array, offsets: Array, max_sequence_length: int) -> Array:
    """An array of (rows, max_sequence_length, width), padded with zeros. Longer rows are cut."""
    if values.ndim != 2:
        raise ValueError(f"jagged_2d_to_dense: values must be 2-D, got shape {values.shape}")
    return _dense("jagged_2d_to_dense", values, [offsets], [max_sequence_length], 0.0)


def _dense(
    caller: str, values: Array, offsets: list[Array], max_lengths: Sequence[int], padding: float
) -> Array:
    _expect_jagged(caller, "offsets", offsets, values)
    if not isinstance(max_lengths, Sequence):
        raise TypeError(f"{caller}: max_lengths must be a list of integers, got {max_lengths!r}")
    lengths = list(map(operator.index, max_lengths))
    if len(lengths) != len(offsets) or min(lengths) < 0 or not values.ndim:
        raise ValueError(
            f"{caller}: expected values with an axis, and a length of at least 0 for each of "
            f"{len(offsets)} jagged axes; got the shape {values.shape} and max_lengths {lengths}"
        )
    padding = derive(_expect_padding, caller, values.dtype, padding)
    levels = _levels(caller, "offsets", offsets, Bounds(caller, "", len(values), "len(values)"))
    for level, most in zip(levels[::-1], lengths[::-1]):
        values = _padded(values, level, most, padding)
    return values


def _jagged(dense: Array, offsets: list[Array], last: Bounds, name: str = "x_offsets") -> Array:
    if dense.ndim <= len(offsets) or len(dense) != len(offsets[0]) - 1:
        raise ValueError(
            f"{last.caller}: {name} describes {len(offsets[0]) - 1} rows and {len(offsets)} "
            f"jagged axes, which a dense array of shape {dense.shape} does not have"
        )
    counts = [*(len(inner) - 1 for inner in offsets[1:]), last.end]
    for level, count in zip(_levels(last.caller, name, offsets, last), counts):
        dense = _unpadded(dense, level, count)
    return dense


@custom_op("fbgemm::dense_to_jagged", composite=True)
def dense_to_jagged(
    dense: Array,
    x_offsets: list[Array],
    total_L: int | None = None,
) -> tuple[Array, list[Array]]:
    """The values at the offsets' positions, with zeros where `dense` has none; and the offsets."""
    return _values("dense_to_jagged", "x_offsets", dense, x_offsets, total_L), x_offsets


@custom_op("fbgemm::dense_to_jagged_forward", composite=True)
def dense_to_jagged_forward(
    dense: Array, x_offsets: list[Array], total_L: int | None = None
) -> Array:
    """The values of `dense_to_jagged` alone."""
    return _values("dense_to_jagged_forward", "x_offsets", dense, x_offsets, total_L)


@custom_op("fbgemm::jagged_to_padded_dense_backward", composite=True)
def jagged_to_padded_dense_backward(
    grad_output: Array, offsets: list[Array], total_L: int
) -> Array:
    """The gradient of the `total_L` values that were padded, which is zero where a row was cut."""
    return _values("jagged_to_padded_dense_backward", "offsets", grad_output, offsets, total_L)


def _values(caller: str, name: str, dense: Array, offsets: list[Array], size: int | None) -> Array:
    _expect_jagged(caller, name, offsets, dense)
    count = max(size_of(caller, "total_L", size, offsets[-1]), 0)
    last = Bounds(caller, "", count, "the last" if size is None else "total_L")
    return _jagged(dense, offsets, last, name)


@custom_op("fbgemm::jagged_dense_elementwise_add_jagged_output", composite=True)
def jagged_dense_elementwise_add_jagged_output(
    x_values: Array, x_offsets: list[Array], y: Array
) -> tuple[Array, list[Array]]:
    """The values plus `y` wherever that has a place for them; and the offsets."""
    caller = "jagged_dense_elementwise_add_jagged_output"
    _expect_jagged(caller, "x_offsets", x_offsets, y)
    if not x_values.ndim or x_values.shape[1:] != y.shape[len(x_offsets) + 1 :]:
        raise ValueError(
            f"{caller}: x_values of shape {x_values.shape} and y of shape {y.shape} must agree "
            "in the axes after the jagged ones"
        )
    last = Bounds(caller, "", len(x_values), "len(x_values)")
    return add(x_values, _jagged(y, x_offsets, last)), x_offsets


def _sample(rng: np.random.Generator) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
    values, dense = (rng.standard_normal(shape, np.float32) for shape in ((9, 5), (2, 2, 3, 5)))
    return values, [np.array([0, 0, 3], np.int32), _OFFSETS], dense


@jagged_to_padded_dense_forward.register_samples
@jagged_to_padded_dense.register_samples
def _padding_samples(rng: np.random.Generator) -> Iterator[Sequence[object]]:
    yield *_sample(rng)[:2], [2, 3], -1.0


for _op in (dense_to_jagged, dense_to_jagged_forward, jagged_to_padded_dense_backward):
    _op.register_samples(lambda rng: [(*_sample(rng)[:0:-1], 9)])
jagged_2d_to_dense.register_samples(lambda rng: [(_sample(rng)[0], _OFFSETS, 3)])
jagged_dense_elementwise_add_jagged_output.register_samples(lambda rng: [_sample(rng)])
