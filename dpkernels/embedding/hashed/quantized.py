"""`QuantizedHashedEmbedding`: lookup-only hashed tables of quantised rows."""

from __future__ import annotations

import os
from collections.abc import Sequence

from dpkernels.core.tracer import is_differentiated
from dpkernels.embedding import checkpoint
from dpkernels.embedding.checkpoint import Part
from dpkernels.embedding.hashed.checkpoint import ids_of, settings_of
from dpkernels.embedding.hashed.settings import Settings, placed
from dpkernels.embedding.hashed.slots import Index
from dpkernels.embedding.hashed.starts import pool_by_id
from dpkernels.embedding.lookup.bags import Bags
from dpkernels.embedding.quantized.formats import RowFormat
from dpkernels.embedding.quantized.rows import quantize_into, values_of
from dpkernels.embedding.spec import packed
from dpkernels.plumbing.files import user_path
from dpkernels.plumbing.tensor_files import Contents, Format
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array
from dpkernels.saving import register_stored

_NAME = "QuantizedHashedEmbedding"
_FORMAT = Format("dpkernels.embedding.hashed.quantized", 1)


class QuantizedHashedEmbedding:
    """Lookup-only tables, from `HashedEmbedding.quantize` or `load`, and called alike."""

    def __init__(self, settings: Settings, ids: Sequence[Array], bits: int, device: Device) -> None:
        self._settings, self.bits, self.device = settings, bits, device
        shapes = [(len(each) + 1, width) for each, (_, width) in zip(ids, settings.spec.shapes)]
        tables, size = packed(shapes, RowFormat.checked(_NAME, bits).row_bytes)
        self._tables, self._flat = tuple(tables), arrays.zeros(size, "uint8", device)
        self._index = Index.blank(tables, settings.streams, device)
        for number, own in enumerate(ids):
            self._index.fill(tables, number, arrays.asarray(own, device=device))

    @classmethod
    def _from_weights(
        cls, settings: Settings, ids: Sequence[Array], weights: Sequence[Array], bits: int
    ) -> QuantizedHashedEmbedding:
        quantized = cls(settings, ids, bits, arrays.device_of(weights[0]))
        for rows, table in zip(quantized.weights, weights):
            quantize_into(rows, table, bits)
        return quantized

    @property
    def ids(self) -> tuple[Array, ...]:
        """Each table's ids as int64, in the order of its rows."""
        return tuple(
            self._index.ids_of(self._tables, n, t.rows - 1) for n, t in enumerate(self._tables)
        )

    @property
    def weights(self) -> tuple[Array, ...]:
        """An (ids, bytes) uint8 view of each table's rows, in the fused layout."""
        row_bytes = RowFormat(self.bits).row_bytes
        return tuple(
            arrays.view(self._flat, (table.rows, row_bytes(table.width)), offset=table.start)[1:]
            for table in self._tables
        )

    def dequantize(self) -> tuple[Array, ...]:
        """Each table as a new float32 (ids, width) array."""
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
        settings = self._settings
        call, factors = settings.place(_NAME, self.device, indices, offsets, per_sample_weights)

        def look_up(bags: Bags) -> Array:
            here = bags._replace(lookup=placed(bags.lookup, self._tables))
            return pool_by_id(factors, self._flat, self.bits, self._index, settings.starts, here)

        return call.result(
            settings.spec.with_bags(_NAME, settings.unplaced, call, batch_sizes, look_up, padded)
        )

    def _contents(self) -> Contents:
        tensors = {
            f"table.{number}.{name}": arrays.asnumpy(view)
            for name, views in (("ids", self.ids), ("rows", self.weights))
            for number, view in enumerate(views)
        }
        return Contents(
            _FORMAT, tensors, {"settings": self._settings.described(), "bits": self.bits}
        )

    def save(self, path: str | os.PathLike) -> None:
        """Write the tables to one safetensors file, atomically."""
        self._contents().save(user_path(path))

    @classmethod
    def _read(cls, source: Part, device: Device) -> QuantizedHashedEmbedding:
        with checkpoint.opened(source, _FORMAT) as file:
            settings, bits = settings_of(file), file.description["bits"]
            form = RowFormat.checked(str(file.path), bits)
            ids = [ids_of(file, number) for number in range(len(settings.capacity))]
            for number, (own, (_, width)) in enumerate(zip(ids, settings.spec.shapes)):
                shape = (len(own), form.row_bytes(width))
                checkpoint.expect_shape(file, f"table.{number}.rows", shape)
            quantized = cls(settings, ids, bits, device)
            for number, table in enumerate(quantized.weights):
                checkpoint.read_rows(file, f"table.{number}.rows", 0, table)
        return quantized

    @classmethod
    def load(cls, path: str | os.PathLike, device: DeviceLike = None) -> QuantizedHashedEmbedding:
        """Open what `save` wrote."""
        return cls._read(user_path(path), devices.device(device))

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._flat, *index = (
            arrays.asarray(x, device=self.device) for x in (self._flat, *self._index)
        )
        self._index = Index(*index)


register_stored(
    QuantizedHashedEmbedding,
    _FORMAT,
    QuantizedHashedEmbedding._contents,
    QuantizedHashedEmbedding._read,
)
