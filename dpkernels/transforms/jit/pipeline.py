"""The passes, in their order."""

import functools
from collections.abc import Callable, Sequence

from dpkernels.runtime.programs.recording import Recording
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.jit.passes.checks import with_late_checks
from dpkernels.transforms.jit.passes.constants import without_uploads
from dpkernels.transforms.jit.passes.copies import with_late_copies, without_copies
from dpkernels.transforms.jit.passes.dead import without_dead_steps
from dpkernels.transforms.jit.passes.fusion import with_fused_steps
from dpkernels.transforms.jit.passes.overwrites import without_overwrites
from dpkernels.transforms.jit.passes.repeated import without_repeated_steps
from dpkernels.transforms.jit.schedule import Schedule

Pass = Callable[[Schedule], Schedule]
SIMPLIFYING = (
    without_overwrites,
    without_uploads,
    without_repeated_steps,
    without_dead_steps,
    without_copies,
)
IN_LOOPS = (with_late_copies, without_copies)
FINISHING = (with_fused_steps, with_late_checks)


def improved(recording: Recording, results: Sequence[Strided], *between: Pass) -> Schedule:
    flags = frozenset(flag.owner for flag in recording.flags.values())
    passes = (*SIMPLIFYING, *between, *FINISHING)
    return functools.reduce(
        lambda now, each: each(now), passes, Schedule(recording.steps, results, flags)
    )
