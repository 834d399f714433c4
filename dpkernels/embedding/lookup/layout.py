"""Which bags read which table, and where their sums go. Every kind of lookup reduces to this."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dpkernels.runtime import arrays
from dpkernels.runtime.interface import Device, Shape, Strided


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
class Lookup:
    caller: str
    blocks: tuple[Block, ...]
    shape: Shape  # of the output
    mean: bool = False
    padding: int = NO_PADDING  # an index that is skipped

    @functools.cached_property
    def elements(self) -> int:
        """How long the weights must be."""
        return max((t.start + t.rows * t.width for *_, t in self.blocks), default=0)

    @functools.cached_property
    def keys(self) -> int:
        return max((block.table.first_key + block.table.rows for block in self.blocks), default=0)

    @functools.cached_property
    def _uploads(self) -> dict[Any, dict[int, tuple[Strided, int]]]:
        return {}

    def by_width(self, device: Device) -> dict[int, tuple[Strided, int]]:
        """For each width, a matrix of its blocks on the device and the most bags in one of them."""
        if device._context not in self._uploads:
            grouped: dict[int, list[tuple]] = {}
            for block in self.blocks:
                grouped.setdefault(block.table.width, []).append((*block[:-1], *block.table))
            self._uploads[device._context] = {
                width: (
                    arrays.describe(arrays.upload(np.array(rows, np.int64), device)),
                    max(r[BAGS] for r in rows),
                )
                for width, rows in grouped.items()
            }
            device._synchronize()  # later calls may come on other streams
        return self._uploads[device._context]


def batch_of(caller: str, offsets: Any, features: int) -> int:
    batch, rest = divmod(offsets.size - 1, features)
    if rest or batch < 0:
        raise ValueError(
            f"{caller}: offsets must have features x batch + 1 entries, got {offsets.size} "
            f"for {features} features"
        )
    return batch


@functools.lru_cache(maxsize=256)
def fixed_batch(caller: str, features: tuple[Table, ...], batch: int, mean: bool) -> Lookup:
    """The output is (batch, all widths)."""
    *columns, total = itertools.accumulate((table.width for table in features), initial=0)
    blocks = (Block(n * batch, batch, columns[n], total, table) for n, table in enumerate(features))
    return Lookup(caller, tuple(blocks), (batch, total), mean)


def variable_batch(caller: str, features: Sequence[Table], sizes: np.ndarray, mean: bool) -> Lookup:
    """`sizes[feature, rank]` bags, ordered by feature then rank; the output by rank then
    feature."""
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
    return Lookup(caller, tuple(blocks), (int(elements.sum()),), mean)


def unpooled(caller: str, features: Sequence[Table], bounds: Sequence[int]) -> Lookup:
    """Every index is a bag of its own; feature n has those from `bounds[n]` to `bounds[n + 1]`."""
    widths = sorted({table.width for table in features})
    if len(widths) > 1:
        raise ValueError(f"{caller}: without pooling all widths must be equal, got {widths}")
    blocks = (
        Block(first, end - first, first * widths[0], widths[0], table)
        for table, (first, end) in zip(features, itertools.pairwise(bounds))
    )
    return Lookup(caller, tuple(blocks), (bounds[-1], widths[0]))
