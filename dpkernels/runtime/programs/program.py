"""A program: recorded steps as one straight Python function, which binds pointers and submits.

For `dk.muladd(a, b, 2.0)` that function is, with shorter names,

    a, b, c = given[0], given[1], given[2]
    scalar = convert(c)
    out = allocate()
    launch(pointer(a), pointer(b), pointer(out), scalar)
    return out
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dpkernels.plumbing import branches, trees
from dpkernels.plumbing.interrupts import uninterrupted
from dpkernels.runtime import modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.programs import arena
from dpkernels.runtime.programs.aliasing import Admission
from dpkernels.runtime.programs.numbers import LeakError
from dpkernels.runtime.programs.recording import Recording
from dpkernels.runtime.programs.steps import Step
from dpkernels.runtime.programs.virtual import Buffer, Role, Virtual, real_view, rebased
from dpkernels.runtime.programs.writer import Code, Writer
from dpkernels.runtime.strided import Strided

STALE = object()  # what a run returns, having done nothing, if the recording does not hold for it


class Program(Code):
    """`run(given)` takes the tuple that the recording's paths lead into."""

    def __init__(self, recording: Recording, result: object, replayed: bool = False) -> None:
        super().__init__(_ProgramWriter(recording, result, replayed))


class Premises(Code):
    """`run(given)` only says whether the recording holds: it returns STALE, or None."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(_ProgramWriter(recording, None, False, steps=()))


class _ProgramWriter(Writer):
    def __init__(
        self,
        recording: Recording,
        result: object,
        replayed: bool,
        steps: Sequence[Step] | None = None,
    ) -> None:
        super().__init__(replayed)
        self._recording, self._result = recording, result
        self._recorded = recording.steps if steps is None else steps
        self.names["STALE"] = STALE
        self._holders: dict[Buffer, tuple[str, int]] = {}  # an array, and a byte offset in it
        self._pointers: dict[str, str] = {}

    def _subscripted(self, path: tuple) -> str:
        text = "given"
        for key in path:
            is_subscript = type(key) is not branches.Accessor
            text = (
                f"{text}[{self._constant(key)}]" if is_subscript else self._call(key.take, [text])
            )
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
        buffer = array.owner
        holder, offset = self._holder(buffer)
        if buffer.role is Role.CAPTURED:
            return "0", array.pointer
        if holder not in self._pointers:
            self._pointers[holder] = self._assigned(self._call(array.device.pointer_of, [holder]))
        return self._pointers[holder], offset + array.pointer - buffer.whole.pointer

    def _array(self, array: Strided, is_whole: Callable[[Buffer], bool]) -> str:
        (holder, start), whole = self._holder(array.owner), array.owner.whole
        if is_whole(array.owner) and array.same_elements(whole):
            return holder
        shape, strides, offset, dtype = rebased(array, whole)
        return self._call(array.device.viewer(shape, strides, start + offset, dtype), [holder])

    def _view(self, array: Strided) -> str:
        return self._array(array, lambda buffer: buffer.role is not Role.NEW)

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

    def _returned(self, tree: object, arrays: dict[int, str]) -> str:
        if type(tree) is Virtual:
            if id(tree) not in arrays:
                arrays[id(tree)] = self._assigned(self._array(tree.strided, lambda buffer: True))
            return arrays[id(tree)]
        if not branches.is_branch(tree):
            return self._value(tree)
        members = "".join(f"{self._returned(each, arrays)}, " for each in branches.members(tree))
        return (
            f"({members})"
            if type(tree) is tuple
            else self._call(branches.builder(tree), [f"[{members}]"])
        )

    def source(self) -> str:
        steps = self._recorded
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
