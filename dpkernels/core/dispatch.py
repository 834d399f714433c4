"""The way of a call that has no prepared program: to one device, and then to the newest
transformation among its arrays, or to the op's body."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from dpkernels.core.definition import Definition
from dpkernels.core.placement import Placement, as_array_if_listed
from dpkernels.core.prepared import UNPREPARED
from dpkernels.core.tracer import Level, Tracer, is_differentiated, open_levels
from dpkernels.errors import UntraceableError
from dpkernels.plumbing.branches import rebuilt
from dpkernels.plumbing.interrupts import uninterrupted
from dpkernels.plumbing.trees import leaves
from dpkernels.runtime import arrays, writes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import example
from dpkernels.runtime.programs.recording import current_recording


class PlacedCall:
    """Puts the arrays among `values` on one device. `level` is the newest among them."""

    def __init__(self, op: Definition, values: list) -> None:
        self._op, schema = op, op.schema
        level = _batch_in_statics(op, values) if schema.static_positions else None
        places, self.named = [], {}
        for place, name, value in schema.arrays_among(values):
            if op.built_in and place[0] not in schema.mutated:
                value = as_array_if_listed(value)
            if isinstance(value, Tracer):
                level = value.level if level is None or value.level.depth > level.depth else level
            elif not arrays.is_array(value) and not isinstance(example(value), np.generic):
                raise schema.parameters[place[0]].refusal(op.name, value)
            places.append(place)
            self.named[name] = value
        self.level, self.placement = level, Placement(op.name, **self.named)
        self.mutated: list[tuple[Array, Array]] = []  # the caller's, and the placed one
        for (position, member), original, placed in zip(
            places, self.named.values(), self.placement.arrays
        ):
            if member is None:
                values[position] = placed
            else:
                values[position][member] = placed
            if position in schema.mutated:
                self.mutated.append((original, placed))

    def copying_back(self) -> contextlib.AbstractContextManager[None]:
        hosts = [(host, copy) for host, copy in self.mutated if isinstance(host, np.ndarray)]
        return _copied_back(self._op.name, hosts) if hosts else contextlib.nullcontext()

    def restored(self, result: object) -> object:
        """The result as the caller's kind of array."""
        if isinstance(result, (tuple, list)):
            return rebuilt(result, list(map(self.restored, result)))
        for original, placed in self.mutated:
            if result is placed:
                return original
        result = self.placement.result(result)
        holds_bits = isinstance(result, np.ndarray) and result.dtype == np.uint16
        if holds_bits and self._op.rules.returns_bfloat16:
            return arrays.asnumpy(result, "bfloat16")  # type: ignore[arg-type]
        return result


def _batch_in_statics(op: Definition, values: list) -> Level | None:
    """Trees of index arrays are static to a gradient, yet may differ by example."""
    if all(level.differentiates for level in open_levels.get()):
        return None
    found = leaves([values[position] for position in op.schema.static_positions])
    levels = [x.level for x in found if isinstance(x, Tracer) and not x.level.differentiates]
    return max(levels, key=lambda level: level.depth, default=None)


def _expect_writable(op: Definition, targets: list[Array], given: Iterable[object]) -> None:
    names = " or ".join(op.mutates)
    if any(map(is_differentiated, given)):
        raise UntraceableError(
            f"{op.name}: writing to {names} cannot be differentiated; "
            "use the result instead, or pass dk.stop_gradient(x)"
        )
    if any(isinstance(each, np.ndarray) and not each.flags.writeable for each in targets):
        raise ValueError(f"{op.name} writes to {names}, which is read-only")


@contextlib.contextmanager
def _copied_back(name: str, hosts: list[tuple[np.ndarray, Array]]) -> Iterator[None]:
    """NumPy arrays get what was written to their copies, however the op ends."""
    if current_recording() is not None:
        raise TypeError(
            f"{name}: under dk.jit, cannot write to a NumPy array that the function makes or "
            "closes over; use a device array, or pass it as an argument"
        )
    try:
        yield
    finally:
        with uninterrupted():
            for host, copy in hosts:
                host[...] = arrays.asnumpy(copy)


def _run(op: Definition, values: list, level: Level | None) -> object:
    recording = current_recording()
    stage = recording.stage if recording else None
    if level is not None and (stage is None or level.depth > stage.depth):
        return level.process(op, values)
    if recording is None:
        return op.schema.invoke(op.body, values)
    if stage is not None:
        return stage.equation(op, tuple(values))
    return recording.include(op, values, functools.partial(op.schema.invoke, op.body))


def dispatch(op: Definition, values: list, prepared: Callable[..., object] | None) -> Any:
    """`prepared` looks for a program again, once the arrays have been moved."""
    if not op.schema.array_positions:
        level = _batch_in_statics(op, values)
        return _run(op, values, level)
    call = PlacedCall(op, values)
    placement, mutated = call.placement, call.mutated
    if mutated:
        _expect_writable(op, [original for original, _ in mutated], call.named.values())
    if call.level is not None:
        result = _run(op, values, call.level)
        twinned = placement.moved and (placement.from_host or mutated)
        return call.restored(result) if twinned else result
    with call.copying_back():
        result = prepared(*op.schema.unbind(values)) if placement.moved and prepared else UNPREPARED
        if result is UNPREPARED:
            result = _run(op, values, None)
    for _, placed in mutated if writes.observers else ():
        writes.note(arrays.describe(placed))
    return call.restored(result) if placement.moved or not call.named else result
