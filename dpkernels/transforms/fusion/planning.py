"""Deciding what is stored, and which tasks share a kernel.

From the last step to the first, a task is computed inside all kernels that read it, and not stored;
or one kernel computes and stores it; or it starts a group of its own.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dpkernels.runtime.geometry import Shape
from dpkernels.runtime.programs.steps import Step, StepKind
from dpkernels.runtime.programs.virtual import Buffer, Role
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.fusion import views
from dpkernels.transforms.fusion.costs import estimates
from dpkernels.transforms.fusion.groups import Group, Moment, Plan
from dpkernels.transforms.fusion.indices import Axis, Dimension, Index, long_among
from dpkernels.transforms.fusion.launching import Fused
from dpkernels.transforms.fusion.nodes import Context, Load, Store
from dpkernels.transforms.fusion.views import Source
from dpkernels.transforms.fusion.work import Memories, Work, analysed
from dpkernels.transforms.jit.schedule import Schedule, fills_buffer, targets

_MOST_PIECES = 8  # of a buffer that is written in parts; each costs every reader a test
_NEIGHBOURS = 3  # the latest groups that read an array, which another of its readers may join
_NEVER: Moment = 2**62, 0


class _Use(NamedTuple):
    load: Load
    target: Strided
    plan: Plan | None  # None if the task writes elsewhere in the buffer


def _covers(address: Index, place: views.Indices, shape: Shape) -> bool:
    """Whether a load names each element once. One for a part of another array also runs on beyond
    that part, where its value is not used."""
    if not views.is_inside(place, shape):
        return False
    step = 1
    for term, factor in sorted(address.terms, key=lambda pair: abs(pair[1])):
        if type(term) is not Axis or abs(factor) != step:
            return False
        step *= term.size
    return step == math.prod(shape)


def _scope(source: Source) -> Context:
    return Context(long_among(axis for index in source.indices for axis in index.axes))


class _Planner:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._memories = schedule, Memories(schedule.steps)
        self._works = analysed(schedule, self._memories)
        self._estimates = estimates(schedule, self._works)
        self._writers: dict[Buffer, list[int]] = collections.defaultdict(list)
        for position, step in enumerate(schedule.steps):
            for array in targets(step):
                self._writers[array.owner].append(position)
        self._readers: dict[Buffer, dict[Group, None]] = collections.defaultdict(dict)
        self._neighbours: dict[Buffer, list[Group]] = collections.defaultdict(list)
        # The buffers whose present values must be in memory, and by when.
        self._needed: dict[Buffer, Moment] = dict.fromkeys(schedule.returned, _NEVER)
        self._next_write: dict[Buffer | None, int] = {}  # None stands for an opaque step
        self._moves = itertools.count(-1, -1)
        self._placed: list[Group | tuple[Moment, Step]] = []

    def _loads(self, work: Work) -> dict[Group, list[tuple[Load, Strided]]]:
        found = collections.defaultdict(list)
        for target in work.task.targets:
            for group in self._readers[target.owner]:
                for load in group.loads.get((target.owner, work.position), {}).values():
                    found[group].append((load, target))
        return found

    def _is_unchanged(self, work: Work, moment: Moment) -> bool:
        """Whether what it reads is still there by then. A group minds its own writes."""
        for buffer in (view.owner for view in work.views):
            writes = [self._memories.of(buffer), *[None] * buffer.role.is_outside]
            if any((self._next_write.get(each, _NEVER[0]), 0) < moment for each in writes):
                return False
        return True

    def _uses(
        self, work: Work, group: Group, loads: list[tuple[Load, Strided]]
    ) -> list[_Use] | None:
        uses = []
        for load, target in loads:
            if load.place is None or (source := views.written_at(target, load.place)) is None:
                return None
            is_hit = all(condition.bounds[1] >= 0 for condition in source.conditions)
            plan = group.plan(work, self._estimates[work], source, load.context) if is_hit else None
            if is_hit and plan is None:
                return None
            uses.append(_Use(load, target, plan))
        plans = list({use.plan.indices: use.plan for use in uses if use.plan}.values())
        if len(plans) > 1 and (work.has_loop or not self._estimates[work].repays_repeating(True)):
            return None
        fits = not plans or (
            group.admits([use.plan for use in uses if use.plan])
            and self._is_unchanged(work, group.moment)
        )
        return uses if fits else None

    def _define(self, work: Work, group: Group, uses: Sequence[_Use]) -> None:
        for load, target, plan in uses:
            group.loads.pop((target.owner, work.position), None)
            group.define(load, target, plan, work.before[target.owner])
        self._note_reads(work, group)

    def _note_reads(self, work: Work, group: Group) -> None:
        for view in work.views:
            self._readers[view.owner][group] = None

    def _can_vanish(self, work: Work) -> bool:
        owners = [target.owner for target in work.task.targets]
        return len(set(owners)) == len(owners) and all(
            buffer.role is Role.NEW
            and (fills_buffer(target) or len(self._writers[buffer]) <= _MOST_PIECES)
            for buffer, target in zip(owners, work.task.targets)
        )

    def _inline(self, work: Work) -> bool:
        if not self._can_vanish(work) or any(x.owner in self._needed for x in work.task.targets):
            return False
        uses = {group: self._uses(work, group, loads) for group, loads in self._loads(work).items()}
        if None in uses.values():
            return False
        kernels = sum(any(use.plan for use in each or ()) for each in uses.values())
        if kernels > 1 and (work.has_loop or not self._estimates[work].repays_repeating(False)):
            return False
        for group, each in uses.items():
            self._define(work, group, each or ())
        return True

    def _as_host(self, work: Work, group: Group, loads: list[tuple[Load, Strided]]) -> Plan | None:
        """For a group that needs each element of the task's results once."""
        load, target = loads[0]
        if any(other.place != load.place for other, _ in loads):
            return None
        if load.place is None or not _covers(load.address, load.place, target.owner.whole.shape):
            return None
        source, context = views.written_at(target, load.place), load.context
        for other, _ in loads:
            context |= other.context
        plan = source and group.plan(work, self._estimates[work], source, context)
        free = long_among(load.axes)
        if not plan or plan.outer is not None:
            return plan or None
        if group.outer is not None:
            return plan if free == group.outer or free == context.scope > group.outer else None
        if free == long_among(group.stores[0].axes):
            return plan
        is_part = self._estimates[work].follows_reduction and group.can_keep(free)
        return plan._replace(outer=free) if is_part else None

    def _as_neighbour(self, work: Work, group: Group) -> Plan | None:
        """For a group that runs over the same data."""
        moving = [n for n, size in enumerate(work.shape) if size > 1]
        kept = [n for n in moving if n not in work.reduced]
        results = [axis for axis in group.domain if axis in group.stores[0].axes]
        for own, theirs in ((moving, group.domain), (kept, results)):
            if [work.dimensions[n] for n in own] == [axis.dimension for axis in theirs]:
                found = {n: Index.of(axis) for n, axis in zip(own, theirs) if n in kept}
                source = Source(tuple(found.get(n, Index()) for n in range(len(work.shape))))
                plan = group.plan(work, self._estimates[work], source, _scope(source))
                if plan and _scope(source).scope >= (group.outer or frozenset()):
                    return plan
        return None

    def _hosts(self, work: Work) -> Iterator[tuple[Group, Plan, Moment]]:
        loads = self._loads(work)
        readers = sorted(loads, key=lambda group: group.moment)
        needed = min(self._needed.get(target.owner, _NEVER) for target in work.task.targets)
        due = min([needed, *(group.moment for group in readers[:1])])
        estimate = self._estimates[work]
        for group in readers[: _NEIGHBOURS + 1]:
            is_first = group.moment == due < needed
            may_move = group.is_movable and (work.has_loop or estimate.follows_reduction)
            moment = group.moment if is_first else (due[0], next(self._moves))
            is_in_time = is_first or (may_move and group.earliest < moment)
            if is_in_time and (plan := self._as_host(work, group, loads[group])):
                yield group, plan, moment
        near = [group for buffer in estimate.sources for group in self._neighbours[buffer]]
        for group in sorted(set(near) - set(loads), key=lambda group: group.moment):
            if group.moment < due and (plan := self._as_neighbour(work, group)):
                yield group, plan, group.moment

    def _host(self, work: Work) -> bool:
        made, values = work.task.targets, self._schedule.values
        if not all(target.owner in values and fills_buffer(target) for target in made):
            return False
        for group, plan, moment in self._hosts(work):
            if group.admits([plan], len(made)) and self._is_unchanged(work, moment):
                group.moment = moment
                for target, value in zip(made, group.store(plan)):
                    for load in group.loads.pop((target.owner, work.position), {}).values():
                        load.definition = value
                earliest = group.earliest
                self._note_writes(work.position, made, moment)
                self._note_reads(work, group)
                group.earliest = earliest
                return True
        return False

    def _fold(self, work: Work) -> bool:
        """A buffer that is written whole, and then in parts, is written once instead."""
        (target, *more), buffer = work.task.targets, work.task.targets[0].owner
        writers = [self._works.get(n) for n in self._writers[buffer] if n <= work.position]
        if more or fills_buffer(target) or not self._can_vanish(work) or None in writers:
            return False
        if not any(x.owner is buffer and fills_buffer(x) for x in writers[0].task.targets):  # type: ignore[union-attr]
            return False
        group, whole = (
            Group(work.position, work.step.device, self._memories),
            buffer.whole.on(buffer),
        )
        source = group.start([Dimension(size) for size in whole.shape])
        load = group.load((buffer, work.position), whole, source.indices, _scope(source))
        group.stores.append(Store(whole, load.address, load, is_last=True))
        if (uses := self._uses(work, group, [(load, target)])) is None:
            return False
        self._note_writes(work.position, [whole], group.moment)
        self._readers[buffer][group], group.is_movable = None, False
        self._define(work, group, uses)
        self._placed.append(group)
        return True

    def _start_group(self, work: Work) -> None:
        group, made = Group(work.position, work.step.device, self._memories), work.task.targets
        source = group.start(work.dimensions, work.reduced)
        plan = group.plan(work, self._estimates[work], source, _scope(source))
        assert plan is not None
        group.is_movable = all(target.owner in self._schedule.values for target in made)
        group.store(plan, is_last=not group.is_movable)
        self._note_writes(work.position, made, group.moment)
        self._note_reads(work, group)
        for buffer in self._estimates[work].sources:
            self._neighbours[buffer] = [group, *self._neighbours[buffer]][:_NEIGHBOURS]
        self._placed.append(group)

    def _note_writes(self, position: int, written: Sequence[Strided], moment: Moment) -> None:
        for array in written:
            buffer = array.owner
            for group in () if buffer.role.is_outside else self._readers.pop(buffer, ()):
                group.earliest = max(group.earliest, moment)
            self._next_write[self._memories.of(buffer)] = position
            self._needed[buffer] = moment
            if fills_buffer(array):
                del self._needed[buffer]

    def _keep(self, position: int, step: Step) -> None:
        self._note_writes(position, targets(step), (position, 0))
        self._needed.update({array.owner: (position, 0) for array in step.arrays})
        if step.kind is StepKind.OPAQUE:
            self._next_write[None] = position
        self._placed.append(((position, 0), step))

    def steps(self) -> list[Step]:
        for position, step in reversed(list(enumerate(self._schedule.steps))):
            if (work := self._works.get(position)) is None:
                self._keep(position, step)
            elif not (self._inline(work) or self._host(work) or self._fold(work)):
                self._start_group(work)
        placed = [(x.moment, Fused.of(x)) if isinstance(x, Group) else x for x in self._placed]
        return [step for _, step in sorted(placed, key=lambda pair: pair[0])]


def with_fused_steps(schedule: Schedule) -> Schedule:
    return schedule.with_steps(_Planner(schedule).steps())
