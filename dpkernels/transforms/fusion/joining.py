"""Independent kernels with the same body, such as an optimizer's for each array, as one launch.

Their sizes and addresses would overflow a kernel's arguments, so they stand in tables, in which a
work-item looks up whose it is.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from dpkernels import language as dl
from dpkernels.kernels.kernel import Kernel
from dpkernels.kernels.source import Source
from dpkernels.kernels.submission import prepare
from dpkernels.language.types import Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.recording import perform
from dpkernels.runtime.programs.steps import Step, StepKind
from dpkernels.runtime.programs.virtual import Buffer, Role
from dpkernels.transforms.fusion.accumulators import GROUP
from dpkernels.transforms.fusion.addresses import address_writer
from dpkernels.transforms.fusion.instances import Instance, Signature, run_stages
from dpkernels.transforms.fusion.launching import Fused
from dpkernels.transforms.fusion.tiling import Tiling, is_short
from dpkernels.transforms.fusion.work import Memories
from dpkernels.transforms.jit.schedule import (
    Pending,
    Schedule,
    has_effects,
    sources,
    targets,
    unlowered,
)

_FEWEST, _MOST = 4, 256
_MOST_EARLY_BYTES = 16 << 20  # of temporary results, which now all exist at once


def _find_member(table: Memory, thread: int) -> int:
    """Each row starts with its first work-item."""
    low, high = 0, table.shape[0]
    while high - low > 1:
        middle = (low + high) >> 1
        is_later = dl.load(table, middle * table.shape[1], 1) <= thread
        low, high = dl.where(is_later, middle, low), dl.where(is_later, high, middle)
    return low


@functools.lru_cache(maxsize=1024)
def _kernel(signature: Signature) -> Kernel:
    """It takes the first member's arrays for their types."""
    names, count = signature.arrays, len(signature.arrays)
    source, name = Source(*names, *signature.numbers), signature.function.__name__
    source.define("find_member", _find_member)
    with source.block(
        f"def {name}(item, table, addresses, {', '.join(names + signature.numbers)})"
    ):
        source.line("member = find_member(table, item.get_id(0))")
        source.line("row = member * table.shape[1]")
        source.line("thread = item.get_id(0) - dl.load(table, row, 1)")
        for n, array in enumerate(names):
            address, size = (
                f"dl.load(addresses, member * {count} + {n}, 1)",
                f"dl.load(table, row + {1 + n}, 1)",
            )
            source.line(f"own_{array} = dl.array_at({array}, {address}, {size})")
        offsets = source.constant("SIZES", tuple(range(1 + count, 1 + count + signature.sizes)))
        source.line(f"sizes = dl.gather(table, row, {offsets}, 1)")
        signature.write_call(
            source, "thread", [f"own_{x}" for x in names], signature.numbers, "sizes"
        )
    return source.kernel(name, signature.uses_float64, signature.registers)


@dataclass(eq=False)
class Joined(Pending):
    members: Sequence[Fused] = ()

    @staticmethod
    def of(members: Sequence[Fused]) -> Joined:
        read, made = ([x for each in members for x in part(each)] for part in (sources, targets))
        first, written = members[0], range(len(read), len(read) + len(made))
        return Joined(first.name, first.device, unlowered, read + made, written, members=members)

    def shown(self) -> tuple[Sequence[object], str]:
        numbers, remark = self.members[0].shown()
        return numbers, f"{remark}  # {len(self.members)} alike, in one launch"

    def _run(self, instances: Sequence[Instance], stage: int) -> None:
        first, device = instances[0], self.device
        *starts, items = itertools.accumulate((x.tiling.items(stage) for x in instances), initial=0)
        rows = [
            [start, *(array.shape[0] for array in each.arrays), *each.sizes(stage)]
            for start, each in zip(starts, instances)
        ]
        table = arrays.describe(arrays.constant(np.array(rows, np.int64), device))
        used, count = [array for each in instances for array in each.arrays], len(first.arrays)
        addresses, write = address_writer(len(used), device)
        kernel, group = _kernel(Signature.of(first.body)), GROUP if first.body.cooperates else None
        named = kernel.parameters.bind((table, addresses, *first.arrays, *first.numbers()), {})
        inner = prepare(kernel, items, named, group, is_short([x.tiling for x in instances])).launch
        assert inner is not None
        launch, end = inner.run, 1 + len(used)

        def run(*given: int) -> None:
            write(given[0], given[1:end])
            launch(table.pointer, *given[: 1 + count], *given[end:])

        written = [count * n + own for n, each in enumerate(instances) for own in each.written]
        if not all(used[n].writable for n in written):
            raise ValueError(f"{self.name} writes to an array that is read-only")
        written = [0, *(1 + n for n in written)]
        perform(dataclasses.replace(inner, run=run, arrays=[addresses, *used], written=written))

    def launch(self) -> None:
        tilings = [Tiling(each.body, len(self.members)) for each in self.members]
        is_staged = any(each.is_staged for each in tilings)
        instances = [
            Instance(x.body, tiling, is_staged) for x, tiling in zip(self.members, tilings)
        ]
        run_stages(instances, functools.partial(self._run, instances))


