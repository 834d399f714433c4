"""Splitting each bag's indices among ranks that hold blocks of a table's rows."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.embedding.jagged.offsets import Bounds, expect_vector, offsets_of
from dpkernels.functions.elementwise.catalogue import astype
from dpkernels.functions.indexing.alarm import Alarm, expect_in_range
from dpkernels.functions.indexing.grouping import RowIndex
from dpkernels.functions.indexing.segments import take_rows
from dpkernels.functions.indexing.sorting import POSITION_BITS, POSITION_MASK
from dpkernels.functions.ordering.keys import flat
from dpkernels.functions.views import reshape
from dpkernels.kernels.kernel import serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

# A feature's row of settings. Its block's bounds, if it has any, follow from _BOUNDS on.
_FIRST_BAG, _BLOCK, _BLOCKS, _KEEPS, _BOUND_COUNT, _BOUNDS = range(6)
_BAGS = {"cpu": 256, "gpu": 1}  # of a work-item


def _last_within(settings: Memory, row: int, value: np.uint64) -> int:
    low, high = 0, settings[row, _BOUND_COUNT]
    while low < high:
        middle = (low + high) >> 1
        if settings[row, _BOUNDS + middle] <= value:
            low = middle + 1
        else:
            high = middle
    return low - 1


@serial_kernel
def find_buckets(
    item: Item, indices: Memory, offsets: Memory, settings: Memory, ranks: int, buckets: Memory,
    renamed: Memory,
) -> None:  # fmt: skip
    """Indices count as unsigned. Those past their table are dealt out in turn."""
    bag, feature, last = item.get_id(0), 0, settings.shape[0] - 1
    while feature < last:
        middle = (feature + last + 1) >> 1
        if settings[middle, _FIRST_BAG] <= bag:
            feature = middle
        else:
            last = middle - 1
    unused, size = dl.uint64(64 - 8 * indices.itemsize), dl.uint64(ranks)
    block, blocks = dl.uint64(settings[feature, _BLOCK]), dl.uint64(settings[feature, _BLOCKS])
    own, bounds, keeps = blocks // size, settings[feature, _BOUND_COUNT], settings[feature, _KEEPS]
    for at in range(offsets[bag], min(offsets[bag + 1], indices.size)):
        index = dl.uint64(dl.int64(dl.load(indices, at, 1))) << unused >> unused
        if bounds:
            end = dl.uint64(settings[feature, _BOUNDS + bounds - 1])
            place = index % blocks * end // blocks if block == 0 else index
            found = _last_within(settings, feature, place)
            rank, row = dl.uint64(found) if found < ranks else index % size, index // blocks
            if block != 0:
                first = dl.uint64(settings[feature, _BOUNDS + found])
                row = index - first if found < ranks else index // size
        elif block != 0 and index // block < blocks:
            rank = index // block if own == 1 else index // block // own
            row = index - rank * own * block
        else:
            rank, row = index % blocks // own, index // blocks
        dl.store(buckets, at, dl.cast(rank, buckets.dtype))
        dl.store(renamed, at, dl.cast(index if keeps else row, renamed.dtype))


@custom_op("dk::_find_buckets", prepared=True)
def _buckets(indices: Array, offsets: Array, settings: tuple, ranks: int) -> tuple[Array, Array]:
    """Each index's rank, and its row on that rank, for checked offsets that cover them all."""
    device = arrays.device_of(indices)
    buckets, renamed = (arrays.empty(indices.size, x, device) for x in (np.int32, indices.dtype))
    given = (flat(indices), flat(offsets), arrays.upload(np.array(settings, np.int64), device))
    launch(find_buckets, offsets.size - 1, *given, ranks, buckets, renamed)
    return buckets, renamed


@serial_kernel
def count_buckets(
    item: Item, buckets: Memory, offsets: Memory, counts: Memory, alarm: Memory
) -> None:
    bag, (ranks, bags) = item.get_id(0), counts.shape
    for at in range(offsets[bag], min(offsets[bag + 1], buckets.size)):
        rank = dl.int64(dl.load(buckets, at, 1))
        if dl.uint64(rank) < dl.uint64(ranks):
            dl.store(counts, rank * bags + bag, dl.load(counts, rank * bags + bag, 1) + 1)
        else:
            alarm[0] = 1


