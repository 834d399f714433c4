"""Putting index checks off, so that they share one read of their flag and one wait for the device.

They wait for nothing that the caller could notice, or that needs them to have passed.
"""

from dpkernels.runtime.programs.steps import Kind, Step
from dpkernels.runtime.programs.virtual import Buffer
from dpkernels.transforms.jit.graph import Graph, has_effects, targets


def with_late_checks(graph: Graph) -> Graph:
    steps: list[Step] = []
    waiting: list[Step] = []
    evidence: set[Buffer] = set()
    for step in graph.steps:
        if is_check := step.kind is Kind.CHECK:
            waiting.append(step)
            evidence.update(array.owner for array in step.arrays[1:])
        if step.relied_on or has_effects(step) or any(a.owner in evidence for a in targets(step)):
            steps += waiting
            waiting, evidence = [], set()
        steps += [] if is_check else [step]
    return graph.with_steps(steps + waiting)
