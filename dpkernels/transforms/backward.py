"""The walk back along a tape, which calls each entry's gradient rule."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from dpkernels.core.definition import Definition
from dpkernels.core.placement import put
from dpkernels.core.rules import Part, Terms
from dpkernels.core.tracer import Tracer, members_of
from dpkernels.errors import NoRuleError
from dpkernels.functions.elementwise.catalogue import add, astype, real, total
from dpkernels.functions.reductions import sum_to_shape
from dpkernels.plumbing.branches import rebuilt
from dpkernels.plumbing.trees import Tree
from dpkernels.runtime import arrays, modes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.recording import current_recording
from dpkernels.transforms.batching import by_rule
from dpkernels.transforms.boundary import zeros_like
from dpkernels.transforms.graphs.equations import Graph, repeating
from dpkernels.transforms.seals import Seal
from dpkernels.transforms.tape import Entry, Stretch, Tape

_MOST_PARTS = 8  # that wait, each with its own memory


class Pending:
    """The gradients so far, by slot. Parts wait for a whole gradient to be added to."""

    def __init__(self) -> None:
        self._wholes: dict[int, Array] = {}
        self._parts: dict[int, list[Part]] = {}

    def __contains__(self, slot: int) -> bool:
        return slot in self._wholes or slot in self._parts

    def add(self, slot: int, gradient: Array | Part | None) -> None:
        whole = self._wholes.pop(slot, None)
        if isinstance(gradient, Part):
            self._parts.setdefault(slot, []).append(gradient)
        elif gradient is not None:
            whole = gradient if whole is None else add(whole, gradient)
        if whole is not None or len(self._parts.get(slot, ())) > _MOST_PARTS:
            self._wholes[slot] = cast(Array, self._with_parts(slot, whole))

    def _with_parts(self, slot: int, whole: Array | None) -> Array | None:
        for part in self._parts.pop(slot, ()):
            whole = part.alone() if whole is None else part.added_to(whole)
        return whole

    def take(self, slot: int) -> Array | None:
        return self._with_parts(slot, self._wholes.pop(slot, None))

    def move(self, slot: int, other: Pending, new_slot: int) -> None:
        for gradient in (self._wholes.pop(slot, None), *self._parts.pop(slot, ())):
            other.add(new_slot, gradient)


def projected(change: Array, dtype: np.dtype) -> Array:
    """Only the real part of a real array's derivative counts."""
    drops = change.dtype.kind == "c" and dtype.kind != "c"
    return astype(real(change) if drops else change, dtype)


def fitted(gradient: Array, target: Array, what: str) -> Array:
    """Sum a gradient over the axes along which its argument was broadcast, in the right type."""
    if not hasattr(gradient, "shape"):
        raise TypeError(f"{what} must be an array or None, got {type(gradient).__name__}")
    if not isinstance(gradient, Tracer):
        gradient = put(gradient, arrays.device_of(target))
    shape, wanted = gradient.shape, target.shape
    if shape != wanted:
        extra = len(shape) - len(wanted)
        if extra < 0 or any(size not in (1, got) for size, got in zip(wanted, shape[extra:])):
            raise ValueError(f"{what} has shape {shape}, expected {wanted}")
        gradient = sum_to_shape(gradient, wanted)
    return gradient if gradient.dtype == target.dtype else projected(gradient, target.dtype)


