"""Running the steps traced so far, to learn the shapes of an opaque op's results.

Outside memory is copied before it is written, so that the caller sees nothing of it.
"""

import dataclasses
from collections.abc import Callable, Sequence

from dpkernels.functions.elementwise.evaluation import copied
from dpkernels.runtime import arrays
from dpkernels.runtime.programs.steps import Step, execute
from dpkernels.runtime.programs.virtual import Buffer, Role, real_view
from dpkernels.runtime.shadows import Shadows
from dpkernels.runtime.strided import Strided


class Rehearsal:
    """For use outside any recording. `outer` gives real memory for an outer recording's array."""

    def __init__(self, outer: Callable[[Strided], Strided]) -> None:
        self.done, self._outer = 0, outer
        self._memory: dict[Buffer, Strided] = {}
        self._shadows = Shadows()

    def _whole(self, buffer: Buffer) -> Strided:
        whole = buffer.whole
        if buffer.role is Role.NEW:
            return arrays.describe(arrays.allocate(whole.shape, whole.dtype, whole.device))
        source = buffer.example or whole
        real = self._outer(source) if type(source.owner) is Buffer else source
        return arrays.describe(copied(real_view(real))) if buffer.role is Role.CARRIED else real

    def real(self, array: Strided, written: bool) -> Strided:
        if (buffer := array.owner) not in self._memory:
            self._memory[buffer] = self._whole(buffer)
        memory = self._memory[buffer]
        pointer = memory.pointer + array.pointer - buffer.whole.pointer
        real = dataclasses.replace(array, pointer=pointer, owner=memory.owner)
        if not buffer.role.is_outside:
            return real
        self._shadows.cover(real, written)
        return self._shadows.of(real)

    def arrays_of(self, step: Step) -> list[Strided]:
        for n, array in enumerate(step.arrays):  # one array's copy may take in another's
            self.real(array, n in step.written)
        return [self.real(array, False) for array in step.arrays]

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            execute(dataclasses.replace(step, arrays=self.arrays_of(step)))
