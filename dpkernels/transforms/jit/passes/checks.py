"""Putting index checks off, so that they share one read of their flag and one wait for the device.

They wait for nothing that the caller could notice, or that needs them to have passed.
"""

from dpkernels.runtime.programs.steps import Step, StepKind
from dpkernels.runtime.programs.virtual import Buffer
from dpkernels.transforms.jit.schedule import Schedule, has_effects, targets


def with_late_checks(schedule: Schedule) -> Schedule:
    steps: list[Step] = []
    waiting: list[Step] = []
    evidence: set[Buffer] = set()
    for step in schedule.steps:
        if is_check := step.kind is StepKind.CHECK:
            waiting.append(step)
            evidence.update(array.owner for array in step.arrays[1:])
        if step.relied_on or has_effects(step) or any(a.owner in evidence for a in targets(step)):
            steps += waiting
            waiting, evidence = [], set()
        steps += [] if is_check else [step]
    return schedule.with_steps(steps + waiting)
