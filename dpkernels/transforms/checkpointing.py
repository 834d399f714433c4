"""`checkpoint`: a function's calls stay on the tape without their results, and run again later.

Its ops are repeated, and not its Python, so what it closes over needs no care.
"""

import collections
import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from dpkernels.core.tracer import members_of, open_levels
from dpkernels.runtime import modes
from dpkernels.transforms.tape import Call, Entry, Stretch, Tape, calls_in

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _Dropped:
    slot: int


def _changed(call: Call, arguments: list[Any], change: Callable[[Any], Any]) -> list[Any]:
    arguments = list(arguments)
    for position in call.op.schema.array_positions:
        value = arguments[position]
        arguments[position] = list(map(change, value)) if type(value) is list else change(value)
    return arguments


def _each_call(entry: Entry, change: Callable[[Call], Call]) -> Entry:
    if isinstance(entry, Call):
        return change(entry)
    return entry._replace(entries=[_each_call(each, change) for each in entry.entries])


def _without_results(entries: list[Entry]) -> list[Entry]:
    made: dict[int, _Dropped] = {}  # by identity, which also finds masks and constants
    slots: set[int] = set()

    def stripped(call: Call) -> Call:
        arguments = _changed(call, call.arguments, lambda value: made.get(id(value), value))
        for position, member, slot in call.sources:
            if slot in slots and member is None:
                arguments[position] = _Dropped(slot)
            elif slot in slots:
                arguments[position][member] = _Dropped(slot)
        slots.update(call.slots)
        for slot, result in zip(call.slots, members_of(call.result)):
            if hasattr(result, "dtype"):
                made[id(result)] = _Dropped(slot)
        return call._replace(arguments=arguments, result=None)

    return [_each_call(entry, stripped) for entry in entries]


class _Replay:
    """Holds each result only until its last reader has run."""

    def __init__(self, stretch: Stretch) -> None:
        self._values: dict[_Dropped, object] = {}
        self._readers: collections.Counter[_Dropped] = collections.Counter()
        for call in calls_in(stretch):
            _changed(call, call.arguments, self._count)

    def _count(self, value: object) -> None:
        if type(value) is _Dropped:
            self._readers[value] += 1

    def _known(self, value: object) -> object:
        return self._values.get(value, value) if type(value) is _Dropped else value

    def _taken(self, value: object) -> object:
        if type(value) is not _Dropped:
            return value
        self._readers[value] -= 1
        return self._values[value] if self._readers[value] else self._values.pop(value)

    def _run(self, call: Call) -> Call:
        call = call._replace(arguments=_changed(call, call.arguments, self._taken))
        result = call.op.schema.invoke(call.op, call.recalled())
        made = zip(map(_Dropped, call.slots), members_of(result))
        self._values.update({each: value for each, value in made if self._readers[each]})
        return call._replace(result=result)

    def restored(self, entry: Entry) -> Entry:
        """A call with its results. An inner stretch gets its inputs, and stays without its own."""
        if isinstance(entry, Call):
            return self._run(entry)
        supplied = _each_call(
            entry, lambda call: call._replace(arguments=_changed(call, call.arguments, self._known))
        )
        for call in calls_in(entry):
            self._run(call)
        return supplied


def recomputed(stretch: Stretch) -> list[Entry]:
    recording, replay = modes.current().recording, _Replay(stretch)
    with recording.repeating() if recording else contextlib.nullcontext():
        return [replay.restored(entry) for entry in stretch.entries]


def checkpoint(function: Callable[P, T]) -> Callable[P, T]:
    """The same function, of which a gradient keeps only the inputs, and recomputes the rest."""
    if not callable(function):
        raise TypeError(f"checkpoint: expected a function, got {type(function).__name__}")

    @functools.wraps(function)
    def checkpointed(*arguments: P.args, **keywords: P.kwargs) -> T:
        tapes = [(each, len(each.entries)) for each in open_levels.get() if type(each) is Tape]
        for tape, _ in tapes:
            tape.checkpoints += 1
        try:
            result = function(*arguments, **keywords)
        finally:
            for tape, _ in tapes:
                tape.checkpoints -= 1
        for tape, start in tapes:
            if entries := tape.entries[start:]:
                tape.replace_last(_without_results(entries))
        return result

    return checkpointed