@custom_op("dk::_count_buckets", prepared=True)
def _counted(buckets: Array, offsets: Array, ranks: int, caller: str) -> Array:
    """How many of each bag's indices each rank gets, as (ranks, bags)."""
    device, bags = arrays.device_of(buckets), offsets.size - 1
    if max(buckets.size, ranks * bags) > POSITION_MASK:
        raise ValueError(
            f"{caller}: {buckets.size:,} indices, or {ranks:,} ranks times {bags:,} bags, are past "
            "the limit of 2**31 - 1"
        )
    counts, alarm = arrays.zeros((ranks, bags), np.int32, device), Alarm(device)
    launch(count_buckets, bags, flat(buckets), flat(offsets), counts, alarm.flag)
    explain = functools.partial(expect_in_range, caller, "bucket_mapping", 0, ranks)
    alarm.check(explain, buckets, relied_on=True)  # and so the offsets' check has passed too
    return counts


class _Wanted(NamedTuple):
    """Which results of `_dealt`, besides the indices."""

    places: bool  # of each result in its bag
    targets: bool  # of each given position
    sources: bool  # records that reorder any other array


@serial_kernel
def deal_out(
    item: Item, buckets: Memory, offsets: Memory, starts: Memory, span: int, cursors: Memory,
    values: Memory, moved: Memory, places: Memory, targets: Memory, sources: Memory, alarm: Memory,
    wanted: dl.constexpr,
) -> None:  # fmt: skip
    """`starts` has the place of each rank's part of each bag, and is checked to fit."""
    bags, ranks, bad = offsets.size - 1, cursors.shape[1], False
    own, first = item.get_id(0) * ranks, item.get_id(0) * span
    for bag in range(first, min(first + span, bags)):
        for rank in range(ranks):
            dl.store(cursors, own + rank, dl.load(starts, rank * bags + bag, 1))
        for at in range(offsets[bag], offsets[bag + 1]):
            rank = dl.load(buckets, at, 1)
            if dl.uint64(dl.int64(rank)) >= dl.uint64(ranks):
                bad = True
                continue
            target = dl.load(cursors, own + rank, 1)
            dl.store(cursors, own + rank, target + 1)
            target = min(target, buckets.size - 1)
            if wanted[0]:
                dl.store(moved, target, dl.load(values, at, 1))
            if wanted[1]:
                dl.store(places, target, at - offsets[bag])
            if wanted[2]:
                dl.store(targets, at, target)
            if wanted[3]:
                dl.store(sources, target, at << POSITION_BITS | target)
        for rank in range(ranks):
            bad |= dl.load(cursors, own + rank, 1) != dl.load(starts, rank * bags + bag + 1, 1)
    if bad:
        alarm[0] = 1


