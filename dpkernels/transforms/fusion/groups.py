"""A group: the tasks of one kernel. It grows from its stores towards its inputs, as loads are
given definitions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dpkernels.functions.elementwise.tasks import Counting, Gathering, Named, Reduction
from dpkernels.functions.indexing.sorting import POSITION_BITS
from dpkernels.language.expression import Expression, apply
from dpkernels.runtime.backend import Device
from dpkernels.runtime.programs.virtual import Role
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.fusion import views
from dpkernels.transforms.fusion.costs import Estimate, operations
from dpkernels.transforms.fusion.indices import (
    Axes,
    Axis,
    Dimension,
    Index,
    Lookup,
    in_order,
    long_among,
)
from dpkernels.transforms.fusion.nodes import (
    Call,
    Choice,
    Context,
    Load,
    Node,
    Position,
    Reduce,
    Scalar,
    Store,
)
from dpkernels.transforms.fusion.views import Indices, Source
from dpkernels.transforms.fusion.work import Memories, Version, Work

# Compile time grows faster than a kernel's length, and a GPU's parameters are few.
MOST_OPERATIONS, MOST_LOADS, MOST_NUMBERS, _MOST_STORES, _MOST_LOOPS = 80, 24, 32, 8, 8
_TINY_SUM, _LONGEST_NESTED_SUM = 64, 1024
_INT64 = np.dtype(np.int64)
_ROW = Named("row", ("record",), Expression.trace(lambda record: record >> POSITION_BITS, 1))
_IF_THERE = Named(
    "taken",
    ("x", "row", "rows"),
    Expression.trace(lambda x, row, rows: apply("where", row < rows, x, np.False_), 3),
)

Moment = tuple[int, int]  # a step's position, and an order among the groups that are moved there


class Plan(NamedTuple):
    """How a task would be computed at some indices."""

    work: Work
    indices: Indices
    bound: list[Axis]
    context: Context
    is_nested: bool = True
    outer: Axes | None = None  # what the kernel's outer axes must then be
    conditions: Sequence[Index] = ()


def _axes_of(indices: Sequence[Index]) -> Axes:
    return frozenset().union(*[index.axes for index in indices])


def _dimensions(axes: Axes) -> set[Dimension]:
    return {axis.dimension for axis in axes}


def _nests(work: Work, estimate: Estimate) -> int:
    """The length of its sum if one work-item may well compute that, else 0."""
    length = math.prod(work.shape[n] for n in work.reduced)
    if getattr(work.task.form, "is_product", False):
        is_fixed = work.dimensions[-1].is_feature
    else:
        # A dimension that comes twice makes the pairs of one batch, however small that is today.
        summed = [work.dimensions[n] for n in work.reduced]
        is_fixed = not estimate.streams and all(
            each.is_feature and (each.is_short or work.dimensions.count(each) == 1)
            for each in summed
        )
    return length * (is_fixed and length <= _LONGEST_NESTED_SUM)


class Group:
    def __init__(self, position: int, device: Device, memories: Memories) -> None:
        self.device, self._memories = device, memories
        self.moment: Moment = position, 0
        self.earliest: Moment = -1, 0  # it must come later
        self.is_movable = True
        self.members: dict[Work, None] = {}
        self.stores: list[Store] = []
        self.loads: dict[Version, dict[object, Load]] = {}  # those without a definition
        self.outer: Axes | None = None  # the axes that its reductions keep
        self.domain: list[Axis] = []  # of its last task
        self._axes: list[Axis] = []
        self._numbers = itertools.count()
        self._operations = self._scalars = self._loops = 0

    def new_axis(self, dimension: Dimension) -> Axis:
        return Axis(next(self._numbers), dimension)

    def _with_reduced(
        self, work: Work, indices: Indices, taken: Axes
    ) -> tuple[Indices, list[Axis]]:
        """A reduction runs along an axis that the kernel has, if it can, so they share values."""
        whole, bound = list(indices), []
        for n in work.reduced:
            free = (x for x in self._axes if x not in taken and x not in bound)
            found = next((x for x in free if x.dimension is work.dimensions[n]), None)
            bound.append(found or self.new_axis(work.dimensions[n]))
            whole[n] = Index.of(bound[-1])
        return tuple(whole), bound

    def can_keep(self, axes: Axes) -> bool:
        """Whether these may be its outer axes."""
        if self.outer is not None:
            return axes == self.outer
        return all(axes <= store.axes for store in self.stores)

    def plan(self, work: Work, estimate: Estimate, source: Source, context: Context) -> Plan | None:
        """None if that would repeat costly work, or leave the kernel too few work-items."""
        axes, shape = _axes_of(source.indices), work.task.targets[0].shape
        free, taken = long_among(axes), axes | (self.outer or frozenset())
        indices, bound = self._with_reduced(work, source.indices, taken)
        inner = Context(context.scope | long_among(bound), context.is_reduced or bool(bound))
        plan = Plan(work, indices, bound, inner, conditions=source.conditions)
        if estimate.is_cheap and not work.has_loop:
            return plan
        is_masked = bool(source.conditions) or not views.is_inside(source.indices, shape)
        if not is_masked and math.prod(axis.size for axis in free) > math.prod(shape):
            return None
        missing = context.scope - free
        if work.has_loop:
            return None if is_masked else self._with_loop(plan, estimate, free, missing)
        if not missing or free == self.outer or (is_masked and not estimate.price):
            return plan
        is_hoisted = estimate.follows_reduction and self.can_keep(free)
        return plan._replace(outer=free) if is_hoisted else None

    def _with_loop(self, plan: Plan, estimate: Estimate, free: Axes, missing: Axes) -> Plan | None:
        """A loop of the kernel's own pays only along axes that it runs along anyway."""
        length, bound = _nests(plan.work, estimate) * (not missing), long_among(plan.bound)
        if length and (length <= _TINY_SUM or not self.can_keep(free)):
            return plan
        if missing:
            pays = _dimensions(bound) <= _dimensions(missing)
        else:
            pays = not self._loops or bound <= set(self._axes)
        own = plan._replace(context=Context(free | bound, True), is_nested=False, outer=free)
        return own if pays and self.can_keep(free) else None

    def _may_read(self, view: Strided, address: Index | None, context: Context) -> bool:
        """Of what it overwrites, a kernel reads only the element that it is about to write."""
        memory = self._memories.of(view.owner)
        return all(
            store.view.owner is view.owner
            and (
                (store.address == address and not context.is_reduced)
                or not view.overlaps(store.view)
            )
            for store in self.stores
            if store.is_last and self._memories.of(store.view.owner) is memory
        )

    def admits(self, plans: Sequence[Plan], stores: int = 0) -> bool:
        """Whether it has room for them, and can read what they read."""
        work = plans[0].work
        loads = {load for found in self.loads.values() for load in found.values()}
        if (
            work.step.device is not self.device
            or self._operations + len(plans) * operations(work.task.function.expression)
            > MOST_OPERATIONS
            or len(loads) + len(plans) * (len(work.views) - 1) > MOST_LOADS
            or self._scalars + len(work.operands) - len(work.views) > MOST_NUMBERS
            or self._loops + work.has_loop * len(plans) > _MOST_LOOPS
            or len(self.stores) + stores > _MOST_STORES
            or len({plan.outer for plan in plans} - {None}) > 1
        ):
            return False
        for plan in plans:
            addresses = [views.address_in(view, plan.indices) for view in work.views]
            if not all(map(self._may_read, work.views, addresses, itertools.repeat(plan.context))):
                return False
            last = in_order(plan.context.scope)[-1:]  # which vectors are likely to run along
            used = [*addresses, *plan.conditions]
            used += plan.indices if isinstance(work.task.form, Counting) else ()
            if any(index.divides(axis) for index in used for axis in last):
                return False
            gathers = isinstance(work.task.form, Gathering)
            if gathers and not self._may_read(work.task.arrays[0], None, plan.context):
                return False
        return True

    def load(self, version: Version, view: Strided, indices: Indices, context: Context) -> Load:
        address, buffer = views.address_in(view, indices), view.owner
        is_open = buffer.role is Role.NEW and version[1] >= 0 and not address.lookups()
        place = views.read_at(view, indices) if is_open else None
        known = self.loads.setdefault(version, {})
        if (found := known.get(key := address if place is None else place)) is None:
            axes = address.axes | _axes_of(place or ())
            is_unwritten = buffer.role is Role.NEW and version[1] < 0
            found = known[key] = Load(axes, view.dtype, [], address, place, context, is_unwritten)
        found.context |= context
        found.views.append(view)
        if buffer.role.is_outside:
            self.earliest = max(self.earliest, (version[1], 0))
        return found

    def _gathered(self, plan: Plan) -> Node:
        work, indices, context = plan.work, plan.indices, plan.context
        (x, _), records = work.task.arrays, work.views[1]
        record = self.load(work.version(records), records, indices, context)
        row = Call(record.axes, _INT64, _ROW, [record], ((_INT64, True, False),))
        place = Index.of(Lookup(next(self._numbers), row)), *indices[1:]
        value = self.load(work.version(x), x.broadcast(x.shape), place, context)
        kinds = (x.dtype, True, False), (_INT64, True, False), (_INT64, False, False)
        operands = value, row, Scalar(np.int64(x.shape[0]))
        return Call(value.axes | row.axes, x.dtype, _IF_THERE, operands, kinds)

    def values(self, plan: Plan) -> list[Node]:
        """Carries the plan out. Returns a value for each of the task's targets."""
        work, indices, bound, context, is_nested, outer, _ = plan
        function, _, targets, form = work.task
        self._operations += operations(function.expression)
        self._scalars += (len(work.operands) - len(work.views)) * (work not in self.members)
        self._loops += work.has_loop
        self._axes += [axis for axis in bound if axis not in self._axes]
        self.members[work], self.outer = None, self.outer if outer is None else outer
        if isinstance(form, Counting):
            return [Position(indices[0].axes, _INT64, indices[0])]
        if isinstance(form, Gathering):
            return [self._gathered(plan)]
        operands = [
            self.load(work.version(x), x, indices, context) if type(x) is Strided else x
            for x in work.operands
        ]
        axes = frozenset().union(*[x.axes for x in operands if isinstance(x, Node)])

        def call(result: int, dtype: np.dtype) -> Call:
            alone = function._replace(expression=function.expression._replace(results=(result,)))
            return Call(axes, dtype, alone, operands, work.kinds)  # type: ignore[arg-type]

        results, dtype = function.expression.results, targets[0].dtype
        if not isinstance(form, Reduction):
            return [call(result, target.dtype) for result, target in zip(results, targets)]
        body = call(results[0], work.views[0].dtype if form.operation.startswith("arg") else dtype)
        free = _axes_of(indices) - set(bound)
        return [Reduce(free, dtype, form.operation, body, bound, is_nested) if bound else body]

    def define(self, load: Load, target: Strided, plan: Plan | None, earlier: int) -> None:
        """With no plan, the task wrote elsewhere. `earlier` is the buffer's version before it."""
        value = None
        if plan is not None:
            number = [x.owner for x in plan.work.task.targets].index(target.owner)
            value = self.values(plan)[number]
        if value is None or (plan and plan.conditions):
            assert load.place is not None
            whole, context = target.owner.whole.on(target.owner), load.context
            before = self.load((target.owner, earlier), whole, load.place, context)
            conditions = plan.conditions if plan else ()
            value = Choice(load.axes, load.dtype, conditions, value, before) if value else before
        load.definition = value

    def start(self, shape: Sequence[Dimension], reduced: Sequence[int] = ()) -> Source:
        """Gives it an axis for each of the dimensions."""
        found = {n: self.new_axis(each) for n, each in enumerate(shape) if each.size > 1}
        self.domain, self._axes = list(found.values()), list(found.values())
        kept = [
            Index.of(found[n]) if n in found and n not in reduced else Index()
            for n in range(len(shape))
        ]
        return Source(tuple(kept))

    def store(self, plan: Plan, is_last: bool = False) -> list[Node]:
        """All of a task's targets."""
        values, bound = self.values(plan), frozenset(plan.bound)
        kept = tuple(Index() if index.axes & bound else index for index in plan.indices)
        for target, value in zip(plan.work.task.targets, values):
            self.stores.append(Store(target, views.address_in(target, kept), value, is_last))
        return values
