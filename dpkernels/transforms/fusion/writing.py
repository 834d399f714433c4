"""A nest as the source of a function, which one work-item of a kernel calls.

Sizes are run-time values, and so is the split of each loop into tiles. With a `stage` of -1 a
work-item runs all loops whole. Otherwise it runs one tile of that loop and saves its partial
results, which are summed before the next stage reads them. So one kernel serves both many short
rows and a few long ones.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from dpkernels.functions.elementwise.statements import dtype_name
from dpkernels.transforms.fusion.accesses import Point, Span
from dpkernels.transforms.fusion.accumulators import accumulator
from dpkernels.transforms.fusion.nests import Loop, Nest
from dpkernels.transforms.fusion.scopes import Scopes
from dpkernels.transforms.fusion.values import Values

_OWN_NAMES = "thread hint sizes unit member team part stage row LANES"


class Saved(NamedTuple):
    """A result that a stage hands on. `operation` says how its partial results are combined."""

    stage: int
    operation: str  # "key" is followed by its "place"
    dtype: np.dtype
    number: int


class _Text:
    """Stands for a source, by which its function is cached."""

    def __init__(self, body: Body) -> None:
        self.body, self._identity = body, body.identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Text) and self._identity == other._identity


@functools.lru_cache(maxsize=4096)
def _function(text: _Text) -> types.FunctionType:
    body = vars(text).pop("body")
    return body.source.function(body.name)


class Body:
    """`name(item, thread, hint, *arrays, *scratch, *numbers, sizes)`. The `hint` tells a CPU to
    stream its stores, and a GPU that all vectors are whole and aligned."""

    def __init__(self, name: str, nest: Nest) -> None:
        self.nest, self._scopes = nest, Scopes(*_OWN_NAMES.split())
        self.source, self.values = self._scopes.source, Values(self._scopes, nest)
        self.accesses = self.values.accesses
        self.name = self.source.name(name)
        self.has_team = nest.device.tuning == "gpu" and bool(nest.loops) and nest.lane is None
        self.cooperates = self.has_team and bool(nest.shared)
        self.saved: list[Saved] = []
        self.scratch: dict[np.dtype, str] = {}
        self._write(self._decoded())
        self.arrays = [each.array for each in self.accesses.operands.values()]
        self.array_names = [x.name for x in self.accesses.operands.values()] + [
            *self.scratch.values()
        ]
        self.meanings: list[Hashable] = list(self._scopes.integers)
        self._finish()

    def _integer(self, meaning: str) -> str:
        return self._scopes.integers.setdefault(meaning, meaning)

    def _decoded(self) -> Point:
        """Which point of the outer axes, and which tile, the work-item takes."""
        scopes, nest = self._scopes, self.nest
        point, unit, axes = Point(dict.fromkeys(nest.merged, 0)), "thread", list(nest.outer)
        if self.has_team:
            team, shift = self._integer("team"), scopes.integer("team_bits", "team_bits")
            scopes.line(f"unit, member = thread >> {shift}, thread & ({team} - 1)")
            unit = "unit"
        if self.cooperates:  # one past the end still meets the others at their barriers
            units = scopes.integer("units", "units")
            scopes.line(
                f"member, unit = dl.where(unit < {units}, member, 1 << 40), min(unit, {units} - 1)"
            )

        def split(name: str, size: str) -> str:
            nonlocal unit
            scopes.line(
                f"{(rest := self.source.name('rest'))}, {name} = dl.divide_id({unit}, {size})"
            )
            unit = rest
            return name

        if nest.lane is not None:
            vector = split(self.source.name("vector"), scopes.integer("vectors", "vectors"))
            at, size = scopes.assign("i", f"{vector} * LANES"), self.accesses.size(axes.pop())
            count = self.accesses.lanes_before(size, at, nest.lane)
            point = Point({**point.at, nest.lane: at}, nest.lane, count)
        if nest.loops:
            split("part", scopes.integer("parts", "parts"))
        self._row = unit if nest.lane is None else f"({unit} * {size} + {at})"
        for axis in reversed(axes[1:]):
            point = point.moved([axis], [split(self.source.name("i"), self.accesses.size(axis))])
        return point.moved(axes[:1], [unit])

    def _tile(self, loop: Loop) -> list[Span]:
        scopes, part, spans = self._scopes, "part", []
        for axis in reversed(loop.axes):
            key, own = (self.nest.loops.index(loop), axis), part
            if axis is not loop.axes[0]:
                tiles, own = (
                    scopes.integer("tiles", ("tiles", *key)),
                    self.source.name("tile_number"),
                )
                rest = self.source.name("rest")
                scopes.line(f"{rest}, {own} = dl.divide_id({part}, {tiles})")
                part = rest
            length = scopes.integer("tile", ("tile", *key))
            first = scopes.assign("first", f"{own} * {length}")
            end = scopes.assign("end", f"min({first} + {length}, {self.accesses.size(axis)})")
            spans.append(Span(axis, first, end))
        if self.has_team and len(spans) == 1:
            spans[0] = spans[0]._replace(member="member", team="team")
        elif self.has_team:  # a short last axis leaves some of it to the one before
            bits = scopes.integer("row_bits", ("row_bits", key[0]))
            team = scopes.assign("row_team", f"1 << {bits}")
            along = scopes.assign("along", f"member & ({team} - 1)")
            across = scopes.assign("across", f"member >> {bits}")
            spans[0] = spans[0]._replace(member=along, team=team)
            spans[1] = spans[1]._replace(
                member=across, team=scopes.assign("rows", f"team >> {bits}")
            )
        return spans[::-1]

    def _save(self, stage: int, operation: str, dtype: np.dtype) -> tuple[str, Saved]:
        self.saved.append(saved := Saved(stage, operation, dtype, len(self.saved)))
        if dtype not in self.scratch:
            self.scratch[dtype] = self.source.name("scratch")
        return self.scratch[dtype], saved

    def _write_stage(self, stage: int, loop: Loop, point: Point) -> None:
        scopes, values, spans, is_vector = (
            self._scopes,
            self.values,
            self._tile(loop),
            bool(point.lane),
        )
        results: list[tuple[str, str, Saved]] = []
        with scopes.block(f"if {self._integer('stage')} <= {stage}"):
            running = [
                (node, at, accumulator(scopes, node, is_vector or loop.is_vector))
                for node in loop.reductions
                for at in values.instances(node.axes, point)
            ]
            values.loop(spans, point, loop.is_vector, running, loop.stores)
            for node, at, each in running:
                texts = each.results(spans[-1].first, loop.is_vector, self.has_team)
                operations = [node.operation] if len(texts) == 1 else ["key", "place"]
                for text, operation, dtype in zip(texts, operations, each.dtypes):
                    name = scopes.variable(operation, f"dl.cast({text}, {dtype_name(dtype)})")
                    results.append((name, *self._save(stage, operation, dtype)))
                values.remember(node, at, name)
            with scopes.block(f"if stage == {stage}"):
                with scopes.block("if member == 0" if self.has_team else None):
                    for name, scratch, saved in results:
                        start = scopes.integer("partials", ("partials", saved))
                        place = f"{start} + {self._row} * parts + part"
                        lanes = f", parts, {point.live}" * is_vector
                        scopes.line(f"dl.store({scratch}, {place}, {name}{lanes})")
                scopes.line("return")
        with scopes.block("else"):
            for name, scratch, saved in results:
                place = f"{scopes.integer('totals', ('totals', saved))} + {self._row}"
                scopes.line(
                    f"{name} = dl.load_clamped({scratch}, {place}, {'LANES' if is_vector else 1})"
                )
        for name, *_ in results:
            scopes.declare(name, is_vector)

    def _write(self, point: Point) -> None:
        nest = self.nest
        if self.cooperates and nest.loops[0].is_vector and len(nest.loops[0].axes) == 1:
            (span,) = self._tile(nest.loops[0])
            with self._scopes.block(f"if {self._scopes.integer('prefetches', 'prefetches')}"):
                self._scopes.line("pass")
                self.accesses.prefetch(span, point)
        for stage, loop in enumerate(nest.loops):
            if loop.reductions:
                self._write_stage(stage, loop, point)
            else:
                self.values.loop(self._tile(loop), point, loop.is_vector, [], loop.stores)
        if stores := nest.outer_stores:
            leads = "if part + member == 0" if self.has_team else "if part == 0"
            with self._scopes.block(leads if nest.loops else None):
                self.values.store(stores, point)

    def _finish(self) -> None:
        source, parameters = self.source, [*self.array_names, *self.values.numbers.values()]
        source.define("LANES", self.nest.lanes)
        with source.block(f"def {self.name}(item, thread, hint, {', '.join(parameters)}, sizes)"):
            source.line(
                f"_, {', '.join(self._scopes.integers.values())} = sizes"
                if self.meanings
                else "pass"
            )
            for line in self._scopes.lines:
                source.line(line)
        self.identity = source.identity()

    @property
    def function(self) -> Callable[..., None]:
        """The same for equal sources."""
        return _function(_Text(self))
