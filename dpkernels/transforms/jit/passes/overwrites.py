"""Giving each whole new value of a buffer, as after `y += x`, a buffer of its own.

The other passes can then drop and fuse such values like any others.
"""

import dataclasses

from dpkernels.runtime.programs.steps import Step
from dpkernels.runtime.programs.virtual import Buffer, Role, new_address
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.jit.schedule import (
    Deferred,
    Schedule,
    fills_buffer,
    relocated,
    targets,
)


def without_overwrites(schedule: Schedule) -> Schedule:
    moved: dict[Buffer, Strided] = {}
    written: set[Buffer] = set()
    steps: list[Step] = []
    for step in schedule.steps:
        arrays = [relocated(array, moved) for array in step.arrays]
        for position in step.written if type(step) is Deferred else ():
            array = step.arrays[position]
            if (old := array.owner) in written and old.role is Role.NEW and fills_buffer(array):
                whole = dataclasses.replace(old.whole, pointer=new_address())
                moved[old] = whole.on(Buffer(old.recording, Role.NEW, whole))
                arrays[position] = relocated(array, moved)
        written.update(array.owner for array in targets(step))
        steps.append(dataclasses.replace(step, arrays=arrays) if moved else step)
    return schedule.with_steps(steps, moved)
