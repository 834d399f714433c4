"""What the jvp and batch rules of many ops share."""

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from dpkernels.core import hooks
from dpkernels.core.op import Op
from dpkernels.runtime.geometry import Array


def total(terms: Iterable[Array | None]) -> Array | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(hooks.add, present) if present else None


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


def _product_rule(op: Op, tangents: tuple, out: object, *arguments: object, needs: tuple) -> Any:
    moving = (n for n, needed in enumerate(needs) if needed)
    return total(op(*arguments[:n], tangents[n], *arguments[n + 1 :]) for n in moving)


def stacked(size: int, batched: bool, x: Any) -> Any:
    """With the batch as its first axis: a view that repeats `x`, if that is one for all."""
    return x if batched or x is None else hooks.broadcast_to(x, (size, *x.shape))


def folded(size: int, batched: bool, x: Any) -> Any:
    """The rows of all examples, end to end."""
    x = stacked(size, batched, x)
    return x if x is None else hooks.reshape(x, (size * x.shape[1], *x.shape[2:]))


def unfolded(size: int, rows: int, x: Array) -> Array:
    return hooks.reshape(x, (size, rows, *x.shape[1:]))


def aligned(x: Array, ndim: int) -> Array:
    """A batch whose examples have `ndim` axes, so that it broadcasts as they would."""
    missing = ndim + 1 - x.ndim
    return hooks.reshape(x, (len(x), *[1] * missing, *x.shape[1:])) if missing > 0 else x


def example_shapes(batched: Sequence[bool], values: Sequence[Any]) -> list[tuple[int, ...]]:
    return [getattr(x, "shape", ())[1 if flag else 0 :] for flag, x in zip(batched, values)]


def keeps_leading_axes(op: Op) -> Callable[..., Any]:
    """The batch rule of an op of one array, to which a further leading axis makes no difference."""
    return op.register_batch(lambda size, batched, *arguments: op(*arguments))
