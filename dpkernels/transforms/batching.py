"""`vmap`: each traced array stands for one example, and holds all of them along its first axis."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from dpkernels.core.definition import Definition
from dpkernels.core.schema import Takes
from dpkernels.core.signatures import Holder
from dpkernels.core.tracer import Level, Tracer, is_array, members_of, newest_level
from dpkernels.errors import UntraceableError, unbatched_write
from dpkernels.functions.elementwise.catalogue import copy
from dpkernels.functions.shapes import basic_index, stack
from dpkernels.functions.views import stacked, transpose
from dpkernels.language.expression import NUMBERS
from dpkernels.plumbing import trees
from dpkernels.plumbing.trees import Tree
from dpkernels.runtime import arrays
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array, Shape
from dpkernels.runtime.programs.numbers import example
from dpkernels.runtime.programs.recording import current_stage
from dpkernels.transforms.boundary import Boundary, Owned, keeping_branches, standing_for
from dpkernels.transforms.foreign import naming_libraries
from dpkernels.transforms.ledger import run_followed


class Batched(Tracer):
    __slots__ = ()

    @property
    def shape(self) -> Shape:
        return self.primal.shape[1:]

    def blank(self, shape: Shape, dtype: np.dtype) -> Array:
        if (stage := current_stage()) is not None and stage.depth > self.level.depth:
            return arrays.allocate(shape, dtype, self.home)  # a graph is of one example
        return Batched(super().blank((len(self.primal), *shape), dtype), self.level)

    def __repr__(self) -> str:
        return f"Batched({self.primal!r})"

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise UntraceableError(
            "the values of an array are needed here, as for an if, a while, float(), a shape, a "
            "boolean mask, NumPy, dpnp or CuPy, but under dk.vmap they differ from example to "
            "example; use dk's functions, such as dk.where, dk.cond and dk.while_loop, or a custom "
            "op, which then sees one at a time"
        )

    __bool__ = __array__ = __float__ = __int__ = __index__ = _refuse


class Batch(Level):
    differentiates = False
    leak = "its dk.vmap call; return it instead"

    def __init__(self, size: int, device: Device | None = None) -> None:
        super().__init__()
        self.size, self.device = size, device

    def constant(self, value: Array) -> Array:
        return Batched(copy(stacked(self.size, False, value)), self)

    def marker(self) -> Batched:
        return Batched(arrays.zeros(self.size, bool, self.device), self)

    def whole(self, value: Tree) -> Array:
        """All examples of an array, whether or not they differ."""
        return value.primal if self.owns(value) else stacked(self.size, False, value)

    def _unwrapped(self, kind: Takes, value: Any) -> tuple[Any, Any]:
        """An argument as a batch rule takes it, and its flag."""
        if not any(map(self.owns, trees.leaves(value))):
            return value, False
        if kind is Takes.STATIC:
            return trees.substituted(value, lambda x: self.whole(x) if is_array(x) else x), True
        if type(value) is not list:
            return value.primal, True
        flags = [self.owns(each) for each in value]
        return [each.primal if flag else each for each, flag in zip(value, flags)], flags

    def apply(self, op: Definition, arguments: list) -> object:
        targets = list(trees.leaves([arguments[position] for position in op.schema.mutated]))
        if not all(map(self.owns, targets)):
            raise unbatched_write(op.name)
        if op.rules.batch is None:
            return self.looped(functools.partial(op.schema.invoke, op), [arguments], op.name)
        kinds = (parameter.kind for parameter in op.schema.parameters)
        values, flags = zip(*map(self._unwrapped, kinds, arguments))
        rule = functools.partial(op.schema.invoke, op.rules.batch, values, self.size, flags)
        result = rule() if op.built_in else run_followed(rule)
        self.expect_traceable(op.name, members_of(result))

        def traced(leaf: Tree) -> Tree:
            if not is_array(leaf):
                return leaf
            if leaf.shape[:1] != (self.size,):
                raise ValueError(
                    f"the batch rule of {op.name} must put the {self.size} examples first, "
                    f"got a result of shape {leaf.shape}"
                )
            return next((each for each in targets if each.primal is leaf), Batched(leaf, self))

        return trees.tree_map(traced, result)

    def _example(self, number: int, leaf: Tree) -> Tree:
        if not self.owns(leaf):
            return leaf
        if self.size:
            return basic_index(leaf.primal, (number,))
        return arrays.zeros(leaf.shape, leaf.dtype, leaf.home)  # to learn the results' shapes

    def looped(self, function: Callable[..., object], arguments: list[Tree], name: str) -> Tree:
        """`function(*arguments)` on each example in turn."""

        def on_example(number: int) -> Tree:
            given = trees.substituted(arguments, functools.partial(self._example, number))
            result = function(*given)
            self.expect_traceable(name, list(trees.leaves(result)))
            return result

        def joined(*parts: Tree) -> Tree:
            found = {(x.shape, x.dtype.name) if is_array(x) else repr(x) for x in parts}
            if len(found) > 1:
                raise TypeError(
                    f"{name} gave {' and '.join(sorted(map(str, found))[:2])} for two examples, "
                    "but dk.vmap needs the same shapes and Python values for all"
                )
            if not is_array(parts[0]):
                return parts[0]
            whole = stack(parts)
            return Batched(whole if self.size else basic_index(whole, (slice(0),)), self)

        return trees.tree_map(joined, *map(on_example, range(self.size or 1)))


def by_rule(op: Definition, rule: Callable[..., object], arguments: list) -> object:
    """A rule of the user's may write to its own arrays. If it leaves the ops, for a launch or for
    dpnp, it gets one example at a time."""
    if op.built_in:
        return rule(*arguments)
    try:
        with naming_libraries():
            return run_followed(lambda: rule(*arguments))
    except UntraceableError:
        if not isinstance(batch := newest_level(trees.leaves(arguments)), Batch):
            raise
    return batch.looped(lambda *given: by_rule(op, rule, list(given)), arguments, "a rule")


def over_first_axis(
    function: Callable[..., object], size: int, flags: Sequence[Tree], arguments: Sequence[Tree]
) -> Tree:
    """`function` on the examples of the flagged arguments, with the batch first in its results."""
    batch = Batch(size)

    def traced(flag: Tree, value: Tree) -> Tree:
        if isinstance(flag, list):
            return list(map(traced, flag, value))
        return trees.substituted(value, lambda x: Batched(x, batch) if flag and is_array(x) else x)

    with batch.opened():
        result = function(*map(traced, flags, arguments))
    return trees.tree_map(lambda leaf: batch.whole(leaf) if is_array(leaf) else leaf, result)


def moved(x: Array, source: int, destination: int) -> Array:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return x if source == destination else transpose(x, tuple(order))


def _axes(name: str, given: object, tree: object) -> list[int | None]:
    try:
        axes = trees.spread(given, tree)
    except ValueError as error:
        raise ValueError(f"vmap: {name}={given} does not fit the values' tree: {error}") from None
    return [None if axis is None else operator.index(axis) for axis in axes]


def _checked_axis(name: str, axis: int, leaf: object, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        got = f"an array of shape {leaf.shape}" if is_array(leaf) else f"a {type(leaf).__name__}"  # type: ignore[attr-defined]
        raise ValueError(f"vmap: {name} names axis {axis}, which is out of range for {got}")
    return axis % ndim


def _common_size(found: Sequence[tuple[Array, int]]) -> int:
    sizes = {array.shape[axis]: (array.shape, axis) for array, axis in found}
    if not sizes:
        raise ValueError("vmap: in_axes must name an axis of at least one array")
    if len(sizes) > 1:
        listed = (f"{n} (axis {axis} of shape {shape})" for n, (shape, axis) in sizes.items())
        raise ValueError(f"vmap: the batch sizes disagree: {' and '.join(listed)}")
    return next(iter(sizes))


def _gathered(
    batch: Batch, boundary: Boundary, owned: Owned, axis: int | None, leaf: Array
) -> Array:
    if isinstance(leaf, Holder) and any(map(batch.owns, trees.leaves(leaf.held))):
        raise TypeError(f"vmap: cannot return a {type(leaf).__name__} that differs by example")
    if axis is None:
        if batch.owns(leaf):
            raise ValueError("vmap: out_axes is None for a result that differs by example")
        return boundary.returned(leaf)
    if not is_array(leaf) and not isinstance(example(leaf), NUMBERS):
        raise TypeError(
            f"vmap: a result is a {type(leaf).__name__}, which has no axis; give it out_axes=None"
        )
    leaf = boundary.placed(leaf)
    axis = _checked_axis("out_axes", axis, leaf, leaf.ndim + 1)
    return boundary.returned(owned(moved(batch.whole(leaf), 0, axis)))


def vmap(function: Callable[..., object], in_axes: object = 0, out_axes: object = 0) -> Callable:
    """Turn a function of one example into a function of many, which lie along an axis.

    `in_axes` gives that axis for the arguments, and `out_axes` for the results. Each is an integer,
    None for a value that all examples share, or a tree of those with an entry for each argument or
    for its parts. Keyword arguments are mapped along their first axis.
    """
    if not callable(function):
        raise TypeError(f"vmap: expected a function, got {type(function).__name__}")
    for name, axes in (("in_axes", in_axes), ("out_axes", out_axes)):
        if not all(
            isinstance(n, (int, np.integer)) and n is not bool(n) for n in trees.leaves(axes)
        ):
            raise TypeError(f"vmap: {name} must be an integer, None or a tree of them, got {axes}")

    @functools.wraps(function)
    def mapped(*arguments: object, **keywords: object) -> Tree:
        given, boundary = (arguments, keywords), Boundary((arguments, keywords))
        axes = _axes("in_axes", in_axes, arguments) + _axes("keywords", 0, keywords)
        values, owned = list(trees.leaves(given)), Owned()
        chosen = {
            n: _checked_axis("in_axes", axis, leaf, leaf.ndim if is_array(leaf) else 0)
            for n, (leaf, axis) in enumerate(zip(values, axes))
            if axis is not None
        }
        batch = Batch(
            _common_size([(values[n], axis) for n, axis in chosen.items()]), boundary.device
        )
        for n, axis in chosen.items():
            owned.note(array := boundary.placed(values[n], for_the_user=True))
            values[n] = traced = standing_for(values[n], Batched(moved(array, axis, 0), batch))
            traced.is_number = traced.on_host and not traced.ndim
        remaining = iter(values)
        arguments, keywords = trees.substituted(
            given, lambda x: x if x is None else next(remaining)
        )
        with (
            boundary.hosts.copied_back(),
            keeping_branches("vmap", [*arguments, *keywords.values()], given),
            batch.opened(),
        ):
            result = run_followed(lambda: function(*arguments, **keywords), batch, batch.marker)
        gather = functools.partial(_gathered, batch, boundary, owned)
        return trees.with_leaves(
            result, map(gather, _axes("out_axes", out_axes, result), trees.leaves(result))
        )

    return mapped
