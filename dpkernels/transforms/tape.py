"""Recording for reverse mode: the list of op calls that produced the traced arrays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from dpkernels.core import statics
from dpkernels.core.op import Op
from dpkernels.core.tracer import Level, Tracer, device_arrays, innermost, is_real_array, members_of
from dpkernels.plumbing.trees import leaves, rebuilt
from dpkernels.runtime import arrays, writes
from dpkernels.runtime.geometry import Array, Strided
from dpkernels.transforms.seals import Seal, Seals, is_real


class Taped(Tracer):
    __slots__ = ("slot",)

    def __init__(self, primal: Array, tape: Tape, slot: int) -> None:
        self.primal, self.level, self.slot = primal, tape, slot
        self.on_host = self.is_number = False


class Call(NamedTuple):
    op: Op
    arguments: list[Any]
    result: Any
    sources: list[tuple[int, int | None, int]]  # argument, member if it is a list, slot
    slots: range  # of its results
    statics: list[tuple[int, statics.Recall]]
    seals: list[Seal]  # of what it has saved, where the user can write

    def saved(self) -> list[object]:
        """What its gradient reads."""
        rules, moving = self.op.rules, {position for position, *_ in self.sources}
        read = range(len(self.arguments)) if rules.reads is None else rules.reads(moving)
        found = [each for position, each in enumerate(self.arguments) if position in read]
        return [*found, self.result] if rules.reads_result else found

    def recalled(self) -> list[Any]:
        """The arguments as they were at the call."""
        arguments = list(self.arguments)
        for position, recall in self.statics:
            arguments[position] = recall()
        return arguments


class Stretch(NamedTuple):
    """The calls of a checkpointed function, without their results."""

    entries: list[Call | Stretch]
    slots: range


Entry = Call | Stretch


def calls_in(entry: Entry) -> Iterator[Call]:
    if isinstance(entry, Call):
        yield entry
    else:
        for each in entry.entries:
            yield from calls_in(each)


class Tape(Level):
    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self.slots = 0
        self.overwritten: set[int] = set()  # by last slot, the entries whose arrays have changed
        self._bit_slots: set[int] = set()
        self._saved: writes.Regions[int] = writes.Regions()
        self._entries_in_saved = 0
        self.seals = Seals()
        self.exposed: list[Seal] = []  # results that the user holds as plain arrays
        self.checkpoints = 0  # that are open, and whose calls will read all their arguments again
        self._hidden: set[int] = set()  # the slots whose memory the user cannot reach
        writes.watch(self)

    def expose(self, value: Array) -> None:
        if self.open and self.recording is None and is_real(array := innermost(value)):
            self.exposed.append(self.seals.of(arrays.describe(array)))

    def _seal(self, call: Call) -> None:
        """The arrays that the user could write to. `jit` sees all writes itself."""
        arguments, hidden = call.arguments, set()
        for position, member, slot in call.sources:
            if slot in self._hidden:
                hidden.add(
                    id(arguments[position] if member is None else arguments[position][member])
                )
        may_be_view = len(hidden) < len(call.sources)
        for slot, result in zip(call.slots, members_of(call.result)):
            if is_real_array(result) and not (may_be_view and self.is_input(result)):
                self._hidden.add(slot)
                hidden.add(id(result))
        for value in leaves(arguments if self.checkpoints else call.saved()):
            if id(value) not in hidden and is_real(array := innermost(value)) and array.size:
                call.seals.append(self.seals.of(arrays.describe(array)))

    def trace(self, value: object, bfloat16: bool = False) -> Any:
        """Give a result the next slot. Only real floating-point arrays carry a gradient."""
        self.slots += 1
        kind = value.dtype.kind if hasattr(value, "dtype") else None
        if kind == "c":
            raise TypeError("gradients through complex arrays are not supported")
        if bfloat16 and kind == "u":
            self._bit_slots.add(self.slots - 1)
        return Taped(value, self, self.slots - 1) if kind == "f" or bfloat16 else value  # type: ignore[arg-type]

    constant = trace

    def apply(self, op: Op, arguments: list[Any]) -> Any:
        sources: list[tuple[int, int | None, int]] = []
        for position in op.schema.array_positions:
            value = arguments[position]
            if type(value) is Taped:
                if value.level is self:
                    sources.append((position, None, value.slot))
                    arguments[position] = value.primal
            elif type(value) is list:
                arguments[position] = value = list(value)
                for member, each in enumerate(value):
                    if type(each) is Taped and each.level is self:
                        sources.append((position, member, each.slot))
                        value[member] = each.primal
        if self._bit_slots and any(slot in self._bit_slots for _, _, slot in sources):
            raise TypeError(
                f"{op.name}: a bfloat16 result holds bits, and can only be an output of dk.vjp"
            )
        result = op.schema.invoke(op, arguments)
        kept = [
            (position, statics.remembered(arguments[position]))
            for position in op.schema.static_positions
            if type(arguments[position]) not in statics.UNCHANGING
        ]
        self.expect_traceable(op.name, members := members_of(result))
        slots = range(self.slots, self.slots + len(members))
        self.entries.append(call := Call(op, arguments, result, sources, slots, kept, []))
        if self.recording is None:
            self._seal(call)
        if members is result:
            return rebuilt(result, [self.trace(member) for member in result])
        return self.trace(result, op.rules.returns_bfloat16)

    def replace_last(self, entries: list[Entry]) -> None:
        """Put a stretch of these entries in the place of as many at the tape's end."""
        start, self.slots = len(self.entries) - len(entries), self.slots + 1
        if any(entry.slots.stop - 1 in self.overwritten for entry in entries):
            self.overwritten.add(self.slots - 1)
        self.entries[start:] = [Stretch(entries, range(entries[0].slots.start, self.slots))]
        self._entries_in_saved = min(self._entries_in_saved, start)

    def note_write(self, array: Strided) -> None:
        """Entries are indexed only now, so that a tape which sees no write pays nothing."""
        for entry in self.entries[self._entries_in_saved :]:
            whole = [call.arguments for call in calls_in(entry)]
            once = isinstance(entry, Call) and not self.checkpoints
            for saved in device_arrays(entry.saved() if once else whole):  # type: ignore[union-attr]
                self._saved.add(saved, entry.slots.stop - 1)
            self._entries_in_saved += 1
        for slots in self._saved.sharing(array):
            self.overwritten.update(slots)
            slots.clear()
