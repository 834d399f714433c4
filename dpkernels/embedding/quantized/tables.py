"""`QuantizedEmbedding`: lookup-only tables of 8-bit or 4-bit rows."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence

import numpy as np

from dpkernels.core.tracer import is_differentiated
from dpkernels.embedding import checkpoint
from dpkernels.embedding.quantized.rows import dequantize_rows, pool, quantize_into, row_bytes
from dpkernels.embedding.spec import Spec, packed
from dpkernels.plumbing.files import user_path
from dpkernels.plumbing.tensor_files import open_tensors, save_tensors
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array

_NAME = "QuantizedEmbedding"
_KIND, _VERSION = "dpkernels.embedding.quantized", 1


class QuantizedEmbedding:
    """Lookup-only tables, from `TableBatchedEmbedding.quantize` or `load`, and called alike."""

    def __init__(self, spec: Spec, bits: int, device: Device) -> None:
        self._spec, self.bits, self.device = spec, bits, device
        self._tables, size = packed(spec.shapes, functools.partial(row_bytes, bits=bits))
        self._flat = arrays.empty(size, np.uint8, device)

    @classmethod
    def _from_weights(cls, spec: Spec, weights: Sequence[Array], bits: int) -> QuantizedEmbedding:
        quantized = cls(spec, bits, arrays.device_of(weights[0]))
        for rows, table in zip(quantized.weights, weights):
            quantize_into(rows, table, bits)
        return quantized

    @property
    def weights(self) -> tuple[Array, ...]:
        """A (rows, bytes) uint8 view of each table's fused rows."""
        return tuple(
            arrays.view(
                self._flat, (table.rows, row_bytes(table.width, self.bits)), offset=table.start
            )
            for table in self._tables
        )

    def dequantize(self) -> tuple[Array, ...]:
        """Each table as a new float32 (rows, width) array."""
        return tuple(
            dequantize_rows(rows, self.bits, t.width) for rows, t in zip(self.weights, self._tables)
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
        if is_differentiated(per_sample_weights):
            raise TypeError(f"{_NAME} is for inference, and has no gradient")
        call, factors = self._spec.place(_NAME, self.device, indices, offsets, per_sample_weights)
        look_up = functools.partial(pool, self._flat, self.bits, factors)
        return call.result(
            self._spec.with_bags(_NAME, self._tables, call, batch_sizes, look_up, padded)
        )

    def save(self, path: str | os.PathLike) -> None:
        """Write the tables to one safetensors file, atomically."""
        tensors = {f"table.{n}.rows": arrays.asnumpy(rows) for n, rows in enumerate(self.weights)}
        save_tensors(
            user_path(path),
            _KIND,
            _VERSION,
            tensors,
            {"spec": dataclasses.asdict(self._spec), "bits": self.bits},
        )

    @classmethod
    def load(cls, path: str | os.PathLike, device: DeviceLike = None) -> QuantizedEmbedding:
        place = devices.device(device)
        with open_tensors(user_path(path), _KIND, _VERSION) as file:
            spec, bits = checkpoint.spec_of(file), file.description["bits"]
            for number, (rows, width) in enumerate(spec.shapes):
                shape = (rows, row_bytes(width, bits))
                checkpoint.expect_shape(file, f"table.{number}.rows", shape)
            quantized = cls(spec, bits, place)
            for number, table in enumerate(quantized.weights):
                checkpoint.read_rows(file, f"table.{number}.rows", 0, table)
        return quantized

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._flat = arrays.asarray(self._flat, device=self.device)
