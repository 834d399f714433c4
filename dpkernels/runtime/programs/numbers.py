"""Python numbers that a program takes anew at each run, and what is computed from them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from dpkernels.runtime import modes

if TYPE_CHECKING:
    from dpkernels.runtime.programs.recording import Recording


class ValueNeededError(TypeError):
    """Python asked for a value that exists only when the program runs."""


class LeakError(TypeError):
    def __init__(self) -> None:
        super().__init__(
            "a traced value was used after its dk.jit function returned, or on another thread; "
            "return it from the function instead of storing it"
        )


class Number:
    """An argument at `path`, or `function(*operands)`. `example` is its value while recording."""

    __slots__ = ("example", "function", "operands", "path", "recording")
    __array_ufunc__ = None

    def __init__(
        self,
        recording: Recording,
        example: object,
        path: tuple = (),
        function: Callable[..., object] | None = None,
        operands: tuple = (),
    ) -> None:
        self.recording, self.example, self.path = recording, example, path
        self.function, self.operands = function, operands
        recording.numbers.append(self)

    def __repr__(self) -> str:
        return f"Traced({type(self.example).__name__})"

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        if self.recording is not modes.current().recording:
            raise LeakError
        raise ValueNeededError(
            f"Python needs the value of a traced {type(self.example).__name__} here, as for an if, "
            "a loop, a shape or a function of math, but under dk.jit a number is known only when "
            "the program runs; name the argument in static_argnums or static_argnames, or use "
            "dk's functions, such as dk.where"
        )

    __bool__ = __index__ = __int__ = __float__ = __complex__ = __array__ = __round__ = _refuse

    def __format__(self, specification: str) -> str:
        return self._refuse() if specification else repr(self)


def example(value: object) -> Any:
    """Only its type may be relied on."""
    return value.example if type(value) is Number else value


def derive(function: Callable[..., object], *operands: object) -> Any:
    """`function(*operands)`: now, or at each run if any operand is a Number."""
    for operand in operands:
        if type(operand) is Number:
            return fresh(function, *operands)
    return function(*operands)


def fresh(function: Callable[..., object], *operands: object) -> Any:
    """`function(*operands)`, which a program computes again at each run."""
    recording = modes.current().recording
    if any(type(each) is Number and each.recording is not recording for each in operands):
        raise LeakError
    value = function(*map(example, operands))
    return value if recording is None else Number(recording, value, (), function, operands)
