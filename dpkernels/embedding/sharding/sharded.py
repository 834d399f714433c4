"""`ShardedEmbedding`: tables spread over MPI ranks. Every call is collective."""

from __future__ import annotations

import json
import os
import shutil
import uuid
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.core.placement import Placement
from dpkernels.core.tracer import Tracer, as_constant, open_levels
from dpkernels.embedding import checkpoint
from dpkernels.embedding.lookup import pooling
from dpkernels.embedding.lookup.bags import Bags
from dpkernels.embedding.optimizers import Optimizer
from dpkernels.embedding.sharding import routing
from dpkernels.embedding.sharding.collectives import Collectives
from dpkernels.embedding.sharding.planner import ShardingPlan
from dpkernels.embedding.spec import Spec, packed
from dpkernels.embedding.storage import Storage, checked_gradient
from dpkernels.embedding.tables import TableBatchedEmbedding, checked_optimizer, depend_on_optimizer
from dpkernels.functions.indexing.segments import segment_sum, take
from dpkernels.plumbing.choices import choice
from dpkernels.plumbing.files import saving, user_path
from dpkernels.runtime import arrays, devices, modes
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


class _Traded(NamedTuple):
    sent: tuple[np.ndarray, ...]  # this rank's batch sizes, bag lengths, rows and any factors
    bags: Bags  # those that this rank serves
    factors: Array | None
    index_counts: np.ndarray  # received from each rank
    partial_counts: np.ndarray

    def sent_the_same(self, sent: tuple[np.ndarray, ...]) -> bool:
        return len(sent) == len(self.sent) and all(map(np.array_equal, sent, self.sent))


