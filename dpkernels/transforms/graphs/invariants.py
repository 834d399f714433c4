"""Taking out of a loop's body what is the same in each iteration."""

import dataclasses

from dpkernels.core.definition import Definition
from dpkernels.transforms.graphs.equations import Equation, Graph, Node, equations_in


def _is_pure(equation: Equation) -> bool:
    """An op of the user's may do more than it says."""
    if isinstance(function := equation.function, Definition):
        return function.built_in and not function.rules.updates and any(equation.results)
    return not getattr(function, "has_effects", False) and any(equation.results)


def hoisted(body: Graph, varying: int) -> tuple[Graph, Graph] | None:
    """A graph of the inputs after the first `varying`, whose results then take their place in the
    rest of the body. None if nothing can be taken out."""
    steady = {each for each in body.inputs[varying:] if each.memory not in body.written}
    before: list[Node] = []
    inside: list[Node] = []
    for node in body.nodes:
        if (
            isinstance(node, Equation)
            and _is_pure(node)
            and steady.issuperset(node.reads)
            and not any(each and each.memory in body.written for each in node.results)
        ):
            steady.update(filter(None, node.results))
            before.append(node)
        else:
            inside.append(node)
    if not before:
        return None
    reads = [*(each for equation in equations_in(inside) for each in equation.reads), *body.outputs]
    passed = [each for each in dict.fromkeys(reads) if each in steady]
    rest = dataclasses.replace(body, inputs=[*body.inputs[:varying], *passed], nodes=inside)
    return Graph(body.inputs[varying:], before, passed), rest
