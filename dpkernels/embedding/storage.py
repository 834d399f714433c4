"""Trainable rows on one device: their weights, their optimizer state and their first values."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.embedding.lookup import pooling, stepping
from dpkernels.embedding.lookup.bags import Bags
from dpkernels.embedding.lookup.updates import MOMENTS, Update
from dpkernels.embedding.spec import Spec, packed
from dpkernels.functions.elementwise.catalogue import astype, written_densely
from dpkernels.kernels.kernel import builtin_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.random.hashing import GOLDEN, mixed
from dpkernels.runtime import arrays, modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array

_PER_LAUNCH = 1 << 30


class Shard(NamedTuple):
    """A run of one table's rows."""

    table: int
    first_row: int
    rows: int


@builtin_kernel
def fill_uniform(item: Item, stream: int, first: int, bound: float, out: Memory) -> None:
    """SplitMix64 of the element's number, so that a value does not depend on device or shard."""
    state = dl.uint64(stream) + dl.uint64(first + item.get_id(0)) * GOLDEN
    draw = dl.int32(mixed(state) >> dl.uint64(40))
    out[item.get_id(0)] = dl.float32(draw - 2**23) * (bound / 2**23)


@custom_op("dk::_fill_uniform", mutates=("out",))
def _randomise(out: Array, stream: int, first: int, bound: float) -> None:
    with written_densely(out) as dense:
        for start in range(0, out.size, _PER_LAUNCH):
            part = arrays.describe(dense).flat(start, min(start + _PER_LAUNCH, out.size))
            launch(fill_uniform, part.shape, np.uint64(stream), first + start, bound, part)


@_randomise.register_reference
def _randomise_reference(out: np.ndarray, stream: int, first: int, bound: float) -> None:
    state = np.uint64(stream) + np.arange(first, first + out.size, dtype=np.uint64) * GOLDEN
    out[...] = ((mixed(state).reshape(out.shape) >> np.uint64(40)) / 2**23 - 1) * bound


_randomise.register_samples(lambda: [(np.zeros((3, 8), np.float32), 2**63 + 5, 16, 0.5)])


class Storage:
    def __init__(
        self, spec: Spec, shards: Sequence[Shard], device: Device, rounds_at_random: bool = False
    ) -> None:
        self.spec, self.shards, self.device = spec, list(shards), device
        self.rounds_at_random = rounds_at_random
        self.tables, size = packed([(shard.rows, spec.shapes[shard.table][1]) for shard in shards])
        self.flat = arrays.empty(size, spec.dtype, device)
        self.counters = arrays.zeros(2, np.int64, device)
        self._moments: dict[str, Array] = {}  # by rule, from its first use on

    @functools.cached_property
    def weights(self) -> list[Array]:
        return [arrays.view(self.flat, (t.rows, t.width), offset=t.start) for t in self.tables]

    def __getstate__(self) -> dict[str, object]:
        """A copy makes views of its own memory."""
        return {name: value for name, value in vars(self).items() if name != "weights"}

    def __setstate__(self, state: dict[str, object]) -> None:
        if "counters" not in state:  # as version 1 pickled it
            rowwise = state.pop("_momenta")
            state |= {"counters": np.zeros(2, np.int64), "rounds_at_random": False}
            state["_moments"] = {} if rowwise is None else {"rowwise": rowwise}
        vars(self).update(state)
        placed = functools.partial(arrays.asarray, device=self.device)
        self.flat, self.counters = placed(self.flat), placed(self.counters)
        self._moments = {rule: placed(each) for rule, each in self._moments.items()}

    def seed_rounding(self, seed: int) -> None:
        noise = np.random.SeedSequence(seed).generate_state(1, np.uint64).view(np.int64)[0]
        self.counters = arrays.upload(np.array([0, noise]), self.device)

    def initialise(self, seed: int) -> None:
        """Uniform within 1 / sqrt(rows of the whole table)."""
        self.seed_rounding(seed)
        self.start_rows(seed, [0] * len(self.shards))

    def start_rows(self, seed: int, firsts: Sequence[int]) -> None:
        """Each shard's rows from its `firsts` on."""
        for shard, weights, first in zip(self.shards, self.weights, firsts):
            rows, width = self.spec.shapes[shard.table]
            stream = np.random.SeedSequence([seed, shard.table]).generate_state(1, np.uint64)[0]
            element = (shard.first_row + first) * width
            _randomise(weights[first:], int(stream), element, 1 / math.sqrt(rows))

    def moved(
        self, spec: Spec, shards: Sequence[Shard], kept: Sequence[int], make: Callable[..., Array]
    ) -> "Storage":
        """Other shards, with the `kept` first rows of these. `make` allocates their moments."""
        other = Storage(spec, shards, self.device, self.rounds_at_random)
        other.counters, pairs = self.counters, [(self.weights, other.weights)]
        for rule in self._moments:
            other._moments[rule] = make(other._moment_count(rule), np.float32, self.device)
            pairs += zip(self.moments(rule), other.moments(rule))
        for sources, targets in pairs:
            for source, target, rows in zip(sources, targets, kept):
                arrays.copy_bytes(arrays.describe(target[:rows]), arrays.describe(source[:rows]))
        return other

    def _moment_count(self, rule: str) -> int:
        rows = sum(shard.rows for shard in self.shards)
        return rows if rule == "rowwise" else MOMENTS[rule] * self.flat.size

    @property
    def moments_so_far(self) -> dict[str, Array]:
        return self._moments

    def flat_moments(self, rule: str) -> Array | None:
        if rule not in self._moments and rule != "sgd":
            with modes.changed(recording=None):
                self._moments[rule] = arrays.zeros(
                    self._moment_count(rule), np.float32, self.device
                )
        return self._moments.get(rule)

    def moments(self, rule: str) -> list[list[Array]]:
        """For each moment that the rule keeps, a view for each shard."""
        if (flat := self.flat_moments(rule)) is None:
            return []
        view = functools.partial(arrays.view, flat)
        if rule == "rowwise":
            return [[view((t.rows,), offset=t.first_key) for t in self.tables]]
        return [
            [view((t.rows, t.width), offset=n * self.flat.size + t.start) for t in self.tables]
            for n in range(MOMENTS[rule])
        ]

    def step(self, update: Update, grad: Array, bags: Bags, factors: Array | None) -> Array | None:
        """Update the rows, once all is checked. Returns the factors' gradient at the old rows."""
        grad = checked_gradient(grad, bags)
        for_factors = None if factors is None else pooling.factor_gradient(grad, self.flat, bags)
        moments = self.flat_moments(update.rule)
        counters = self.counters if update.rule == "adam" or self.rounds_at_random else None
        trained = (self.flat, moments, counters, self.rounds_at_random)
        stepping.update_rows(*trained, grad, factors, bags, None, *update)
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
