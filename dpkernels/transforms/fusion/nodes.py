"""The values of a fused kernel, each a function of some axes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dpkernels.functions.elementwise.statements import InputType
from dpkernels.functions.elementwise.tasks import Named
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.fusion.indices import Axes, Axis, Index


@dataclass(eq=False)
class Node:
    axes: Axes
    dtype: np.dtype

    def inputs(self) -> Sequence[Node]:
        return ()

    def indices(self) -> Sequence[Index]:
        return ()


class Context(NamedTuple):
    """Where a value is needed."""

    scope: Axes  # the long axes of the loops around it
    is_reduced: bool = False

    def __or__(self, other: Context) -> Context:
        return Context(self.scope | other.scope, self.is_reduced or other.is_reduced)


@dataclass(eq=False)
class Load(Node):
    """An element of a buffer: from memory, unless it has been given a definition."""

    views: list[Strided]  # which it may come from
    address: Index
    place: tuple[Index, ...] | None  # along the buffer's own axes, if it may get a definition
    context: Context
    is_unwritten: bool = False
    definition: Node | None = None

    def inputs(self) -> Sequence[Node]:
        looked_up = [each.value for each in self.address.lookups()]
        return looked_up if self.definition is None else [self.definition]  # type: ignore[return-value]

    def indices(self) -> Sequence[Index]:
        return [self.address] if self.definition is None else ()


@dataclass(eq=False, slots=True)
class Scalar:
    """A number that the kernel takes as an argument."""

    value: object


@dataclass(eq=False)
class Call(Node):
    """One result of an elementwise function, rounded to `dtype` as if it had been stored."""

    function: Named
    operands: Sequence[Node | Scalar]
    kinds: tuple[InputType, ...]

    def inputs(self) -> Sequence[Node]:
        return [each for each in self.operands if isinstance(each, Node)]


@dataclass(eq=False)
class Reduce(Node):
    operation: str
    body: Node
    bound: Sequence[Axis]
    is_nested: bool  # whether one work-item computes it, wherever it is needed

    def inputs(self) -> Sequence[Node]:
        return [self.body]


@dataclass(eq=False)
class Choice(Node):
    """`inside` if no condition is negative, else `outside`."""

    conditions: Sequence[Index]
    inside: Node
    outside: Node

    @property
    def is_needless(self) -> bool:
        """Whether nothing was written outside, as around the first of a buffer's parts."""
        return type(node := resolved(self.outside)) is Load and node.is_unwritten

    def inputs(self) -> Sequence[Node]:
        return [self.inside] if self.is_needless else [self.inside, self.outside]

    def indices(self) -> Sequence[Index]:
        return () if self.is_needless else self.conditions


@dataclass(eq=False)
class Position(Node):
    index: Index

    def indices(self) -> Sequence[Index]:
        return [self.index]


@dataclass(eq=False)
class Store:
    view: Strided
    address: Index
    value: Node
    is_last: bool = False  # whether the kernel may read what it overwrites
    axes: Axes = field(init=False)

    def __post_init__(self) -> None:
        self.axes = self.address.axes


def resolved(node: Node) -> Node:
    while type(node) is Load and node.definition is not None:
        node = node.definition
    return node


def beneath(roots: Iterable[Node]) -> list[Node]:
    """They and all that they depend on, each after its inputs."""
    found: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            found[node] = None
        elif node not in found:
            stack += [(node, True), *((each, False) for each in reversed(node.inputs()))]
    return list(found)
