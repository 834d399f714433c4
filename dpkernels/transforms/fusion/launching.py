"""A group as a step of a schedule, and as launches."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from dpkernels.functions.elementwise.tasks import Reduction
from dpkernels.kernels.arguments import Integers
from dpkernels.kernels.kernel import Kernel
from dpkernels.kernels.source import Source
from dpkernels.kernels.submission import prepare
from dpkernels.runtime.programs.steps import Step
from dpkernels.transforms.fusion.accumulators import GROUP
from dpkernels.transforms.fusion.groups import Group
from dpkernels.transforms.fusion.instances import Instance, Signature, run_stages
from dpkernels.transforms.fusion.nests import Nest
from dpkernels.transforms.fusion.nodes import Scalar, Store, beneath
from dpkernels.transforms.fusion.tiling import Tiling, is_short
from dpkernels.transforms.fusion.work import Work
from dpkernels.transforms.fusion.writing import Body
from dpkernels.transforms.jit.schedule import Pending, Schedule, unlowered

_NAMED_MEMBERS = 4


@functools.lru_cache(maxsize=4096)
def _kernel(signature: Signature) -> Kernel:
    source, name = (
        Source(*signature.arrays, *signature.numbers, "sizes"),
        signature.function.__name__,
    )
    with source.block(
        f"def {name}(item, {', '.join(signature.arrays + signature.numbers)}, sizes)"
    ):
        signature.write_call(source, "item.get_id(0)", signature.arrays, signature.numbers, "sizes")
    return source.kernel(name, signature.uses_float64, signature.registers)


def _needs_no_own_kernel(work: Work) -> bool:
    """A reduction's general kernels copy a view first, and are slow on a short axis."""
    form = work.task.form
    if not isinstance(form, Reduction) or form.is_product or not work.reduced:
        return True
    is_one_run = work.reduced == [
        n for n in range(form.axes[0], form.axes[-1] + 1) if form.shape[n] > 1
    ]
    has_short_rows = (
        len(work.long_axes) and work.dimensions[-1].size > 1 and work.dimensions[-1].is_short
    )
    is_all = len(work.reduced) == sum(size > 1 for size in form.shape)
    return work.task.arrays[0].contiguous and is_one_run and (is_all or not has_short_rows)


@dataclass(eq=False)
class Fused(Pending):
    members: Sequence[Work] = ()
    stores: Sequence[Store] = ()

    @staticmethod
    def of(group: Group) -> Fused:
        members = sorted(group.members, key=lambda work: work.position)
        names = list(dict.fromkeys(work.step.name.strip("_") for work in members))
        name = "_".join(names[:_NAMED_MEMBERS]) + "_etc" * (len(names) > _NAMED_MEMBERS)
        loads = [load for found in group.loads.values() for load in found.values()]
        if any(load.is_unwritten for load in loads):
            used = set(beneath(store.value for store in group.stores))
            loads = [load for load in loads if load in used]
        read = {(x.owner, x.pointer): x for load in loads for x in load.views[:1]}.values()
        shown = [*(x.stripped_of_repeats() for x in read), *(store.view for store in group.stores)]
        written = range(len(read), len(shown))
        return Fused(
            name or "copy",
            group.device,
            unlowered,
            shown,
            written,
            members=members,
            stores=group.stores,
        )

    @property
    def alone(self) -> Step | None:
        """Its one step, if the kernels that eager calls have serve that as well."""
        if (
            len(self.members) != 1
            or self.stores[0].view.shape != self.members[0].task.targets[0].shape
        ):
            return None
        (work,) = self.members
        is_same = self.stores[0].view.same_elements(work.task.targets[0])
        return work.step if is_same and _needs_no_own_kernel(work) else None

    @functools.cached_property
    def body(self) -> Body:
        return Body(self.name, Nest(self.stores, self.device))

    def shown(self) -> tuple[Sequence[object], str]:
        numbers = [x.value for work in self.members for x in work.operands if type(x) is Scalar]
        names = ", ".join(work.step.name for work in self.members)
        return numbers, f"  # {names}" * (len(self.members) > _NAMED_MEMBERS)

    def launch(self) -> None:
        body, tiling = self.body, Tiling(self.body)
        instance, kernel = Instance(body, tiling, tiling.is_staged), _kernel(Signature.of(body))
        given = [*instance.arrays, *instance.numbers()]

        def run(stage: int) -> None:
            named = kernel.parameters.bind((*given, Integers(instance.sizes(stage))), {})
            group = GROUP if body.cooperates else None
            prepare(kernel, tiling.items(stage), named, group, is_short([tiling])).perform()

        run_stages([instance], run)


def with_lone_tasks(schedule: Schedule) -> Schedule:
    """A task that nothing was fused with needs no kernel of its own."""
    return schedule.with_steps([(x.alone or x) if type(x) is Fused else x for x in schedule.steps])
