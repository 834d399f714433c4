"""Expressions applied to every channel of every row, as an op whose gradient is another of its
kind. Gates, spherical harmonics and symmetric contractions are such maps."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.functions.elementwise.catalogue import contiguous
from dpkernels.functions.elementwise.statements import AllLanes, Statements
from dpkernels.functions.indexing.grouping import RowIndex
from dpkernels.functions.indexing.segments import sum_rows
from dpkernels.functions.indexing.sorting import POSITION_BITS
from dpkernels.functions.views import folded, unfolded
from dpkernels.kernels.kernel import Kernel
from dpkernels.kernels.launch import launch
from dpkernels.kernels.source import Source
from dpkernels.language.expression import Expression, Symbol
from dpkernels.language.formula import Formula, Term
from dpkernels.o3.product.form import Segment
from dpkernels.plumbing.pickling import Immutable
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_VECTOR_BYTES = 64


class Slot(NamedTuple):
    """One of a map's arrays. An `indexed` one has a row per species."""

    name: str
    width: int
    indexed: bool = False


class Part(NamedTuple):
    """From the components of some segments of the inputs to those of the outputs, each given with
    its array's number. A polynomial is traced with `Term`."""

    expression: Expression
    reads: tuple[tuple[int, Segment], ...]
    writes: tuple[tuple[int, Segment], ...]
    symbol: type[Symbol] = Term

    @property
    def channels(self) -> int:
        return self.reads[0][1].mul


@dataclass(frozen=True, eq=False)
class ChannelMap(Immutable):
    """Every element of its arrays belongs to exactly one part."""

    name: str
    parts: tuple[Part, ...]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]


def _start(slot: Slot, segment: Segment) -> str:
    row = f"(species[row] >> {POSITION_BITS})" if slot.indexed else "row"
    return f"{row} * {slot.width} + u * {segment.channel_step}"


def _write_values(
    source: Source, part: Part, names: list[str], lanes: int, dtype: np.dtype
) -> list[str]:
    """The text of a tuple for each segment that the part writes."""
    lengths = tuple(segment.dim for _, segment in part.reads)
    bounds = list(itertools.pairwise([0, *itertools.accumulate(s.dim for _, s in part.writes)]))
    if part.symbol is Term:
        formula = source.constant("polynomial", Formula(part.expression, lengths, tuple(names)))
        source.line(f"found = {formula}({', '.join(names)})")
        return [f"found[{low}:{high}]" for low, high in bounds]
    elements = [(name, n) for name, length in zip(names, lengths) for n in range(length)]
    inputs = [f"{name}_{n}" for name, n in elements]
    body = AllLanes(source, inputs, lambda number: "{}[{}]".format(*elements[number]), str(lanes))
    kinds = ((dtype, True, False),) * len(elements)
    statements = Statements(body, part.expression, kinds, float64=dtype == np.float64)
    values = [f"{statements.value(index, dtype)}, " for index in part.expression.results]
    for line in body.lines:
        source.line(line)
    return [f"({''.join(values[low:high])})" for low, high in bounds]


def _write_part(
    source: Source, mapping: ChannelMap, part: Part, lanes: int, dtype: np.dtype
) -> None:
    names = []
    for number, segment in part.reads:
        slot = mapping.inputs[number]
        names.append(source.name(f"{slot.name}_lanes"))
        loaded = source.gather(
            slot.name, _start(slot, segment), segment.offsets, lanes, segment.channel_step
        )
        source.line(f"{names[-1]} = {loaded}")
    for (number, segment), values in zip(
        part.writes, _write_values(source, part, names, lanes, dtype)
    ):
        slot = mapping.outputs[number]
        source.scatter(
            slot.name, _start(slot, segment), segment.offsets, values, segment.channel_step
        )


