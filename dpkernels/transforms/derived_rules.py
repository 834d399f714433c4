"""Rules that follow from a function made of other ops, or from an op's other rule."""

from collections.abc import Callable, Sequence

from dpkernels.core.op import Op
from dpkernels.plumbing.trees import Tree
from dpkernels.runtime.geometry import Array
from dpkernels.transforms.batching import vmap
from dpkernels.transforms.boundary import zeros_like
from dpkernels.transforms.forward import jvp
from dpkernels.transforms.reverse import vjp


def transposed_tangent(op: Op, grad: Tree, out: Tree, x: Array, *others: object) -> tuple:
    """The gradient for an op's first argument, from its jvp rule, which is linear."""
    rule, rest = op.rules.jvp, (None,) * len(others)
    assert rule is not None
    _, pullback = vjp(lambda t: rule((t, *rest), out, x, *others), zeros_like(x))
    return *pullback(tuple(grad) if isinstance(grad, tuple) else grad), *rest


def takes_rules_from(op: Op, function: Callable[..., object]) -> None:
    def of_chosen(arguments: Sequence[object], flags: Sequence[bool]) -> tuple[Callable, tuple]:
        """The function of the flagged arguments alone, and those."""

        def partial(*chosen: Array) -> object:
            given = iter(chosen)
            return function(*(next(given) if flag else x for x, flag in zip(arguments, flags)))

        return partial, tuple(x for x, flag in zip(arguments, flags) if flag)

    @op.register_vjp
    def gradient(grad: object, out: object, *arguments: object, needs: Sequence[bool]) -> tuple:
        partial, chosen = of_chosen(arguments, needs)
        found = iter(vjp(partial, *chosen)[1](grad))
        return tuple(next(found) if needed else None for needed in needs)

    @op.register_jvp
    def tangent(moved: tuple, out: object, *arguments: object, needs: Sequence[bool]) -> object:
        return jvp(*of_chosen(arguments, needs), of_chosen(moved, needs)[1])[1]

    @op.register_batch
    def batch(size: int, batched: Sequence[bool], *arguments: object) -> object:
        partial, chosen = of_chosen(arguments, batched)
        return vmap(partial)(*chosen)
