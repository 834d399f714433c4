"""A block: the steps of a loop's body or of a branch, on memory that is named anew at each run."""

from collections.abc import Sequence

from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs import arena
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.steps import Step, StepKind
from dpkernels.runtime.programs.virtual import Buffer
from dpkernels.runtime.programs.writer import Code, Writer
from dpkernels.runtime.strided import Strided


class Block(Code):
    """`run(holders, pointers, numbers)` has a slot for each of its buffers: an array, and the
    address of the buffer within that. Then come the slots of `scratch()`."""

    def __init__(
        self, steps: Sequence[Step], buffers: Sequence[Buffer], numbers: Sequence[Number]
    ) -> None:
        slots = {buffer: (number, 0) for number, buffer in enumerate(buffers)}
        temporary: dict[int, tuple[Device, set[Buffer]]] = {}
        for array in (array for step in steps for array in step.arrays):
            if array.owner not in slots:
                temporary.setdefault(id(array.device), (array.device, set()))[1].add(array.owner)
        self._arenas = []
        for number, (device, members) in enumerate(temporary.values(), len(buffers)):
            offsets, size = arena.plan(steps, members)
            slots.update({buffer: (number, offset) for buffer, offset in offsets.items()})
            self._arenas.append(device.scratch(size))
        # The host need not wait between such runs, as it calls no library that has work of its own.
        self.only_submits = all(s.kind in (StepKind.DEVICE, StepKind.CHECK) for s in steps)
        super().__init__(_BlockWriter(steps, slots, numbers))

    def scratch(self) -> list[Array]:
        return [allocate() for allocate in self._arenas]


def _viewed(model: Strided, holder: Array, pointer: int) -> Array:
    offset = pointer - model.device.pointer_of(holder)
    return model.device.viewer(model.shape, model.strides, offset, model.dtype)(holder)


class _BlockWriter(Writer):
    def __init__(
        self, steps: Sequence[Step], slots: dict[Buffer, tuple[int, int]], numbers: Sequence[Number]
    ) -> None:
        super().__init__(replayed=True)
        self._recorded, self._slots = steps, slots
        self._numbers = {id(number): f"numbers[{n}]" for n, number in enumerate(numbers)}

    def _address(self, array: Strided) -> tuple[str, int]:
        slot, offset = self._slots[array.owner]
        return f"pointers[{slot}]", offset + array.pointer - array.owner.whole.pointer

    def _view(self, array: Strided) -> str:
        holder = f"holders[{self._slots[array.owner][0]}]"
        return self._call(_viewed, [self._constant(array.on(None)), holder, self._pointer(array)])

    def source(self) -> str:
        self._steps(self._recorded)
        self._line("pass")
        return "\n".join(["def run(holders, pointers, numbers):", *self._lines])
