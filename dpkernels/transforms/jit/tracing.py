"""The recording behind `jit`: elementwise work waits to be fused, and any op can take part."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from dpkernels.core.tracer import ForeignTracerError
from dpkernels.functions.elementwise.evaluation import launch_task
from dpkernels.functions.elementwise.tasks import ElementwiseTask, Reducer
from dpkernels.plumbing import trees
from dpkernels.plumbing.trees import substituted
from dpkernels.plumbing.watching.watcher import Watcher
from dpkernels.runtime import arrays, devices, modes
from dpkernels.runtime.geometry import in_c_order
from dpkernels.runtime.programs.numbers import LeakError, Number, example
from dpkernels.runtime.programs.recording import Recording
from dpkernels.runtime.programs.steps import Kind, Step, perform
from dpkernels.runtime.programs.virtual import Virtual, real_view
from dpkernels.transforms.foreign import ForeignWorkError, Sentry
from dpkernels.transforms.jit.graph import Elementwise, targets
from dpkernels.transforms.jit.opaque import OpaqueCall, dense
from dpkernels.transforms.jit.rehearsal import Rehearsal
from dpkernels.transforms.seals import Seals


class Trace(Recording):
    def __init__(self) -> None:
        super().__init__()
        self._rehearsal = Rehearsal()
        self._speculating = False
        self._lowered: list[Step] | None = None
        self._watchers: dict[object, Watcher] = {}  # by the ids of their roots

    def _watcher(self, roots: Sequence[object], kinds: Iterable[type] = ()) -> Watcher:
        if (key := tuple(map(id, roots))) not in self._watchers:
            watcher = self._watchers[key] = Watcher(roots, kinds)
            runs = itertools.count()  # the first follows the trace, and whatever that has changed
            self.guards[lambda: not next(runs) or watcher.unchanged()] = ()
            self.pins_flags |= "flag" in watcher.questions
        return self._watchers[key]

    def watch(self, *roots: object) -> None:
        self._watcher(roots)

    def settle(self) -> None:
        for watcher in self._watchers.values():
            watcher.settle()

    @contextlib.contextmanager
    def running(
        self, roots: Sequence[object], kinds: Iterable[type] = (), is_op: bool = False
    ) -> Iterator[Watcher]:
        """Around the user's code. If that can reach dpnp or CuPy, nothing that they do for it may
        have to be done again."""
        if not (watcher := self._watcher(roots, kinds)).meets_device_library:
            yield watcher
            return
        seals, sentry = Seals(), Sentry(allows_constants=not is_op)
        reached = [each for each in map(arrays.describe, watcher.device_arrays) if each.nbytes]
        before = [] if is_op else list(map(seals.of, reached))
        with sentry.posted():
            yield watcher
        if seals.broken(before):
            raise ForeignWorkError("a foreign kernel's write to an array")
        if any(
            a.overlaps(made) for step in self.steps for a in targets(step) for made in sentry.made
        ):
            raise TypeError(
                "the function writes to an array that dpnp or CuPy made while dk.jit traced it, "
                "and which later calls would not make again; use dk.empty, dk.zeros or dk.copy"
            )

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
                        (step.reducer.launch if step.reducer else launch_task)(step.task)
                    else:
                        lowered.append(step)
        finally:
            self._lowered = None
        return lowered

    def virtual(self, leaf: object) -> Any:
        if type(leaf) is Virtual or not arrays.is_device_array(leaf):
            return leaf
        return Virtual(self.own(arrays.describe(leaf)))

    def include(
        self,
        name: str,
        body: Callable[[list], Any],
        values: list,
        mutated: list,
        prepared: bool,
        theirs: object,
    ) -> Any:
        watched = contextlib.nullcontext() if theirs is None else self.running([theirs], is_op=True)
        if prepared or self._speculating:
            with watched:
                return body(values)
        stand_ins = {id(leaf): self.virtual(leaf) for leaf in trees.leaves(values)}
        values = substituted(values, lambda leaf: stand_ins.get(id(leaf), leaf))
        before, self._speculating = self.saved(), True
        try:
            with watched:
                result = body(list(values))
            real = any(arrays.is_array(x) and type(x) is not Virtual for x in trees.leaves(result))
            if not real:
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
