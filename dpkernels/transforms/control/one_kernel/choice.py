"""Whether a loop's body allows one kernel, and of which kind."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dpkernels.functions.elementwise.evaluation import COPY, ELEMENTWISE
from dpkernels.functions.elementwise.tasks import Multiplication, Task
from dpkernels.functions.products.vendor import as_sums, lies_by_columns
from dpkernels.runtime.backend import Run
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.steps import Step
from dpkernels.runtime.programs.virtual import Buffer, Role
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.control.bodies import Lowering
from dpkernels.transforms.control.one_kernel.running import Course, Layout, prepared
from dpkernels.transforms.fusion.instances import Instance
from dpkernels.transforms.fusion.launching import Fused
from dpkernels.transforms.fusion.planning import with_fused_steps
from dpkernels.transforms.fusion.tiling import Tiling
from dpkernels.transforms.jit.schedule import Deferred, Schedule, has_effects

FEWEST_STEPS = 32  # a shorter loop does not repay compiling
_MOST_PARTS, _MOST_PRODUCT = 10, 1 << 17
_SMALL_BODY = 700_000  # accesses and operations
# The elements that a GPU's work-group may store for each launch, and each read, that it saves. They
# leave room for heavy bodies: on an H200, a three-point stencil breaks even near 32,768 a launch.
_PER_LAUNCH, _PER_READ = 4096, 32768


def _with_products_inside(lowering: Lowering) -> tuple[Schedule, Schedule]:
    """The steps before the loop, which make a constant right factor lie by rows; and its body."""
    before: list[Step] = []
    steps = list(lowering.simple.steps)
    for position, step in enumerate(steps):
        if type(step) is Deferred and isinstance(step.form, Multiplication):
            a, b, out = step.arrays
            if out.dtype.char in "fd" and math.prod(out.shape) * a.shape[-1] <= _MOST_PRODUCT:
                if lies_by_columns(b) and b.owner.role is Role.CAPTURED:
                    given, b = b, lowering.allocate(b.shape, b)
                    before.append(Deferred.of(Task(COPY, [given], [b], ELEMENTWISE)))
                steps[position] = Deferred.of(as_sums(a, b, out))
    return Schedule(before, [step.arrays[1] for step in before]), lowering.simple.with_steps(steps)


def _keeps_to_itself(step: Fused, carries: dict[Buffer, Buffer]) -> bool:
    """Whether each element of a carry is read only where its next value is computed."""
    nest = step.body.nest
    written = {store.view.owner: store.address for store in nest.stores}
    return (
        not nest.shared
        and all(store.axes == nest.stores[0].axes for store in nest.stores)
        and all(
            (new := carries.get(load.views[0].owner)) not in written
            or (written[new] == load.address and not load.context.is_reduced)  # type: ignore[index]
            for load in nest.loads
        )
    )


def _is_small(steps: Sequence[Fused], tilings: Sequence[Tiling], course: Course) -> bool:
    """Whether one core or work-group is done with a step sooner than its launches would be."""
    room = _PER_LAUNCH * len(steps) + _PER_READ * course.is_conditional
    stored = sum(max(math.prod(store.view.shape) for store in step.stores) for step in steps)
    return (
        sum(each.effort for each in tilings) <= _SMALL_BODY
        and all(each.is_accurate for each in tilings)
        and (steps[0].device.tuning == "cpu" or stored <= room)
    )


def as_one_kernel(
    name: str, lowering: Lowering, scanned: Sequence[Strided], course: Course
) -> tuple[Run, list[Number]] | None:
    carried = len(lowering.inputs) - len(scanned)
    if not lowering.simple.steps or any(map(has_effects, lowering.simple.steps)):
        return None
    before, body = _with_products_inside(lowering)
    olds = lowering.inputs[:carried]
    body = lowering.with_own_results(body, [x.owner is old for x, old in zip(body.results, olds)])
    once, fused = with_fused_steps(before).steps, with_fused_steps(body).steps
    steps = [step for step in (*once, *fused) if type(step) is Fused]
    devices = {id(step.device) for step in steps}
    if not fused or len(devices) > 1 or not len(once) + len(fused) == len(steps) <= _MOST_PARTS:
        return None
    carries = {old: new.owner for old, new in zip(olds, body.results)}
    is_apart = len(steps) == 1 and not course.is_conditional and _keeps_to_itself(steps[0], carries)
    tilings = [Tiling(step.body, may_split=False, repeats=is_apart) for step in steps]
    if not is_apart and not _is_small(steps, tilings, course):
        return None
    way = "apart" if is_apart else "group" if steps[0].device.tuning == "gpu" else "alone"
    instances = [Instance(step.body, tiling, False) for step, tiling in zip(steps, tilings)]
    layout = Layout(lowering, body, scanned)
    return prepared(f"{name}_in_one", layout, instances, len(once), way, course)
