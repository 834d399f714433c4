"""Staging: the level beneath all others, which notes each call that reaches it as an equation.

It learns the results' shapes by recording the op's steps on virtual arrays. Those steps are the
graph's plain lowering, so a function that is only compiled is traced once.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar, cast

from dpkernels.core.definition import Definition
from dpkernels.core.tracer import Tracer, first_example, innermost, tick
from dpkernels.errors import UntraceableError
from dpkernels.kernels.submission import announce
from dpkernels.plumbing.trees import leaves, substituted
from dpkernels.runtime import arrays, writes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import LeakError, Number, expect_live, fresh
from dpkernels.runtime.programs.recording import current_stage, perform
from dpkernels.runtime.programs.steps import Step, StepKind
from dpkernels.runtime.programs.virtual import Buffer, Role, Virtual, real_view
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.graphs.affine import Affine
from dpkernels.transforms.graphs.equations import Builder, Equation, Graph, Variable
from dpkernels.transforms.jit.tracing import Trace
from dpkernels.transforms.overlays import lies_within, viewed

T = TypeVar("T")


class Path(NamedTuple):
    """Where an input lies among the arguments of a compiled function."""

    keys: tuple


class _View:
    """A view that was made without an op, from the geometry alone."""

    __name__ = "view"

    def __init__(self, part: Strided, whole: Strided) -> None:
        self._part, self._whole = part.on(None), whole.on(None)

    def __call__(self, whole: Array) -> Array:
        part, origin = self._part, self._whole.pointer
        if lies_within(part, self._whole):
            return viewed(whole, part, origin)
        found = _plain("a view of another type", whole, self._whole)
        start = dataclasses.replace(found, pointer=found.pointer + part.pointer - origin)
        return arrays.view(start, part.shape, part.strides, 0, part.dtype)


def _plain(name: str, value: Array, model: Strided) -> Strided:
    """For work that was prepared for one geometry, and that no transformation can follow."""
    if isinstance(value := writes.current(value), Tracer):
        raise UntraceableError(
            f"{name} cannot take a traced array; under grad, jvp or vmap, launch a kernel from a "
            "dk.custom_op"
        )
    found = arrays.describe(value)
    if found.strides != model.strides and not (found.contiguous and model.contiguous):
        raise UntraceableError(f"{name} is given an array with other strides than it was traced on")
    return found


class _Work:
    """A step that was taken outside any op. It takes the step's arrays, and then its numbers."""

    has_effects = True

    def __init__(self, step: Step) -> None:
        self.__name__ = step.name
        self._step = dataclasses.replace(step, arrays=[x.on(None) for x in step.arrays], numbers=())

    def __call__(self, *given: object) -> None:
        step, count = self._step, len(self._step.arrays)
        found = [_plain(step.name, cast(Array, x), y) for x, y in zip(given, step.arrays)]
        announce(step.name, found, step.written)
        perform(dataclasses.replace(step, arrays=found, numbers=cast(tuple, given[count:])))


def _hidden() -> None:
    raise LeakError


