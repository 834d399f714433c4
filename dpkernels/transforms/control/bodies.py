"""A loop's body or a branch: staged as a graph, and lowered to a block of steps."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

from dpkernels.core.tracer import first_example, innermost
from dpkernels.functions.elementwise.evaluation import COPY, ELEMENTWISE
from dpkernels.functions.elementwise.tasks import Task
from dpkernels.runtime import arrays, writes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array, Shape, c_strides, in_c_order
from dpkernels.runtime.programs.block import Block
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.recording import current_recording, current_stage, perform
from dpkernels.runtime.programs.steps import StepKind
from dpkernels.runtime.programs.virtual import Buffer, Role, Virtual, new_address, refuse_reading
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.foreign import naming_libraries
from dpkernels.transforms.graphs.equations import Graph
from dpkernels.transforms.graphs.staging import Stage
from dpkernels.transforms.jit import pipeline
from dpkernels.transforms.jit.passes.products import with_folded_products
from dpkernels.transforms.jit.schedule import (
    Deferred,
    Nested,
    Schedule,
    fills_buffer,
    targets,
    unlowered,
)
from dpkernels.transforms.jit.tracing import Trace

StepFunction = Callable[[list, list], list]  # from the carry and a slice of each scanned array


def _example(x: Array, scanned: bool) -> Strided:
    """Values for a rehearsal: the array's, or its first slice's. Zeros stand in for none."""
    if not innermost(x).size:
        return arrays.describe(arrays.zeros(x.shape[scanned:], x.dtype, arrays.device_of(x)))
    found = first_example(x)
    shape, strides = found.shape[scanned:], found.strides[scanned:]
    return dataclasses.replace(
        found, shape=shape, strides=strides, contiguous=in_c_order(shape, strides)
    )


def _inputs(carry: Sequence[Array], scanned: Sequence[Array]) -> tuple[Trace, list[Virtual]]:
    """A nested trace. Its carry is in C order, whatever the first value's strides."""
    examples = [_example(x, False) for x in carry] + [_example(x, True) for x in scanned]
    trace, found = Trace(nested=True), []
    for number, example in enumerate(examples):
        array = dataclasses.replace(example, pointer=new_address(), owner=None, writable=True)
        if is_carried := number < len(carry):
            array = dataclasses.replace(array, strides=c_strides(array.shape), contiguous=True)
        found.append(trace.argument(array, (), Role.CARRIED if is_carried else Role.ARGUMENT))
        trace.outside[-1].example = example
    return trace, found


@dataclasses.dataclass
class Body:
    """The graph takes the carry, the slices, and then what the function has closed over."""

    graph: Graph
    captured: list

    def __call__(self, *given: object) -> list:
        return self.graph.replay(*given, *self.captured)


def staged(
    step: StepFunction,
    carry: Sequence[Array] = (),
    scanned: Sequence[Array] = (),
    theirs: object = None,
) -> Body:
    """`theirs` is the user's function, if the step calls one."""
    trace, virtual = _inputs(carry, scanned)
    stage, is_outermost = Stage(trace), theirs is not None and current_recording() is None
    with stage.opened():
        given = [stage.input(each.strided) for each in virtual]
        with (
            trace.running([theirs]) if is_outermost else contextlib.nullcontext(),
            naming_libraries(),
        ):
            results = step(given[: len(carry)], given[len(carry) :])
        return Body(stage.graph(results), stage.sources)


def lifted(values: Sequence) -> list:
    """Inside a step: values from outside, as the graph's own."""
    stage = current_stage()
    assert stage is not None
    return list(map(stage.lifted, values))


class Lowering:
    """A graph's steps for these operands. Its block's slots are the carry, the slices, `made`, and
    then `shared`."""

    def __init__(
        self, function: Callable[..., list], carry: Sequence[Array], scanned: Sequence[Array]
    ) -> None:
        self._trace, given = trace, _ = _inputs(carry, scanned)
        with trace.opened(), writes.followed_by(None):
            results = [trace.own(arrays.describe(each)) for each in function(*given)]
            for array in filter(trace.has_written, trace.described):
                refuse_reading(array)
        self.simple = pipeline.simplified(trace, results, *pipeline.IN_LOOPS * bool(carry))
        self.schedule = self.with_own_results(
            with_folded_products(self.simple), [True] * len(carry)
        )
        self.inputs: list[Buffer] = [each.strided.owner for each in given]
        self.results: list[Buffer] = [each.owner for each in self.schedule.results]
        self.made = [buffer for buffer in self.results if buffer.role is Role.NEW]
        used = dict.fromkeys(array.owner for step in self.schedule.steps for array in step.arrays)
        self.shared: list[Buffer] = [buffer for buffer in used if buffer.role is Role.CAPTURED]

    def allocate(self, shape: Shape, like: Strided) -> Strided:
        return self._trace.allocate(shape, like.dtype, like.device).strided

    def with_own_results(self, schedule: Schedule, may_reuse: Sequence[bool]) -> Schedule:
        """Each result fills a buffer of its own, which only a carry may have been given."""
        steps, results = list(schedule.steps), list(schedule.results)
        taken: set[Buffer] = set()
        for number, array in enumerate(results):
            role = array.owner.role
            is_own = role is Role.NEW or (role is Role.CARRIED and any(may_reuse[number:][:1]))
            if not is_own or array.owner in taken or not fills_buffer(array):
                results[number] = self.allocate(array.shape, array)
                steps.append(Deferred.of(Task(COPY, [array], [results[number]], ELEMENTWISE)))
            taken.add(results[number].owner)
        return Schedule(steps, results, schedule.flags)

    def finished(self) -> tuple[Block, list[Number]]:
        steps = pipeline.lowered(self._trace, self.schedule)
        numbers = list({id(each): each for step in steps for each in step.numbers}.values())
        return Block(steps, [*self.inputs, *self.made, *self.shared], numbers), numbers


def perform_nested(
    name: str,
    device: Device,
    read: Sequence[Array],
    written: Sequence[Array],
    lowerings: Sequence[Lowering],
    finish: Callable[[], tuple[Callable[..., object], Sequence[Number]]],
) -> None:
    """The step takes the arrays that are `written`, those that are `read`, and the shared ones."""
    given, changed = list(map(arrays.describe, (*written, *read))), list(range(len(written)))
    inner = [step for each in lowerings for step in each.schedule.steps]
    for buffer in (buffer for each in lowerings for buffer in each.shared):
        if any(array.owner is buffer for step in inner for array in targets(step)):
            changed.append(len(given))
        given.append(buffer.whole)
    has_effects = any(step.kind in (StepKind.OPAQUE, StepKind.CHECK) for step in inner)
    step = Nested(
        name, device, unlowered, given, changed, relied_on=True,
        kind=StepKind.OPAQUE if has_effects else StepKind.NESTED,
        bodies=lambda: [pipeline.fused(each.schedule) for each in lowerings],
        finish=functools.cache(finish),
    )  # fmt: skip
    perform(step if isinstance(current_recording(), Trace) else step.finished())
