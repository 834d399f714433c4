"""Which bags read which table, and where their sums go. Every kind of lookup reduces to this."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dpkernels.plumbing.pickling import Immutable
from dpkernels.runtime import arrays
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array, Shape


class Table(NamedTuple):
    start: int  # its first element in the weights
    rows: int
    width: int
    first_key: int  # its first row among those of all tables


class Block(NamedTuple):
    """A run of bags that read one table. Bag i of it is written at `out_start + i * out_step`."""

    first_bag: int
    bags: int
    out_start: int
    out_step: int
    table: Table


# The columns of the matrix of blocks that kernels read.
FIRST_BAG, BAGS, OUT_START, OUT_STEP, START, ROWS, WIDTH, FIRST_KEY = range(8)
NO_PADDING = -(2**62)
ANY_ID = -1  # the rows of a table that takes every index
SUM, MEAN, NONE = range(3)  # without pooling, each index has a row of the output
POOLINGS = {"sum": SUM, "mean": MEAN, "none": NONE}


class Tiling(NamedTuple):
    """A row is shared by a team of work-items, of which each takes vectors of `lanes` elements."""

    lanes: int
    team: int
    exact: bool  # no vector sticks out past the row's end

    @staticmethod
    def of(width: int, tuning: str) -> "Tiling":
        if tuning == "cpu":
            lanes, team = -(-width // -(-width // 128)), 1
        else:
            lanes = next(size for size in (4, 2, 1) if width % size == 0)
            team = min(1 << (width // lanes - 1).bit_length(), 32)
        return Tiling(lanes, team, width % lanes == 0)


@dataclass(frozen=True, eq=False)
class Lookup(Immutable):
    caller: str
    blocks: tuple[Block, ...]
    shape: Shape  # of the output
    pooling: int = SUM
    padding: int = NO_PADDING  # an index that is skipped
    open_ended: bool = False  # positions past the last offset are ignored

    @functools.cached_property
    def elements(self) -> int:
        """How long the weights must be."""
        return max((t.start + t.rows * t.width for *_, t in self.blocks), default=0)

    @functools.cached_property
    def keys(self) -> int:
        return max((block.table.first_key + block.table.rows for block in self.blocks), default=0)


class Plan(NamedTuple):
    """The blocks of one width, as a matrix on a device, and the bags that a launch covers."""

    width: int
    blocks: Array
    extent: tuple[int, int]

    def range(self, team: int) -> tuple[int, int]:
        return self.extent[0], self.extent[1] * team


@functools.lru_cache(maxsize=256)
def _matrix(blocks: tuple[Block, ...], device: Device, context: object) -> Array:
    return arrays.constant(np.array([(*b[:-1], *b.table) for b in blocks], np.int64), device)


def matrix_of(blocks: tuple[Block, ...], device: Device) -> Array:
    return _matrix(blocks, device, device.context)


def plans(lookup: Lookup, device: Device) -> Iterator[Plan]:
    for width in dict.fromkeys(block.table.width for block in lookup.blocks):
        own = tuple(block for block in lookup.blocks if block.table.width == width)
        pooled = (len(own), max(block.bags for block in own))
        extent = (1, lookup.shape[0]) if lookup.pooling == NONE else pooled
        yield Plan(width, matrix_of(own, device), extent)


def batch_of(caller: str, offsets: Array, features: int) -> int:
    batch, rest = divmod(offsets.size - 1, features)
    if rest or batch < 0:
        raise ValueError(
            f"{caller}: offsets must have features x batch + 1 entries, got {offsets.size} "
            f"for {features} features"
        )
    return batch


@functools.lru_cache(maxsize=256)
def fixed_batch(caller: str, features: tuple[Table, ...], batch: int, pooling: int) -> Lookup:
    """The output is (batch, all widths)."""
    *columns, total = itertools.accumulate((table.width for table in features), initial=0)
    blocks = (Block(n * batch, batch, columns[n], total, table) for n, table in enumerate(features))
    return Lookup(caller, tuple(blocks), (batch, total), pooling)


@functools.lru_cache(maxsize=256)
def variable_batch(caller: str, features: tuple[Table, ...], counts: tuple, pooling: int) -> Lookup:
    """`counts[feature][rank]` bags, ordered by feature then rank; the output by rank then
    feature."""
    sizes = np.array(counts, np.int64)
    elements = sizes * np.array([[table.width] for table in features])
    first_bags = (np.cumsum(sizes) - sizes.ravel()).reshape(sizes.shape)
    starts = (np.cumsum(elements.T) - elements.T.ravel()).reshape(sizes.shape[::-1]).T
    blocks = (
        Block(
            int(first_bags[n, rank]), int(sizes[n, rank]), int(starts[n, rank]), table.width, table
        )
        for n, table in enumerate(features)
        for rank in range(sizes.shape[1])
    )
    return Lookup(caller, tuple(blocks), (int(elements.sum()),), pooling)


@functools.lru_cache(maxsize=256)
def unpooled(caller: str, features: tuple[Table, ...], batch: int, count: int) -> Lookup:
    """The output has a row for each of `count` indices."""
    widths = sorted({table.width for table in features})
    if len(widths) > 1:
        raise ValueError(f"{caller}: without pooling all widths must be equal, got {widths}")
    blocks = (Block(n * batch, batch, 0, widths[0], table) for n, table in enumerate(features))
    return Lookup(caller, tuple(blocks), (count, widths[0]), NONE)


@functools.lru_cache(maxsize=256)
def open_ended(lookup: Lookup) -> Lookup:
    return dataclasses.replace(lookup, open_ended=True)


def single_bags(lookup: Lookup, offsets: np.ndarray) -> Lookup:
    """An unpooled lookup as a sum over bags of one index, given valid offsets."""
    width = lookup.shape[1]
    spans = ((int(offsets[b.first_bag]), int(offsets[b.first_bag + b.bags])) for b in lookup.blocks)
    blocks = (
        Block(first, end - first, first * width, width, block.table)
        for block, (first, end) in zip(lookup.blocks, spans)
    )
    return Lookup(lookup.caller, tuple(blocks), lookup.shape)
