"""Splitting each bag's indices among ranks that hold blocks of a table's rows."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.embedding.jagged.offsets import Bounds, expect_vector, located, offsets_of
from dpkernels.functions.elementwise.catalogue import astype, subtract
from dpkernels.functions.indexing.grouping import RowIndex
from dpkernels.functions.indexing.segments import take_rows
from dpkernels.functions.indexing.sorting import MAX_KEYS, POSITION_BITS, POSITION_MASK
from dpkernels.functions.ordering.keys import flat
from dpkernels.functions.views import stacked
from dpkernels.kernels.kernel import builtin_kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_NAME = "block_bucketize_sparse_features"
# A feature's row of settings. Its block's bounds, if it has any, follow from _BOUNDS on.
_FIRST_BAG, _BLOCK, _BLOCKS, _KEEPS, _BOUND_COUNT, _BOUNDS = range(6)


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
    item: Item, indices: Memory, bags: Memory, settings: Memory, bag_count: int, ranks: int,
    keys: Memory, renamed: Memory,
) -> None:  # fmt: skip
    """Indices count as unsigned. Those past their table are dealt out in turn."""
    at, feature, last = item.get_id(0), 0, settings.shape[0] - 1
    bag = min(max(bags[at], 0), bag_count - 1)
    while feature < last:
        middle = (feature + last + 1) >> 1
        if settings[middle, _FIRST_BAG] <= bag:
            feature = middle
        else:
            last = middle - 1
    unused = dl.uint64(64 - 8 * indices.itemsize)
    index, size = dl.uint64(dl.int64(indices[at])) << unused >> unused, dl.uint64(ranks)
    block, blocks = dl.uint64(settings[feature, _BLOCK]), dl.uint64(settings[feature, _BLOCKS])
    own, bounds = blocks // size, settings[feature, _BOUND_COUNT]
    rank, row = index % blocks // own, index // blocks
    if bounds:
        end = dl.uint64(settings[feature, _BOUNDS + bounds - 1])
        place = index % blocks * end // blocks if block == 0 else index
        found = _last_within(settings, feature, place)
        rank = dl.uint64(found) if found < ranks else index % size
        if block != 0:
            first = dl.uint64(settings[feature, _BOUNDS + found])
            row = index - first if found < ranks else index // size
    elif block != 0 and index // block < blocks:
        rank = index // block // own
        row = index - rank * own * block
    keys[at] = dl.int64(rank) * bag_count + bag
    renamed[at] = dl.int64(index if settings[feature, _KEEPS] else row)


@custom_op("dk::_find_buckets", prepared=True)
def _buckets(
    indices: Array, bags: Array, settings: tuple, bag_count: int, ranks: int
) -> tuple[Array, Array]:
    """Each index's rank * bag_count + bag, and its row on that rank."""
    keys, renamed = arrays.empty_like(bags), arrays.empty_like(indices)
    placed = arrays.upload(np.array(settings, np.int64), arrays.device_of(indices))
    given = (flat(indices), flat(bags), placed, bag_count, ranks)
    launch(find_buckets, indices.size, *given, flat(keys), flat(renamed))
    return keys, renamed


@_buckets.register_batch
def _buckets_batch(size: int, batched: tuple, *arguments: Array) -> tuple[Array, Array]:
    return _buckets(*(stacked(size, batched[n], arguments[n]) for n in (0, 1)), *arguments[2:])


@builtin_kernel
def link_orders(item: Item, records: Memory, sources: Memory, targets: Memory) -> None:
    at = item.get_id(0)
    origin = records[at] & POSITION_MASK
    sources[at], targets[origin] = origin << POSITION_BITS | at, at


@custom_op("dk::_order_by_key", prepared=True)
def _ordered(keys: Array, count: int) -> tuple[Array, Array, Array]:
    """A stable order: records of where each place is filled from, where each position goes, and
    where each key starts."""
    groups = RowIndex.of(_NAME, "keys", keys, count).grouped()
    sources, targets = (arrays.empty_like(groups.records) for _ in range(2))
    launch(link_orders, keys.size, groups.records, sources, targets)
    return sources, targets, groups.starts


