"""Work before it has a kernel, which is the form in which `jit` fuses it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dpkernels.language.expression import Expression
from dpkernels.runtime.geometry import Shape
from dpkernels.runtime.programs.recording import current_recording
from dpkernels.runtime.strided import Strided


class Named(NamedTuple):
    """An expression with the names that errors and its kernel use."""

    name: str
    inputs: tuple[str, ...]
    expression: Expression


@dataclass(frozen=True)
class Form:
    """How a task's results follow from its operands; by default, element by element."""

    launch: Callable[[Task], None]  # runs the task alone, in kernels that serve every size


@dataclass(frozen=True)
class Reduction(Form):
    """The one result is computed in `shape`, and reduced over `axes`, which its target keeps."""

    operation: str  # sum, max, min, argmax or argmin
    shape: Shape
    axes: Shape
    is_product: bool = False  # of small matrices


@dataclass(frozen=True)
class Counting(Form):
    """The target is a vector of 0, 1, 2, ..."""


@dataclass(frozen=True)
class Gathering(Form):
    """Of the operands `x` and `records`, the target has the row of x that each record names, or
    zeros if that is one past the last."""


@dataclass(frozen=True)
class Multiplication(Form):
    """The target gets `scale` times the matrix product of the first two operands. A third operand
    is the target's own elements, to which that is added."""

    scale: float = 1.0
    precision: str = "float32"


class Task(NamedTuple):
    """The expression's results go to `targets`, which have one shape."""

    function: Named
    operands: Sequence[object]  # a Strided, or a number
    targets: Sequence[Strided]
    form: Form

    @property
    def arrays(self) -> list[Strided]:
        return [each for each in self.operands if type(each) is Strided]

    def submit(self) -> None:
        if (recording := current_recording()) is None or not recording.defer(self):
            self.form.launch(self)
