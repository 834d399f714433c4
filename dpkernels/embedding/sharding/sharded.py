"""`ShardedEmbedding`: tables spread over MPI ranks. Every call is collective."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.core.tracer import as_constant
from dpkernels.embedding import checkpoint
from dpkernels.embedding.lookup import pooling
from dpkernels.embedding.lookup.bags import Bags
from dpkernels.embedding.optimizers import Optimizer
from dpkernels.embedding.sharding import routing
from dpkernels.embedding.sharding.collectives import Collectives
from dpkernels.embedding.sharding.exchange import Exchange, save_together
from dpkernels.embedding.sharding.planner import ShardingPlan
from dpkernels.embedding.spec import Spec, packed
from dpkernels.embedding.storage import Storage
from dpkernels.embedding.tables import TableBatchedEmbedding, checked_optimizer, depend_on_optimizer
from dpkernels.plumbing.choices import choice
from dpkernels.plumbing.files import user_path
from dpkernels.runtime.backend import Device
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_NAME = "ShardedEmbedding"


class LocalShard(NamedTuple):
    """Rows of a table, from `first_row` on, as a writable (rows, width) view."""

    table: int
    first_row: int
    weights: Array


def _plan(spec: Spec, ranks: int, given: object) -> ShardingPlan:
    if isinstance(given, ShardingPlan):
        if (given.tables, given.ranks) != (spec.shapes, ranks):
            raise ValueError(f"{_NAME}: the plan is for other tables or another number of ranks")
        return given
    if isinstance(given, str):
        given = choice(_NAME, "plan", given, ("table", "row"))
    if given is None or given == "table":
        lookups = np.bincount(spec.feature_table_map, minlength=len(spec.shapes)).tolist()
        return ShardingPlan.balanced(spec.shapes, ranks, lookups, row_wise=given is None)
    return ShardingPlan(spec.shapes, ranks, ["row"] * len(spec.shapes) if given == "row" else given)  # type: ignore[arg-type]


class ShardedEmbedding:
    """Like TableBatchedEmbedding, but each rank holds part of the rows and passes its own batch.

    `plan` is None (balanced), "table", "row", a rank or "row" for each table, or a ShardingPlan.
    """

    def __init__(
        self,
        tables: Sequence[tuple[int, int]],
        comm: Intracomm,
        *,
        pooling: str = "sum",
        feature_table_map: Sequence[int] | None = None,
        dtype: DTypeLike = "float32",
        seed: int = 0,
        device: DeviceLike = None,
        optimizer: Optimizer | None = None,
        bad_indices: str = "raise",
        plan: Sequence[Sequence[Sequence[int]]] | None = None,
        stochastic_rounding: bool | None = None,
    ) -> None:
        self._mpi = Collectives(comm)
        with self._mpi.together():
            spec = Spec.checked(_NAME, tables, feature_table_map, pooling, dtype, bad_indices)
            self.optimizer = checked_optimizer(_NAME, optimizer)
            rounding = spec.checked_rounding(_NAME, stochastic_rounding)
        self._lay_out(spec, plan, device, seed, rounding)
        with self._mpi.together():
            self._storage.initialise(seed)

    def _lay_out(
        self,
        spec: Spec,
        plan: Sequence[Sequence[Sequence[int]]] | None,
        device: DeviceLike,
        seed: int | None,
        rounding: bool,
    ) -> None:
        mpi = self._mpi
        with mpi.together():
            self.plan = _plan(spec, mpi.size, plan)
            agreed = {
                **checkpoint.description(spec, self.optimizer),
                "plan": self.plan.placement,
                "seed": str(seed),
                "stochastic_rounding": rounding,
            }
        mpi.expect_agreement(_NAME, agreed)
        chosen = mpi.chosen_device(device)
        with mpi.together():
            self._storage = Storage(spec, self.plan._shards(mpi.rank), chosen, rounding)
        routes = routing.routes_of(self.plan, spec.feature_table_map)
        held = dict(zip(self._storage.shards, self._storage.tables))
        tables = (packed(spec.shapes)[0], held.__getitem__)
        self._exchange = Exchange(_NAME, mpi, spec, chosen, routes, *tables, spec.place)

    @property
    def device(self) -> Device:
        """The device that holds this rank's rows."""
        return self._storage.device

    @property
    def shards(self) -> tuple[LocalShard, ...]:
        """What this rank holds: (table, first_row, weights) for each of its shards."""
        held = zip(self._storage.shards, self._storage.weights)
        return tuple(LocalShard(shard.table, shard.first_row, weights) for shard, weights in held)

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank has sent to others so far."""
        return self._mpi.bytes_sent

    def _alone(self) -> TableBatchedEmbedding:
        return TableBatchedEmbedding._over(self._storage, self.optimizer)

    def __call__(
        self,
        indices: Array,
        offsets: Array,
        per_sample_weights: Array | None = None,
        *,
        batch_sizes: Array | Sequence | None = None,
    ) -> Array:
        """The pooled rows for this rank's batch, which may be of any size, or empty."""
        if self._mpi.size == 1:
            return self._alone()(indices, offsets, per_sample_weights, batch_sizes=batch_sizes)

        def pool(factors: Array | None, bags: Bags) -> Array:
            return pooling.pooled(self._storage.flat, factors, bags, np.float32)

        return self._exchange.look_up((indices, offsets, per_sample_weights), batch_sizes, pool)

    def step(
        self,
        grad_output: Array,
        indices: Array,
        offsets: Array,
        per_sample_weights: Array | None = None,
        *,
        batch_sizes: Array | Sequence | None = None,
    ) -> Array | None:
        """One exact update for all ranks' batches together. Returns the sample weights'
        gradient."""
        if self._mpi.size == 1:
            depend_on_optimizer(self)
            return self._alone().step(
                grad_output, indices, offsets, per_sample_weights, batch_sizes=batch_sizes
            )
        batch = as_constant((indices, offsets, per_sample_weights, grad_output))
        begin = functools.partial(functools.partial, self._storage.step)
        return self._exchange.step(batch, batch_sizes, self.optimizer, begin)

    def save(self, path: str | os.PathLike) -> None:
        """Write a folder that every rank can reach. Until it is complete, the last one stands."""
        part = functools.partial(checkpoint.contents, self._storage, self.optimizer)
        save_together(_NAME, self._mpi, user_path(path), checkpoint.FORMAT, part)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike,
        comm: Intracomm,
        device: DeviceLike = None,
        *,
        plan: Sequence[Sequence[Sequence[int]]] | None = None,
    ) -> ShardedEmbedding:
        """Open a checkpoint of any number of ranks, or of a TableBatchedEmbedding."""
        tables = cls.__new__(cls)
        tables._mpi = Collectives(comm)
        with tables._mpi.together():
            saved = checkpoint.Checkpoint.open(user_path(path))
        tables.optimizer = saved.optimizer
        tables._lay_out(saved.spec, plan, device, None, saved.stochastic_rounding)
        with tables._mpi.together():
            saved.fill(tables._storage)
        return tables
