"""The recording behind `jit`: elementwise work waits to be fused, and any op can take part."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from dpkernels.core import hooks
from dpkernels.core.tasks import ElementwiseTask, Reducer
from dpkernels.core.tracer import ForeignTracerError
from dpkernels.plumbing import trees
from dpkernels.plumbing.trees import substituted
from dpkernels.runtime import arrays, devices, modes
from dpkernels.runtime.geometry import in_c_order
from dpkernels.runtime.programs.numbers import LeakError, Number, example
from dpkernels.runtime.programs.recording import Recording
from dpkernels.runtime.programs.steps import Kind, Step, perform
from dpkernels.runtime.programs.virtual import Buffer, Role, Virtual, real_view
from dpkernels.transforms.jit.graph import Elementwise
from dpkernels.transforms.jit.opaque import OpaqueCall, dense
from dpkernels.transforms.jit.rehearsal import Rehearsal


class Trace(Recording):
    def __init__(self) -> None:
        super().__init__()
        self._rehearsal = Rehearsal()
        self._speculating = False
        self._lowered: list[Step] | None = None

    def add(self, step: Step) -> None:
        if self._lowered is None:
            super().add(step)
        else:
            step.arrays = [self.own(array) for array in step.arrays]
            self._lowered.append(step)

    def defer(self, task: ElementwiseTask, reducer: Reducer | None = None) -> bool:
        if any(type(each) is Number and each.recording is not self for each in task.operands):
            raise LeakError
        self.add(Elementwise.of(task, reducer))
        return True

    def lowered(self, steps: Sequence[Step]) -> list[Step]:
        """With a kernel for each elementwise step."""
        lowered = self._lowered = []
        try:
            with self.opened():
                for step in steps:
                    if type(step) is Elementwise:
                        (step.reducer.launch if step.reducer else hooks.launch_elementwise)(
                            step.task
                        )
                    else:
                        lowered.append(step)
        finally:
            self._lowered = None
        return lowered

    def virtual(self, leaf: object) -> Any:
        if type(leaf) is Virtual or not arrays.is_device_array(leaf):
            return leaf
        return Virtual(self.own(arrays.describe(leaf)))

    def orphans(self, since: int = 0) -> list[Buffer]:
        """The captured arrays whose memory nothing else holds: dpnp or CuPy made them meanwhile."""
        captured = [
            each for each in self.outside if each.role is Role.CAPTURED and each.whole.nbytes
        ]
        asked = set(self.outside[since:])
        if asked.isdisjoint(captured):
            return []
        users = [each.whole.device.users_of(each.whole.owner) for each in captured]
        ours = collections.Counter(memory for memory, _ in users)
        return [
            b for b, (memory, count) in zip(captured, users) if b in asked and count == ours[memory]
        ]

    def include(
        self, name: str, body: Callable[[list], Any], values: list, mutated: list, prepared: bool
    ) -> Any:
        if prepared or self._speculating:
            return body(values)
        stand_ins = {id(leaf): self.virtual(leaf) for leaf in trees.leaves(values)}
        values = substituted(values, lambda leaf: stand_ins.get(id(leaf), leaf))
        before, self._speculating = self.saved(), True
        try:
            result = body(list(values))
            real = any(arrays.is_array(x) and type(x) is not Virtual for x in trees.leaves(result))
            if not real and not self.orphans(before["outside"]):
                return result
        except (LeakError, ForeignTracerError):
            raise
        except Exception:  # on real arrays it either works, or fails as it would outside
            pass
        finally:
            self._speculating = False
        self.restore(before)
        return self._opaque(
            OpaqueCall(name, body, values), name, [stand_ins[id(x)] for x in mutated]
        )

    def _opaque(self, call: OpaqueCall, name: str, mutated: list[Virtual]) -> Any:
        inputs, call.inputs = call.inputs, []
        numbers, call.numbers = call.numbers, []
        device = inputs[0].home if inputs else devices.default_device()
        written = [n for n, each in enumerate(inputs) if any(each is other for other in mutated)]
        step = Step(
            name, device, call.run, [x.strided for x in inputs], written, numbers, Kind.OPAQUE
        )
        pending, rehearsal = self.lowered(self.steps[self._rehearsal.done :]), self._rehearsal
        with modes.changed(recording=None, profiles=()):
            rehearsal.run(pending)
            real = [real_view(array) for array in rehearsal.arrays_of(step)]
            result = call.results(real, [example(number) for number in numbers])

        def traced(leaf: Any) -> Any:
            kind, *details = call.placed(leaf, real)
            if kind == "value":
                return leaf
            if kind == "view":
                shape, dtype, strides, number, offset = details
                if leaf is real[number]:
                    return inputs[number]
                base, ordered = inputs[number].strided, in_c_order(shape, strides)
                geometry = {
                    "shape": shape,
                    "strides": strides,
                    "dtype": dtype,
                    "contiguous": ordered,
                }
                return Virtual(dataclasses.replace(base, pointer=base.pointer + offset, **geometry))
            made = self.allocate(leaf.shape, leaf.dtype, device)
            with modes.changed(recording=None, profiles=()):
                arrays.copy_bytes(rehearsal.real(made.strided, True), dense(leaf, made))
            written.append(len(step.arrays))
            step.arrays = [*step.arrays, made.strided]
            return made

        result = trees.tree_map(traced, result)
        perform(step)
        rehearsal.done = len(self.steps)
        return result