class Stage(Builder):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace, self.depth = trace, tick()
        self.inputs: list[Variable] = []
        self.sources: list[object] = []  # of the inputs that it found: a `Path`, or the value
        self._outer = current_stage() if trace.parent else None
        self._memories: dict[Buffer, tuple[Strided, Variable]] = {}  # and the first variable on it
        self._unnamed: dict[tuple, Virtual] = {}  # arrays that no equation made, by geometry
        self._lifted: dict[int, tuple[object, Virtual | Variable]] = {}
        self._origins: dict[Variable, Equation | Variable] = {}
        self._numbers: dict[Variable, Callable[[], object]] = {}
        self._written: set[object] = set()
        self._assigned: set[object] = set()
        self._excerpts: dict[Buffer, bool] = {}  # and whether it has been written
        self._calls_users_ops = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        self.trace.stage = self
        try:
            with self.trace.opened(), writes.followed_by(None):
                yield
        finally:
            self.trace.stage = None

    def _named(self, array: Strided) -> Virtual:
        variable, made = Variable(array.shape, array.dtype), Virtual(array)
        first = self._memories.setdefault(array.owner, (array, variable))[1]
        made.variable, variable.memory = variable, first.memory or object()
        return made

    def input(self, array: Strided) -> Virtual:
        made = self._named(array)
        self.inputs.append(cast(Variable, made.variable))
        return made

    def _found(self, array: Strided, source: object) -> Virtual:
        self.sources.append(source)
        return self.input(array)

    def _by_geometry(self, array: Strided) -> Virtual:
        buffer, whole = array.owner, array.owner.whole
        if (found := self._unnamed.get(key := (buffer, *array.elements))) is not None:
            return found
        if buffer not in self._memories and buffer.role is Role.NEW:
            found = self._named(array)
            self.add(Equation.of(_hidden, (), [cast(Variable, found.variable)]))
        elif buffer not in self._memories and array.same_elements(whole):
            outer = Virtual(whole) if type(whole.owner) is Buffer else None
            is_argument = buffer.role is Role.ARGUMENT
            found = self._found(
                array,
                Path(buffer.path) if is_argument else real_view(whole) if outer is None else outer,
            )
        else:
            if buffer not in self._memories:
                self._by_geometry(whole.on(buffer))
            (base, variable), found = self._memories[buffer], self._named(array)
            if array.same_elements(base):
                found.variable = variable
            else:
                self.add(
                    Equation.of(_View(array, base), [variable], [cast(Variable, found.variable)])
                )
        self._unnamed[key] = found
        return found

    def lifted(self, value: T) -> T:
        is_named = type(value) is Virtual and cast(Virtual, value).variable is not None
        if not is_named and not isinstance(value, Tracer):
            if not arrays.is_device_array(value):
                return value
            return cast(T, self._by_geometry(self.trace.own(arrays.describe(value))))
        if is_named and cast(Virtual, value).strided.owner.recording is self.trace:
            return value
        identity = cast(Virtual, value).variable if is_named else value
        if id(identity) not in self._lifted:
            made = self._found(self.trace.own(first_example(value)), value)
            self._lifted[id(identity)] = identity, made
            if is_named:
                made.is_weak = cast(Virtual, value).is_weak
                self._origins[cast(Variable, made.variable)] = cast(Variable, identity)
        return cast(T, self._lifted[id(identity)][1])

    def _number(self, number: Number) -> Variable:
        if id(number) not in self._lifted:
            expect_live([number])
            variable = Variable(None, type(number.example))
            if number.function is not None and number.recording is self.trace:
                given = [number.function, *map(self.variable, number.operands)]
                self.add(Equation.of(fresh, given, [variable]))
            else:
                self.inputs.append(variable)
                self.sources.append(Path(number.path) if number.recording is self.trace else number)
            self._lifted[id(number)], self._numbers[variable] = (number, variable), number.pinned
        return cast(Variable, self._lifted[id(number)][1])

    def variable(self, leaf: object) -> object:
        """What stands for a value in the equations: a variable, or if it is static, itself."""
        if type(leaf) is Number:
            return self._number(leaf)
        return leaf.variable if type(leaf := self.lifted(leaf)) is Virtual else leaf

    def _note_writes(self, function: object, steps: Sequence[Step], given: Sequence) -> None:
        changed = {step.arrays[n].owner for step in steps for n in step.written}
        assigns = isinstance(function, Definition) and function.rules.pure is not None
        nested = [given[n].strided.owner for n in getattr(function, "assigned", ())]
        for each in (leaf for leaf in leaves(given) if type(leaf) is Virtual):
            if (buffer := each.strided.owner) in changed:
                self._written.add(memory := cast(Variable, each.variable).memory)
                self._assigned.update([memory] if assigns or buffer in nested else [])
                self._excerpts.update({buffer: True} if buffer in self._excerpts else {})

    def equation(self, function: Callable[..., T], arguments: tuple) -> T:
        trace, start = self.trace, len(self.trace.steps)
        given = substituted(arguments, self.lifted)
        template = substituted(given, self.variable)
        trace.stage = None
        try:
            if isinstance(function, Definition):
                self._calls_users_ops |= not function.built_in
                body = functools.partial(function.schema.invoke, function.body)
                result = trace.include(function, list(given), body)
            else:
                result = function(*given)
        finally:
            trace.stage = self
        self._note_writes(function, trace.steps[start:], given)
        mutated = function.schema.mutated if isinstance(function, Definition) else ()
        targets = {
            id(new): old
            for n in mutated
            for new, old in zip(leaves(given[n]), leaves(arguments[n]))
        }
        results: list[Variable | None] = []

        def named(leaf: object) -> object:
            if id(leaf) in targets or not arrays.is_device_array(leaf):
                results.extend([None] * (leaf is not None))
                return targets.get(id(leaf), leaf)
            made = self._named(trace.own(arrays.describe(leaf)))
            results.append(cast(Variable, made.variable))
            return made

        result = substituted(result, named)
        self.add(equation := Equation.of(function, template, results))
        self._origins.update({each: equation for each in results if each})
        return cast(T, result)

    def step(self, step: Step) -> None:
        given = [self._by_geometry(self.trace.own(array)) for array in step.arrays]
        self.add(Equation.of(_Work(step), map(self.variable, (*given, *step.numbers)), []))
        self._calls_users_ops = True
        self.trace.add(step)
        self._note_writes(None, [step], given)

    def note_excerpt(self, array: Array, is_pending: bool) -> None:
        buffer = arrays.describe(innermost(array)).owner
        if is_pending or (type(buffer) is Buffer and buffer in self._excerpts):
            self._excerpts[buffer] = False

    def _origin(self, variable: Variable) -> Equation | Variable | None:
        origin = self._origins.get(variable)
        reads = origin.reads if isinstance(origin, Equation) else ()
        if any(each.memory in self._written for each in (variable, *reads)):
            return None
        return origin or (self._outer._origin(variable) if isinstance(self._outer, Stage) else None)

    def difference(self, first: object, second: object) -> int | None:
        ends, numbers, stage = (self.variable(first), self.variable(second)), {}, cast(object, self)
        while isinstance(stage, Stage):
            numbers.update(stage._numbers)
            stage = stage._outer
        return Affine(self._origin, numbers).difference(*ends)

    def graph(self, outputs: Sequence[object]) -> Graph:
        """While it is open. The outputs are arrays, and numbers that are traced."""
        if any(self._excerpts.values()):
            raise TypeError(
                "the function writes to what a traced integer selected, which is a copy, so the "
                "array would not change; assign in one step, as in x[i, j] = y, or use x[i].copy()"
            )
        found = [cast(Variable, self.variable(each)) for each in outputs]
        plain = all(step.kind in (StepKind.DEVICE, StepKind.LIBRARY) for step in self.trace.steps)
        changes = frozenset(self._written), frozenset(self._assigned)
        return Graph(self.inputs, self.nodes, found, *changes, self._calls_users_ops or not plain)
