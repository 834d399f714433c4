"""The statements that compute a fused kernel's values, and the loops of its reductions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from dpkernels import language as dl
from dpkernels.functions.elementwise.statements import Conversion, Statements, as_half
from dpkernels.kernels.source import Source
from dpkernels.language.types import Lanes
from dpkernels.transforms.fusion.accesses import Accesses, Point, Span
from dpkernels.transforms.fusion.accumulators import Total, accumulator, combination
from dpkernels.transforms.fusion.indices import Axis, in_order
from dpkernels.transforms.fusion.nests import Nest
from dpkernels.transforms.fusion.nodes import (
    Call,
    Choice,
    Load,
    Node,
    Position,
    Reduce,
    Scalar,
    Store,
    resolved,
)
from dpkernels.transforms.fusion.scopes import Scopes

BLOCK = 16  # the terms that are summed apart, which keeps errors close to a pairwise sum's


def _divided(top: Lanes, bottom: float, inverse: float) -> Lanes:
    """A quotient from the divisor's reciprocal, which a GPU computes far sooner. One step of
    Newton's method, with the exact remainder, rounds it as a division would."""
    if not 1e-30 < abs(bottom) < 1e30:
        return top / bottom
    guess = top * inverse
    better = dl.fma(dl.fma(guess, -bottom, top), inverse, guess)
    return dl.where(abs(better) > 0, better, guess)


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
        self.accesses = Accesses(scopes, nest, lambda x, point: self.of(cast(Node, x.value), point))
        self.numbers: dict[tuple[Scalar, np.dtype, Conversion], str] = {}
        self.uses_float64 = False
        self._known: dict[tuple, str] = {}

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
        node = resolved(node)
        if (key := self._key(node, point)) not in self._known:
            self._known[key] = _WRITERS[type(node)](self, node, point)
            self.uses_float64 |= node.dtype.char in "dD"
        return self._known[key]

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

    def _choice(self, node: Choice, point: Point) -> str:
        if node.is_needless:
            return self.of(node.inside, point)
        tests = [self.accesses.condition(each, point) for each in node.conditions]
        if False in tests:
            return self.of(node.outside, point)
        inside, test = self.of(node.inside, point), " & ".join(x for x in tests if type(x) is str)
        if not test:
            return inside
        return self.scopes.assign(
            "chosen", f"dl.where({test}, {inside}, {self.of(node.outside, point)})"
        )

    def _position(self, node: Position, point: Point) -> str:
        text = self.accesses.in_all_lanes(node.index, point, "position")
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
            spans = [Span(axis, "0", self.accesses.size(axis)) for axis in axes]
            self.loop(spans, point, is_vector, [(node, point, running)])
            result = running.results("0", is_vector, False)[-1]
            return scopes.variable(node.operation, result, bool(point.lane))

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
            start = f"{first} + {member} * {step}"
            step = scopes.assign("stride", f"{team} * {step}")
        at = scopes.variable("i", start)
        has_blocks = not rest and any(each.has_blocks for *_, each in running)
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
                    count = self.accesses.lanes_before(end, at, axis) if is_vector else point.live
                    point = point._replace(lane=axis if is_vector else point.lane, live=count)
                    self._turn(point, is_vector, f"{at} - {first}", running)
                    self.store(stores, point)
                scopes.line(f"{at} += {step}")
            for *_, each in running if has_blocks else ():
                each.close_block()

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
            self.accesses.store(store, at, value)


_WRITERS: dict[type, Callable[..., str]] = {
    Load: lambda values, node, point: values.accesses.load(node, point),
    Call: Values._call,
    Choice: Values._choice,
    Position: Values._position,
    Reduce: Values._reduce,
}
