"""A program: recorded steps as one straight Python function, which binds pointers and submits.

For `dk.muladd(a, b, 2.0)` that function is, with shorter names,

    a, b, c = given[0], given[1], given[2]
    scalar = convert(c)
    out = allocate()
    launch(pointer(a), pointer(b), pointer(out), scalar)
    return out
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from dpkernels.errors import KernelUnavailableError
from dpkernels.plumbing import trees
from dpkernels.plumbing.interrupts import uninterrupted
from dpkernels.runtime import modes
from dpkernels.runtime.backend import Call, Device, Replayer, play
from dpkernels.runtime.geometry import Strided
from dpkernels.runtime.programs import arena
from dpkernels.runtime.programs.aliasing import Admission
from dpkernels.runtime.programs.numbers import LeakError, Number
from dpkernels.runtime.programs.recording import Recording
from dpkernels.runtime.programs.steps import Kind, Step, is_raised, unexplained
from dpkernels.runtime.programs.virtual import Buffer, Role, Virtual, real_view, rebased

STALE = object()  # what a run returns, having done nothing, if the recording does not hold for it


@functools.lru_cache(maxsize=512)
def _compiled(source: str) -> CodeType:
    return compile(source, "<program>", "exec")


class Sequenced(NamedTuple):
    """Steps that the device takes as one. A profile has them one by one."""

    run: Callable[..., object]
    calls: Sequence[Call]
    steps: Sequence[Step]

    def runner(self) -> Callable[..., None]:
        timed = [call._replace(run=step.runner()) for call, step in zip(self.calls, self.steps)]
        return lambda *values: play(timed, values)


class Program:
    """`run(given)` takes the tuple that the recording's paths lead into."""

    def __init__(self, recording: Recording, result: object, replayed: bool = False) -> None:
        """`replayed` hands runs of steps to the device as a whole, where it can take them so."""
        if modes.current().missing:
            raise KernelUnavailableError("the recording has kernels that are yet to be compiled")
        writer = _Writer(recording, result, replayed)
        self._code, self._names = _compiled(writer.source()), writer.names
        self._steps = writer.steps
        self.run = self._bound({name: step.run for name, step in self._steps.items()})

    def _bound(self, runs: dict[str, Callable[..., object]]) -> Callable[[tuple], Any]:
        names: dict[str, Any] = {**self._names, **runs}
        exec(self._code, names)
        return names.pop("run")

    def run_timed(self, given: tuple) -> Any:
        return self._bound({name: step.runner() for name, step in self._steps.items()})(given)


