"""Turning steps into the text of one Python function, which binds pointers and submits."""

from __future__ import annotations

import contextlib
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from dpkernels.errors import KernelUnavailableError
from dpkernels.runtime import modes
from dpkernels.runtime.backend import Command, Replayer, play
from dpkernels.runtime.programs.numbers import LeakError, Number
from dpkernels.runtime.programs.steps import Step, StepKind, is_raised, unexplained
from dpkernels.runtime.strided import Strided


@functools.lru_cache(maxsize=512)
def _compiled(source: str) -> CodeType:
    return compile(source, "<program>", "exec")


class Sequenced(NamedTuple):
    """Steps that the device takes as one. A profile has them one by one."""

    run: Callable[..., object]
    calls: Sequence[Command]
    steps: Sequence[Step]

    def runner(self) -> Callable[..., None]:
        timed = [call._replace(run=step.runner()) for call, step in zip(self.calls, self.steps)]
        return lambda *values: play(timed, values)


class Code:
    """`run` is the function."""

    def __init__(self, writer: Writer) -> None:
        if modes.current().missing:
            raise KernelUnavailableError("the recording has kernels that are yet to be compiled")
        self._code, self._names = _compiled(writer.source()), writer.names
        self._steps = writer.steps
        self.run = self._bound({name: step.run for name, step in self._steps.items()})

    def _bound(self, runs: dict[str, Callable[..., object]]) -> Callable[..., Any]:
        names: dict[str, Any] = {**self._names, **runs}
        exec(self._code, names)
        return names.pop("run")

    def timed(self) -> Callable[..., Any]:
        """The function, for the profiles that are open now."""
        return self._bound({name: step.runner() for name, step in self._steps.items()})


class Writer(ABC):
    def __init__(self, replayed: bool) -> None:
        """`replayed` hands runs of steps to the device as a whole, where it can take them so."""
        self._replayed = replayed
        self.names: dict[str, object] = {}
        self.steps: dict[str, Step | Sequenced] = {}
        self._lines: list[str] = []
        self._indent = "    "
        self._count = itertools.count()
        self._numbers: dict[int, str] = {}

    @abstractmethod
    def source(self) -> str: ...

    @abstractmethod
    def _address(self, array: Strided) -> tuple[str, int]:
        """A pointer's name, and an offset from it."""

    @abstractmethod
    def _view(self, array: Strided) -> str:
        """An expression for the array itself."""

    def _line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    def _constant(self, value: object) -> str:
        name = f"c{len(self.names)}"
        self.names[name] = value
        return name

    def _assigned(self, text: str) -> str:
        name = f"v{next(self._count)}"
        self._line(f"{name} = {text}")
        return name

    def _call(self, function: object, arguments: Iterable[str] = ()) -> str:
        return f"{self._constant(function)}({', '.join(arguments)})"

    def _pointer(self, array: Strided) -> str:
        name, offset = self._address(array)
        return f"{name} + {self._constant(offset)}" if offset else name

    def _views(self, arrays: Iterable[Strided]) -> list[str]:
        return list(map(self._view, arrays))

    def _value(self, value: object) -> str:
        if type(value) is not Number:
            return self._constant(value)
        if id(value) not in self._numbers:
            raise LeakError
        return self._numbers[id(value)]

    def _step(self, step: Step) -> None:
        on_device = step.kind is StepKind.DEVICE
        given = list(map(self._pointer, step.arrays)) if on_device else self._views(step.arrays)
        self._invoke(step.stripped(), [*given, *map(self._value, step.numbers)])

    def _invoke(self, step: Step | Sequenced, given: Iterable[str]) -> None:
        name = f"step{len(self.steps)}"
        self.steps[name] = step
        self._line(f"{name}({', '.join(given)})")

    def _sequence(self, steps: Sequence[Step], replayer: Replayer) -> None:
        slots: dict[str, int] = {}
        calls = []
        for step in steps:
            pointers = [
                (slots.setdefault(name, len(slots)), offset)
                for name, offset in map(self._address, step.arrays)
            ]
            numbers = [slots.setdefault(self._value(each), len(slots)) for each in step.numbers]
            calls.append(Command(step.run, pointers, numbers))
        self._invoke(Sequenced(replayer(calls), calls, [step.stripped() for step in steps]), slots)

    def _checks(self, steps: Sequence[Step]) -> None:
        """Checks in a row that share a flag share one read of it."""
        flag = steps[0].arrays[0]
        explanations = [self._call(step.run, self._views(step.arrays[1:])) for step in steps]
        with self._block(
            f"if {self._call(is_raised, [self._constant(flag.device), self._pointer(flag)])}"
        ):
            for explanation in explanations:
                self._line(explanation)
            self._line(f"raise {self._call(unexplained)}")

    @contextlib.contextmanager
    def _block(self, header: str) -> Iterator[None]:
        self._line(f"{header}:")
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]

    def _steps(self, steps: Sequence[Step]) -> None:
        for (kind, _), alike in itertools.groupby(steps, lambda step: (step.kind, id(step.device))):
            run = list(alike)
            replayer = run[0].device.replayer() if self._replayed and len(run) > 1 else None
            if kind is StepKind.CHECK:
                self._checks(run)
            elif kind is StepKind.DEVICE and replayer:
                self._sequence(run, replayer)
            else:
                for step in run:
                    self._step(step)
