"""Writing a result where it is later assigned, as an optimizer's moments are.

Fusion does that for an op with one result. This is for those with several.
"""

import collections

from dpkernels.runtime.programs.steps import Step, StepKind
from dpkernels.runtime.programs.virtual import Buffer
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.fusion.work import Memories
from dpkernels.transforms.jit.schedule import (
    Schedule,
    elementwise,
    fills_buffer,
    is_copy,
    rebuilt,
    targets,
)


def _is_assignment(step: Step) -> bool:
    """Of a whole new buffer to the caller's memory."""
    if (task := elementwise(step)) is None or not is_copy(task):
        return False
    source, target = step.arrays
    is_alike = (source.shape, source.dtype) == (target.shape, target.dtype)
    return is_alike and fills_buffer(source) and target.contiguous and target.owner.role.is_outside


def with_results_in_place(schedule: Schedule) -> Schedule:
    steps, memories = schedule.steps, Memories(schedule.steps)
    last = {array.owner: n for n, step in enumerate(steps) for array in step.arrays}
    writers: dict[Buffer, int] = {}
    touched: dict[Buffer, int] = collections.defaultdict(lambda: -1)
    moved: dict[Buffer, Strided] = {}
    dropped, barrier = set(), -1
    for position, step in enumerate(steps):
        if _is_assignment(step):
            source, target = step.arrays
            value, memory = source.owner, memories.of(target.owner)
            if value in schedule.values and value not in schedule.returned and value not in moved:
                maker = steps[at := writers[value]]
                near = [x for x in maker.arrays if memories.of(x.owner) is memory]
                if (
                    elementwise(maker)
                    and len(maker.written) > 1
                    and last[value] == position
                    and barrier < at
                    and touched[memory] <= at
                    and all(x.owner is target.owner and x.same_elements(target) for x in near)
                ):
                    moved[value] = target
                    dropped.add(position)
        writers.update({array.owner: position for array in targets(step)})
        touched.update({memories.of(array.owner): position for array in step.arrays})
        barrier = barrier if step.kind is StepKind.DEVICE else position
    kept = [rebuilt(step, moved) for n, step in enumerate(steps) if n not in dropped]
    return schedule.with_steps(kept)
