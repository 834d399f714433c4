"""Dropping what neither a result nor an effect depends on."""

from dpkernels.functions.elementwise.tasks import ElementwiseTask
from dpkernels.runtime.programs.steps import Kind, Step
from dpkernels.runtime.programs.virtual import Buffer, Role
from dpkernels.transforms.jit.graph import Elementwise, Graph, has_effects, targets


def _with_live_targets(step: Elementwise, live: set[Buffer]) -> Elementwise:
    function, operands, made = step.task
    kept = [
        n for n, each in enumerate(made) if each.owner in live or each.owner.role is not Role.NEW
    ]
    if len(kept) == len(made):
        return step
    expression = function.expression._replace(
        results=tuple(function.expression.results[n] for n in kept)
    )
    pruned = function._replace(expression=expression)
    return Elementwise.of(ElementwiseTask(pruned, operands, [made[n] for n in kept]))


def without_dead_steps(graph: Graph) -> Graph:
    live = set(graph.returned)
    kept: list[Step] = []
    for step in reversed(graph.steps):
        if (
            step.kind is Kind.CHECK
            or has_effects(step)
            or any(a.owner in live for a in targets(step))
        ):
            kept.append(_with_live_targets(step, live) if type(step) is Elementwise else step)
            live.update(array.owner for array in kept[-1].arrays)
    return graph.with_steps(kept[::-1])
