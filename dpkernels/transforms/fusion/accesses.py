"""The text of a fused kernel's indices, loads and stores."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from dpkernels.runtime.programs.virtual import Buffer
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.fusion.indices import Axis, Digit, Index, Lookup
from dpkernels.transforms.fusion.nests import LANES, Nest
from dpkernels.transforms.fusion.nodes import (
    Load,
    Store,
)
from dpkernels.transforms.fusion.scopes import Scopes
from dpkernels.transforms.fusion.views import offset_of

_FAR = 2**30  # beyond any lane
_AHEAD = 8  # turns
_STEPS = "dl.cast(dl.lane_numbers(LANES), np.int64)"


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
    read = [view for load in nest.loads for view in load.views]
    for view in read + [store.view for store in nest.stores]:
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


class Accesses:
    def __init__(
        self, scopes: Scopes, nest: Nest, looked_up: Callable[[Lookup, Point], str]
    ) -> None:
        self.scopes, self._nest, self._on_gpu = scopes, nest, nest.device.tuning == "gpu"
        self.operands, self._looked_up = _operands(scopes, nest), looked_up
        # A GPU moves whole vectors if these arrays are aligned, and these are multiples of LANES.
        self.aligned: dict[str, None] = {}
        self.multiples: list[int] = []

    def size(self, axis: Axis) -> str:
        return self.scopes.integer("size", Known(axis, self._nest.sizes[axis]))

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
                whole = self._index(term.whole, point, "digits")
                sign = "//" if term.is_quotient else "%"
                base = self.scopes.integer("base", Known((stem, term.axes), term.base))
                value = self.scopes.assign("digit", f"np.int64({whole} {sign} {base})")
            else:
                value = self._looked_up(term, point)
            if isinstance(value, int) and abs(factor) == 1:
                constant += value * factor
            elif value:
                scale = self._factor(stem, term, factor)
                parts.append({"1": f"{value}", "-1": f"-{value}"}.get(scale, f"{value} * {scale}"))
        text = " + ".join(parts + [str(constant)] * bool(constant or not parts))
        return text if text.isdigit() else self.scopes.assign(f"{stem}_at", text)

    def in_all_lanes(self, index: Index, point: Point, stem: str) -> str:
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

    def load(self, node: Load, point: Point) -> str:
        (operand, address), lane = self._located(node.views[0], node.address), point.lane
        (low, high), name = address.bounds, operand.name
        is_inside = 0 <= low <= high < operand.array.shape[0]
        if any(self.scopes.is_vector(self._looked_up(x, point)) for x in address.lookups()):
            places = self.in_all_lanes(address, point, name)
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

    def condition(self, index: Index, point: Point) -> str | bool:
        fixed = [(point.at[x], f) for x, f in index.terms if isinstance(x, Axis)]
        known = [value * factor for value, factor in fixed if isinstance(value, int)]
        if len(known) == len(index.terms):
            return index.offset + sum(known) >= 0
        if point.lane is None or abs(factor := index.factor(point.lane)) != 1:
            return self.scopes.assign("inside", f"{self.in_all_lanes(index, point, 'edge')} >= 0")
        room = f"np.int32(min(max({self._index(index, point, 'edge')}, -{_FAR}), {_FAR}))"
        sign = "-" if factor > 0 else ""
        return self.scopes.assign("inside", f"{sign}dl.lane_numbers(LANES) <= {room}", True)

    def lanes_before(self, end: str, start: str, axis: Axis) -> str:
        text = f"min({end} - {start}, LANES)"
        if self._on_gpu:
            self.multiples.append(self._nest.sizes[axis])
            text = f"dl.where(hint, LANES, {text})"
        return self.scopes.assign("count", text)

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

    def store(self, store: Store, at: Point, value: str) -> None:
        operand, address = self._located(store.view, store.address)
        name, start = operand.name, self._index(address, at, operand.name)
        if (lane := at.lane) is None:
            self.scopes.line(f"dl.store({name}, {start}, {value})")
            return
        value = value if self.scopes.is_vector(value) else f"dl.full(LANES, {value})"
        if (factor := address.factor(lane)) == 1 and (hint := self._hint(operand, address, lane)):
            self.scopes.line(f"dl.store_run({name}, {start}, {value}, {at.live}, {hint})")
        else:
            step = self._factor(name, lane, factor)
            self.scopes.line(f"dl.store({name}, {start}, {value}, {step}, {at.live})")
