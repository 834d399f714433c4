"""What the jvp and batch rules of many ops share."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from dpkernels.core.op import Op
from dpkernels.runtime.geometry import Array


class Terms(tuple):
    """A gradient or a tangent that is the sum of these arrays, for a rule that has no op to add
    with. Each term of a gradient may be broadcast in its own way."""


class Part(NamedTuple):
    """A gradient that is zero but in one part, so that adding it to another costs that part."""

    alone: Callable[[], Array]
    added_to: Callable[[Array], Array]


def declare_reads(
    op: Op,
    arguments: Callable[[set[int]], Container[int]] = lambda moving: (),
    result: bool = False,
) -> None:
    """What the gradient rule reads, so that a tape need not guard the rest against writes."""
    op.rules.reads, op.rules.reads_result = arguments, result


def _other_arguments(count: int, moving: set[int]) -> set[int]:
    return {n for n in range(count) if moving - {n}}


def declare_linear(*ops: Op) -> None:
    """These ops are linear in each of their arrays, which gives their jvp. The gradient for one
    array reads only the others."""
    for op in ops:
        declare_reads(op, functools.partial(_other_arguments, len(op.schema.parameters)))
        op.register_jvp(functools.partial(_product_rule, op))


def _product_rule(op: Op, tangents: tuple, out: object, *arguments: object, needs: tuple) -> object:
    moving = (n for n, needed in enumerate(needs) if needed)
    terms = [op(*arguments[:n], tangents[n], *arguments[n + 1 :]) for n in moving]
    return terms[0] if len(terms) == 1 else [Terms(terms)]


def example_shapes(batched: Sequence[bool], values: Sequence[object]) -> list[tuple[int, ...]]:
    return [getattr(x, "shape", ())[1 if flag else 0 :] for flag, x in zip(batched, values)]


def keeps_leading_axes(op: Op) -> Callable[..., object]:
    """The batch rule of an op of one array, to which a further leading axis makes no difference."""
    return op.register_batch(lambda size, batched, *arguments: op(*arguments))
