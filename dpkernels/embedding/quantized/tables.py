"""`QuantizedEmbedding`: lookup-only tables of 8-bit, 4-bit or 2-bit rows."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence

import numpy as np

from dpkernels.core.tracer import is_differentiated
from dpkernels.embedding import checkpoint
from dpkernels.embedding.lookup.bags import Bags
from dpkernels.embedding.quantized.formats import RowFormat
from dpkernels.embedding.quantized.pooling import pool
from dpkernels.embedding.quantized.rows import as_fused, in_format, quantize_into, values_of
from dpkernels.embedding.spec import Spec, packed
from dpkernels.functions.elementwise.catalogue import copy
from dpkernels.plumbing.files import user_path
from dpkernels.plumbing.tensor_files import Contents, Format
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array
from dpkernels.saving import register_stored

_NAME = "QuantizedEmbedding"
_FORMAT = Format("dpkernels.embedding.quantized", 1)


class QuantizedEmbedding:
    """Lookup-only tables, from `TableBatchedEmbedding.quantize`, `from_rows` or `load`."""

    def __init__(self, spec: Spec, bits: int, device: Device) -> None:
        self._spec, self.bits, self.device = spec, bits, device
        self._tables, size = packed(spec.shapes, RowFormat.checked(_NAME, bits).row_bytes)
        self._flat = arrays.empty(size, np.uint8, device)

    @classmethod
    def _from_weights(cls, spec: Spec, weights: Sequence[Array], bits: int) -> QuantizedEmbedding:
        quantized = cls(spec, bits, arrays.device_of(weights[0]))
        for rows, table in zip(quantized.weights, weights):
            quantize_into(rows, table, bits)
        return quantized

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[Array],
        bits: int = 8,
        *,
        layout: str,
        widths: Sequence[int] | None = None,
        row_alignment: int = 1,
        pooling: str = "sum",
        feature_table_map: Sequence[int] | None = None,
        bad_indices: str = "raise",
        device: DeviceLike = None,
    ) -> QuantizedEmbedding:
        """Tables from a (rows, bytes) uint8 matrix each, in the "fused" or the "serving" layout.

        Rows that end in padding need their `widths`.
        """
        caller = f"{_NAME}.from_rows"
        form = RowFormat.checked(caller, bits, layout, row_alignment)
        if not isinstance(rows, Sequence) or not all(map(arrays.is_array, rows)):
            raise TypeError(f"{caller}: expected a list of matrices; for one, pass [matrix]")
        given = [None] * len(rows) if widths is None else list(widths)
        if len(given) != len(rows):
            raise ValueError(f"{caller}: there are {len(rows)} tables, and {len(given)} widths")
        shapes = [(len(x), form.width_of(caller, x.shape, n)) for x, n in zip(rows, given)]
        spec = Spec.checked(caller, shapes, feature_table_map, pooling, "float32", bad_indices)
        place = arrays.device_of(rows[0]) if device is None else devices.device(device)
        quantized = cls(spec, form.bits, place)
        for number, (matrix, target) in enumerate(zip(rows, quantized.weights)):
            placed, where = arrays.asarray(matrix, device=place), f"{caller}, table {number}"
            copy(as_fused(where, placed, form, shapes[number][1])[0], target)
        return quantized

    @property
    def weights(self) -> tuple[Array, ...]:
        """A (rows, bytes) uint8 view of each table's rows, in the fused layout."""
        row_bytes = RowFormat(self.bits).row_bytes
        return tuple(
            arrays.view(self._flat, (table.rows, row_bytes(table.width)), offset=table.start)
            for table in self._tables
        )

    def to_rows(self, layout: str, row_alignment: int = 1) -> tuple[Array, ...]:
        """A copy of each table's rows, in the "fused" or the "serving" layout.

        The serving layout rounds the scale and the bias of 8-bit rows to float16.
        """
        caller, own = f"{_NAME}.to_rows", RowFormat(self.bits)
        wanted = RowFormat.checked(caller, self.bits, layout, row_alignment)
        pairs = zip(self.weights, self._tables)
        return tuple(in_format(rows, table.width, own, wanted, caller) for rows, table in pairs)

    def dequantize(self) -> tuple[Array, ...]:
        """Each table as a new float32 (rows, width) array."""
        pairs = zip(self.weights, self._tables)
        return tuple(values_of(rows, self.bits, table.width) for rows, table in pairs)

    def __call__(
        self,
        indices: Array,
        offsets: Array,
        per_sample_weights: Array | None = None,
        *,
        batch_sizes: Array | Sequence | None = None,
        padded: bool = False,
    ) -> Array:
        if is_differentiated(per_sample_weights):
            raise TypeError(f"{_NAME} is for inference, and has no gradient")
        call, factors = self._spec.place(_NAME, self.device, indices, offsets, per_sample_weights)

        def look_up(bags: Bags) -> Array:
            return pool(self._flat, (RowFormat(self.bits),), factors, bags, np.float32)

        return call.result(
            self._spec.with_bags(_NAME, self._tables, call, batch_sizes, look_up, padded)
        )

    def _contents(self) -> Contents:
        tensors = {f"table.{n}.rows": arrays.asnumpy(rows) for n, rows in enumerate(self.weights)}
        return Contents(
            _FORMAT, tensors, {"spec": dataclasses.asdict(self._spec), "bits": self.bits}
        )

    def save(self, path: str | os.PathLike) -> None:
        """Write the tables to one safetensors file, atomically."""
        self._contents().save(user_path(path))

    @classmethod
    def load(cls, path: str | os.PathLike, device: DeviceLike = None) -> QuantizedEmbedding:
        """Open what `save` wrote."""
        return cls._read(user_path(path), devices.device(device))

    @classmethod
    def _read(cls, source: checkpoint.Part, place: Device) -> QuantizedEmbedding:
        with checkpoint.opened(source, _FORMAT) as file:
            spec, bits = checkpoint.spec_of(file), file.description["bits"]
            for number, (rows, width) in enumerate(spec.shapes):
                shape = (rows, RowFormat.checked(str(file.path), bits).row_bytes(width))
                checkpoint.expect_shape(file, f"table.{number}.rows", shape)
            quantized = cls(spec, bits, place)
            for number, table in enumerate(quantized.weights):
                checkpoint.read_rows(file, f"table.{number}.rows", 0, table)
        return quantized

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._flat = arrays.asarray(self._flat, device=self.device)


register_stored(QuantizedEmbedding, _FORMAT, QuantizedEmbedding._contents, QuantizedEmbedding._read)
