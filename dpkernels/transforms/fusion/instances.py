"""A fused kernel's body with its tiling and its scratch memory, and the text that calls it."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from dpkernels.functions.ordering.extremes import find_places
from dpkernels.functions.reducers.kernels import reduce_rows
from dpkernels.kernels.source import Source
from dpkernels.runtime import arrays
from dpkernels.runtime.programs.numbers import derive
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.fusion.tiling import Tiling
from dpkernels.transforms.fusion.writing import Body, Saved


class Signature(NamedTuple):
    """All that a kernel needs to call a body."""

    function: Callable[..., None]
    arrays: tuple[str, ...]
    numbers: tuple[str, ...]
    sizes: int
    aligned: tuple[str, ...] | None  # on a GPU, the arrays that its hint speaks of
    uses_float64: bool
    registers: int

    @staticmethod
    def of(body: Body) -> Signature:
        nest, values = body.nest, body.values
        aligned = tuple(body.accesses.aligned) if nest.device.tuning == "gpu" else None
        registers = nest.lanes * (len(nest.loads) + 2 * len(body.saved))
        return Signature(
            body.function, tuple(body.array_names), tuple(values.numbers.values()),
            len(body.meanings) + 1, aligned, values.uses_float64, registers,
        )  # fmt: skip

    def write_call(
        self, source: Source, thread: str, arrays: Sequence[str], numbers: Sequence[str], sizes: str
    ) -> None:
        """On a GPU it is called in two places, so that each copy has its hint as a constant."""
        named, hint = dict(zip(self.arrays, arrays)), source.name("hint")
        tests = [f"({sizes}[0] != 0)", *(f"dl.is_aligned({named[x]})" for x in self.aligned or ())]
        source.line(f"{hint} = {' & '.join(tests)}")
        function = source.constant(f"{self.function.__name__}_item", self.function)
        call = f"{function}(item, {thread}, {hint}, {', '.join([*arrays, *numbers])}, {sizes})"
        for header in (f"if {hint}", "else") if self.aligned else (None,):
            with source.block(header):
                source.line(call)


class Instance:
    def __init__(self, body: Body, tiling: Tiling, is_staged: bool) -> None:
        self.body, self.tiling, self.is_staged = body, tiling, is_staged
        self._places: dict[Hashable, int] = {}
        sizes: collections.Counter[np.dtype] = collections.Counter()
        for kind, saved in itertools.product(("totals", "partials"), body.saved):
            parts = tiling.parts(saved.stage) if kind == "partials" else 1
            if kind == "partials" and parts == 1:
                self._places[kind, saved] = self._places["totals", saved]
            else:
                self._places[kind, saved] = sizes[saved.dtype]
                sizes[saved.dtype] += tiling.rows * parts
        self._scratch = {
            dtype: self._memory(dtype, sizes[dtype] * is_staged) for dtype in body.scratch
        }
        self.arrays = [*body.arrays, *self._scratch.values()]

    def _memory(self, dtype: np.dtype, size: int) -> Strided:
        """If it needs none, an empty part of what it writes anyway stands in."""
        if size:
            return arrays.describe(arrays.empty(size, dtype, self.body.nest.device))
        empty = self.body.nest.stores[0].view.flat(0, 0)
        empty.dtype = dtype
        return empty

    @property
    def written(self) -> list[int]:
        owners = {store.view.owner for store in self.body.nest.stores}
        own = len(self.body.arrays)
        return [n for n, x in enumerate(self.arrays) if n >= own or x.owner in owners]

    def numbers(self) -> list[object]:
        return [derive(convert, x.value, dtype) for x, dtype, convert in self.body.values.numbers]

    def sizes(self, stage: int) -> list[int]:
        return self.tiling.sizes(stage, self._places)

    def _part(self, kind: str, saved: Saved, size: int) -> Strided:
        start = self._places[kind, saved] * bool(size)
        return self._scratch[saved.dtype].flat(start, start + size)

    def combine(self, stage: int) -> None:
        """A stage's partial results. With none, it only loads the kernels, for another size."""
        parts = self.tiling.parts(stage)
        rows, own = self.tiling.rows * (parts > 1), [x for x in self.body.saved if x.stage == stage]
        for key, place in itertools.pairwise(own):
            if key.operation == "key":
                keys, places = (self._part("partials", x, rows * parts) for x in (key, place))
                totals = [self._part("totals", x, rows) for x in (key, place)]
                find_places(keys, places, parts, totals[0], totals[1])
        for (operation, _), alike in itertools.groupby(own, lambda x: (x.operation, x.dtype)):
            first, *others = alike
            if operation not in ("key", "place"):
                count = rows * (1 + len(others))
                partials = self._part("partials", first, count * parts)
                reduce_rows(operation, partials, parts, self._part("totals", first, count))


def run_stages(instances: Sequence[Instance], run: Callable[[int], None]) -> None:
    """For instances that share their launches."""
    is_staged, stages = instances[0].is_staged, instances[0].tiling.stages
    for stage in range(stages):
        if is_staged:
            run(stage)
        for instance in instances:
            instance.combine(stage)
    run(stages if is_staged else -1)
