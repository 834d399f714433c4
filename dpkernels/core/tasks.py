"""Elementwise work before it has a kernel, which is the form in which `jit` fuses it."""

from collections.abc import Sequence
from typing import NamedTuple

from dpkernels.language.expression import Expression
from dpkernels.runtime.geometry import Strided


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