class _Routed(NamedTuple):
    call: Placement
    outgoing: routing.Outgoing
    traded: _Traded
    spread_gradient: Array | None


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
        mpi, place = self._mpi, self._mpi.place_on_host()
        with mpi.together():
            self.plan = _plan(spec, mpi.size, plan)
            agreed = {
                **checkpoint.description(spec, self.optimizer),
                "plan": self.plan.placement,
                "seed": str(seed),
                "stochastic_rounding": rounding,
            }
        ours = json.dumps(agreed)
        theirs = mpi.text_of(0, ours)
        with mpi.together():
            if ours != theirs:
                raise ValueError(
                    f"{_NAME}: the ranks disagree on the tables: rank {mpi.rank} has {ours}, "
                    f"and rank 0 {theirs}"
                )
        with mpi.together():
            shards = self.plan._shards(mpi.rank)
            chosen = devices.device_in_turn(place) if device is None else devices.device(device)
            self._storage = Storage(spec, shards, chosen, rounding)
        self._last_lookup: _Traded | None = None
        self._whole_tables = packed(spec.shapes)[0]
        self._routes = routing.routes_of(self.plan, spec.feature_table_map)
        self._served = [route for route in self._routes if route.rank == mpi.rank]
        held = dict(zip(self._storage.shards, self._storage.tables))
        self._served_tables = [held[route.shard] for route in self._served]
        self._index_type = np.int32 if max(rows for rows, _ in spec.shapes) < 2**31 else np.int64

    @property
    def device(self) -> Device:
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

    def _route(self, batch: tuple, batch_sizes: Array | Sequence | None, stepping: bool) -> _Routed:
        """Check this rank's batch, and trade indices with the others, unless all of them step on
        the batches of the last lookup."""
        mpi, storage, spec = self._mpi, self._storage, self._storage.spec
        if modes.current().recording or not all(x.differentiates for x in open_levels.get()):
            raise TypeError(
                f"{_NAME}: ranks trade a different number of indices at each call, which dk.jit "
                "cannot replay, nor dk.vmap join; call the tables outside that function"
            )

        def bucket(bags: Bags) -> routing.Outgoing:
            return routing.Outgoing(
                bags, self._routes, len(spec.feature_table_map), mpi.size, self._index_type
            )

        with mpi.together():
            if isinstance(batch[2], Tracer):
                raise TypeError(
                    f"{_NAME}: the sample weights' gradient comes from step(), not dk.grad"
                )
            call, factors = spec.place(_NAME, storage.device, *batch)
            out = spec.with_bags(_NAME, self._whole_tables, call, batch_sizes, bucket)
            spread = out.spread(checked_gradient(call.arrays[3], out.bags)) if stepping else None
            weighing = () if factors is None else (arrays.asnumpy(take(factors, out.origins)),)
            sent = (np.array(out.batch_sizes), out.lengths, arrays.asnumpy(out.rows), *weighing)
            last = self._last_lookup if stepping else None
            repeats = last is not None and last.sent_the_same(sent)
            action = zlib.crc32(repr(self.optimizer._update()).encode()) + 1 if stepping else 0
        header = mpi.gather_numbers([action, repeats, factors is not None, *out.batch_sizes])
        if len(set(header[:, 0])) > 1:
            raise ValueError(
                f"{_NAME}: all ranks must make the same call, with the same optimizer settings"
            )
        if last is not None and header[:, 1].all():
            return _Routed(call, out, last, spread)
        traded = self._trade(out, sent, bool(header[:, 2].any()), header[:, 3:])
        self._last_lookup = self._last_lookup if stepping else traded
        return _Routed(call, out, traded, spread)

    def _trade(
        self, out: routing.Outgoing, sent: tuple, weighted: bool, batch_sizes: np.ndarray
    ) -> _Traded:
        mpi, tables, (_, _, own_rows, *weighing) = self._mpi, self._served_tables, sent
        sizes = batch_sizes[:, [route.feature for route in self._served]]
        offsets = routing.running_total(mpi.exchange(out.lengths, out.bag_counts, sizes.sum(1)))
        index_counts = np.diff(offsets[routing.running_total(sizes.sum(1))])
        rows = mpi.exchange(own_rows, out.index_counts, index_counts)
        served_factors = None
        if weighted:
            sent_factors = weighing[0] if weighing else np.ones(own_rows.size, np.float32)
            served_factors = mpi.exchange(sent_factors, out.index_counts, index_counts)
        with mpi.together():
            moved = Placement(
                _NAME,
                ("the table", self.device),
                rows=rows,
                offsets=offsets,
                factors=served_factors,
            ).arrays
        bags = Bags(routing.incoming(_NAME, tables, sizes), *moved[:2])
        partial_counts = sizes @ np.array([table.width for table in tables], np.int64)
        return _Traded(sent, bags, moved[2], index_counts, partial_counts)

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
        routed = self._route((indices, offsets, per_sample_weights), batch_sizes, stepping=False)
        with self._mpi.together():
            sums = arrays.asnumpy(
                pooling.pooled(
                    self._storage.flat, routed.traded.factors, routed.traded.bags, np.float32
                )
            )
        partials = self._mpi.exchange(
            sums, routed.traded.partial_counts, routed.outgoing.partial_counts
        )
        return routed.call.result(routed.outgoing.collect(partials))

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
        routed, mpi = self._route(batch, batch_sizes, stepping=True), self._mpi
        out = routed.outgoing
        grad = mpi.exchange(
            routed.spread_gradient, out.partial_counts, routed.traded.partial_counts
        )
        with mpi.together():
            served = self._storage.step(
                self.optimizer,
                arrays.upload(grad, self.device),
                routed.traded.bags,
                routed.traded.factors,
            )
        if served is None:
            return None
        returned = mpi.exchange(served, routed.traded.index_counts, out.index_counts)
        if per_sample_weights is None:
            return None
        return routed.call.result(segment_sum(returned, out.origins, returned.size))

    def save(self, path: str | os.PathLike) -> None:
        """Write a folder that every rank can reach. Until it is complete, the last one stands."""
        mpi, folder = self._mpi, user_path(path)
        generation = mpi.text_of(0, uuid.uuid4().hex[:12])
        parts = [f"part-{generation}-{rank}.safetensors" for rank in range(mpi.size)]
        with mpi.together():
            folder.mkdir(parents=True, exist_ok=True)
            manifest = folder / checkpoint.MANIFEST
            checkpoint.write_part(folder / parts[mpi.rank], self._storage, self.optimizer, manifest)
        with mpi.together():
            if mpi.rank == 0:
                _commit(folder, parts)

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


def _commit(folder: Path, parts: list[str]) -> None:
    if not all((folder / name).exists() for name in parts):
        raise OSError(f"{_NAME}: {folder} must be one folder that all ranks share")
    with saving(folder / checkpoint.MANIFEST) as scratch:
        scratch.write_text(
            json.dumps(
                {"format": checkpoint.KIND, "format_version": checkpoint.VERSION, "parts": parts}
            )
        )
    for pattern in ("part-*-*.safetensors", ".part-*.partial"):
        for stale in folder.glob(pattern):
            with suppress(PermissionError):  # Windows keeps an open file, until the next save
                if stale.is_dir():
                    shutil.rmtree(stale)
                elif stale.name not in parts:
                    stale.unlink()
