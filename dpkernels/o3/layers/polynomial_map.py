"""A formula applied to every channel of every row, as an op whose gradient is another of its
kind."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.core.schema import Array
from dpkernels.functions.elementwise.catalogue import contiguous
from dpkernels.functions.indexing.grouping import POSITION_BITS
from dpkernels.functions.indexing.segments import RowIndex, sum_rows
from dpkernels.kernels.kernel import Kernel
from dpkernels.kernels.launch import launch
from dpkernels.kernels.source import Source
from dpkernels.language.formula import Formula
from dpkernels.o3.product.form import Segment
from dpkernels.runtime import arrays


class Slot(NamedTuple):
    """An array's row, as segments that fill it. An `indexed` array has a row per species."""

    segments: tuple[Segment, ...]
    indexed: bool = False

    @property
    def width(self) -> int:
        return sum(segment.mul * segment.dim for segment in self.segments)


@dataclass(frozen=True, eq=False)
class PolynomialMap:
    """The formula takes each input segment as a tuple, and gives the output segments' values."""

    formula: Formula
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]

    @property
    def channels(self) -> int:
        return self.inputs[0].segments[0].mul


@functools.cache
def _kernel(mapping: PolynomialMap, lanes: int) -> Kernel:
    source = Source()
    inputs, outputs = (
        [f"{stem}{n}" for n in range(len(slots))]
        for stem, slots in (("a", mapping.inputs), ("out", mapping.outputs))
    )

    def start(slot: Slot, segment: Segment) -> str:
        row = f"(species[row] >> {POSITION_BITS})" if slot.indexed else "row"
        return f"{row} * {slot.width} + u * {segment.channel_step}"

    with source.block(f"def polynomial_map(item, species, {', '.join(inputs + outputs)})"):
        vectors = -(-mapping.channels // lanes)
        source.line(f"row = item.get_id(0) // {vectors}")
        # The last vector steps back over the one before it, and the same work-item takes both.
        whole = mapping.channels // lanes
        source.line(f"first = item.get_id(0) % {vectors}")
        with source.block(f"if first >= {whole}"):
            source.line("return")
        with source.block(
            f"for vector in range(first, first + 1 if first < {whole - 1} else {vectors})"
        ):
            source.line(f"u = min(vector * {lanes}, {mapping.channels - lanes})")
            loaded = [
                source.gather(
                    name, start(slot, segment), segment.offsets, lanes, segment.channel_step
                )
                for name, slot in zip(inputs, mapping.inputs)
                for segment in slot.segments
            ]
            source.line(
                f"found = {source.constant('FORMULA', mapping.formula)}({', '.join(loaded)})"
            )
            done = 0
            for name, slot in zip(outputs, mapping.outputs):
                for segment in slot.segments:
                    values = f"found[{done}:{done + segment.dim}]"
                    source.scatter(
                        name, start(slot, segment), segment.offsets, values, segment.channel_step
                    )
                    done += segment.dim
    return source.kernel("polynomial_map")


def _row_count(inputs: Sequence[Any], mapping: PolynomialMap, species: RowIndex | None) -> int:
    rows = len(inputs[0]) if species is None else species.size
    for array, slot in zip(inputs, mapping.inputs, strict=True):
        wanted = (species.rows if species is not None and slot.indexed else rows, slot.width)
        if array.shape != wanted:
            raise ValueError(
                f"a polynomial map expected an array of shape {wanted}, got {array.shape}"
            )
    return rows


@custom_op("dk::_polynomial_map")
def apply_map(
    inputs: Sequence[Array], mapping: PolynomialMap, species: RowIndex | None
) -> tuple[Array, ...]:
    rows, dtype, device = (
        _row_count(inputs, mapping, species),
        inputs[0].dtype,
        arrays.device_of(inputs[0]),
    )
    lanes = min(64 // dtype.itemsize, mapping.channels) if device.tuning == "cpu" else 1
    outputs = [arrays.allocate((rows, slot.width), dtype, device) for slot in mapping.outputs]
    items = rows * -(-mapping.channels // lanes)
    launch(
        _kernel(mapping, lanes),
        items,
        species and species.records,
        *map(contiguous, inputs),
        *outputs,
    )
    return tuple(outputs)


apply_map._takes_absent_cotangents = True


@functools.cache
def _pullback(
    mapping: PolynomialMap, wanted: tuple[int, ...], present: tuple[bool, ...]
) -> PolynomialMap:
    firsts = list(itertools.accumulate((len(slot.segments) for slot in mapping.inputs), initial=0))
    backward = mapping.formula.pullback(
        [n for each in wanted for n in range(firsts[each], firsts[each + 1])]
    )
    given = tuple(itertools.compress(mapping.outputs, present))

    def gradients(*arguments: list) -> list:
        supplied = iter(arguments[firsts[-1] :])
        cotangents: list[Any] = []
        for slot, exists in zip(mapping.outputs, present):
            for segment in slot.segments:
                cotangents += next(supplied) if exists else [0.0] * segment.dim
        return backward(*arguments[: firsts[-1]], cotangents)

    inputs = mapping.inputs + given
    formula = Formula.trace(
        gradients, *(segment.dim for slot in inputs for segment in slot.segments)
    )
    return PolynomialMap(formula, inputs, tuple(Slot(mapping.inputs[n].segments) for n in wanted))


@apply_map.register_vjp
def _gradient(
    cotangents: tuple, out: tuple, inputs: list, mapping: PolynomialMap, species: Any, needs: tuple
) -> tuple:
    wanted = tuple(n for n, needed in enumerate(needs[0]) if needed)
    backward = _pullback(mapping, wanted, tuple(each is not None for each in cotangents))
    found: list[Any] = [None] * len(inputs)
    for n, gradient in zip(
        wanted, apply_map([*inputs, *(c for c in cotangents if c is not None)], backward, species)
    ):
        found[n] = sum_rows(gradient, species) if mapping.inputs[n].indexed else gradient
    return found, None, None


def _columns(segment: Segment) -> np.ndarray:
    return np.add.outer(segment.offsets, np.arange(segment.mul) * segment.channel_step)


@apply_map.register_reference
def _reference(
    inputs: Sequence[np.ndarray], mapping: PolynomialMap, species: RowIndex | None
) -> tuple:
    rows = _row_count(inputs, mapping, species)
    arguments: list[Any] = [
        (array[species.to_numpy()] if species is not None and slot.indexed else array)[
            :, _columns(segment)
        ].swapaxes(0, 1)
        for array, slot in zip(inputs, mapping.inputs)
        for segment in slot.segments
    ]
    values, outputs = (
        iter(mapping.formula(*arguments)),
        [np.zeros((rows, slot.width)) for slot in mapping.outputs],
    )
    for out, slot in zip(outputs, mapping.outputs):
        for columns in (row for segment in slot.segments for row in _columns(segment)):
            out[:, columns] = next(values)
    return tuple(outputs)


@apply_map.register_samples
def _samples(rng: np.random.Generator) -> Any:
    pair, single = (Segment(0, 19, 2, 2, 1),), (Segment(0, 19, 1, 1, 1),)
    formula = Formula.trace(lambda x, w: [w[0] * x[0] * x[0] * x[1] - x[1]], 2, 1)
    mapping = PolynomialMap(formula, (Slot(pair), Slot(single, indexed=True)), (Slot(single),))
    species = RowIndex("sample", "species", arrays.asarray(np.array([1, 0, 1])), 2)
    yield [rng.standard_normal(shape, np.float32) for shape in ((3, 38), (2, 19))], mapping, species
