"""`HashedEmbedding`: trainable tables that give every 64-bit id a row of its own."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dpkernels.core.tracer import as_constant
from dpkernels.embedding import optimizers
from dpkernels.embedding.checkpoint import Part
from dpkernels.embedding.hashed import checkpoint, ops
from dpkernels.embedding.hashed.owners import owners, owners_of
from dpkernels.embedding.hashed.quantized import QuantizedHashedEmbedding
from dpkernels.embedding.hashed.settings import Settings, per_table, placed
from dpkernels.embedding.hashed.store import NAME, Store
from dpkernels.embedding.lookup.bags import Bags
from dpkernels.embedding.optimizers import Optimizer
from dpkernels.embedding.sharding.collectives import Collectives
from dpkernels.embedding.sharding.exchange import Exchange, save_together
from dpkernels.embedding.sharding.routing import Route
from dpkernels.embedding.storage import Shard, checked_gradient
from dpkernels.embedding.tables import (
    checked_matrices,
    checked_optimizer,
    depend_on_optimizer,
    expect_outside_jit,
    rounded_to,
)
from dpkernels.functions.indexing.alarm import expect_integers
from dpkernels.plumbing.files import user_path
from dpkernels.plumbing.tensor_files import Contents
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array
from dpkernels.saving import register_stored

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class HashedEmbedding:
    """Tables of the given widths, called like `TableBatchedEmbedding` with ids in place of rows.

    An id gets its row at the first `step` that meets it. Until then a lookup gives the values that
    the row will start with, so lookups never change the tables. A table that holds `capacity` ids
    evicts those that steps have used least recently.

    With `comm`, the ids are spread over MPI ranks, and every call is collective.
    """

    def __init__(
        self,
        widths: Sequence[int],
        *,
        pooling: str = "sum",
        feature_table_map: Sequence[int] | None = None,
        dtype: DTypeLike = "float32",
        seed: int = 0,
        device: DeviceLike = None,
        optimizer: Optimizer | None = None,
        bad_indices: str = "raise",
        stochastic_rounding: bool | None = None,
        capacity: int | Sequence[int | None] | None = None,
        initial_bound: float = 0.01,
        comm: Intracomm | None = None,
    ) -> None:
        self._mpi = None if comm is None else Collectives(comm)
        with self._together():
            options = (
                feature_table_map,
                pooling,
                dtype,
                bad_indices,
                seed,
                initial_bound,
                capacity,
            )
            settings = Settings.checked(NAME, widths, *options)
            self.optimizer = checked_optimizer(NAME, optimizer)
            rounding = settings.spec.checked_rounding(NAME, stochastic_rounding)
        place = self._agree(settings, rounding, device)
        with self._together():
            self._hold(Store(settings, place, rounding, self._share[1]))

    @property
    def _share(self) -> tuple[int, int]:
        """This rank, and how many there are."""
        return (0, 1) if self._mpi is None else (self._mpi.rank, self._mpi.size)

    def _together(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._mpi is None else self._mpi.together()

    def _agree(self, settings: Settings, rounding: bool, device: DeviceLike) -> Device:
        """See that all ranks mean the same tables, and choose this one's device."""
        if self._mpi is None:
            return devices.device(device)
        described = optimizers.described(self.optimizer)
        self._mpi.expect_agreement(
            NAME, {**settings.described(), **described, "rounding": rounding}
        )
        return self._mpi.chosen_device(device)

    def _hold(self, store: Store) -> None:
        self._store, self._exchange = store, None
        if self._mpi is None or (ranks := self._mpi.size) == 1:
            return
        spec, unplaced = store.settings.spec, store.settings.unplaced
        by_rank = tuple(table._replace(rows=ranks) for table in unplaced)
        routes = [
            Route(rank, feature, Shard(table, rank, 1))
            for rank in range(ranks)
            for feature, table in enumerate(spec.feature_table_map)
        ]

        def by_owner(bags: Bags) -> Bags:
            return Bags(placed(bags.lookup, by_rank), owners(bags.indices, ranks), bags.offsets)

        self._exchange = Exchange(
            NAME, self._mpi, spec, store.device, routes, unplaced,
            lambda shard: unplaced[shard.table], store.settings.place, by_owner,
        )  # fmt: skip

    @classmethod
    def from_pretrained(
        cls, matrices: Sequence[Array], ids: Sequence[ArrayLike], **options: object
    ) -> HashedEmbedding:
        """Tables in which `ids[t][n]` starts as a copy of `matrices[t][n]`. The options are the
        constructor's. With `comm`, every rank passes all the ids, and keeps its own."""
        caller = f"{NAME}.from_pretrained"
        given = checked_matrices(caller, matrices, options)
        tables = cls([matrix.shape[1] for matrix in given], **options)  # type: ignore[arg-type]
        store, (rank, ranks) = tables._store, tables._share
        with tables._together():
            if len(ids) != len(given):
                raise ValueError(
                    f"{caller}: there are {len(given)} matrices, and {len(ids)} lists of ids"
                )
            listed = [_distinct(caller, n, *pair) for n, pair in enumerate(zip(ids, given))]
            kept = [owners_of(each, ranks) == rank for each in listed]
            for number, (each, limit) in enumerate(zip(listed, store.settings.capacity)):
                if limit and len(each) > limit:
                    raise ValueError(
                        f"{caller}: ids[{number}] has {len(each):,}, past the capacity of {limit:,}"
                    )
            store.start_with([each[mask] for each, mask in zip(listed, kept)], [0] * len(kept))
            for number, (mask, target) in enumerate(zip(kept, tables.weights)):
                rows = rounded_to(caller, number, given[number], target.dtype)
                arrays.write(arrays.describe(target), rows if mask.all() else rows[mask])
        return tables

    def __repr__(self) -> str:
        spec = self._store.settings.spec
        widths = [width for _, width in spec.shapes]
        return (
            f"{NAME}({widths}, pooling={spec.pooling!r}, optimizer={self.optimizer}) with "
            f"{list(self.counts)} ids"
        )

    @property
    def device(self) -> Device:
        """The device that holds this rank's rows."""
        return self._store.device

    @property
    def counts(self) -> tuple[int, ...]:
        """How many ids each table holds on this rank."""
        expect_outside_jit(f"{NAME}'s ids and rows")
        return tuple(self._store.counts)

    @property
    def ids(self) -> tuple[Array, ...]:
        """Each table's ids as int64, in the order of its rows."""
        expect_outside_jit(f"{NAME}.ids")
        return tuple(map(self._store.ids_of, range(len(self._store.counts))))

    @property
    def weights(self) -> tuple[Array, ...]:
        """A writable (ids, width) view of each table, which lasts until the tables next grow."""
        expect_outside_jit(f"{NAME}.weights")
        return tuple(self._store.held_rows(self._store.storage.weights))

    @property
    def optimizer_state(self) -> tuple[Array, ...]:
        """Views as `weights` has, in the order of `TableBatchedEmbedding.optimizer_state`."""
        expect_outside_jit(f"{NAME}.optimizer_state")
        moments = self._store.storage.moments(self.optimizer._rule)
        return tuple(itertools.chain(*map(self._store.held_rows, moments)))

    def reserve(self, counts: int | Sequence[int]) -> None:
        """Set each table's room on this rank to so many ids, or to those that it holds if they are
        more. That spares the copies of later growths, or gives spare memory back."""
        expect_outside_jit(f"{NAME}.reserve")
        store = self._store
        wanted = per_table(f"{NAME}.reserve", "counts", counts, len(store.counts), 0)
        limited = (min(room or 0, limit or room or 0) for room, limit in zip(wanted, store.limits))
        store.make_room(list(map(max, limited, store.counts)))

    def _expect_unpadded(self, padded: bool) -> None:
        if padded:
            raise ValueError(
                f"{NAME}: tables on several ranks take no padded=True; cut the indices"
            )

    def __call__(
        self,
        indices: Array,
        offsets: Array,
        per_sample_weights: Array | None = None,
        *,
        batch_sizes: Array | Sequence | None = None,
        padded: bool = False,
    ) -> Array:
        """Pool feature-major bags of ids, as `TableBatchedEmbedding` does bags of rows."""
        store, batch = self._store, (indices, offsets, per_sample_weights)
        if self._exchange is not None:
            self._expect_unpadded(padded)
            return self._exchange.look_up(batch, batch_sizes, store.pool)
        settings = store.settings
        call, factors = settings.place(NAME, store.device, *batch)

        def look_up(bags: Bags) -> Array:
            return ops.look_up(factors, store.token, store, bags)

        return call.result(
            settings.spec.with_bags(NAME, settings.unplaced, call, batch_sizes, look_up, padded)
        )

    def step(
        self,
        grad_output: Array,
        indices: Array,
        offsets: Array,
        per_sample_weights: Array | None = None,
        *,
        batch_sizes: Array | Sequence | None = None,
        padded: bool = False,
    ) -> Array | None:
        """Give the batch's new ids rows, and update the rows of all its ids. Returns the sample
        weights' gradient, or None."""
        store, batch = self._store, as_constant((indices, offsets, per_sample_weights, grad_output))
        if self._exchange is not None:
            self._expect_unpadded(padded)
            return self._exchange.step(batch, batch_sizes, self.optimizer, store.begin_step)
        depend_on_optimizer(self)
        settings = store.settings
        call, factors = settings.place(NAME, store.device, *batch)

        def update(bags: Bags) -> Array | None:
            given = (checked_gradient(call.arrays[3], bags), factors, store, bags)
            return ops.step(store.token, *given, *self.optimizer._live_update())

        return call.result(
            settings.spec.with_bags(NAME, settings.unplaced, call, batch_sizes, update, padded)
        )

    def _expect_whole(self, action: str) -> None:
        if self._share[1] > 1:
            raise TypeError(
                f"{NAME}: tables on several ranks cannot be {action}; save them with their own "
                "save, and load that folder in one process"
            )

    def quantize(self, bits: int = 8) -> QuantizedHashedEmbedding:
        """A lookup-only copy with rows of 8, 4 or 2 bits."""
        self._expect_whole("quantised")
        settings = self._store.settings
        return QuantizedHashedEmbedding._from_weights(settings, self.ids, self.weights, bits)

    def _contents(self) -> Contents:
        self._expect_whole("part of a tree")
        return checkpoint.contents(self._store, self.optimizer)

    def save(self, path: str | os.PathLike) -> None:
        """Write the ids, rows and optimizer atomically: to one file, or with `comm` to a folder."""
        if self._mpi is None:
            self._contents().save(user_path(path))
            return
        part = functools.partial(checkpoint.contents, self._store, self.optimizer, *self._share)
        save_together(NAME, self._mpi, user_path(path), checkpoint.FORMAT, part)

    @classmethod
    def _read(
        cls, source: Part, device: DeviceLike, comm: Intracomm | None = None
    ) -> HashedEmbedding:
        tables = cls.__new__(cls)
        tables._mpi = None if comm is None else Collectives(comm)
        with tables._together():
            saved = checkpoint.Checkpoint.open(source)
        tables.optimizer = saved.optimizer
        place = tables._agree(saved.settings, saved.stochastic_rounding, device)
        with tables._together():
            tables._hold(saved.restored(place, *tables._share))
        return tables

    @classmethod
    def load(
        cls, path: str | os.PathLike, device: DeviceLike = None, *, comm: Intracomm | None = None
    ) -> HashedEmbedding:
        """Open what `save` wrote, on any number of ranks."""
        return cls._read(user_path(path), device, comm)


def _distinct(caller: str, number: int, given: ArrayLike, matrix: Array) -> np.ndarray:
    ids = arrays.asnumpy(given) if len(matrix) else np.zeros(np.shape(given), np.int64)
    expect_integers(caller, f"ids[{number}]", ids)
    if ids.shape != matrix.shape[:1]:
        raise ValueError(f"{caller}: ids[{number}] has shape {ids.shape}, for {len(matrix)} rows")
    ordered = np.sort(ids)
    for repeated in ordered[1:][ordered[1:] == ordered[:-1]][:1]:
        raise ValueError(f"{caller}: ids[{number}] holds {repeated} twice")
    return ids.astype(np.int64)


register_stored(
    HashedEmbedding, checkpoint.FORMAT, HashedEmbedding._contents, HashedEmbedding._read
)
