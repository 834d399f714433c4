"""One launch as steps: validated, compiled, and ready to run or to be recorded."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpkernels import compiler, settings
from dpkernels.kernels import arguments, bounds, reports
from dpkernels.kernels.groups import extent_of, groups_of, is_small, sizes_of, tiled
from dpkernels.kernels.kernel import Kernel
from dpkernels.kernels.ranges import Tiles
from dpkernels.kernels.store import bundle, lookup
from dpkernels.runtime import arrays, modes, writes
from dpkernels.runtime.geometry import Axes, Shape
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.recording import current_recording, perform
from dpkernels.runtime.programs.steps import Step, StepKind
from dpkernels.runtime.strided import Strided

Sizes = Axes | Tiles | Callable[[dict], Axes | Tiles]  # or a function of the arguments, by name
_WORTH_A_PROOF = 2**18  # work-items
_has_compiler = functools.cache(lookup.can_compile)


class Submission(NamedTuple):
    launch: Step | None = None  # None for an empty range
    printing: Step | None = None

    def perform(self) -> None:
        for step in self:
            if step is not None:
                perform(step)


def is_checked() -> bool:
    return modes.current().checked or settings.debug()


def _printing(launch: Step, prints: Sequence[list]) -> Step:
    """Give the launch an array to write to, and return the step that then reads it."""
    record = arrays.describe(arrays.zeros(1 + compiler.PRINTED_WORDS, np.int64, launch.device))
    launch.written, launch.key = [*launch.written, len(launch.arrays)], None
    launch.arrays = [*launch.arrays, record]
    show = functools.partial(reports.show_printed, launch.name, prints)
    return Step(launch.name, launch.device, show, [record], (), kind=StepKind.OPAQUE)


def announce(name: str, given: Sequence[Strided], written: Sequence[int]) -> None:
    """Tell the transformations of work that they cannot follow."""
    if (follower := writes.follower.get()) is not None:
        for array in given:
            follower.expect_plain(name, array)
        for position in written:
            follower.before_raw_write(name, given[position])


def _chosen(sizes: Sizes | None, given: Mapping[str, object]) -> Any:
    return sizes(dict(given)) if callable(sizes) else sizes


def _is_safe(
    kernel: Kernel, extent: Shape, local_size: Axes | None, given: Mapping[str, object]
) -> bool:
    """Whether a large launch can do without its index checks. A bundle holds the checked kernel,
    which serves every size."""
    if math.prod(extent) < _WORTH_A_PROOF or bundle.recording() or not _has_compiler():
        return False
    size = None if local_size is None else sizes_of(kernel.__name__, "local_size", local_size)
    if size is not None and (len(size) != len(extent) or 0 in size):
        return False
    at_run_time = {name: given[name] for name in kernel.parameters.at_run_time}
    return bounds.stays_inside(kernel.captured(), extent, size, at_run_time)


def prepare(
    kernel: Kernel, shape: Sizes, given: Mapping[str, object], local_size: Sizes | None,
    is_short: bool | None = None,
) -> Submission:  # fmt: skip
    """`is_short` tells a CPU whether one core will do, where the arrays' sizes do not show it."""
    name, recording, checked = kernel.__name__, current_recording(), is_checked()
    device, signature, values, found = arguments.read(name, kernel.parameters.at_run_time, given)
    items, tiling = _chosen(shape, given), None
    if isinstance(items, Tiles):
        if local_size is not None:
            raise TypeError(f"{name}: dk.Tiles chooses the work-group, so leave local_size= out")
        items, local_size, tiling = tiled(name, items, device)
    extent = extent_of(name, items)
    wanted = None if 0 in extent else _chosen(local_size, given)
    kernel = kernel.specialised(given)
    may_drop_checks = kernel.options.checks_indices and not checked and not tiling
    is_safe = may_drop_checks and _is_safe(kernel, extent, wanted, given)
    # An empty range still loads the kernel, so that a bundle made with an empty batch is complete.
    loaded = kernel.variant(device, len(extent), signature, None if is_safe else checked, tiling)
    placed = list(found.values())
    for position in loaded.written:
        if not placed[position].writable:
            raise ValueError(f"{name} writes to {list(found)[position]}, which is read-only")
    announce(name, placed, loaded.written)
    if 0 in extent:
        return Submission()
    groups, size = groups_of(name, loaded, device, extent, wanted)
    values[:0] = extent + size + groups if len(extent) > 1 else extent
    holes: Shape = ()
    numbers: list[Number] = []
    if recording and loaded.capture.snapshot:
        recording.guards[loaded.capture.snapshot.unchanged] = ()
    if Number in map(type, values):
        holes = tuple([n for n, value in enumerate(values) if type(value) is Number])
        numbers = [values[n] for n in holes]
        values = [0 if type(value) is Number else value for value in values]
    small = device.kind == "cpu" and (
        is_small(loaded, extent, placed, bool(tiling)) if is_short is None else is_short
    )
    run, listing = (
        loaded.launcher.bind(device, values, holes, groups, size, small),
        loaded.capture.listing,
    )
    key = (loaded.launcher, repr(values), holes, groups, size) if recording else None
    launch = Step(name, device, run, placed, loaded.written, numbers, key=key, listing=listing)
    printing = _printing(launch, loaded.prints) if loaded.prints else None
    if loaded.may_fail:
        report = reports.FaultReport(name, tuple(loaded.capture.places), tuple(loaded.variables))
        length = compiler.FAULT_RECORD_LENGTH
        launch.run = device.reporting(run, len(launch.arrays), length, report, checked)
    return Submission(launch, printing)
