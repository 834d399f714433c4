"""Dropping what neither a result nor an effect depends on."""

from dpkernels.functions.elementwise.tasks import Task
from dpkernels.runtime.programs.steps import Step, StepKind
from dpkernels.runtime.programs.virtual import Buffer
from dpkernels.transforms.jit.schedule import Deferred, Schedule, has_effects, targets


def _with_live_targets(step: Deferred, live: set[Buffer]) -> Deferred:
    function, operands, made, form = step.task
    kept = [n for n, each in enumerate(made) if each.owner in live or each.owner.role.is_outside]
    if len(kept) == len(made):
        return step
    expression = function.expression._replace(
        results=tuple(function.expression.results[n] for n in kept)
    )
    pruned = function._replace(expression=expression)
    return Deferred.of(Task(pruned, operands, [made[n] for n in kept], form))


def without_dead_steps(schedule: Schedule) -> Schedule:
    live = set(schedule.returned)
    kept: list[Step] = []
    for step in reversed(schedule.steps):
        if (
            step.kind is StepKind.CHECK
            or has_effects(step)
            or any(a.owner in live for a in targets(step))
        ):
            kept.append(_with_live_targets(step, live) if type(step) is Deferred else step)
            live.update(array.owner for array in kept[-1].arrays)
    return schedule.with_steps(kept[::-1])
