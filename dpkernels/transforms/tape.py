"""Recording for reverse mode: the list of calls that produced the traced arrays."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from dpkernels.core import statics
from dpkernels.core.definition import Definition
from dpkernels.core.tracer import (
    Level,
    Tracer,
    device_arrays,
    innermost,
    is_inexact_array,
    members_of,
)
from dpkernels.functions.elementwise.catalogue import copy
from dpkernels.plumbing.branches import rebuilt
from dpkernels.plumbing.trees import Tree, leaves, substituted
from dpkernels.runtime import arrays, modes, writes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.regions import Regions
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.graphs.equations import Builder, Equation, Variable
from dpkernels.transforms.seals import Seal, Seals, is_real

Source = tuple[int, int | None, int]  # a traced value's position, its member if in a list, its slot


class Taped(Tracer):
    __slots__ = ("slot",)

    def __init__(self, primal: Array, tape: Tape, slot: int) -> None:
        super().__init__(primal, tape)
        self.slot = slot


class Pull(Protocol):
    """The gradient rule of a graph. It holds no array: those come as `saved`."""

    def __call__(self, saved: list, cotangents: list[Array | None]) -> Sequence[Array | None]:
        """A gradient for each of the entry's sources."""


class Stretch(Builder):
    """The calls under a `checkpoint` as a graph, whose inputs are all that is saved."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Variable] = []
        self.traced: list[int] = []  # the positions of the inputs that get a gradient
        self.made: dict[int, Variable] = {}  # by slot
        self.known: dict[object, Variable] = {}  # by identity: inputs, and masks that it made
        self.kept: list[object] = []  # those masks


@dataclass(eq=False)
class Entry:
    """For an op, `values` are its arguments and then its result."""

    name: str
    rule: Definition | Pull | Stretch
    values: list
    sources: list[Source]
    slots: range  # of its results
    recalls: dict[int, statics.Recall] = field(default_factory=dict)  # of static arguments
    seals: list[Seal] = field(default_factory=list)  # of what it saves, where the user can write
    is_overwritten: bool = False
    precision: str = field(default_factory=modes.precision_now)

    def saved(self) -> Sequence[int]:
        """The positions of the values that its gradient reads."""
        count = len(self.values)
        if not isinstance(self.rule, Definition):
            return range(count)
        rules, moving = self.rule.rules, {position for position, *_ in self.sources}
        read = range(count - 1) if rules.reads is None else rules.reads(moving)
        read = [n for n in range(count - 1) if n in read and n not in rules.updates]
        return [n for n in range(count) if (n in read if n < count - 1 else rules.reads_result)]

    def recalled(self) -> list:
        """The values as they were at the call."""
        return [self.recalls[n]() if n in self.recalls else x for n, x in enumerate(self.values)]


def updates_in_graph(name: str) -> TypeError:
    return TypeError(
        f"{name}: a lookup whose gradient updates its tables cannot be differentiated inside a "
        "loop, a branch or dk.checkpoint; call it before them, or take the whole gradient inside"
    )


class Tape(Level):
    def __init__(self, guarded: bool = True) -> None:
        """No code of the user's runs on a tape that is not `guarded`."""
        super().__init__()
        self.entries: list[Entry] = []
        self.slots = 0
        self._bit_slots: set[int] = set()
        self._saved: Regions[tuple[weakref.ref[Entry], int]] = Regions()
        self._indexed = self._indexed_values = 0  # how far the entries are in `_saved`
        self.seals, self._seals_all = Seals(), guarded and self.recording is None
        self.exposed: list[Seal] = []  # results that the user holds as plain arrays
        self._unsealed: list[Strided] = []  # those of them that the function has just written
        self._hidden: set[int] = set()  # the slots whose memory the user cannot reach
        self._inputs: Regions[None] = Regions()
        self._stretch: Entry | None = None
        if guarded:
            writes.observe(self)

    def trace(self, value: Tree, bfloat16: bool = False) -> Tree:
        """Give a result the next slot. Only floats and complex numbers carry a gradient."""
        self.slots += 1
        kind = value.dtype.kind if hasattr(value, "dtype") else None
        if bfloat16 and kind == "u":
            self._bit_slots.add(self.slots - 1)
        return Taped(value, self, self.slots - 1) if kind in ("f", "c") or bfloat16 else value

    constant = trace

    def input(self, value: Array) -> Taped:
        super().expose(value)
        self._inputs.add(arrays.describe(innermost(value)), None)
        return self.trace(value)

    def expose(self, value: Array) -> None:
        super().expose(value)
        if self.open and self._seals_all and is_real(array := innermost(value)):
            self.exposed.append(self.seals.of(arrays.describe(array)))

    def _seal(self, entry: Entry, reachable: Sequence[object]) -> None:
        """The arrays that another library could write to. `jit` sees all writes itself."""
        for value in leaves(reachable):
            if is_real(array := innermost(value)) and array.size:
                entry.seals.append(self.seals.of(arrays.describe(array)))
        while self._unsealed:
            self.exposed.append(self.seals.of(self._unsealed.pop()))

    def _hide(self, results: Sequence[object], may_be_views: bool) -> set[int]:
        """Of results that are about to get their slots. Returns the ids of the hidden ones."""
        hidden = set()
        for slot, result in enumerate(results, self.slots):
            if is_inexact_array(result) and not (
                may_be_views and self._inputs.touches(arrays.describe(innermost(result)))
            ):
                self._hidden.add(slot)
                hidden.add(id(result))
        return hidden

    def apply(self, op: Definition, arguments: list) -> object:
        sources: list[Source] = []
        traced = list(arguments)
        hidden: set[int] = set()
        for position in op.schema.array_positions:
            if type(value := arguments[position]) is list:
                arguments[position] = value = list(value)
            for member, each in enumerate(value) if type(value) is list else ((None, value),):
                if type(each) is Taped and each.level is self:
                    sources.append((position, member, each.slot))
                    hidden.update([id(each.primal)] if each.slot in self._hidden else ())
                    if member is None:
                        arguments[position] = each.primal
                    else:
                        value[member] = each.primal
        if self._bit_slots and any(slot in self._bit_slots for _, _, slot in sources):
            raise TypeError(
                f"{op.name}: a bfloat16 result holds bits, and can only be an output of dk.vjp"
            )
        if op.rules.updates and self._stretch is not None:
            raise updates_in_graph(op.name)
        result = op.schema.invoke(op, arguments)
        self.expect_traceable(op.name, members := members_of(result))
        if self._seals_all:
            hidden |= self._hide(members, len(hidden) < len(sources))
        if self._stretch is not None:
            self._note_equation(self._stretch, op, traced, members)
        else:
            recalls = {
                position: statics.remembered(arguments[position])
                for position in op.schema.static_positions
                if type(arguments[position]) not in statics.UNCHANGING
            }
            slots = range(self.slots, self.slots + len(members))
            self.entries.append(
                entry := Entry(op.name, op, [*arguments, result], sources, slots, recalls)
            )
            if self._seals_all:
                saved = leaves(
                    [entry.values[n] for n in entry.saved() if n not in op.rules.private]
                )
                self._seal(entry, [each for each in saved if id(each) not in hidden])
        if members is result:
            return rebuilt(result, [self.trace(member) for member in members])
        return self.trace(result, op.rules.returns_bfloat16)

    @property
    def is_checkpointing(self) -> bool:
        return self._stretch is not None

    def add_graph(
        self,
        function: Callable[..., object],
        operands: Sequence[object],
        results: Sequence[object],
        moving: Sequence[bool],
        rule: tuple[Pull, list] | None,
    ) -> list:
        """An op that holds graphs has run. Under a checkpoint it has no rule or saved values."""
        own = [(n, x) for n, x in enumerate(operands) if type(x) is Taped and x.level is self]
        if self._seals_all:
            self._hide([x if flag else None for x, flag in zip(results, moving)], True)
        if rule is None:
            assert self._stretch is not None
            self._note_equation(self._stretch, function, operands, results)
        else:
            slots = range(self.slots, self.slots + len(results))
            sources: list[Source] = [(n, None, x.slot) for n, x in own]
            self.entries.append(entry := Entry(function.__name__, *rule, sources, slots))
            hidden = {n for n, x in own if x.slot in self._hidden}
            seen = [x for n, x in enumerate(operands) if n not in hidden]
            seen += [x for x, flag in zip(results, moving) if not flag]
            reachable: Regions[None] = Regions()
            for array in device_arrays(seen) if self._seals_all else ():
                reachable.add(array, None)
            shared = (x for x in entry.values if any(map(reachable.touches, device_arrays(x))))
            self._seal(entry, list(shared))
        traced = [self.trace(x if flag else None) for x, flag in zip(results, moving)]
        return [x if each is None else each for x, each in zip(results, traced)]

    def _variable(self, entry: Entry, stretch: Stretch, leaf: Tree) -> object:
        own = type(leaf) is Taped and leaf.level is self
        if own and leaf.slot in stretch.made:
            return stretch.made[leaf.slot]
        if type(leaf) is not Number and not arrays.is_device_array(innermost(leaf)):
            return leaf
        value = leaf.primal if own else leaf
        if (key := (id(value), own and leaf.slot + 1)) not in stretch.known:
            stretch.known[key] = Variable(getattr(value, "shape", None), object)
            stretch.inputs.append(stretch.known[key])
            stretch.traced += [len(entry.values)] * own
            entry.sources += [(len(entry.values), None, leaf.slot)] if own else []
            entry.values.append(value)
            if self._seals_all and not (own and leaf.slot in self._hidden):
                self._seal(entry, [value])
        return stretch.known[key]

    def _note_equation(
        self, entry: Entry, function: Callable[..., object], arguments: Sequence, results: Sequence
    ) -> None:
        stretch = entry.rule
        assert isinstance(stretch, Stretch)
        template = substituted(arguments, lambda leaf: self._variable(entry, stretch, leaf))
        made = [Variable(x.shape, x.dtype) if hasattr(x, "dtype") else None for x in results]
        stretch.made.update({slot: each for slot, each in enumerate(made, self.slots) if each})
        listed = [each for each, x in zip(made, results) for _ in leaves(x)]
        stretch.add(Equation.of(function, template, listed))
        for variable, x in zip(made, results) if self.recording else ():
            if (
                variable and x.dtype.kind not in "fc"
            ):  # a mask, which costs a recording nothing to keep
                stretch.known[id(x), False] = variable
                stretch.kept.append(x)

    @contextmanager
    def checkpointed(self) -> Iterator[None]:
        if self._stretch is not None:
            assert isinstance(self._stretch.rule, Stretch)
            with self._stretch.rule.region("checkpoint"):
                yield
            return
        self._stretch = entry = Entry(
            "checkpoint", stretch := Stretch(), [], [], range(self.slots, 0)
        )
        self.entries.append(entry)
        try:
            yield
        finally:
            self._stretch, entry.slots = None, range(entry.slots.start, self.slots)
            stretch.known, stretch.kept = {}, []

    def _savers(self, array: Strided) -> list[tuple[Entry, int]]:
        """Entries are indexed only now, so that a tape which sees no write pays nothing."""
        for entry in self.entries[self._indexed :]:
            for position in entry.saved()[self._indexed_values :]:
                for saved in device_arrays(entry.values[position]):
                    self._saved.add(saved, (weakref.ref(entry), position))
            is_open = entry is self._stretch
            self._indexed += not is_open
            self._indexed_values = len(entry.values) * is_open
        found = []
        for labels in self._saved.sharing(array):
            found += [(alive, position) for ref, position in labels if (alive := ref())]
            labels.clear()
        stretch = self._stretch and self._stretch.rule
        if isinstance(stretch, Stretch) and (
            found or any(map(array.overlaps, device_arrays(stretch.kept)))
        ):
            stretch.known = {}
        return found

    def preserve(self, array: Strided) -> None:
        copies: dict[int, tuple[object, Array]] = {}

        def kept(leaf: Array) -> object:
            if not any(map(array.shares_elements, device_arrays(leaf))):
                return leaf
            if id(leaf) not in copies:
                copies[id(leaf)] = leaf, copy(leaf)
            return copies[id(leaf)][1]

        def released(seals: list[Seal]) -> list[Seal]:
            touched = [seal for seal in seals if seal.array.shares_elements(array)]
            if touched and self.seals.broken(touched):
                return []
            seals[:] = [seal for seal in seals if not seal.array.shares_elements(array)]
            return touched

        if not self.entries:
            return
        for entry, position in self._savers(array):
            released(entry.seals)
            entry.values[position] = substituted(entry.recalled()[position], kept)
            if position in entry.recalls:
                entry.recalls[position] = statics.remembered(entry.values[position])
        self._unsealed += [seal.array for seal in released(self.exposed)]

    def note_write(self, array: Strided) -> None:
        """A write that came with no time to `preserve`."""
        if modes.current().recording is self.recording and self.entries:
            for entry, _ in self._savers(array):
                entry.is_overwritten = True
