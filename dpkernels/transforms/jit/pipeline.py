"""The passes, in their order."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from dpkernels import settings
from dpkernels.errors import KernelUnavailableError
from dpkernels.kernels.store import bundle
from dpkernels.kernels.store.ahead import with_kernels_together
from dpkernels.runtime import modes
from dpkernels.runtime.programs.recording import Recording
from dpkernels.runtime.programs.steps import Step
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.fusion.joining import with_joined_launches
from dpkernels.transforms.fusion.launching import with_lone_tasks
from dpkernels.transforms.fusion.planning import with_fused_steps
from dpkernels.transforms.jit.passes.checks import with_late_checks
from dpkernels.transforms.jit.passes.constants import without_uploads
from dpkernels.transforms.jit.passes.copies import with_late_copies, without_copies
from dpkernels.transforms.jit.passes.dead import without_dead_steps
from dpkernels.transforms.jit.passes.in_place import with_results_in_place
from dpkernels.transforms.jit.passes.overwrites import without_overwrites
from dpkernels.transforms.jit.passes.products import with_folded_products
from dpkernels.transforms.jit.passes.repeated import without_repeated_steps
from dpkernels.transforms.jit.schedule import Schedule
from dpkernels.transforms.jit.tracing import Trace

Pass = Callable[[Schedule], Schedule]
_SIMPLIFYING = (
    without_overwrites,
    without_uploads,
    without_repeated_steps,
    without_dead_steps,
    without_copies,
)
IN_LOOPS = (with_late_copies, without_copies)


def passed(schedule: Schedule, *passes: Pass) -> Schedule:
    return functools.reduce(lambda now, each: each(now), passes, schedule)


def simplified(recording: Recording, results: Sequence[Strided], *more: Pass) -> Schedule:
    flags = frozenset(flag.owner for flag in recording.flags.values())
    return passed(Schedule(recording.steps, results, flags), *_SIMPLIFYING, *more)


def improved(recording: Recording, results: Sequence[Strided]) -> Schedule:
    return simplified(recording, results, with_folded_products, with_results_in_place)


def fused(schedule: Schedule) -> Schedule:
    """Its results stay in the same buffers."""
    return passed(
        schedule, with_fused_steps, with_joined_launches, with_lone_tasks, with_late_checks
    )


@contextlib.contextmanager
def unless_unavailable() -> Iterator[None]:
    """Leaves the block if a kernel is in no bundle or cache, and there is no compiler."""
    try:
        yield
    except KernelUnavailableError as error:
        if modes.current().missing is not None:
            raise
        settings.log(f"running a function with less fusion, since {error}")


def lowered(trace: Trace, schedule: Schedule) -> list[Step]:
    """Fused kernels depend on a few classes of size. So a bundle also gets each op's own kernel,
    which serves every size, for a machine without the compiler to fall back on."""
    unfused, steps = with_late_checks(schedule).steps, fused(schedule).steps
    if bundle.recording():
        trace.lowered(unfused)
        trace.lowered(passed(schedule, with_fused_steps, with_lone_tasks).steps)
    with unless_unavailable():
        return with_kernels_together(trace.lowered, steps)
    return trace.lowered(unfused)
