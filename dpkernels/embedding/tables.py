"""`TableBatchedEmbedding`: trainable tables on one device."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.core.tracer import as_constant
from dpkernels.embedding import checkpoint
from dpkernels.embedding.lookup import pooling
from dpkernels.embedding.lookup.bags import Bags
from dpkernels.embedding.optimizers import SGD, Optimizer
from dpkernels.embedding.quantized.tables import QuantizedEmbedding
from dpkernels.embedding.spec import Spec
from dpkernels.embedding.storage import Shard, Storage
from dpkernels.plumbing.files import user_path
from dpkernels.plumbing.tensor_files import Contents
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.recording import current_recording
from dpkernels.saving import register_stored

_NAME = "TableBatchedEmbedding"


def checked_optimizer(caller: str, optimizer: Optimizer | None) -> Optimizer:
    if optimizer is None:
        return SGD()
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"{caller}: optimizer must be SGD(...), RowwiseAdagrad(...), Adagrad(...) or "
            f"Adam(...) of dk.embedding, got {optimizer!r}"
        )
    return optimizer


def depend_on_optimizer(tables: object) -> None:
    """A compiled step is traced again once the tables have another optimizer than it left them."""
    if recording := current_recording():
        left: dict[None, object] = {}
        current = functools.partial(getattr, tables, "optimizer")
        recording.guards[lambda: left.setdefault(None, current()) is current()] = ()


def expect_outside_jit(what: str) -> None:
    if current_recording():
        raise TypeError(
            f"{what} cannot be used under dk.jit, a loop or a branch, as the sizes change"
        )


def checked_matrices(
    caller: str, matrices: Sequence[Array], options: dict[str, object]
) -> list[Array]:
    """Unless the options name a device, they get that of the first device array."""
    if arrays.is_array(matrices) and not isinstance(matrices, Sequence):
        raise TypeError(f"{caller}: expected a list of matrices; for one, pass [matrix]")
    given = [each if hasattr(each, "dtype") else np.asarray(each) for each in matrices]
    for number, matrix in enumerate(given):
        if matrix.ndim != 2 or matrix.dtype.kind not in "fiu":
            raise ValueError(
                f"{caller}: matrices[{number}] must be (rows, width) real numbers, "
                f"got {matrix.dtype} of shape {matrix.shape}"
            )
    if options.get("device") is None:
        placed = (arrays.device_of(x) for x in given if not isinstance(x, np.ndarray))
        options["device"] = next(placed, None)
    return given


def rounded_to(caller: str, number: int, matrix: Array, dtype: np.dtype) -> np.ndarray:
    host = arrays.asnumpy(matrix)
    with np.errstate(over="ignore"):
        rounded = np.ascontiguousarray(host, dtype)
    if (np.isinf(rounded) & np.isfinite(host)).any():
        raise ValueError(f"{caller}: matrices[{number}] overflows {dtype}")
    return rounded


def whole_tables(spec: Spec) -> list[Shard]:
    return [Shard(number, 0, rows) for number, (rows, _) in enumerate(spec.shapes)]


class TableBatchedEmbedding:
    """Tables of the given (rows, width), looked up together and trained by a fused optimizer."""

    def __init__(
        self,
        tables: Sequence[tuple[int, int]],
        *,
        pooling: str = "sum",
        feature_table_map: Sequence[int] | None = None,
        dtype: DTypeLike = "float32",
        seed: int = 0,
        device: DeviceLike = None,
        optimizer: Optimizer | None = None,
        bad_indices: str = "raise",
        stochastic_rounding: bool | None = None,
    ) -> None:
        spec = Spec.checked(_NAME, tables, feature_table_map, pooling, dtype, bad_indices)
        self.optimizer = checked_optimizer(_NAME, optimizer)
        rounding = spec.checked_rounding(_NAME, stochastic_rounding)
        self._storage = Storage(spec, whole_tables(spec), devices.device(device), rounding)
        self._storage.initialise(seed)

    @classmethod
    def from_pretrained(cls, matrices: Sequence[Array], **options: object) -> TableBatchedEmbedding:
        """Tables that start as copies of the matrices. The options are the constructor's."""
        caller = f"{_NAME}.from_pretrained"
        given = checked_matrices(caller, matrices, options)
        tables = cls([(len(matrix), matrix.shape[1]) for matrix in given], **options)  # type: ignore[arg-type]
        for number, (matrix, target) in enumerate(zip(given, tables.weights)):
            arrays.write(arrays.describe(target), rounded_to(caller, number, matrix, target.dtype))
        return tables

    @classmethod
    def _over(cls, storage: Storage, optimizer: Optimizer) -> TableBatchedEmbedding:
        tables = cls.__new__(cls)
        tables._storage, tables.optimizer = storage, optimizer
        return tables

    def __repr__(self) -> str:
        spec = self._storage.spec
        return f"{_NAME}({list(spec.shapes)}, pooling={spec.pooling!r}, optimizer={self.optimizer})"

    @property
    def device(self) -> Device:
        """The device that holds the tables."""
        return self._storage.device

    def _current(self) -> Storage:
        """A compiled function is traced again once the tables have been resized."""
        if recording := current_recording():
            known = weakref.ref(self._storage)
            recording.guards[lambda: known() is self._storage] = ()
        return self._storage

    @property
    def weights(self) -> tuple[Array, ...]:
        """A writable (rows, width) view of each table."""
        return tuple(self._current().weights)

    @property
    def optimizer_state(self) -> tuple[Array, ...]:
        """Writable views: each table's sums of squares, or for Adam each table's m and then each
        one's v. SGD has none."""
        return tuple(itertools.chain(*self._current().moments(self.optimizer._rule)))

    def __call__(
        self,
        indices: Array,
        offsets: Array,
        per_sample_weights: Array | None = None,
        *,
        batch_sizes: Array | Sequence | None = None,
        padded: bool = False,
    ) -> Array:
        """Pool feature-major bags into a float32 (batch, all widths) array.

        With `batch_sizes` the result is 1-D; without pooling it has a row per index. With
        `padded`, indices past the last offset are ignored.
        """
        storage = self._current()
        call, factors = storage.spec.place(
            _NAME, storage.device, indices, offsets, per_sample_weights
        )

        def look_up(bags: Bags) -> Array:
            return pooling.pooled(storage.flat, factors, bags, np.float32)

        return call.result(
            storage.spec.with_bags(_NAME, storage.tables, call, batch_sizes, look_up, padded)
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
        """Update the rows that a batch read. Returns the sample weights' gradient, or None."""
        storage = self._current()
        depend_on_optimizer(self)
        batch = as_constant((indices, offsets, per_sample_weights, grad_output))
        call, factors = storage.spec.place(_NAME, storage.device, *batch)

        def update(bags: Bags) -> Array | None:
            return storage.step(self.optimizer._live_update(), call.arrays[3], bags, factors)

        return call.result(
            storage.spec.with_bags(_NAME, storage.tables, call, batch_sizes, update, padded)
        )

    def resize(self, rows: Sequence[int], seed: int = 0) -> None:
        """Give each table that many rows. Those that stay keep their values and their optimizer's
        state, and new ones start as in new tables of that size and seed.

        Views from `weights` and `optimizer_state` go on showing the old memory.
        """
        caller, old = f"{_NAME}.resize", self._storage
        expect_outside_jit(caller)
        if np.shape(rows) != (len(old.shards),):
            raise ValueError(
                f"{caller}: expected a count for each of {len(old.shards)} tables, got {rows}"
            )
        shapes = [(count, width) for count, (_, width) in zip(rows, old.spec.shapes)]
        spec = Spec.checked(caller, **{**dataclasses.asdict(old.spec), "shapes": shapes})
        kept = [min(a[0], b[0]) for a, b in zip(spec.shapes, old.spec.shapes)]
        storage = old.moved(spec, whole_tables(spec), kept, arrays.zeros)
        storage.start_rows(seed, kept)
        self._storage = storage

    def quantize(self, bits: int = 8) -> QuantizedEmbedding:
        """A lookup-only copy with rows of 8, 4 or 2 bits."""
        return QuantizedEmbedding._from_weights(self._storage.spec, self.weights, bits)

    def _contents(self) -> Contents:
        return checkpoint.contents(self._storage, self.optimizer)

    def save(self, path: str | os.PathLike) -> None:
        """Write the weights, the optimizer and its state to one safetensors file, atomically."""
        self._contents().save(user_path(path))

    @classmethod
    def load(cls, path: str | os.PathLike, device: DeviceLike = None) -> TableBatchedEmbedding:
        """Open what `save` wrote, or the folder that a ShardedEmbedding saved."""
        return cls._read(user_path(path), devices.device(device))

    @classmethod
    def _read(cls, source: checkpoint.Part, device: Device) -> TableBatchedEmbedding:
        saved = checkpoint.Checkpoint.open(source)
        shards, rounding = whole_tables(saved.spec), saved.stochastic_rounding
        storage = Storage(saved.spec, shards, device, rounding)
        saved.fill(storage)
        return cls._over(storage, saved.optimizer)


register_stored(
    TableBatchedEmbedding,
    checkpoint.FORMAT,
    TableBatchedEmbedding._contents,
    TableBatchedEmbedding._read,
)