def _spelled(number: object) -> Hashable:
    if type(number) is not Number:
        return repr((type(number), number))
    return (number.function, *map(_spelled, number.operands)) if number.function else id(number)


def _outline(step: Step) -> Hashable:
    """Equal for steps that may be alike. Work that is repeated to save memory stays where it is."""
    if type(step) is not Fused or any(work.step.key is None for work in step.members):
        return None
    return step.name, id(step.device), *(x.dtype for x in step.arrays)


def _likeness(step: Fused) -> Hashable:
    body = step.body
    numbers = ((_spelled(x.value), *rest) for x, *rest in body.values.numbers)
    return body.function, *(x.dtype for x in body.arrays), *numbers


def _is_temporary(buffer: Buffer, schedule: Schedule) -> bool:
    return buffer.role is Role.NEW and buffer not in schedule.returned


def _batches(schedule: Schedule) -> list[list[Step]]:
    """Each step joins the latest batch of its outline, unless it depends on that or a later one."""
    counts, memories = collections.Counter(map(_outline, schedule.steps)), Memories(schedule.steps)
    batches: list[list[Step]] = []
    early: collections.Counter[int] = collections.Counter()
    latest: dict[Hashable, int] = {}
    last_read: dict[Buffer, int] = collections.defaultdict(lambda: -1)
    last_written, opaque, checked = last_read.copy(), -1, -1
    for step in schedule.steps:
        read, made = ([memories.of(x.owner) for x in part(step)] for part in (sources, targets))
        number = len(batches)
        if type(step) is Fused and (outline := _outline(step)) and counts[outline] >= _FEWEST:
            after = [opaque, checked if has_effects(step) else -1]
            after += [last_written[x] for x in read + made] + [last_read[x] for x in made]
            own = sum(x.nbytes for x in targets(step) if _is_temporary(x.owner, schedule))
            found = latest.get(outline, -1)
            if (
                found > max(after)
                and len(batches[found]) < _MOST
                and early[found] + own <= _MOST_EARLY_BYTES
            ):
                number = found
            latest[outline] = number
            early[number] += own
        batches += [[]] * (number == len(batches))
        batches[number].append(step)
        last_read.update({x: max(last_read[x], number) for x in read})
        last_written.update(dict.fromkeys(made, number))
        opaque = number if step.kind is StepKind.OPAQUE else opaque
        checked = number if step.kind is StepKind.CHECK else checked
    return batches


def with_joined_launches(schedule: Schedule) -> Schedule:
    steps: list[Step] = []
    for batch in _batches(schedule):
        if len(batch) < _FEWEST:
            steps += batch
            continue
        alike: dict[Hashable, list[Fused]] = collections.defaultdict(list)
        for step in cast(list[Fused], batch):
            alike[_likeness(step)].append(step)
        for members in alike.values():
            steps += [Joined.of(members)] if len(members) >= _FEWEST else members
    return schedule.with_steps(steps)
