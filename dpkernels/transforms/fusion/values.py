"""The statements that compute a fused kernel's values, and its addresses."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.functions.elementwise.statements import Conversion, Statements, as_half
from dpkernels.kernels.source import Source
from dpkernels.language.types import Lanes
from dpkernels.runtime.programs.virtual import Buffer
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.fusion.accumulators import Total, accumulator, combination
from dpkernels.transforms.fusion.indices import Axis, Digit, Index, in_order
from dpkernels.transforms.fusion.nests import LANES, Nest
from dpkernels.transforms.fusion.nodes import (
    Call,
    Choice,
    Load,
    Node,
    Position,
    Reduce,
    Scalar,
    Store,
)
from dpkernels.transforms.fusion.scopes import Scopes
from dpkernels.transforms.fusion.views import offset_of

BLOCK = 16  # the terms that are summed apart, which keeps errors close to a pairwise sum's
_FAR, _AHEAD = 2**30, 8
_STEPS = "dl.cast(dl.lane_numbers(LANES), np.int64)"


def _divided(top: Lanes, bottom: float, inverse: float) -> Lanes:
    """A quotient from the divisor's reciprocal, which a GPU computes far sooner. One step of
    Newton's method, with the exact remainder, rounds it as a division would."""
    if not 1e-30 < abs(bottom) < 1e30:
        return top / bottom
    guess = top * inverse
    better = dl.fma(dl.fma(guess, -bottom, top), inverse, guess)
    return dl.where(abs(better) > 0, better, guess)


class Point(NamedTuple):
    """Each axis's variable, or its constant if it is unrolled."""

    at: Mapping[Axis, str | int]
    lane: Axis | None = None
    live: str = "1"  # the number of lanes before the end of their axis

    def moved(self, axes: Iterable[Axis], values: Iterable[str | int]) -> Point:
        return self._replace(at={**self.at, **dict(zip(axes, values))})


class Known(NamedTuple):
    """The meaning of a run-time size that the launch does not choose."""

    key: Hashable
    value: int


class Operand(NamedTuple):
    name: str
    low: int  # where it starts in its buffer
    array: Strided


class Span(NamedTuple):
    axis: Axis
    first: str
    end: str
    member: str = ""  # this work-item's number among the `team` that shares it
    team: str = ""


def _operands(scopes: Scopes, nest: Nest) -> dict[Buffer, Operand]:
    """One flat array for each buffer, over all of it that is used."""
    used: dict[Buffer, list[Strided]] = collections.defaultdict(list)
    written = {store.view.owner for store in nest.stores}
    for view in [view for load in nest.loads for view in load.views] + [
        x.view for x in nest.stores
    ]:
        used[view.owner].append(view)
    found = {}
    for buffer, views in used.items():
        ends = [offset_of(view) + end for view in views for end in view.reach()]
        low = min(ends)
        if nest.device.tuning == "gpu":  # so that it is aligned as its buffer is
            low = max(low - low % LANES["gpu"], buffer.whole.reach()[0])
        array = buffer.whole.on(buffer).flat(low, max(ends))
        array.writable = all(view.writable for view in views)
        name = scopes.source.name("out" if buffer in written else "x")
        found[buffer] = Operand(name, low, array)
    return found


class _Operands(NamedTuple):
    """The surroundings of one call."""

    values: Values
    call: Call
    point: Point

    @property
    def source(self) -> Source:
        return self.values.scopes.source

    def array(self, number: int) -> str:
        operand = self.call.operands[number]
        assert isinstance(operand, Node)
        return self.values.of(operand, self.point)

    def number(self, number: int, dtype: np.dtype, convert: Conversion) -> str:
        operand, numbers = self.call.operands[number], self.values.numbers
        assert isinstance(operand, Scalar)
        if (operand, dtype, convert) not in numbers:
            numbers[operand, dtype, convert] = self.source.name("number")
        return numbers[operand, dtype, convert]

    def constant(self, text: str) -> str:
        return text

    def assign(self, wish: str, text: str) -> str:
        return self.values.statement(wish, text)


