"""The recording behind `jit`: tasks wait to be fused, and any op can take part."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from dpkernels.core.definition import Definition
from dpkernels.errors import UntraceableError
from dpkernels.functions.elementwise.tasks import Task
from dpkernels.plumbing import trees
from dpkernels.plumbing.trees import Tree, substituted
from dpkernels.plumbing.watching.watcher import Watcher
from dpkernels.runtime import arrays, devices, modes, writes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import example, expect_live
from dpkernels.runtime.programs.recording import Recording, perform
from dpkernels.runtime.programs.steps import Step, StepKind
from dpkernels.runtime.programs.virtual import Virtual, real_view
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.foreign import ForeignWorkError, Sentry, naming_libraries
from dpkernels.transforms.jit.opaque import OpaqueCall, dense
from dpkernels.transforms.jit.rehearsal import Rehearsal
from dpkernels.transforms.jit.schedule import Deferred, Nested, Pending, targets
from dpkernels.transforms.seals import Seals

T = TypeVar("T")


class _Mark(NamedTuple):
    """How far a trace had come before an op was tried."""

    lists: list[tuple[list, int]]
    tables: list[tuple[dict, int]]

    def roll_back(self) -> None:
        for members, length in self.lists:
            del members[length:]
        for table, length in self.tables:
            while len(table) > length:
                table.popitem()


@contextlib.contextmanager
def _for_real() -> Iterator[None]:
    with modes.changed(recording=None, profiles=(), rehearses=True), writes.followed_by(None):
        yield


def _rehearsed(array: Strided) -> Strided:
    """The values that an outer recording's array has by now."""
    outer = array.owner.recording
    if not isinstance(outer, Trace) or outer.speculates:
        raise UntraceableError(
            "an op in a loop needs the values of its arrays, which are not known while dk.jit "
            "traces the op that holds the loop"
        )
    return outer.rehearsal().real(array, False)


class Trace(Recording):
    def __init__(self, nested: bool = False) -> None:
        super().__init__(nested)
        self._rehearsal = Rehearsal(_rehearsed)
        self._lowered: list[Step] | None = None
        # By the ids of their roots.
        self._watchers: dict[object, Watcher] = getattr(self.root, "_watchers", {})

    def _mark(self) -> _Mark:
        numbers = self.root.numbers if self.root else []
        lists: list[list] = [self.steps, self.outside, self.described, numbers]
        tables: list[dict] = [self.guards, self.flags, self.uploads, self.captured, self._watchers]
        return _Mark([(each, len(each)) for each in lists], [(each, len(each)) for each in tables])

    def _watcher(self, roots: Sequence[object], kinds: Iterable[type] = ()) -> Watcher:
        if (key := tuple(map(id, roots))) not in self._watchers:
            watcher = self._watchers[key] = Watcher(roots, kinds)
            runs = itertools.count()  # the first follows the trace, and whatever that has changed
            self.guards[lambda: not next(runs) or watcher.unchanged()] = ()
            (self.root or self).pins_flags |= "flag" in watcher.questions
        return self._watchers[key]

    def watch(self, *roots: object) -> None:
        self._watcher(roots)

    def settle(self) -> None:
        for watcher in self._watchers.values():
            watcher.settle()
        self._rehearsal = Rehearsal(_rehearsed)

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

    def defer(self, task: Task) -> bool:  # type: ignore[override]
        if self._lowered is None:
            expect_live(task.operands)
            self.add(Deferred.of(task))
        return self._lowered is None

    def lowered(self, steps: Sequence[Step]) -> list[Step]:
        """With a kernel for each step."""
        lowered = self._lowered = []
        stage, self.stage = self.stage, None
        try:
            with self.opened(), writes.followed_by(None):
                for step in steps:
                    if isinstance(step, Pending):
                        step.launch()
                    else:
                        lowered.append(step.finished() if type(step) is Nested else step)
        finally:
            self._lowered, self.stage = None, stage
        return lowered

    def rehearsal(self) -> Rehearsal:
        """Once it has run all the steps so far."""
        pending = self.lowered(self.steps[self._rehearsal.done :])
        with _for_real():
            self._rehearsal.run(pending)
        self._rehearsal.done = len(self.steps)
        return self._rehearsal

    def _virtual(self, leaf: object) -> object:
        is_own = type(leaf) is Virtual and leaf.strided.owner.recording is self
        if is_own or not arrays.is_device_array(leaf):
            return leaf
        return Virtual(self.own(arrays.describe(leaf)))

    def include(self, op: Definition, values: list, body: Callable[[list], T]) -> T:  # type: ignore[override]
        """An op that is not prepared is tried on virtual arrays. If it needs real ones, it becomes
        one opaque step."""
        watched = contextlib.nullcontext() if op.built_in else self.running([op.body], is_op=True)
        if op.is_prepared or self.speculates:
            with watched:
                return body(values)
        stand_ins = {id(leaf): self._virtual(leaf) for leaf in trees.leaves(values)}
        values = substituted(values, lambda leaf: stand_ins.get(id(leaf), leaf))
        mark, self.speculates = self._mark(), True
        try:
            with naming_libraries(), watched:
                result = body(list(values))
            if not any(arrays.is_array(x) and type(x) is not Virtual for x in trees.leaves(result)):
                return result
        except UntraceableError:
            pass
        finally:
            self.speculates = False
        mark.roll_back()
        return self._opaque(op, values, OpaqueCall(op.name, body, values))

    def _opaque(self, op: Definition, values: list, call: OpaqueCall) -> Tree:
        inputs, call.inputs = call.inputs, []
        numbers, call.numbers = call.numbers, []
        device = inputs[0].home if inputs else devices.default_device()
        mutated = set(map(id, trees.leaves([values[position] for position in op.schema.mutated])))
        written = [n for n, each in enumerate(inputs) if id(each) in mutated]
        given = [each.strided for each in inputs]
        step = Step(op.name, device, call.run, given, written, numbers, StepKind.OPAQUE)

        def with_target(made: Virtual) -> Virtual:
            written.append(len(given))
            given.append(made.strided)
            return made

        if op.rules.blank is not None:
            result = call.expecting(op.schema.invoke(op.rules.blank, values), inputs)
            result = trees.tree_map(with_target, result)
            perform(step)
            return result
        rehearsal = self.rehearsal()
        with _for_real():
            real = [real_view(array) for array in rehearsal.arrays_of(step)]
            result = call.results(real, [example(number) for number in numbers])

        def traced(leaf: Array) -> object:
            kind, *details = call.placed(leaf, real)
            if kind == "value":
                return leaf
            if kind == "view":
                shape, dtype, strides, number, offset = details
                if leaf is real[number]:
                    return inputs[number]
                start = inputs[number].strided
                start = dataclasses.replace(start, pointer=start.pointer + offset)
                return arrays.view(start, shape, strides, 0, dtype)
            made = self.allocate(leaf.shape, leaf.dtype, device)
            with _for_real():
                arrays.copy_bytes(rehearsal.real(made.strided, True), dense(leaf, made))
            return with_target(made)

        result = trees.tree_map(traced, result)
        perform(step)
        rehearsal.done = len(self.steps)
        return result
