"""Dropping the copy of a whole buffer, where the original can take its place.

So a copy that is then changed in one part, as by `dk.at`, costs only that part.
"""

import bisect
import collections

from dpkernels.runtime.programs.steps import Step
from dpkernels.runtime.programs.virtual import Buffer, Role
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.jit.schedule import (
    Schedule,
    elementwise,
    fills_buffer,
    has_effects,
    is_copy,
    rebuilt,
    targets,
)


def _is_whole_copy(step: Step) -> bool:
    if (task := elementwise(step)) is None or not is_copy(task):
        return False
    source, target = step.arrays
    return (
        (source.shape, source.dtype) == (target.shape, target.dtype)
        and target.owner.role is Role.NEW
        and not source.owner.role.is_outside
        and fills_buffer(source)
        and fills_buffer(target)
    )


def without_copies(schedule: Schedule) -> Schedule:
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    writes: dict[Buffer, list[int]] = collections.defaultdict(list)
    for position, step in enumerate(schedule.steps):
        for array in step.arrays:
            last[array.owner] = position
            first.setdefault(array.owner, position)
        for array in targets(step):
            writes[array.owner].append(position)
    end, returned = len(schedule.steps), set(schedule.returned)
    last.update(dict.fromkeys(returned, end))

    def next_write(buffer: Buffer, position: int) -> int:
        later = bisect.bisect_right(writes[buffer], position)
        return writes[buffer][later] if later < len(writes[buffer]) else end + 1

    moved: dict[Buffer, Strided] = {}
    kept: list[Step] = []
    for position, step in enumerate(schedule.steps):
        step = rebuilt(step, moved)
        if _is_whole_copy(step):
            source, target = (array.owner for array in step.arrays)
            if (
                first[target] == position
                and next_write(source, position) > end
                and last[source] < next_write(target, position)
                and not {source, target} <= returned
            ):
                moved[target] = source.whole.on(source)
                last[source] = max(last[source], last[target])
                writes[source] += writes[target][1:]
                returned.update([source] if target in returned else [])
                continue
        kept.append(step)
    return schedule.with_steps(kept, moved)


def _conflict(first: Step, second: Step, flags: frozenset[Buffer]) -> bool:
    return (has_effects(first) or has_effects(second)) or any(
        array.owner is target.owner and array.owner not in flags
        for one, other in ((first, second), (second, first))
        for target in targets(one)
        for array in other.arrays
    )


def with_late_copies(schedule: Schedule) -> Schedule:
    """A carry's copy, and what depends on it, waits for the steps that still read the carry."""
    steps = list(schedule.steps)
    for copy in [s for s in steps if _is_whole_copy(s) and s.arrays[0].owner.role is Role.CARRIED]:
        start, source = steps.index(copy), copy.arrays[0].owner
        end = max(n for n, step in enumerate(steps) if any(a.owner is source for a in step.arrays))
        early: list[Step] = []
        late = [copy]
        for step in steps[start + 1 : end + 1]:
            made = [array for array in targets(step) if array.owner not in schedule.flags]
            is_bound = not made or any(_conflict(step, each, schedule.flags) for each in late)
            (late if is_bound else early).append(step)
        steps[start : end + 1] = early + late
    return schedule.with_steps(steps)