def pulled_back(
    op: Definition,
    arguments: list,
    result: object,
    cotangents: Sequence[Array | None],
    places: Sequence[tuple],
) -> list[Array | Part | None]:
    """By the op's rule, the gradient at each place: an argument, and a member if it is a list."""
    if (rule := op.rules.vjp) is None:
        raise NoRuleError(
            f"{op.name} has no gradient rule; add one with register_vjp, "
            "or pass its arguments through dk.stop_gradient"
        )
    grad: Tree = cotangents[0]
    if isinstance(result, (tuple, list)):
        fill = not op.rules.takes_absent_cotangents
        grad = [
            zeros_like(each) if fill and given is None and hasattr(each, "shape") else given
            for given, each in zip(cotangents, result)
        ]
        grad = rebuilt(result, grad) if hasattr(result, "_make") else tuple(grad)
    more = {"needs": op.schema.flags(arguments, places)} if op.rules.takes_needs else {}
    gradients = members_of(
        by_rule(
            op,
            lambda given, *first: op.schema.invoke(rule, given, *first, **more),
            [arguments, grad, result],
        )
    )
    if len(gradients) != len(arguments):
        raise ValueError(
            f"the gradient rule of {op.name} must return one result for each of its "
            f"{len(arguments)} arguments, got {len(gradients)}"
        )
    found: list[Array | Part | None] = []
    for position, member, *_ in places:
        gradient, target = gradients[position], arguments[position]
        if member is not None and gradient is not None:
            gradient, target = gradient[member], target[member]
        what = f"the gradient of {op.name} for {op.schema.parameters[position].name}"
        if type(gradient) is Part:
            found.append(gradient)
            continue
        terms = gradient if type(gradient) is Terms else [gradient] * (gradient is not None)
        found.append(total(fitted(each, target, what) for each in terms))
    return found


def _pass_stretch(entry: Entry, stretch: Stretch, pending: Pending) -> None:
    """Its graph runs again, on a tape of its own."""
    wanted = [slot for slot in stretch.made if slot in pending]
    graph = Graph(stretch.inputs, stretch.nodes, [stretch.made[slot] for slot in wanted])
    tape, values = Tape(guarded=False), list(entry.values)
    for position in stretch.traced:
        values[position] = tape.trace(values[position])
    with tape.opened(), repeating():
        outputs = graph.replay(*values)
    inner = Pending()
    for slot, output in zip(wanted, outputs):
        if tape.owns(output):
            pending.move(slot, inner, output.slot)
    del outputs, output
    # An input's gradient so far goes in too, so that adding a part to it costs that part.
    for position, _, slot in entry.sources:
        pending.move(slot, inner, values[position].slot)
    list(walk_back(tape.entries, inner))
    for position, _, slot in entry.sources:
        inner.move(values[position].slot, pending, slot)


def _pass(entry: Entry, pending: Pending) -> None:
    if isinstance(entry.rule, Stretch):
        _pass_stretch(entry, entry.rule, pending)
        return
    cotangents = [pending.take(slot) for slot in entry.slots]
    gradients: Sequence[Array | Part | None]
    if isinstance(entry.rule, Definition):
        *arguments, result = entry.recalled()
        gradients = pulled_back(entry.rule, arguments, result, cotangents, entry.sources)
    else:
        gradients = entry.rule(entry.values, cotangents)
    for (_, _, slot), gradient in zip(entry.sources, gradients, strict=True):
        pending.add(slot, gradient)


def _overwritten(saver: str) -> RuntimeError:
    return RuntimeError(
        f"an array that {saver} for its gradient was overwritten afterwards, by another library or "
        "once the function had returned; write to a copy instead, as in t = t + 1"
    )


def walk_back(entries: list[Entry], pending: Pending) -> Iterator[tuple[str, list[Seal]]]:
    """Empties the list, so that each entry's saved arrays are freed as soon as it is passed. Yields
    the seals on what it has read."""
    while entries:
        entry = entries.pop()
        if not any(slot in pending for slot in getattr(entry.rule, "made", entry.slots)):
            continue
        if entry.is_overwritten:
            raise _overwritten(f"{entry.name} saved")
        if entry.seals:
            yield entry.name, entry.seals
        with modes.with_precision(entry.precision):
            _pass(entry, pending)


def expect_intact(tape: Tape, sealed: list[tuple[str, list[Seal]]]) -> None:
    """A compiled function that pulls back along an earlier tape looks at each call."""
    savers = {id(seal): f"{name} saved" for name, seals in sealed for seal in seals}
    seals = [*(seal for _, seals in sealed for seal in seals), *tape.exposed]
    for seal in tape.seals.broken(seals):
        raise _overwritten(savers.get(id(seal), "dk.stop_gradient gave, and that is kept"))
    if seals and (recording := current_recording()):
        recording.guards[lambda: not tape.seals.broken(seals)] = ()
