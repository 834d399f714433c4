"""A group's loops: which axes are merged, unrolled, shared among work-items, and run in vectors.

A work-item takes one point of the outer axes. It runs the kernel's reductions there, one loop
after another, and then the loops that only store.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dpkernels.functions.elementwise.statements import infer, needs_scalars
from dpkernels.runtime.backend import Device
from dpkernels.transforms.fusion.costs import operations, price
from dpkernels.transforms.fusion.indices import Axes, Axis, Index, in_order
from dpkernels.transforms.fusion.nodes import Call, Load, Node, Reduce, Store, beneath

LANES = {"cpu": 16, "gpu": 4}
_COLUMN_LANES, _LIGHT = 64, 24  # a CPU takes wide columns, if it has little to compute
_MOST_UNROLLED = 240  # statements
# What it costs to get a vector's elements, and how much oftener a loop's body runs than its head.
_SHARED, _ADJACENT, _SUMMED, _SCATTERED, _ONE_BY_ONE, _TURNS = 0.25, 1, 2, 12, 16, 16


@dataclass(eq=False)
class Loop:
    """Its last axis is the one that a team shares, and that vectors run along."""

    axes: list[Axis]
    reductions: list[Reduce] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    is_vector: bool = False


class Nest:
    def __init__(self, stores: Sequence[Store], device: Device) -> None:
        self.stores, self.device = stores, device
        self.nodes = beneath(store.value for store in stores)
        self.loads = [x for x in self.nodes if type(x) is Load and x.definition is None]
        self._calls = [x for x in self.nodes if type(x) is Call]
        self._reductions = [x for x in self.nodes if type(x) is Reduce]
        self._addresses = [x.address for x in self.loads] + [x.address for x in stores]
        self._indices = [*self._addresses, *(i for node in self.nodes for i in node.indices())]
        bindings = [store.axes for store in stores] + [frozenset(x.bound) for x in self._reductions]
        self.sizes = {axis: axis.size for axis in in_order(frozenset().union(*bindings))}
        self.merged: list[Axis] = []  # into others
        self._merge(bindings + [x.axes for x in self._reductions])
        self.unrolled = self._short_axes()
        shared = [x for x in self._reductions if not x.is_nested]
        outer = self.live(
            frozenset.intersection(*[x.axes for x in stores], *[x.axes for x in shared])
        )
        self.shared = [x for x in shared if self.live(x.axes) == outer]
        self._nested = [self.live(x.bound) for x in self._reductions if x not in self.shared]
        self.outer, self.loops = in_order(outer), self._loops(outer)
        self.lane: Axis | None = None  # if vectors run along an outer axis, which is then the last
        self.lanes = 1 if self._needs_scalars() else LANES[device.tuning]
        self._choose_lanes()

    def live(self, axes: Iterable[Axis]) -> Axes:
        """Those that loops or work-items run along."""
        return frozenset(x for x in axes if x in self.sizes and x not in self.unrolled)

    def _merge(self, bindings: Sequence[Axes]) -> None:
        parts = [part for index in self._indices for part in index.parts()]
        for first, second in itertools.permutations(self.sizes, 2):
            size = self.sizes[second]
            if all((first in each) == (second in each) for each in bindings) and all(
                part.factor(first) == size * part.factor(second) for part in parts
            ):
                self.sizes[second] *= self.sizes.pop(first)
                self.merged.append(first)
                return self._merge(bindings)
        return None

    def _short_axes(self) -> Axes:
        short = frozenset(x for x, n in self.sizes.items() if x.dimension.is_short and n == x.size)
        statements = [(x.axes, operations(x.function.expression)) for x in self._calls]
        statements += [(address.axes, 2) for address in self._addresses]
        length = sum(count * math.prod(x.size for x in axes & short) for axes, count in statements)
        return short if len(short) < len(self.sizes) and length <= _MOST_UNROLLED else frozenset()

    def _loops(self, outer: Axes) -> list[Loop]:
        """Reductions over the same axes share a loop, unless one needs the other's result."""
        levels: dict[Node, int] = {}
        found: dict[tuple[float, Axes], Loop] = {}
        for node in self.nodes:
            levels[node] = max((levels[each] for each in node.inputs()), default=0)
            if type(node) is Reduce and node in self.shared:
                levels[node], axes = levels[node] + 1, self.live(node.bound)
                found.setdefault((levels[node], axes), Loop(in_order(axes))).reductions.append(node)
        for store in self.stores:
            if axes := self.live(store.axes) - outer:
                later = [n for n, own in found if own == axes and n > levels[store.value]]
                level = math.inf if store.is_last else max(later, default=math.inf)
                found.setdefault((level, axes), Loop(in_order(axes))).stores.append(store)
        return [found[key] for key in sorted(found, key=lambda key: key[0])]

    @property
    def outer_stores(self) -> list[Store]:
        return [x for x in self.stores if not any(x in loop.stores for loop in self.loops)]

    def _needs_scalars(self) -> bool:
        float64 = self.device.limits.float64
        return any(node.dtype.kind == "c" for node in self.nodes) or any(
            needs_scalars(x.function.expression, infer(x.function.expression, x.kinds, float64))
            for x in self._calls
        )

    def divides(self, axis: Axis) -> bool:
        return any(index.divides(axis) for index in self._indices)

    def _cost(self, addresses: Sequence[Index], lane: Axis | None) -> float:
        if lane and (self.lanes == 1 or self.divides(lane)):
            return math.inf
        total, nested = 0.0, frozenset().union(*self._nested)
        for address in addresses:
            axes = self.live(address.axes)
            if lane is None:
                cost: float = _SUMMED if 1 in map(address.factor, axes & nested) else _ONE_BY_ONE
            elif lane in axes:
                cost = _ADJACENT if address.factor(lane) == 1 else _SCATTERED
            else:
                cost = _SHARED
            copies = math.prod(axis.size for axis in address.axes & self.unrolled)
            total += cost * copies * _TURNS ** (bool(axes - set(self.outer)) + bool(axes & nested))
        is_wasteful = lane is not None and self.sizes[lane] == lane.size and lane.dimension.is_short
        return total * (4 if is_wasteful else 1)

    def _arrange(self, loop: Loop) -> float:
        """Puts its best axis last, and returns the cost."""
        own = [each for each in self._addresses if not each.axes.isdisjoint(loop.axes)]
        costs = {axis: self._cost(own, axis) for axis in reversed(loop.axes)}
        best, by_element = min(costs, key=costs.__getitem__), self._cost(own, None)
        loop.axes.sort(key=lambda axis: axis is best)
        is_coalesced = self.device.tuning == "cpu" or any(x.factor(best) == 1 for x in own)
        loop.is_vector = costs[best] <= by_element and is_coalesced
        return min(costs[best], by_element)

    def _widen(self, loop: Loop) -> None:
        """A CPU adds up a product's terms sooner in several registers at once."""
        (axis,), is_product = loop.axes, loop.is_vector and self.nested_turns > 1
        if is_product and self.device.tuning == "cpu" and axis.dimension.is_feature:
            self.lanes = max(self.lanes, math.gcd(axis.size, _COLUMN_LANES))

    def _choose_lanes(self) -> None:
        if not self.loops:
            if self.outer:
                self._arrange(loop := Loop(list(self.outer), stores=list(self.stores)))
                self.outer, loop.axes, self.loops = loop.axes[:-1], loop.axes[-1:], [loop]
                self._widen(loop)
            return
        heads = [x for x in self._addresses if self.live(x.axes) <= set(self.outer)]
        by_loops = sum(map(self._arrange, self.loops)) + self._cost(heads, None)
        costs = {axis: self._cost(self._addresses, axis) for axis in reversed(self.outer)}
        if costs and min(costs.values()) < by_loops:
            self.lane = lane = min(costs, key=costs.__getitem__)
            self.outer.sort(key=lambda axis: axis is lane)
            for loop in self.loops:
                loop.is_vector = False
            if self.device.tuning == "cpu" and self.walks_columns and self.price <= _LIGHT:
                self.lanes = _COLUMN_LANES

    @property
    def walks_columns(self) -> bool:
        inner = (x for x in self._addresses if self.live(x.axes) - set(self.outer))
        return self.lane is not None and any(each.factor(self.lane) == 1 for each in inner)

    @property
    def price(self) -> int:
        """Of the arithmetic for one element."""
        return sum(
            price(x.function.expression) * math.prod(axis.size for axis in x.axes & self.unrolled)
            for x in self._calls
        )

    @property
    def nested_turns(self) -> int:
        return max((math.prod(map(self.sizes.__getitem__, x)) for x in self._nested), default=1)
