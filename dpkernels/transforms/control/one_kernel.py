"""A whole loop in one kernel, where its body allows.

If each element of the carry depends on itself alone, every work-item takes all the steps of its own
elements. Otherwise a small body is run by one work-group, whose members wait for each other between
its fused parts. A new carry goes to one half of a buffer while the old one is read from the other.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dpkernels.errors import KernelUnavailableError
from dpkernels.functions.elementwise.evaluation import COPY, ELEMENTWISE
from dpkernels.functions.elementwise.tasks import Multiplication, Task
from dpkernels.functions.products.vendor import as_sums, lies_by_columns
from dpkernels.kernels.kernel import Kernel
from dpkernels.kernels.source import Source
from dpkernels.kernels.submission import prepare
from dpkernels.runtime import arrays, modes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.recording import Recording
from dpkernels.runtime.programs.steps import Step
from dpkernels.runtime.programs.virtual import Buffer, Role
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.control.bodies import Lowering
from dpkernels.transforms.control.iteration import paced
from dpkernels.transforms.fusion.accumulators import GROUP
from dpkernels.transforms.fusion.instances import Instance, Signature
from dpkernels.transforms.fusion.launching import Fused
from dpkernels.transforms.fusion.planning import with_fused_steps
from dpkernels.transforms.fusion.tiling import Tiling, is_short
from dpkernels.transforms.fusion.views import offset_of
from dpkernels.transforms.jit.schedule import Deferred, Schedule, has_effects

FEWEST_STEPS = 32  # a shorter loop does not repay compiling
_MOST_PARTS, _MOST_ARRAYS, _MOST_PRODUCT = 10, 48, 1 << 17
_SMALL_BODY = 700_000  # accesses and operations
_EFFORT_OF_A_LAUNCH, _MOST_STEPS = {"cpu": 2e8, "gpu": 2e10}, 4096  # Ctrl-C waits for one
_ALIGNMENT = 64  # elements


class _Place(NamedTuple):
    """Where a buffer starts in one of the kernel's arrays."""

    array: int
    start: int = 0
    per_step: int = 0
    if_odd: int = 0


class _Call(NamedTuple):
    signature: Signature
    arrays: tuple[int, ...]


def _write_calls(source: Source, calls: Sequence[_Call], first: int, way: str) -> None:
    for number, (signature, given) in enumerate(calls, first):
        names = [f"part_{number}_{n}" for n in range(len(given))]
        for n, (name, array) in enumerate(zip(names, given)):
            start, per_step, if_odd, size = (f"places_{number}[{4 * n + k}]" for k in range(1, 5))
            start = f"{start} + step * {per_step} + (step & 1) * {if_odd}"
            source.line(f"{name} = dl.part_of(array_{array}, {start}, {size})")
        numbers, items = (
            [f"number_{number}_{n}" for n in range(len(signature.numbers))],
            f"places_{number}[0]",
        )
        thread = "item.get_id(0)" if way == "apart" else source.name("thread")
        if way != "apart":
            source.line(f"{thread} = item.get_id(0)")
        with source.block(f"while {thread} < {items}" if way != "apart" else None):
            signature.write_call(source, thread, names, numbers, f"sizes_{number}")
            if way != "apart":
                source.line(f"{thread} += {GROUP if way == 'group' else 1}")
        if way == "group":
            source.line("dl.barrier(item)")


@functools.lru_cache(maxsize=1024)
def _kernel(name: str, calls: tuple[_Call, ...], once: int, count: int, way: str) -> Kernel:
    """The first calls are made `once`. The `way` is "apart", by a "group", or "alone"."""
    source, start = Source(), 0
    given = [f"array_{n}" for n in range(count)]
    given += [
        f"number_{n}_{k}" for n, x in enumerate(calls) for k in range(len(x.signature.numbers))
    ]
    with source.block(f"def {name}(item, table, {', '.join(given)}, step, turns, direction)"):
        for number, call in enumerate(calls):
            for stem, length in (
                ("places", 1 + 4 * len(call.arrays)),
                ("sizes", call.signature.sizes),
            ):
                offsets = source.constant("OFFSETS", tuple(range(length)))
                source.line(f"{stem}_{number} = dl.gather(table, {start}, {offsets}, 1)")
                start += length
        _write_calls(source, calls[:once], 0, way)
        with source.block("while turns > 0"):
            _write_calls(source, calls[once:], once, way)
            source.line("step, turns = step + direction, turns - 1")
    signatures = [call.signature for call in calls]
    return source.kernel(
        name, any(x.uses_float64 for x in signatures), max(x.registers for x in signatures)
    )


