"""A batch's indices and offsets: checking them, explaining what is wrong, and repairing it."""

import functools
import itertools
import sys
import traceback
import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.embedding.lookup import layout
from dpkernels.embedding.lookup.layout import (
    ANY_ID,
    BAGS,
    FIRST_BAG,
    NONE,
    OUT_START,
    OUT_STEP,
    POOLINGS,
    ROWS,
    Lookup,
    Table,
)
from dpkernels.embedding.lookup.narrowing import without_wrapping
from dpkernels.functions.elementwise.catalogue import astype, contiguous
from dpkernels.functions.indexing.alarm import Alarm, expect_integers
from dpkernels.functions.views import stacked
from dpkernels.kernels.kernel import builtin_kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array

_INDEX_TYPES = frozenset(map(np.dtype, (np.int32, np.int64)))
_CHECKS_IN_TURN = 8


class BadOffsetsError(ValueError):
    """Offsets that do not rise from 0 to the number of indices."""


class Bags(NamedTuple):
    lookup: Lookup
    indices: Array
    offsets: Array


def index_vector(caller: str, name: str, values: Array) -> Array:
    expect_integers(caller, name, values)
    if values.ndim != 1:
        raise ValueError(f"{caller}: {name} must be 1-D, got shape {values.shape}")
    if values.dtype == np.uint64:
        problem = f"{caller}: {name}[{{at}}] is {{value}}, out of range for any table"
        return without_wrapping(values, np.dtype(np.int64), IndexError, problem)
    return contiguous(values if values.dtype in _INDEX_TYPES else astype(values, np.int64))


def sample_weights(
    caller: str, name: str, values: Any, indices: Array, dtype: DTypeLike = np.float32
) -> Array | None:
    if values is None:
        return None
    if values.dtype.kind != "f":
        raise TypeError(f"{caller}: {name} must hold floats, got {values.dtype}")
    if values.shape != indices.shape:
        raise ValueError(
            f"{caller}: {name} has shape {values.shape}, and the indices {indices.shape}"
        )
    return astype(values, dtype)


def find_bag(
    item: Item, team: int, blocks: Memory, offsets: Memory, count: int, pooling: int
) -> tuple[int, int, int, int, int, int]:
    """How every kernel over bags starts: this work-item's block, its bag (-1 for none) and its
    place in the team, the bag's positions, and where its row of the output starts.

    The positions lie inside the indices whatever the offsets say. Without pooling, each position
    counts as a bag.
    """
    block, sample, member = item.get_id(0), item.get_id(1) // team, item.get_id(1) % team
    bag, first, end = -1, 0, 0
    if pooling == NONE:
        bag, first, last = sample, sample, blocks.shape[0] - 1
        end = sample + (sample < offsets[offsets.size - 1])
        while block < last:
            middle = (block + last + 1) >> 1
            if offsets[blocks[middle, FIRST_BAG]] <= sample:
                block = middle
            else:
                last = middle - 1
    elif sample < blocks[block, BAGS]:
        bag = blocks[block, FIRST_BAG] + sample
        first = min(max(offsets[bag], 0), count)
        end = min(max(offsets[bag + 1], first), count)
    return (
        block,
        bag,
        member,
        first,
        end,
        blocks[block, OUT_START] + sample * blocks[block, OUT_STEP],
    )


@builtin_kernel
def check_offsets(item: Item, offsets: Memory, least: int, count: int, alarm: Memory) -> None:
    at = item.get_id(0)
    following = offsets[at + 1] if at + 1 < offsets.size else count
    if offsets[at] > following or offsets[0] != 0 or offsets[offsets.size - 1] < least:
        alarm[0] = 1