@_ordered.register_reference
def _ordered_reference(keys: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    order = np.argsort(keys, kind="stable")
    starts = np.searchsorted(keys[order], np.arange(count + 1))
    return order << POSITION_BITS | np.arange(len(keys)), np.argsort(order), starts


def _per_feature(name: str, given: ArrayLike, features: int | None, least: int = 0) -> np.ndarray:
    values = arrays.description(given)
    if values.dtype.kind not in "biu" or values.ndim != 1 or features not in (None, len(values)):
        raise ValueError(f"{_NAME}: {name} needs an integer for each feature, got {values}")
    if not len(values) or values.min() < least:
        raise ValueError(f"{_NAME}: {name} must hold integers of at least {least}, got {values}")
    return values.astype(np.int64)


def _first_bags(bag_count: int, features: int, batch_sizes: ArrayLike | None) -> np.ndarray:
    sizes = np.full(features, bag_count // features)
    if batch_sizes is not None:
        sizes = _per_feature("batch_size_per_feature", batch_sizes, features)
    if sizes.sum() != bag_count:
        raise ValueError(
            f"{_NAME}: lengths has {bag_count} entries, and the {features} features have batches "
            f"of {sizes.tolist()}"
        )
    return np.cumsum(sizes) - sizes


def _uneven_bounds(given: Sequence[ArrayLike] | None, features: int) -> np.ndarray:
    """For each feature, how many it has, and then those."""
    rows = [_per_feature("block_bucketize_pos", each, None) for each in given or ()]
    if rows and (len(rows) != features or any(x[0] or (np.diff(x) < 0).any() for x in rows)):
        raise ValueError(
            f"{_NAME}: block_bucketize_pos needs, for each of {features} features, bounds that "
            f"rise from 0; got {[row.tolist() for row in rows]}"
        )
    matrix = np.zeros((features, 1 + max(map(len, rows), default=0)), np.int64)
    for line, row in zip(matrix, rows):
        line[: len(row) + 1] = len(row), *row
    return matrix


@custom_op(f"fbgemm::{_NAME}", composite=True)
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
) -> tuple[Array, Array, Array | None, Array | None, Array | None]:
    """Ordered by rank: the lengths, indices and weights; with `bucketize_pos`, each index's place
    in its bag; and with `sequence`, where each given index went."""
    expect_vector(_NAME, "indices", indices)
    if not 0 < my_size < MAX_KEYS // max(lengths.size, 1):
        raise ValueError(
            f"{_NAME}: my_size must be at least 1, and times the {lengths.size:,} lengths below "
            f"2**32; got {my_size}"
        )
    if weights is not None and weights.shape[:1] != indices.shape:
        raise ValueError(f"{_NAME}: weights has shape {weights.shape}, and indices {indices.shape}")
    block = _per_feature("block_sizes", block_sizes, None)
    features, bag_count = len(block), lengths.size
    blocks, keeps = np.full(features, my_size), np.full(features, keep_orig_idx)
    if total_num_blocks is not None:
        blocks = _per_feature("total_num_blocks", total_num_blocks, features, 1)
    if (blocks % my_size).any():
        raise ValueError(f"{_NAME}: total_num_blocks must be multiples of {my_size}, got {blocks}")
    if keep_orig_idx_per_feature is not None:
        keeps = _per_feature("keep_orig_idx_per_feature", keep_orig_idx_per_feature, features)
    columns = [_first_bags(bag_count, features, batch_size_per_feature), block, blocks, keeps]
    settings = np.column_stack([*columns, _uneven_bounds(block_bucketize_pos, features)])

    offsets = offsets_of(lengths, Bounds(_NAME, "lengths", len(indices), "len(indices)", True))
    bags, places = located(offsets, len(indices))
    rows = tuple(map(tuple, settings.tolist()))
    keys, renamed = _buckets(indices, bags, rows, bag_count, my_size)
    sources, targets, starts = _ordered(keys, my_size * bag_count)
    order = RowIndex(sources, len(indices))
    return (
        astype(subtract(starts[1:], starts[:-1]), lengths.dtype),
        take_rows(renamed, order),
        None if weights is None else take_rows(weights, order),
        astype(take_rows(places, order), indices.dtype) if bucketize_pos else None,
        astype(targets, indices.dtype) if sequence else None,
    )


@block_bucketize_sparse_features.register_samples
def _samples(rng: np.random.Generator) -> Iterator[Sequence[object]]:
    batch = (np.array([2, 0, 4, 3], np.int32), rng.integers(-2, 20, 9))
    yield *batch, True, True, [5, 3], 3, rng.random(9, np.float32)


_ordered.register_samples(lambda rng: [(rng.integers(0, 6, 40), 7)])
_buckets.register_samples(
    lambda rng: [(rng.integers(0, 30, 9), rng.integers(0, 4, 9), ((0, 5, 3, 0, 0),), 4, 3)]
)