def _with_products_inside(lowering: Lowering) -> tuple[Schedule, Schedule]:
    """The steps before the loop, which make a constant right factor lie by rows; and its body."""
    before: list[Step] = []
    steps = list(lowering.simple.steps)
    for position, step in enumerate(steps):
        if type(step) is Deferred and isinstance(step.form, Multiplication):
            a, b, out = step.arrays
            if out.dtype.kind == "f" and math.prod(out.shape) * a.shape[-1] <= _MOST_PRODUCT:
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


class OneKernel:
    """It takes the same arguments as an `Iteration`."""

    def __init__(
        self, lowering: Lowering, body: Schedule, scanned: Sequence[Strided], carried: int
    ) -> None:
        self._device = body.steps[0].device
        self._places: dict[Buffer, _Place] = {}
        self._sizes: collections.Counter[np.dtype] = collections.Counter()  # of its scratch memory
        self._moved: list[
            tuple[int, _Place, int]
        ] = []  # the carries that lie there, and their bytes
        results = [each.owner for each in body.results]
        wholes = [each.whole for each in (*results, *lowering.inputs[carried:], *lowering.shared)]
        self._count = len(wholes)
        self._dtypes = [each.dtype for each in wholes]
        for number, (old, new) in enumerate(zip(lowering.inputs[:carried], results)):
            self._places[old], size = _Place(number), _padded(old)
            if new is not old:
                self._places[old] = place = self._scratch(old.whole.dtype, 2 * size)._replace(
                    if_odd=size
                )
                self._places[new] = place._replace(start=place.start + size, if_odd=-size)
                self._moved.append((number, place, old.whole.nbytes))
        for number, stacked in enumerate(results[carried:], carried):
            self._places[stacked] = _Place(number, 0, math.prod(stacked.whole.shape))
        for number, (each, whole) in enumerate(
            zip(lowering.inputs[carried:], scanned), len(results)
        ):
            self._places[each] = _Place(number, 0, whole.strides[0])
        self._places.update(
            {x: _Place(n) for n, x in enumerate(lowering.shared, len(results) + len(scanned))}
        )

    def _scratch(self, dtype: np.dtype, size: int) -> _Place:
        if dtype not in self._sizes:
            self._dtypes.append(dtype)
        start, self._sizes[dtype] = self._sizes[dtype], self._sizes[dtype] + size
        return _Place(self._count + list(self._sizes).index(dtype), start)

    def _place(self, array: Strided) -> _Place:
        if not array.nbytes:
            return self._scratch(array.dtype, 0)
        if array.owner not in self._places:
            self._places[array.owner] = self._scratch(array.dtype, _padded(array.owner))
        place = self._places[array.owner]
        return place._replace(start=place.start + offset_of(array))

    def prepare(
        self,
        name: str,
        instances: Sequence[Instance],
        once: int,
        way: str,
        length: int | None,
        reverse: bool,
    ) -> list[Number] | None:
        """Returns the numbers that it takes, or None if it has too many arrays."""
        calls, words, numbers, device = [], [], [], self._device
        for each in instances:
            places = list(map(self._place, each.arrays))
            calls.append(_Call(Signature.of(each.body), tuple(x.array for x in places)))
            words += [each.tiling.items(-1)]
            words += [n for x, array in zip(places, each.arrays) for n in (*x[1:], array.shape[0])]
            words += each.sizes(-1)
            numbers += each.numbers()
        if len(self._dtypes) > _MOST_ARRAYS or len(numbers) > 2 * _MOST_ARRAYS:
            return None
        self._table = arrays.constant(np.array(words, np.int64), device)
        kernel = _kernel(name, tuple(calls), once, len(self._dtypes), way)
        blanks = [Strided(0, (0,), (1,), dtype, True, True, device, None) for dtype in self._dtypes]
        unknown = Number(Recording(), np.int64(0))
        given = (self._table, *blanks, *numbers, unknown, unknown, np.int64(-1 if reverse else 1))
        items = {"apart": instances[0].tiling.items(-1), "group": GROUP, "alone": 1}[way]
        effort = sum(each.tiling.effort for each in instances)
        turns = _EFFORT_OF_A_LAUNCH[device.tuning if way == "apart" else "cpu"] // effort
        self._turns, self._length, self._reverse = (
            int(min(max(turns, 1), _MOST_STEPS)),
            length,
            reverse,
        )
        named, group = kernel.parameters.bind(given, {}), GROUP if way == "group" else None
        step = prepare(
            kernel,
            items,
            named,
            group,
            length is not None
            and is_short([x.tiling for x in instances] * min(length, self._turns)),
        ).launch
        if modes.current().missing:
            raise KernelUnavailableError("a kernel is yet to be compiled")
        assert step is not None
        self._step = step.stripped()
        self._places.clear()
        return list(step.numbers[:-2])

    def __call__(self, *given: Array) -> None:
        device, numbers, length = self._device, list(given[self._count :]), self._length
        if length is None:
            length = max(int(numbers.pop(0)), 0)  # type: ignore[call-overload]
        scratch = [
            device.allocator((max(size, 1),), dtype)() for dtype, size in self._sizes.items()
        ]
        pointers = [device.pointer_of(each) for each in (*given[: self._count], *scratch)]
        first, direction = (length - 1, -1) if self._reverse else (0, 1)

        def halves(step: int) -> list[tuple[int, int, int]]:
            return [
                (
                    nbytes,
                    pointers[x.array]
                    + (x.start + step % 2 * x.if_odd) * self._dtypes[number].itemsize,
                    pointers[number],
                )
                for number, x, nbytes in self._moved
                if nbytes
            ]

        run, table = self._step.runner(), device.pointer_of(self._table)
        with device.in_order():
            for nbytes, half, home in halves(first):
                device.copy(nbytes, half, home)
            for launch in paced(device, -(-length // self._turns)):
                done = launch * self._turns
                run(
                    table,
                    *pointers,
                    *numbers,
                    first + direction * done,
                    min(self._turns, length - done),
                )
            for nbytes, half, home in halves(first + direction * length):
                device.copy(nbytes, home, half)


def _padded(buffer: Buffer) -> int:
    return -(-math.prod(buffer.whole.shape) // _ALIGNMENT) * _ALIGNMENT


def as_one_kernel(
    name: str, lowering: Lowering, scanned: Sequence[Strided], length: int | None, reverse: bool
) -> tuple[OneKernel, list[Number]] | None:
    """With no length, that is the first of its numbers."""
    carried = len(lowering.inputs) - len(scanned)
    if not lowering.simple.steps or any(map(has_effects, lowering.simple.steps)):
        return None
    before, body = _with_products_inside(lowering)
    olds = lowering.inputs[:carried]
    body = lowering.with_own_results(body, [x.owner is old for x, old in zip(body.results, olds)])
    once, fused = with_fused_steps(before).steps, with_fused_steps(body).steps
    steps = [step for step in (*once, *fused) if type(step) is Fused]
    devices = {id(step.device) for step in steps}
    if (
        not fused
        or len(steps) < len(once) + len(fused)
        or len(steps) > _MOST_PARTS
        or len(devices) > 1
    ):
        return None
    carries = {old: new.owner for old, new in zip(olds, body.results)}
    is_apart = len(steps) == 1 and _keeps_to_itself(steps[0], carries)
    tilings = [Tiling(step.body, may_split=False, repeats=is_apart) for step in steps]
    is_small = sum(each.effort for each in tilings) <= _SMALL_BODY
    if not is_apart and not (is_small and all(each.is_accurate for each in tilings)):
        return None
    way = "apart" if is_apart else "group" if steps[0].device.tuning == "gpu" else "alone"
    instances = [Instance(step.body, tiling, False) for step, tiling in zip(steps, tilings)]
    run = OneKernel(lowering, body, scanned, carried)
    numbers = run.prepare(f"{name}_in_one", instances, len(once), way, length, reverse)
    return None if numbers is None else (run, numbers)
