"""Python numbers that a program takes anew at each run, and what is computed from them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from dpkernels.errors import UntraceableError
from dpkernels.plumbing.callers import asked_by_user
from dpkernels.plumbing.watching.snapshot import same
from dpkernels.runtime import modes


class LeakError(TypeError):
    def __init__(self) -> None:
        super().__init__(
            "a traced value was used after its dk.jit function returned, or outside its loop or "
            "branch, or on another thread; return it from the function instead of storing it"
        )


class Number:
    """An argument at `path`, or `function(*operands)`. `example` is its value while recording."""

    __slots__ = ("example", "function", "operands", "path", "recording")

    def __init__(
        self,
        recording: modes.Recorder,
        example: object,
        path: tuple = (),
        function: Callable[..., object] | None = None,
        operands: tuple = (),
    ) -> None:
        self.recording, self.example, self.path = recording, example, path
        self.function, self.operands = function, operands
        recording.numbers.append(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example) if asked_by_user() else Number

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or not asked_by_user():
            raise AttributeError(name)
        found = getattr(self.example, name)
        if name in ("dtype", "shape", "ndim", "size"):
            return found
        return self._refuse if callable(found) else derive(operator.attrgetter(name), self)

    def pinned(self) -> object:
        """Its value now. The program then holds for that value alone."""
        fresh(_unless_other, self, self.example)
        return self.example

    def _text(self, asked: bool, spell: Callable[[object], str]) -> str:
        if asked and self.recording is _root():
            return spell(self.pinned())
        return f"Traced({type(self.example).__name__})"

    def __repr__(self) -> str:
        return self._text(asked_by_user(), repr)

    def __str__(self) -> str:
        return self._text(asked_by_user(), str)

    def __format__(self, specification: str) -> str:
        return self._text(asked_by_user(), lambda value: format(value, specification))

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        expect_live([self])
        raise UntraceableError(
            f"Python needs the value of a traced {type(self.example).__name__} here, as for an if, "
            "a loop, a shape, a key or a function of math, but under dk.jit it is known only when "
            "the program runs; name the argument in static_argnums or static_argnames, or use "
            "dk.where, dk.cond, dk.fori_loop or dk.while_loop"
        )

    __bool__ = __index__ = __int__ = __float__ = __complex__ = __array__ = __round__ = _refuse
    __hash__ = __floor__ = __ceil__ = __trunc__ = _refuse


def _root() -> modes.Recorder | None:
    recording = modes.current().recording
    return recording and recording.root


def expect_live(values: Iterable[object]) -> None:
    if any(type(each) is Number and each.recording is not _root() for each in values):
        raise LeakError


def _unless_other(now: object, then: object) -> bool | None:
    """A program is stale where one of its numbers has another type than it had."""
    return same(now, then) or None


def example(value: object) -> Any:
    """Only its type may be relied on."""
    return value.example if type(value) is Number else value


def fixed_integer(value: object) -> int:
    """For a length. The program then holds for that value alone."""
    return operator.index(value.pinned() if type(value) is Number else value)  # type: ignore[arg-type]


def derive(function: Callable[..., object], *operands: object) -> Any:
    """`function(*operands)`: now, or at each run if any operand is a Number."""
    for operand in operands:
        if type(operand) is Number:
            return fresh(function, *operands)
    return function(*operands)


def fresh(function: Callable[..., object], *operands: object) -> Any:
    """`function(*operands)`, which a program computes again at each run."""
    expect_live(operands)
    recording = _root()
    value = function(*map(example, operands))
    return value if recording is None else Number(recording, value, (), function, operands)