class Values:
    def __init__(self, scopes: Scopes, nest: Nest) -> None:
        self.scopes, self._nest, self._on_gpu = scopes, nest, nest.device.tuning == "gpu"
        self.operands = _operands(scopes, nest)
        self.numbers: dict[tuple[Scalar, np.dtype, Conversion], str] = {}
        self.uses_float64 = False
        # A GPU moves whole vectors if these arrays are aligned, and these are multiples of LANES.
        self.aligned: dict[str, None] = {}
        self.multiples: list[int] = []
        self._known: dict[tuple, str] = {}

    def size(self, axis: Axis) -> str:
        return self.scopes.integer("size", Known(axis, self._nest.sizes[axis]))

    def instances(self, axes: Iterable[Axis], point: Point) -> Iterator[Point]:
        """For each value of those that are unrolled."""
        unrolled = in_order(self._nest.unrolled.intersection(axes))
        for values in itertools.product(*(range(axis.size) for axis in unrolled)):
            yield point.moved(unrolled, values)

    def _key(self, node: Node, point: Point) -> tuple:
        return node, point.lane in node.axes, *[point.at[axis] for axis in in_order(node.axes)]

    def remember(self, node: Node, point: Point, name: str) -> None:
        self._known[self._key(node, point)] = name

    def of(self, node: Node, point: Point) -> str:
        while type(node) is Load and node.definition is not None:
            node = node.definition
        if (key := self._key(node, point)) not in self._known:
            self._known[key] = _WRITERS[type(node)](self, node, point)
            self.uses_float64 |= node.dtype.char in "dD"
        return self._known[key]

    def _factor(self, stem: str, term: object, factor: int) -> str:
        if abs(factor) == 1:
            return str(factor)
        return self.scopes.integer(f"{stem}_step", Known((stem, term), factor))

    def _index(self, index: Index, point: Point, stem: str) -> str:
        """Its value in the first lane; or in all, if those differ in what they look up."""
        parts, constant = [], 0
        if index.offset:
            parts.append(self.scopes.integer(f"{stem}_start", Known(stem, index.offset)))
        for term, factor in index.terms:
            if isinstance(term, Axis):
                value = point.at[term]
            elif isinstance(term, Digit):
                whole, sign = (
                    self._index(term.whole, point, "digits"),
                    "//" if term.is_quotient else "%",
                )
                base = self.scopes.integer("base", Known((stem, term.axes), term.base))
                value = self.scopes.assign("digit", f"np.int64({whole} {sign} {base})")
            else:
                value = self.of(term.value, point)  # type: ignore[arg-type]
            if isinstance(value, int) and abs(factor) == 1:
                constant += value * factor
            elif value:
                scale = self._factor(stem, term, factor)
                parts.append({"1": f"{value}", "-1": f"-{value}"}.get(scale, f"{value} * {scale}"))
        text = " + ".join(parts + [str(constant)] * bool(constant or not parts))
        return text if text.isdigit() else self.scopes.assign(f"{stem}_at", text)

    def _in_all_lanes(self, index: Index, point: Point, stem: str) -> str:
        first = self._index(index, point, stem)
        if point.lane is None or not (factor := index.factor(point.lane)):
            return first
        text = f"{first} + {_STEPS} * {self._factor(stem, point.lane, factor)}"
        return self.scopes.assign(f"{stem}_at", text, True)

    def _hint(self, operand: Operand, address: Index, lane: Axis) -> str | None:
        """None for a GPU's access that is out of step with vectors, whatever the batch."""
        if self._on_gpu:
            others = [
                x for x in address.terms if x[0] is not lane and x[0] not in self._nest.merged
            ]
            steps = [address.offset, *(factor for _, factor in others)]
            if lane.dimension.is_feature and any(each % self._nest.lanes for each in steps):
                return None
            self.aligned[operand.name] = None
            self.multiples += steps
        return "hint"

    def _located(self, view: Strided, address: Index) -> tuple[Operand, Index]:
        operand = self.operands[view.owner]
        return operand, address._replace(offset=address.offset - operand.low)

    def _load(self, node: Load, point: Point) -> str:
        (operand, address), lane = self._located(node.views[0], node.address), point.lane
        (low, high), name = address.bounds, operand.name
        is_inside = 0 <= low <= high < operand.array.shape[0]
        if any(self.scopes.is_vector(self.of(x.value, point)) for x in address.lookups()):  # type: ignore[arg-type]
            places = self._in_all_lanes(address, point, name)
            return self.scopes.assign(f"from_{name}", f"dl.load_at({name}, {places})")
        start = self._index(address, point, name)
        if lane is None or not (factor := address.factor(lane)):
            text = f"dl.load{'' if is_inside else '_clamped'}({name}, {start}, 1)"
            return self.scopes.assign(f"from_{name}", text)
        rest = f", {self._factor(name, lane, factor)}" * (factor != 1)
        is_known = is_inside or lane.dimension.is_feature
        if self._on_gpu and is_known and factor == 1 and self._hint(operand, address, lane):
            rest = ", 1, hint"
            if not is_inside:  # a whole vector is then inside the array, or outside
                self.multiples.append(operand.array.shape[0])
                text = f"dl.where(({start} >= 0) & ({start} < {name}.size), {start}, 0)"
                start = self.scopes.assign(f"{name}_at", text)
        return self.scopes.assign(
            f"from_{name}", f"dl.load_clamped({name}, {start}, LANES{rest})", True
        )

    def statement(self, wish: str, text: str) -> str:
        scopes, (top, sign, bottom) = self.scopes, text.partition(" / ")
        divides = self._on_gpu and sign and top.isidentifier() and bottom.isidentifier()
        if divides and scopes.is_vector(top) and not scopes.is_vector(bottom):
            inverse = scopes.assign("inverse", f"1 / {bottom}")
            text = f"{scopes.source.constant('divided', _divided)}({top}, {bottom}, {inverse})"
        return scopes.assign(wish, text)

    def _call(self, node: Call, point: Point) -> str:
        expression, float64 = node.function.expression, self._nest.device.limits.float64
        statements = Statements(_Operands(self, node, point), expression, node.kinds, float64)  # type: ignore[arg-type]
        text = statements.value(expression.results[0], node.dtype)
        self.uses_float64 |= statements.uses_float64
        is_rounded = node.dtype != np.float16 or any(
            x.dtype == np.float16 and self._known.get(self._key(x, point)) == text
            for x in node.inputs()
        )
        return self.scopes.assign("value", text if is_rounded else as_half(text))

    def _condition(self, index: Index, point: Point) -> str | bool:
        fixed = [(point.at[x], f) for x, f in index.terms if isinstance(x, Axis)]
        known = [value * factor for value, factor in fixed if isinstance(value, int)]
        if len(known) == len(index.terms):
            return index.offset + sum(known) >= 0
        if point.lane is None or abs(factor := index.factor(point.lane)) != 1:
            return self.scopes.assign("inside", f"{self._in_all_lanes(index, point, 'edge')} >= 0")
        room = f"np.int32(min(max({self._index(index, point, 'edge')}, -{_FAR}), {_FAR}))"
        sign = "-" if factor > 0 else ""
        return self.scopes.assign("inside", f"{sign}dl.lane_numbers(LANES) <= {room}", True)

    def _choice(self, node: Choice, point: Point) -> str:
        tests = [self._condition(each, point) for each in node.conditions]
        if False in tests:
            return self.of(node.outside, point)
        inside, test = self.of(node.inside, point), " & ".join(x for x in tests if type(x) is str)
        if not test:
            return inside
        return self.scopes.assign(
            "chosen", f"dl.where({test}, {inside}, {self.of(node.outside, point)})"
        )

    def _position(self, node: Position, point: Point) -> str:
        text = self._in_all_lanes(node.index, point, "position")
        return self.scopes.assign("position", f"dl.cast({text}, np.int64)")

    def _reduce(self, node: Reduce, point: Point) -> str:
        """One that the work-item computes alone."""
        scopes, nest = self.scopes, self._nest
        point = point if point.lane in node.axes else Point(point.at)
        if not (axes := in_order(nest.live(node.bound))):
            total, *terms = [self.of(node.body, each) for each in self.instances(node.bound, point)]
            for term in terms:
                total = scopes.assign(
                    node.operation, combination(node.operation, node.dtype, total, term)
                )
            return total
        adjacent = [x for x in axes if any(load.address.factor(x) == 1 for load in nest.loads)]
        is_vector = (
            bool(adjacent) and not point.lane and nest.lanes > 1 and not nest.divides(adjacent[0])
        )
        axes.sort(key=lambda axis: is_vector and axis is adjacent[0])
        with scopes.at(scopes.depth_of(" ".join(str(point.at[axis]) for axis in node.axes))):
            running = accumulator(scopes, node, is_vector or bool(point.lane))
            spans = [Span(axis, "0", self.size(axis)) for axis in axes]
            self.loop(spans, point, is_vector, [(node, point, running)])
            result = running.results("0", is_vector, False)[-1]
            return scopes.variable(node.operation, result, bool(point.lane))

    def lanes_before(self, end: str, start: str, axis: Axis) -> str:
        text = f"min({end} - {start}, LANES)"
        if self._on_gpu:
            self.multiples.append(self._nest.sizes[axis])
            text = f"dl.where(hint, LANES, {text})"
        return self.scopes.assign("count", text)

    def loop(
        self,
        spans: Sequence[Span],
        point: Point,
        is_vector: bool,
        running: Sequence[tuple[Reduce, Point, Total]],
        stores: Sequence[Store] = (),
    ) -> None:
        """Each reduction comes with the point that fixes its unrolled axes."""
        scopes, ((axis, first, end, member, team), *rest) = self.scopes, spans
        step, start = "LANES" if is_vector and not rest else "1", first
        if team:
            step, start = (
                scopes.assign("stride", f"{team} * {step}"),
                f"{first} + {member} * {step}",
            )
        at, has_blocks = (
            scopes.variable("i", start),
            not rest and any(x.has_blocks for *_, x in running),
        )
        point = point.moved([axis], [at])
        with scopes.block(f"while {at} < {end}" if has_blocks else None):
            if has_blocks:
                end_of_block = scopes.variable("stop", f"min({end}, {at} + {BLOCK} * {step})")
                for *_, each in running:
                    each.open_block()
            with scopes.block(f"while {at} < {end_of_block if has_blocks else end}"):
                scopes.declare(at)
                if rest:
                    self.loop(rest, point, is_vector, running, stores)
                else:
                    count = self.lanes_before(end, at, axis) if is_vector else point.live
                    point = point._replace(lane=axis if is_vector else point.lane, live=count)
                    self._turn(point, is_vector, f"{at} - {first}", running)
                    self.store(stores, point)
                scopes.line(f"{at} += {step}")
            for *_, each in running if has_blocks else ():
                each.close_block()

    def prefetch(self, span: Span, point: Point) -> None:
        """A GPU's work-item asks for its first vectors of each large array at once, and not turn
        by turn."""
        scopes, nest, (axis, first, end, member, team) = self.scopes, self._nest, span
        wanted = {
            load.views[0].owner: self._located(load.views[0], load.address)
            for load in nest.loads
            if load.address.axes - set(nest.merged) == {*nest.outer, axis}
            and load.address.factor(axis) == 1
            and not load.address.lookups()
        }
        if not wanted:
            return
        step = scopes.assign("stride", f"{team} * LANES")
        at = scopes.variable("ahead", f"{first} + {member} * LANES")
        with scopes.block(f"while {at} < min({end}, {first} + {_AHEAD} * {step})"):
            there = point.moved([axis], [scopes.declare(at)])
            for (name, _, array), address in wanted.values():
                start = self._index(address, there, name)
                if not 0 <= address.bounds[0] <= address.bounds[1] < array.shape[0]:
                    start = f"min(max({start}, 0), {name}.size - 1)"
                scopes.line(f"dl.prefetch({name}, {start})")
            scopes.line(f"{at} += {step}")

    def _turn(
        self,
        point: Point,
        is_vector: bool,
        offset: str,
        running: Sequence[tuple[Reduce, Point, Total]],
    ) -> None:
        inside = None
        if running and is_vector:
            inside = self.scopes.assign(
                "inside", f"dl.lane_numbers(LANES) < np.int32({point.live})", True
            )
        for node, own, each in running:
            fixed = self._nest.unrolled & node.axes
            here = point.moved(fixed, [own.at[axis] for axis in fixed])
            for instance in self.instances(node.bound, here):
                each.add(self.of(node.body, instance), inside, offset)

    def store(self, stores: Sequence[Store], point: Point) -> None:
        """All values come first, since a store may overwrite what they read."""
        found = [
            (x, at, self.of(x.value, at)) for x in stores for at in self.instances(x.axes, point)
        ]
        for store, at, value in found:
            operand, address = self._located(store.view, store.address)
            name, start = operand.name, self._index(address, at, operand.name)
            if (lane := at.lane) is None:
                self.scopes.line(f"dl.store({name}, {start}, {value})")
                continue
            value = value if self.scopes.is_vector(value) else f"dl.full(LANES, {value})"
            if (factor := address.factor(lane)) == 1 and (
                hint := self._hint(operand, address, lane)
            ):
                self.scopes.line(f"dl.store_run({name}, {start}, {value}, {at.live}, {hint})")
            else:
                step = self._factor(name, lane, factor)
                self.scopes.line(f"dl.store({name}, {start}, {value}, {step}, {at.live})")


_WRITERS: dict[type, Callable[..., str]] = {
    Load: Values._load,
    Call: Values._call,
    Choice: Values._choice,
    Position: Values._position,
    Reduce: Values._reduce,
}