class _Writer:
    def __init__(self, recording: Recording, result: object, replayed: bool) -> None:
        self._recording, self._result, self._replayed = recording, result, replayed
        self.names: dict[str, object] = {"STALE": STALE}
        self.steps: dict[str, Step | Sequenced] = {}
        self._lines: list[str] = []
        self._indent = "    "
        self._count = itertools.count()
        self._numbers: dict[int, str] = {}
        self._holders: dict[Buffer, tuple[str, int]] = {}  # an array, and a byte offset in it
        self._pointers: dict[str, str] = {}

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

    def _subscripted(self, path: tuple) -> str:
        text = "given"
        for key in path:
            attribute = type(key) is operator.attrgetter
            text = self._call(key, [text]) if attribute else f"{text}[{self._constant(key)}]"
        return self._assigned(text)

    def _holder(self, buffer: Buffer) -> tuple[str, int]:
        if buffer not in self._holders:
            whole = buffer.whole
            if buffer.role is Role.ARGUMENT:
                name = self._subscripted(buffer.path)
            elif buffer.role is Role.CAPTURED:
                name = self._constant(real_view(whole))
            else:
                name = self._assigned(self._call(whole.device.allocator(whole.shape, whole.dtype)))
            self._holders[buffer] = name, 0
        return self._holders[buffer]

    def _address(self, array: Strided) -> tuple[str, int]:
        """A pointer's name, and an offset from it."""
        buffer = array.owner
        holder, offset = self._holder(buffer)
        if buffer.role is Role.CAPTURED:
            return "0", array.pointer
        if holder not in self._pointers:
            self._pointers[holder] = self._assigned(self._call(array.device.pointer_of, [holder]))
        return self._pointers[holder], offset + array.pointer - buffer.whole.pointer

    def _pointer(self, array: Strided) -> str:
        name, offset = self._address(array)
        return f"{name} + {self._constant(offset)}" if offset else name

    def _array(self, array: Strided, is_whole: Callable[[Buffer], bool]) -> str:
        (holder, start), whole = self._holder(array.owner), array.owner.whole
        if is_whole(array.owner) and array.same_elements(whole):
            return holder
        shape, strides, offset, dtype = rebased(array, whole)
        return self._call(array.device.viewer(shape, strides, start + offset, dtype), [holder])

    def _views(self, arrays: Iterable[Strided]) -> list[str]:
        return [self._array(each, lambda buffer: buffer.role is not Role.NEW) for each in arrays]

    def _value(self, value: object) -> str:
        if type(value) is not Number:
            return self._constant(value)
        if id(value) not in self._numbers:
            raise LeakError
        return self._numbers[id(value)]

    def _check_premises(self, written: Sequence[Strided]) -> None:
        for holds, arrays in self._recording.guards.items():
            self._line(f"if not {self._call(holds, self._views(arrays))}: return STALE")
        for number in self._recording.numbers:
            if number.function is None:
                name = self._subscripted(number.path)
            else:
                name = self._assigned(
                    self._call(number.function, map(self._value, number.operands))
                )
                self._line(
                    f"if type({name}) is not {self._constant(type(number.example))}: return STALE"
                )
            self._numbers[id(number)] = name
        if written:
            admission = Admission(self._recording.outside, written)
            given = [self._holder(each)[0] for each in admission.arguments]
            self._line(f"if not {self._call(admission, given)}: return STALE")

    def _allocate(self, steps: Sequence[Step], returned: Sequence[Strided]) -> None:
        """Results get memory of their own. All is taken before the first step."""
        results = dict.fromkeys(array.owner for array in returned)
        temporary: dict[int, tuple[Device, set[Buffer]]] = {}
        for array in (array for step in steps for array in step.arrays):
            if array.owner.role is Role.NEW and array.owner not in results:
                temporary.setdefault(id(array.device), (array.device, set()))[1].add(array.owner)
        for device, buffers in temporary.values():
            offsets, size = arena.plan(steps, buffers)
            name = self._assigned(self._call(device.scratch(size)))
            self._holders.update({buffer: (name, offset) for buffer, offset in offsets.items()})
        for buffer in results:
            self._holder(buffer)

    def _step(self, step: Step) -> None:
        on_device = step.kind is Kind.DEVICE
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
            calls.append(Call(step.run, pointers, numbers))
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
            if kind is Kind.CHECK:
                self._checks(run)
            elif kind is Kind.DEVICE and replayer:
                self._sequence(run, replayer)
            else:
                for step in run:
                    self._step(step)

    def _returned(self, tree: Any, arrays: dict[int, str]) -> str:
        if type(tree) is Virtual:
            if id(tree) not in arrays:
                arrays[id(tree)] = self._assigned(self._array(tree.strided, lambda buffer: True))
            return arrays[id(tree)]
        if not trees.is_branch(tree):
            return self._value(tree)
        members = "".join(f"{self._returned(each, arrays)}, " for each in trees.members(tree))
        return (
            f"({members})"
            if type(tree) is tuple
            else self._call(trees.builder(tree), [f"[{members}]"])
        )

    def source(self) -> str:
        steps = self._recording.steps
        returned = [each.strided for each in trees.leaves(self._result) if type(each) is Virtual]
        if any(array.owner.recording is not self._recording for array in returned):
            raise LeakError
        changes = [
            (number, step.arrays[n])
            for number, step in enumerate(steps)
            for n in step.written
            if step.arrays[n].owner.role is not Role.NEW
        ]
        with modes.changed(recording=None):
            self._check_premises([array for _, array in changes])
            self._allocate(steps, returned)
            first, last = (changes[0][0], changes[-1][0]) if changes else (0, 0)
            if first < last:  # Ctrl-C must not leave the caller's arrays half updated
                self._steps(steps[:first])
                with self._block(f"with {self._call(uninterrupted)}"):
                    self._steps(steps[first : last + 1])
                steps = steps[last + 1 :]
            self._steps(steps)
            self._line(f"return {self._returned(self._result, {})}")
        return "\n".join(["def run(given):", *self._lines])
