"""Dropping a step that computes again what an earlier one has, from unchanged inputs."""

import collections
from collections.abc import Hashable

from dpkernels.runtime.programs.steps import Step
from dpkernels.runtime.programs.virtual import Buffer
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.jit.schedule import Schedule, has_effects, rebuilt, targets


def _whole(array: Strided) -> Strided:
    return array.owner.whole.on(array.owner)


def without_repeated_steps(schedule: Schedule) -> Schedule:
    moved: dict[Buffer, Strided] = {}
    first: dict[Hashable, list[Strided]] = {}
    # Outside arrays may overlap, so they share one count of writes, under None.
    versions: collections.Counter[Buffer | None] = collections.Counter()
    kept: list[Step] = []

    def spelled(array: Strided, written: bool) -> Hashable:
        buffer = array.owner
        if buffer in schedule.flags:
            return buffer
        version = versions[None if buffer.role.is_outside else buffer]
        place = buffer.whole.nbytes if written else (buffer, version)
        return (
            place,
            array.pointer - buffer.whole.pointer,
            array.shape,
            array.strides,
            array.dtype.char,
        )

    for step in schedule.steps:
        step = rebuilt(step, moved)
        made = [array for array in targets(step) if array.owner not in schedule.flags]
        if step.key is not None and made and all(array.owner in schedule.values for array in made):
            arrays = [spelled(array, n in step.written) for n, array in enumerate(step.arrays)]
            earlier = first.setdefault((step.key, *map(id, step.numbers), *arrays), made)
            # The caller may update a result in place, so it shares its memory with no other.
            if earlier is not made and schedule.returned.isdisjoint(array.owner for array in made):
                moved.update({array.owner: _whole(same) for array, same in zip(made, earlier)})
                continue
        versions.update(array.owner for array in made)
        versions[None] += has_effects(step)
        kept.append(step)
    return schedule.with_steps(kept)
