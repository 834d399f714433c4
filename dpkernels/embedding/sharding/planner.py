"""Which rank holds which rows."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from dpkernels.embedding.storage import Shard

_ROW_WISE = "row"
_TOLERATED_IMBALANCE = 1.1
MAX_RANKS = 2**20


def _checked_ranks(ranks: int) -> int:
    if not 1 <= ranks <= MAX_RANKS:
        raise ValueError(f"a plan takes from 1 to the limit of {MAX_RANKS:,} ranks, got {ranks}")
    return ranks


@dataclass(frozen=True)
class ShardingPlan:
    """Where each table lies. `placement` has its rank, or "row" for a share on every rank."""

    tables: tuple[tuple[int, int], ...]
    ranks: int
    placement: tuple[int | str, ...]

    def __post_init__(self) -> None:
        placement = tuple(
            each.strip().lower() if isinstance(each, str) else operator.index(each)
            for each in self.placement
        )
        object.__setattr__(
            self, "tables", tuple((int(rows), int(width)) for rows, width in self.tables)
        )
        object.__setattr__(self, "placement", placement)
        allowed = {_ROW_WISE, *range(_checked_ranks(self.ranks))}
        if len(placement) != len(self.tables) or not set(placement) <= allowed:
            raise ValueError(
                f"a plan needs 'row' or a rank from 0 to {self.ranks - 1} for each of "
                f"{len(self.tables)} tables, got {list(placement)}"
            )

    @staticmethod
    def balanced(
        tables: Sequence[tuple[int, int]],
        ranks: int,
        lookups: Sequence[float] | None = None,
        *,
        row_wise: bool = True,
    ) -> ShardingPlan:
        """Balance memory and the elements read, given each table's expected lookups per sample.

        Whole tables cost the least traffic, so tables are split, heaviest first, only until every
        rank is within a tenth of the mean on both counts.
        """
        lookups = [1.0] * len(tables) if lookups is None else list(lookups)
        if len(lookups) != len(tables) or min(lookups) < 0:
            raise ValueError(
                f"lookups needs a number of at least 0 for each of {len(tables)} tables"
            )
        memory = [rows * width for rows, width in tables]
        reads = [count * width for count, (_, width) in zip(lookups, tables)]
        ranks, all_memory, all_reads = _checked_ranks(ranks), sum(memory), sum(reads) or 1
        shares = [(size / all_memory, read / all_reads) for size, read in zip(memory, reads)]
        order = sorted(range(len(tables)), key=lambda table: -max(shares[table]))
        placement: list[int | str] = [_ROW_WISE] * len(tables)
        for split in range(len(tables) + 1):
            placement = [_ROW_WISE] * len(tables)
            loads = [
                [sum(shares[table][n] for table in order[:split]) / ranks for n in (0, 1)]
            ] * ranks
            for table in order[split:]:
                grown = [list(map(operator.add, load, shares[table])) for load in loads]
                placement[table] = rank = min(
                    range(ranks), key=lambda r: (max(grown[r]), sum(grown[r]))
                )
                loads[rank] = grown[rank]
            if not row_wise or max(map(max, loads)) * ranks <= _TOLERATED_IMBALANCE:
                break
        return ShardingPlan(tuple(tables), ranks, tuple(placement))

    def _shards(self, rank: int) -> list[Shard]:
        found = []
        for table, ((rows, _), place) in enumerate(zip(self.tables, self.placement)):
            first, end = (0, rows * (place == rank))
            if place == _ROW_WISE:
                first, end = (rows * bound // self.ranks for bound in (rank, rank + 1))
            if end > first:
                found.append(Shard(table, first, end - first))
        return found

    def __str__(self) -> str:
        lines = [f"{len(self.tables)} tables on {self.ranks} ranks"]
        for table, ((rows, width), place) in enumerate(zip(self.tables, self.placement)):
            where = (
                "row-wise on every rank" if place == _ROW_WISE else f"table-wise on rank {place}"
            )
            lines.append(f"  table {table}: {rows:,} x {width}, {where}")
        for rank in range(self.ranks):
            weights = sum(shard.rows * self.tables[shard.table][1] for shard in self._shards(rank))
            lines.append(f"  rank {rank}: {weights:,} weights")
        return "\n".join(lines)
