"""Elementwise work before it has a kernel, which is the form in which `jit` fuses it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from dpkernels.language.expression import Expression
from dpkernels.runtime.geometry import Shape
from dpkernels.runtime.strided import Strided


class Named(NamedTuple):
    """An expression with the names that errors and its kernel use."""

    name: str
    inputs: tuple[str, ...]
    expression: Expression


class ElementwiseTask(NamedTuple):
    """One launch: the expression's results go to `targets`, which have one shape."""

    function: Named
    operands: Sequence[object]  # a Strided, or a number
    targets: Sequence[Strided]


class Reducer(Protocol):
    """Takes a task's one result, computed in `shape`, to its target by a reduction."""

    @property
    def shape(self) -> Shape: ...

    def accepts(self, array: Strided) -> bool:
        """Whether its kernel can read such an operand."""

    def launch(self, task: ElementwiseTask) -> None: ...
