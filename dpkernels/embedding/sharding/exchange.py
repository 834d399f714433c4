"""A lookup and a step across ranks, whatever holds the rows on each, and saving them together."""

import json
import shutil
import uuid
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpkernels.core.placement import Placement
from dpkernels.core.tracer import Tracer, open_levels
from dpkernels.embedding import checkpoint
from dpkernels.embedding.lookup.bags import Bags
from dpkernels.embedding.lookup.layout import Table
from dpkernels.embedding.lookup.updates import Update
from dpkernels.embedding.optimizers import Optimizer
from dpkernels.embedding.sharding import routing
from dpkernels.embedding.sharding.collectives import Collectives
from dpkernels.embedding.spec import Spec
from dpkernels.embedding.storage import Shard, checked_gradient
from dpkernels.functions.indexing.segments import segment_sum, take
from dpkernels.plumbing.files import saving
from dpkernels.plumbing.tensor_files import Contents, Format
from dpkernels.runtime import arrays, modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array

# It does all that may fail, and returns the rest of the step.
BeginStep = Callable[[Update, Array, Bags, Array | None], Callable[[], Array | None]]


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


class Exchange:
    def __init__(
        self,
        caller: str,
        mpi: Collectives,
        spec: Spec,
        device: Device,
        routes: Sequence[routing.Route],
        whole_tables: Sequence[Table],
        held: Callable[[Shard], Table],
        place: Callable[..., tuple[Placement, Array | None]],
        by_owner: Callable[[Bags], Bags] | None = None,
    ) -> None:
        """Where indices are ids, `by_owner` gives bags of their ranks, and the ids travel whole."""
        self._caller, self._mpi, self._spec, self._device = caller, mpi, spec, device
        self._routes, self._whole_tables = routes, whole_tables
        self._place, self._by_owner = place, by_owner
        self._served = [route for route in routes if route.rank == mpi.rank]
        self._served_tables = [held(route.shard) for route in self._served]
        self._index_type = np.int32 if max(rows for rows, _ in spec.shapes) < 2**31 else np.int64
        self._last_lookup: _Traded | None = None

    def _route(
        self, batch: tuple, batch_sizes: Array | Sequence | None, optimizer: Optimizer | None
    ) -> _Routed:
        """Check this rank's batch, and trade indices with the others, unless all of them step on
        the batches of the last lookup."""
        mpi, spec, stepping = self._mpi, self._spec, optimizer is not None
        if modes.current().recording or not all(x.differentiates for x in open_levels.get()):
            raise TypeError(
                f"{self._caller}: the ranks exchange a different number of indices at each call, "
                "so neither dk.jit nor dk.vmap can take them; call the tables outside that function"
            )

        def bucket(bags: Bags) -> routing.Outgoing:
            bags = bags if self._by_owner is None else self._by_owner(bags)
            return routing.Outgoing(
                bags, self._routes, len(spec.feature_table_map), mpi.size, self._index_type
            )

        with mpi.together():
            if isinstance(batch[2], Tracer):
                raise TypeError(
                    f"{self._caller}: the sample weights' gradient comes from step(), not dk.grad"
                )
            call, factors = self._place(self._caller, self._device, *batch)
            out = spec.with_bags(self._caller, self._whole_tables, call, batch_sizes, bucket)
            spread = out.spread(checked_gradient(call.arrays[3], out.bags)) if stepping else None
            weighing = () if factors is None else (arrays.asnumpy(take(factors, out.origins)),)
            rows = out.rows if self._by_owner is None else take(call.arrays[0], out.origins)
            sent = (np.array(out.batch_sizes), out.lengths, arrays.asnumpy(rows), *weighing)
            last = self._last_lookup if stepping else None
            repeats = last is not None and last.sent_the_same(sent)
            action = zlib.crc32(repr(optimizer._update()).encode()) + 1 if optimizer else 0
        header = mpi.gather_numbers([action, repeats, factors is not None, *out.batch_sizes])
        if len(set(header[:, 0])) > 1:
            raise ValueError(
                f"{self._caller}: all ranks must make the same call, with the same optimizer "
                "settings"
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
                self._caller,
                ("the table", self._device),
                rows=rows,
                offsets=offsets,
                factors=served_factors,
            ).arrays
        bags = Bags(routing.incoming(self._caller, tables, sizes), *moved[:2])
        partial_counts = sizes @ np.array([table.width for table in tables], np.int64)
        return _Traded(sent, bags, moved[2], index_counts, partial_counts)

    def look_up(
        self,
        batch: tuple,
        batch_sizes: Array | Sequence | None,
        pool: Callable[[Array | None, Bags], Array],
    ) -> Array:
        call, out, traded, _ = self._route(batch, batch_sizes, None)
        with self._mpi.together():
            sums = arrays.asnumpy(pool(traded.factors, traded.bags))
        partials = self._mpi.exchange(sums, traded.partial_counts, out.partial_counts)
        return call.result(out.collect(partials))

    def step(
        self,
        batch: tuple,
        batch_sizes: Array | Sequence | None,
        optimizer: Optimizer,
        begin: BeginStep,
    ) -> Array | None:
        (call, out, traded, spread), mpi = self._route(batch, batch_sizes, optimizer), self._mpi
        grad = mpi.exchange(spread, out.partial_counts, traded.partial_counts)
        with mpi.together():
            placed = arrays.upload(grad, self._device)
            finish = begin(optimizer._update(), placed, traded.bags, traded.factors)
        with mpi.together():
            served = finish()
        if served is None:
            return None
        returned = mpi.exchange(served, traded.index_counts, out.index_counts)
        if batch[2] is None:
            return None
        return call.result(segment_sum(returned, out.origins, returned.size))


def save_together(
    caller: str, mpi: Collectives, folder: Path, form: Format, part: Callable[[], Contents]
) -> None:
    """Write a folder that every rank can reach. Until it is complete, the last one stands."""
    generation = mpi.text_of(0, uuid.uuid4().hex[:12])
    parts = [f"part-{generation}-{rank}.safetensors" for rank in range(mpi.size)]
    with mpi.together():
        folder.mkdir(parents=True, exist_ok=True)
        part().save(folder / parts[mpi.rank], folder / checkpoint.MANIFEST)
    with mpi.together():
        if mpi.rank == 0:
            _commit(caller, folder, form, parts)


def _commit(caller: str, folder: Path, form: Format, parts: list[str]) -> None:
    if not all((folder / name).exists() for name in parts):
        raise OSError(f"{caller}: {folder} must be one folder that all ranks share")
    with saving(folder / checkpoint.MANIFEST) as scratch:
        scratch.write_text(
            json.dumps({"format": form.kind, "format_version": form.version, "parts": parts})
        )
    for pattern in ("part-*-*.safetensors", ".part-*.partial"):
        for stale in folder.glob(pattern):
            with suppress(PermissionError):  # Windows keeps an open file, until the next save
                if stale.is_dir():
                    shutil.rmtree(stale)
                elif stale.name not in parts:
                    stale.unlink()