def _explain_misfit(caller: str, buckets: Array, offsets: Array, starts: Array) -> None:
    lengths, given = (np.diff(arrays.asnumpy(each)) for each in (offsets, starts))
    expect_in_range(caller, "bucket_mapping", 0, len(given) // len(lengths), buckets)
    slots = arrays.asnumpy(buckets) * np.int64(1) * len(lengths) + np.repeat(
        range(len(lengths)), lengths
    )
    due = np.bincount(slots, minlength=len(given))
    for at in np.flatnonzero(due != given)[:1]:
        raise ValueError(
            f"{caller}: bucketized_lengths[{at}] is {given[at]}, "
            f"but bucket_mapping makes it {due[at]}"
        )


@custom_op("dk::_deal_out", prepared=True)
def _dealt(
    buckets: Array, offsets: Array, counts: Array, values: Array | None, wanted: _Wanted,
    dtype: np.dtype, caller: str,
) -> tuple[Array | None, ...]:  # fmt: skip
    """A stable order by rank, given counts of (ranks, bags): the values, and what is wanted."""
    device, flags = arrays.device_of(buckets), (values is not None, *map(bool, wanted))
    starts = offsets_of(
        counts, Bounds(caller, "bucketized_lengths", buckets.size, "len(bucket_mapping)", True)
    )
    types, span, alarm = (
        (dtype, dtype, dtype, np.dtype(np.int64)),
        _BAGS[device.tuning],
        Alarm(device),
    )
    found = [arrays.empty(buckets.size, x, device) if on else None for on, x in zip(flags, types)]
    cursors = arrays.empty((-(-counts.shape[1] // span), len(counts)), np.int64, device)
    given = (
        flat(buckets),
        flat(offsets),
        starts,
        span,
        cursors,
        None if values is None else flat(values),
    )
    launch(deal_out, len(cursors), *given, *found, alarm.flag, flags)
    alarm.check(functools.partial(_explain_misfit, caller), buckets, offsets, starts)
    return tuple(found)


def _per_feature(
    caller: str, name: str, given: ArrayLike, features: int | None, least: int = 0
) -> np.ndarray:
    values = arrays.description(given)
    if values.dtype.kind not in "biu" or values.ndim != 1 or features not in (None, len(values)):
        raise ValueError(f"{caller}: {name} needs an integer for each feature, got {values}")
    if not len(values) or values.min() < least:
        raise ValueError(f"{caller}: {name} must hold integers of at least {least}, got {values}")
    return values.astype(np.int64)


def _first_bags(
    caller: str, bag_count: int, features: int, batch_sizes: ArrayLike | None
) -> np.ndarray:
    sizes = np.full(features, bag_count // features)
    if batch_sizes is not None:
        sizes = _per_feature(caller, "batch_size_per_feature", batch_sizes, features)
    if sizes.sum() != bag_count:
        raise ValueError(
            f"{caller}: lengths has {bag_count} entries, and the {features} features have batches "
            f"of {sizes.tolist()}"
        )
    return np.cumsum(sizes) - sizes


def _uneven_bounds(caller: str, given: Sequence[ArrayLike] | None, features: int) -> np.ndarray:
    """For each feature, how many it has, and then those."""
    rows = [_per_feature(caller, "block_bucketize_pos", each, None) for each in given or ()]
    if rows and (len(rows) != features or any(x[0] or (np.diff(x) < 0).any() for x in rows)):
        raise ValueError(
            f"{caller}: block_bucketize_pos needs, for each of {features} features, bounds that "
            f"rise from 0; got {[row.tolist() for row in rows]}"
        )
    matrix = np.zeros((features, 1 + max(map(len, rows), default=0)), np.int64)
    for line, row in zip(matrix, rows):
        line[: len(row) + 1] = len(row), *row
    return matrix


def _bucketed(
    caller: str, lengths: Array, indices: Array, with_places: bool, sequence: bool,
    block_sizes: ArrayLike, ranks: int, weights: Array | None, batch_sizes: ArrayLike | None,
    uneven: Sequence[ArrayLike] | None, keeps_all: bool, total_blocks: ArrayLike | None,
    keeps_each: ArrayLike | None,
) -> tuple[Array, Array, Array | None, Array | None, Array | None, Array]:  # fmt: skip
    """The five results that both operators have, and each index's rank."""
    expect_vector(caller, "indices", indices)
    if ranks < 1:
        raise ValueError(f"{caller}: my_size must be at least 1, got {ranks}")
    if weights is not None and weights.shape[:1] != indices.shape:
        raise ValueError(
            f"{caller}: weights has shape {weights.shape}, and indices {indices.shape}"
        )
    block = _per_feature(caller, "block_sizes", block_sizes, None)
    features = len(block)
    blocks, keeps = np.full(features, ranks), np.full(features, keeps_all)
    if total_blocks is not None:
        blocks = _per_feature(caller, "total_num_blocks", total_blocks, features, 1)
    if (blocks % ranks).any():
        raise ValueError(f"{caller}: total_num_blocks must be multiples of {ranks}, got {blocks}")
    if keeps_each is not None:
        keeps = _per_feature(caller, "keep_orig_idx_per_feature", keeps_each, features)
    columns = [_first_bags(caller, lengths.size, features, batch_sizes), block, blocks, keeps]
    settings = np.column_stack([*columns, _uneven_bounds(caller, uneven, features)])

    offsets = offsets_of(lengths, Bounds(caller, "lengths", len(indices), "len(indices)", True))
    buckets, renamed = _buckets(indices, offsets, tuple(map(tuple, settings.tolist())), ranks)
    counts, wanted = (
        _counted(buckets, offsets, ranks, caller),
        _Wanted(with_places, sequence, weights is not None),
    )
    moved, places, targets, sources = _dealt(
        buckets, offsets, counts, renamed, wanted, indices.dtype, caller
    )
    weights = None if weights is None else take_rows(weights, RowIndex(sources, len(indices)))
    return (
        astype(reshape(counts, (counts.size,)), lengths.dtype),
        moved,
        weights,
        places,
        targets,
        buckets,
    )


@custom_op("fbgemm::block_bucketize_sparse_features", composite=True, prepared=True)
def block_bucketize_sparse_features(
    lengths: Array,
    indices: Array,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: ArrayLike,
    my_size: int,
    weights: Array | None = None,
    batch_size_per_feature: ArrayLike | None = None,
    max_B: int = -1,
    block_bucketize_pos: Sequence[ArrayLike] | None = None,
    keep_orig_idx: bool = False,
    total_num_blocks: ArrayLike | None = None,
    keep_orig_idx_per_feature: ArrayLike | None = None,
) -> tuple[Array | None, ...]:
    """Ordered by rank: the lengths, indices and weights; with `bucketize_pos`, each index's place
    in its bag; and with `sequence`, where each given index went."""
    return _bucketed(
        "block_bucketize_sparse_features", lengths, indices, bucketize_pos, sequence, block_sizes,
        my_size, weights, batch_size_per_feature, block_bucketize_pos, keep_orig_idx,
        total_num_blocks, keep_orig_idx_per_feature,
    )[:5]  # fmt: skip


@custom_op("fbgemm::block_bucketize_sparse_features_inference", composite=True, prepared=True)
def block_bucketize_sparse_features_inference(
    lengths: Array,
    indices: Array,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: ArrayLike,
    my_size: int,
    weights: Array | None = None,
    batch_size_per_feature: ArrayLike | None = None,
    max_B: int = -1,
    block_bucketize_pos: Sequence[ArrayLike] | None = None,
    return_bucket_mapping: bool = False,
    keep_orig_idx: bool = False,
    total_num_blocks: ArrayLike | None = None,
    keep_orig_idx_per_feature: ArrayLike | None = None,
) -> tuple[Array | None, ...]:
    """The results of `block_bucketize_sparse_features`, and on request each given index's rank."""
    *found, buckets = _bucketed(
        "block_bucketize_sparse_features_inference", lengths, indices, bucketize_pos, sequence,
        block_sizes, my_size, weights, batch_size_per_feature, block_bucketize_pos, keep_orig_idx,
        total_num_blocks, keep_orig_idx_per_feature,
    )  # fmt: skip
    return *found, astype(buckets, indices.dtype) if return_bucket_mapping else None


@custom_op("fbgemm::populate_bucketized_permute", composite=True, prepared=True)
def populate_bucketized_permute(
    lengths: Array, bucketized_lengths: Array, bucket_mapping: Array
) -> Array:
    """Where each index goes once all are ordered by rank, given each one's rank."""
    caller, given = "populate_bucketized_permute", bucketized_lengths
    expect_vector(caller, "bucket_mapping", bucket_mapping)
    ranks, rest = divmod(given.size, lengths.size) if lengths.size else (0, given.size)
    if rest:
        raise ValueError(
            f"{caller}: bucketized_lengths needs {lengths.size} entries for each rank, "
            f"got {given.size}"
        )
    bounds = Bounds(caller, "lengths", len(bucket_mapping), "len(bucket_mapping)", True)
    offsets, counts = offsets_of(lengths, bounds), reshape(given, (ranks, lengths.size))
    wanted = _Wanted(places=False, targets=True, sources=False)
    return _dealt(bucket_mapping, offsets, counts, None, wanted, bucket_mapping.dtype, caller)[2]


@block_bucketize_sparse_features_inference.register_samples
@block_bucketize_sparse_features.register_samples
def _samples(rng: np.random.Generator) -> Iterator[Sequence[object]]:
    batch = (np.array([2, 0, 4, 3], np.int32), rng.integers(-2, 20, 9))
    yield *batch, True, True, [5, 3], 3, rng.random(9, np.float32)


_RANKS, _OFFSETS, _COUNTS = np.array([1, 0, 1, 1]), np.array([0, 3, 4]), np.array([[1, 0], [2, 1]])
_buckets.register_samples(lambda rng: [(rng.integers(0, 30, 4), _OFFSETS, ((0, 5, 3, 0, 0),), 3)])
_counted.register_samples(lambda: [(_RANKS, _OFFSETS, 2, "sample")])
_dealt.register_samples(
    lambda: [
        (_RANKS, _OFFSETS, _COUNTS, np.arange(4), _Wanted(True, True, True), _RANKS.dtype, "sample")
    ]
)
populate_bucketized_permute.register_samples(lambda: [(np.diff(_OFFSETS), _COUNTS.ravel(), _RANKS)])