@serial_kernel
def check_indices(
    item: Item, indices: Memory, offsets: Memory, blocks: Memory, team: int, alarm: Memory
) -> None:
    block, member = item.get_id(0), item.get_id(1)
    first, rows, bad = blocks[block, FIRST_BAG], dl.uint64(blocks[block, ROWS]), False
    start = min(max(offsets[first], 0), indices.size)
    for at in range(start + member, min(offsets[first + blocks[block, BAGS]], indices.size), team):
        bad |= not dl.uint64(dl.int64(indices[at])) < rows
    if bad:
        alarm[0] = 1


@builtin_kernel
def ramp(item: Item, step: int, out: Memory) -> None:
    out[item.get_id(0)] = item.get_id(0) * step


@custom_op("dk::_even_offsets", prepared=True)
def even_offsets(bags: int, length: int, device: Device) -> Array:
    offsets = arrays.empty(bags + 1, np.int64, device)
    launch(ramp, bags + 1, length, offsets)
    return offsets


even_offsets.register_reference(lambda bags, length, device: np.arange(bags + 1) * length)
even_offsets.register_samples(lambda: [(5, 3, devices.default_device())])


def expect_valid_offsets(caller: str, offsets: np.ndarray, count: int) -> None:
    if offsets[0] != 0:
        raise BadOffsetsError(f"{caller}: offsets must start at 0, got {offsets[0]}")
    if (falls := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        at = falls[0] + 1
        raise BadOffsetsError(
            f"{caller}: offsets must not fall, "
            f"but offsets[{at}] is {offsets[at]} after {offsets[at - 1]}"
        )
    if offsets[-1] != count:
        raise BadOffsetsError(
            f"{caller}: offsets must end at the number of indices, {count}, got {offsets[-1]}"
        )


def row_counts(lookup: Lookup, offsets: np.ndarray) -> np.ndarray:
    """The size of the table that each position reads."""
    blocks = sorted(lookup.blocks)
    lengths = [offsets[block.first_bag + block.bags] - offsets[block.first_bag] for block in blocks]
    return np.repeat([block.table.rows for block in blocks], lengths)


def _outside(indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return ((indices < 0) | (indices >= rows)) & (rows != ANY_ID)


def conclude(bags: Bags, alarm: Alarm, relied_on: bool = False) -> None:
    """After kernels that ring on a bad index: check the offsets too, and raise on either."""
    count = bags.indices.size
    ends = (0 if bags.lookup.open_ended else count, count)
    launch(check_offsets, bags.offsets.size, bags.offsets, *ends, alarm.flag)
    explain = functools.partial(_expect_valid, bags.lookup)
    alarm.check(explain, bags.indices, bags.offsets, relied_on=relied_on)


def check_beforehand(bags: Bags, alarm: Alarm, is_wanted: bool) -> None:
    """With a pass of its own, so that the host waits for that alone and not for the lookup.
    If that is not wanted, this only loads the kernel, for a longer batch."""
    team = -(-bags.indices.size // (_CHECKS_IN_TURN * max(len(bags.lookup.blocks), 1))) * is_wanted
    for plan in layout.plans(bags.lookup, alarm.flag.device):
        launch(check_indices, (len(plan.blocks), team), *bags[1:], plan.blocks, team, alarm.flag)
    if is_wanted:
        conclude(bags, alarm)


def _expect_valid(lookup: Lookup, *batch: Array) -> None:
    indices, offsets = map(arrays.asnumpy, batch)
    indices = indices[: max(offsets[-1], 0)] if lookup.open_ended else indices
    expect_valid_offsets(lookup.caller, offsets, indices.size)
    rows = row_counts(lookup, offsets)
    if not (outside := _outside(indices, rows) & (indices != np.int64(lookup.padding))).any():
        return
    at = int(np.argmax(outside))
    bag = at if lookup.pooling == NONE else np.searchsorted(offsets, at, "right") - 1
    raise IndexError(
        f"{lookup.caller}: indices[{at}] is {indices[at]} (in bag {bag}), out of range for a table "
        f"of {rows[at]} rows"
    )


def arrange(
    caller: str,
    features: tuple[Table, ...],
    pooling: str,
    indices: Array,
    offsets: Array,
    sizes: Any = None,
) -> Bags:
    """The bags of a feature-major batch. `sizes[feature, rank]` makes its batch sizes variable."""
    indices, offsets = (
        index_vector(caller, "indices", indices),
        index_vector(caller, "offsets", offsets),
    )
    if sizes is not None:
        if pooling == "none":
            raise ValueError(f"{caller}: variable batch sizes need sum or mean pooling")
        if offsets.size != sizes.sum() + 1:
            raise ValueError(
                f"{caller}: the batch sizes add up to {sizes.sum()} bags, "
                "so offsets needs one more "
                f"entry than that, got {offsets.size}"
            )
        counts = tuple(map(tuple, sizes.tolist()))
        lookup = layout.variable_batch(caller, features, counts, POOLINGS[pooling])
        return Bags(lookup, indices, offsets)
    batch = layout.batch_of(caller, offsets, len(features))
    if pooling == "none":
        return Bags(layout.unpooled(caller, features, batch, indices.size), indices, offsets)
    return Bags(layout.fixed_batch(caller, features, batch, POOLINGS[pooling]), indices, offsets)


def in_single_bags(bags: Bags) -> Bags:
    """The same lookup with pooling, for which its offsets are read on the host."""
    if bags.lookup.pooling != NONE:
        return bags
    offsets, count = arrays.asnumpy(bags.offsets), bags.indices.size
    expect_valid_offsets(bags.lookup.caller, offsets, count)
    single = even_offsets(count, 1, arrays.device_of(bags.indices))
    return Bags(layout.single_bags(bags.lookup, offsets), bags.indices, single)


def _mended(indices: np.ndarray, offsets: np.ndarray, lookup: Lookup, warns: bool) -> tuple:
    ordered = np.maximum.accumulate(np.clip(np.concatenate([[0], offsets[1:]]), 0, indices.size))
    ordered[-1] = end = ordered[-1] if lookup.open_ended else indices.size
    bad = np.zeros(indices.size, bool)
    bad[:end] = _outside(indices[:end], row_counts(lookup, ordered))
    try:
        _expect_valid(lookup, indices, offsets)
    except (IndexError, BadOffsetsError) as error:
        if warns:
            counts = f"{bad.sum()} indices and {(ordered != offsets).sum()} offsets"
            warnings.warn(
                f"repaired {counts}. The first: {error}", RuntimeWarning, stacklevel=user_level()
            )
    return np.where(bad, 0, indices).astype(indices.dtype), ordered.astype(offsets.dtype)


def user_level() -> int:
    """The stacklevel of the first caller outside the library."""
    frames = traceback.walk_stack(sys._getframe(1))
    own = itertools.takewhile(
        lambda pair: pair[0].f_globals.get("__name__", "dpkernels").startswith("dpkernels"), frames
    )
    return len(list(own)) + 1


@custom_op("dk::_repaired")
def repaired(indices: Array, offsets: Array, lookup: Lookup, warns: bool) -> tuple[Array, ...]:
    """Copies with the offsets clamped into order and bad indices at 0, for each leading index."""
    hosts = [arrays.asnumpy(each) for each in (indices, offsets)]
    for at in np.ndindex(indices.shape[:-1]):
        hosts[0][at], hosts[1][at] = _mended(hosts[0][at], hosts[1][at], lookup, warns)
    return tuple(arrays.upload(each, arrays.device_of(indices)) for each in hosts)


@repaired.register_batch
def _repaired_batch(size: int, batched: tuple, *arguments: Any) -> tuple[Array, ...]:
    return repaired(*(stacked(size, batched[n], arguments[n]) for n in (0, 1)), *arguments[2:])


@repaired.register_samples
def _samples() -> list[tuple]:
    lookup = layout.fixed_batch("sample", (Table(0, 5, 8, 0),), 2, layout.SUM)
    return [(np.array([1, 7, -1]), np.array([1, 5, 2]), lookup, False)]


repaired.register_reference(_mended)