@functools.cache
def _kernel(mapping: ChannelMap, widest: int, dtype: np.dtype) -> tuple[Kernel, int]:
    """With the work-items of a row. Each takes a vector of channels u of one part."""
    names = [slot.name for slot in mapping.inputs + mapping.outputs]
    source = Source(*names, mapping.name, "row", "member", "vector", "u", "found", "species")
    counts = [part.channels // min(widest, part.channels) for part in mapping.parts]
    members, firsts = sum(counts), itertools.accumulate(counts, initial=0)
    with source.block(f"def {mapping.name}(item, species, {', '.join(names)})"):
        source.line(f"row, member = item.get_id(0) // {members}, item.get_id(0) % {members}")
        for part, first, count in zip(mapping.parts, firsts, counts):
            lanes = min(widest, part.channels)
            # A last, partial vector steps back over the one before it; one work-item takes both.
            ragged = part.channels % lanes != 0
            loop = f"for vector in range(member, member + 1 + (member == {first + count - 1}))"
            guard = f"if {first} <= member < {first + count}" if len(counts) > 1 else None
            with source.block(guard), source.block(loop if ragged else None):
                last = part.channels - lanes
                source.line(
                    f"u = min((vector - {first}) * {lanes}, {last})"
                    if ragged
                    else f"u = (member - {first}) * {lanes}"
                )
                _write_part(source, mapping, part, lanes, dtype)
    held = (sum(len(s.offsets) for _, s in (*part.reads, *part.writes)) for part in mapping.parts)
    words = max(held, default=0) * widest * dtype.itemsize // 4
    return source.kernel(mapping.name, sums=words), members


def _row_count(inputs: Sequence[Array], mapping: ChannelMap, species: RowIndex | None) -> int:
    rows = len(inputs[0]) if species is None else species.size
    for array, slot in zip(inputs, mapping.inputs, strict=True):
        wanted = (species.rows if species is not None and slot.indexed else rows, slot.width)
        if array.shape != wanted:
            raise ValueError(
                f"{mapping.name} expected an array of shape {wanted}, got {array.shape}"
            )
    return rows


@custom_op("dk::_channel_map", prepared=True)
def apply_map(
    inputs: Sequence[Array], mapping: ChannelMap, species: RowIndex | None
) -> tuple[Array, ...]:
    rows, dtype = _row_count(inputs, mapping, species), inputs[0].dtype
    device = arrays.device_of(inputs[0])
    outputs = [arrays.allocate((rows, slot.width), dtype, device) for slot in mapping.outputs]
    if mapping.parts:
        widest = _VECTOR_BYTES // dtype.itemsize if device.tuning == "cpu" else 1
        kernel, members = _kernel(mapping, widest, dtype)
        records = None if species is None else species.records
        launch(kernel, rows * members, records, *map(contiguous, inputs), *outputs)
    return tuple(outputs)


apply_map.rules.takes_absent_cotangents = True


def _components(segments: Sequence[tuple[int, Segment]], chosen: Sequence[int]) -> list[int]:
    """Among the components of all the segments, those of the chosen arrays."""
    owners = [number for number, segment in segments for _ in range(segment.dim)]
    return [place for place, owner in enumerate(owners) if owner in chosen]


@functools.cache
def _pullback(mapping: ChannelMap, wanted: tuple[int, ...], present: tuple[int, ...]) -> ChannelMap:
    """From the inputs and the cotangents of the `present` outputs."""
    parts, count = [], len(mapping.inputs)
    for expression, reads, writes, symbol in mapping.parts:
        results = [expression.results[n] for n in _components(writes, present)]
        backward = expression.pullback(results, _components(reads, wanted), symbol)
        given = tuple((count + present.index(n), s) for n, s in writes if n in present)
        if made := tuple((wanted.index(n), s) for n, s in reads if n in wanted):
            parts.append(Part(backward.part([], backward.results), reads + given, made, symbol))
    names = Source(*(slot.name for slot in mapping.inputs))
    cotangents, gradients = (
        tuple(Slot(names.name(f"d{slots[n].name}"), slots[n].width) for n in chosen)
        for slots, chosen in ((mapping.outputs, present), (mapping.inputs, wanted))
    )
    return ChannelMap(
        f"{mapping.name}_gradient", tuple(parts), mapping.inputs + cotangents, gradients
    )


@apply_map.register_vjp
def _gradient(
    cotangents: tuple,
    out: tuple,
    inputs: list,
    mapping: ChannelMap,
    species: RowIndex | None,
    needs: tuple,
) -> tuple:
    wanted = tuple(n for n, needed in enumerate(needs[0]) if needed)
    present = tuple(n for n, each in enumerate(cotangents) if each is not None)
    given = [*inputs, *(cotangents[n] for n in present)]
    found: list[Array | None] = [None] * len(inputs)
    for n, gradient in zip(wanted, apply_map(given, _pullback(mapping, wanted, present), species)):
        found[n] = sum_rows(gradient, species) if mapping.inputs[n].indexed else gradient
    return found, None, None


@functools.cache
def _pushforward(mapping: ChannelMap, moving: tuple[int, ...]) -> ChannelMap:
    """From the inputs and the tangents of the `moving` ones."""
    parts, count = [], len(mapping.inputs)
    for expression, reads, writes, symbol in mapping.parts:
        forward = expression.pushforward(_components(reads, moving), symbol)
        given = tuple((count + moving.index(n), s) for n, s in reads if n in moving)
        parts.append(Part(forward.part([], forward.results), reads + given, writes, symbol))
    names = Source(*(slot.name for slot in mapping.inputs))
    tangents, outputs = (
        tuple(slot._replace(name=names.name(f"d{slot.name}")) for slot in slots)
        for slots in ([mapping.inputs[n] for n in moving], mapping.outputs)
    )
    return ChannelMap(f"{mapping.name}_tangent", tuple(parts), mapping.inputs + tangents, outputs)


@apply_map.register_jvp
def _tangent(
    tangents: tuple,
    out: tuple,
    inputs: list,
    mapping: ChannelMap,
    species: RowIndex | None,
    needs: tuple,
) -> tuple[Array, ...]:
    moving = tuple(n for n, needed in enumerate(needs[0]) if needed)
    given = [*inputs, *(tangents[0][n] for n in moving)]
    return apply_map(given, _pushforward(mapping, moving), species)


@apply_map.register_batch
def _batch(
    size: int, batched: tuple, inputs: list, mapping: ChannelMap, species: RowIndex | None
) -> tuple[Array, ...]:
    flags, rows = batched[0] or [False] * len(inputs), inputs[0].shape[-2]
    apart = any(flag and slot.indexed for flag, slot in zip(flags, mapping.inputs))
    given = [
        x if slot.indexed and not apart else folded(size, flag, x)
        for x, flag, slot in zip(inputs, flags, mapping.inputs)
    ]
    joined = None if species is None else species.joined(size, batched[2], apart)
    return tuple(unfolded(size, rows, each) for each in apply_map(given, mapping, joined))


def _columns(segments: Sequence[tuple[int, Segment]]) -> Iterator[tuple[int, np.ndarray]]:
    for number, segment in segments:
        for offset in segment.offsets:
            yield number, offset + np.arange(segment.mul) * segment.channel_step


@apply_map.register_reference
def _reference(
    inputs: Sequence[np.ndarray], mapping: ChannelMap, species: RowIndex | None
) -> tuple:
    rows = _row_count(inputs, mapping, species)
    by_row = [
        array[species.to_numpy()] if species is not None and slot.indexed else array
        for array, slot in zip(inputs, mapping.inputs)
    ]
    outputs = tuple(np.zeros((rows, slot.width)) for slot in mapping.outputs)
    for part in mapping.parts:
        values = part.expression(*(by_row[n][:, columns] for n, columns in _columns(part.reads)))
        for (n, columns), value in zip(_columns(part.writes), values):
            outputs[n][:, columns] = value
    return outputs


@apply_map.register_samples
def _samples(rng: np.random.Generator) -> Iterator[tuple]:
    pair, single = Segment(0, 19, 2, 2, 1), Segment(0, 19, 1, 1, 1)
    formula = Formula.trace(lambda x, w: [w[0] * x[0] * x[0] * x[1] - x[1]], 2, 1)
    part = Part(formula.expression, ((0, pair), (1, single)), ((0, single),))
    mapping = ChannelMap("sample", (part,), (Slot("x", 38), Slot("w", 19, True)), (Slot("z", 19),))
    species = RowIndex.of("sample", "species", arrays.asarray(np.array([1, 0, 1])), 2)
    yield [rng.standard_normal(shape, np.float32) for shape in ((3, 38), (2, 19))], mapping, species
