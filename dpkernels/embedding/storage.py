"""Trainable rows on one device: their weights, their optimizer state and their first values."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.embedding.lookup import pooling
from dpkernels.embedding.lookup.bags import Bags
from dpkernels.embedding.optimizers import Optimizer, RowwiseAdagrad
from dpkernels.embedding.spec import Spec, packed
from dpkernels.functions.elementwise.catalogue import astype, written_densely
from dpkernels.kernels.kernel import kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.runtime import arrays, modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array

_GOLDEN, _MIX_A, _MIX_B = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_PER_LAUNCH = 1 << 30


class Shard(NamedTuple):
    """A run of one table's rows."""

    table: int
    first_row: int
    rows: int


@kernel
def fill_uniform(item: Item, stream: int, first: int, bound: float, out: Memory) -> None:
    """SplitMix64 of the element's number, so that a value does not depend on device or shard."""
    state = dl.uint64(stream) + dl.uint64(first + item.get_id(0)) * _GOLDEN
    state = (state ^ state >> dl.uint64(30)) * _MIX_A
    state = (state ^ state >> dl.uint64(27)) * _MIX_B
    draw = dl.int32((state ^ state >> dl.uint64(31)) >> dl.uint64(40))
    out[item.get_id(0)] = dl.float32(draw - 2**23) * (bound / 2**23)


@custom_op("dk::_fill_uniform", mutates=("out",))
def _randomise(out: Array, stream: int, first: int, bound: float) -> None:
    with written_densely(out) as dense:
        for start in range(0, out.size, _PER_LAUNCH):
            part = arrays.describe(dense).flat(start, min(start + _PER_LAUNCH, out.size))
            launch(fill_uniform, part.shape, np.uint64(stream), first + start, bound, part)


@_randomise.register_reference
def _randomise_reference(out: np.ndarray, stream: int, first: int, bound: float) -> None:
    state = np.uint64(stream) + np.arange(first, first + out.size, dtype=np.uint64) * _GOLDEN
    for shift, factor in ((30, _MIX_A), (27, _MIX_B), (31, np.uint64(1))):
        state = (state ^ state >> np.uint64(shift)) * factor
    out[...] = ((state.reshape(out.shape) >> np.uint64(40)) / 2**23 - 1) * bound


_randomise.register_samples(lambda: [(np.zeros((3, 8), np.float32), 2**63 + 5, 16, 0.5)])


class Storage:
    def __init__(self, spec: Spec, shards: Sequence[Shard], device: Device) -> None:
        self.spec, self.shards, self.device = spec, list(shards), device
        self.tables, size = packed([(shard.rows, spec.shapes[shard.table][1]) for shard in shards])
        self.flat = arrays.empty(size, spec.dtype, device)
        self._momenta: Any = None

    @functools.cached_property
    def weights(self) -> list[Any]:
        return [arrays.view(self.flat, (t.rows, t.width), offset=t.start) for t in self.tables]

    def __getstate__(self) -> dict[str, object]:
        """A copy makes views of its own memory."""
        return {name: value for name, value in vars(self).items() if name != "weights"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.flat = arrays.asarray(self.flat, device=self.device)
        if self._momenta is not None:
            self._momenta = arrays.asarray(self._momenta, device=self.device)

    def initialise(self, seed: int) -> None:
        """Uniform within 1 / sqrt(rows of the whole table)."""
        for shard, weights in zip(self.shards, self.weights):
            rows, width = self.spec.shapes[shard.table]
            stream = np.random.SeedSequence([seed, shard.table]).generate_state(1, np.uint64)[0]
            _randomise(weights, int(stream), shard.first_row * width, 1 / math.sqrt(rows))

    def _flat_momenta(self) -> Array:
        if self._momenta is None:
            with modes.changed(recording=None):
                rows = sum(shard.rows for shard in self.shards)
                self._momenta = arrays.zeros(rows, np.float32, self.device)
        return self._momenta

    def momenta(self, optimizer: Optimizer) -> list[Any] | None:
        if not isinstance(optimizer, RowwiseAdagrad):
            return None
        return [
            arrays.view(self._flat_momenta(), (t.rows,), offset=t.first_key) for t in self.tables
        ]

    def step(
        self, optimizer: Optimizer, grad: Array, bags: Bags, factors: Array | None
    ) -> Array | None:
        """Update the rows, once all is checked. Returns the factors' gradient at the old rows."""
        update = optimizer._live_update()
        grad = checked_gradient(grad, bags)
        for_factors = None if factors is None else pooling.factor_gradient(grad, self.flat, bags)
        momenta = self._flat_momenta() if update.rule == "adagrad" else None
        pooling.update_rows(self.flat, momenta, grad, factors, bags, *update)
        return for_factors


def checked_gradient(grad: Array | None, bags: Bags) -> Array:
    caller, shape = bags.lookup.caller, bags.lookup.shape
    if grad is None or grad.dtype.kind != "f":
        raise TypeError(
            f"{caller}: the gradient must hold floats, got {getattr(grad, 'dtype', None)}"
        )
    if grad.shape != shape:
        raise ValueError(f"{caller}: the gradient has shape {grad.shape}, and the output {shape}")
    return astype(grad, np.float32)
