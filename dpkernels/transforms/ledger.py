"""Following a function's writes under `grad`, `jvp` and `vmap`.

The ledger sees each op that the function calls. It lists the writes that matter, in order, and
brings an array up to date with them when that is next used, under whatever name or view.
"""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeVar, cast

from dpkernels.core.definition import Definition
from dpkernels.core.tracer import (
    Level,
    Tracer,
    device_arrays,
    innermost,
    is_differentiated,
    levels_of,
    members_of,
    open_levels,
    tick,
    without_levels,
)
from dpkernels.errors import UntraceableError, unbatched_write
from dpkernels.functions.elementwise.catalogue import copy
from dpkernels.plumbing.trees import leaves, substituted
from dpkernels.runtime import arrays, modes, writes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.recording import current_stage
from dpkernels.runtime.regions import Regions
from dpkernels.runtime.strided import Strided
from dpkernels.transforms import foreign
from dpkernels.transforms.overlays import Relocation, assigned, batches_of, overlaid

T = TypeVar("T")


class _Patch(NamedTuple):
    value: Array  # the target, as it was right after the write
    # The levels that had made this memory. A plain alias of it comes from `stop_gradient`, or is
    # the caller's own input, and so stays a constant to them.
    private: frozenset[Level]


class _RawWrite(NamedTuple):
    writer: str


class _Event(NamedTuple):
    array: Strided  # which keeps the memory alive, so that its address means nothing else
    change: _Patch | _RawWrite | Relocation


def _derivatives(value: object) -> set[Level]:
    return {level for level in levels_of(value) if level.differentiates}


def _without_derivatives(value: T) -> T:
    return without_levels(value, lambda level: level.differentiates)


def _without_closed(value: T) -> T:
    return without_levels(value, lambda level: not level.open)


def _memory(value: object) -> Strided:
    return arrays.describe(innermost(value))


class Ledger:
    def __init__(self) -> None:
        recording = modes.current().recording
        around = (level for level in open_levels.get() if level.recording is recording)
        self._levels = weakref.WeakSet(around)  # closed ones too, as a tape may yet be used
        self._markers: dict[Level, Callable[[], Tracer]] = {}  # of the open vmaps
        self.hooks = ExitStack()  # which refuse dpnp's and CuPy's functions on such memory
        self._times: list[int] = []
        self._events: list[_Event | None] = []
        self._last_patches: dict[tuple, int] = {}
        self._changed: Regions[None] = Regions()
        self._adopted: Regions[Level] = Regions()  # plain memory that has got traced values
        self._plain: dict[tuple, tuple[int, Array]] = {}  # by geometry: as of when it is what
        self._allocations: list[tuple[int, Strided]] = []

    @contextmanager
    def following(self, level: Level | None, marker: Callable[[], Tracer] | None) -> Iterator[None]:
        self._levels.update([level] if level else [])
        self._markers.update({level: marker} if level and marker else {})
        try:
            with writes.followed_by(self):
                yield
        finally:
            self._markers.pop(level, None)  # type: ignore[arg-type]

    def _log(self, array: Strided, change: _Patch | _RawWrite | Relocation) -> None:
        if isinstance(change, _Patch):
            if (earlier := self._last_patches.get(array.elements)) is not None:
                self._events[earlier] = None
            self._last_patches[array.elements] = len(self._events)
        self._times.append(tick())
        self._events.append(_Event(array, change))
        if not self._changed:
            self.hooks.enter_context(foreign.intercepted())
        self._changed.add(array, None)

    def _patched(self, x: Array, patch: _Patch) -> Array:
        own = _derivatives(x)
        value = without_levels(_without_closed(patch.value), (patch.private - own).__contains__)
        if not own and not _derivatives(value):
            return x
        for level in _derivatives(value) - own:
            self._adopted.add(_memory(x), level)
        return overlaid(x, value)

    def _after(self, x: Array, since: int) -> Array:
        array = _memory(x)
        for event in filter(None, self._events[bisect.bisect_right(self._times, since) :]):
            if not event.array.shares_elements(array):
                continue
            if isinstance(event.change, _Patch):
                x = self._patched(x, event.change)
            elif isinstance(event.change, _RawWrite):
                if _derivatives(x):
                    raise RuntimeError(
                        f"a traced array was overwritten by {event.change.writer}, through a plain "
                        "alias such as dk.stop_gradient gives, and then used; write to a copy"
                    )
            elif event.change.marker.level.open:
                array = _memory(x := event.change.applied(x))
        return x

    def _current(self, leaf: object) -> object:
        stage = current_stage()
        if stage is not None and isinstance(leaf, Tracer) and leaf.level.depth < stage.depth:
            leaf = stage.lifted(leaf)
        if not arrays.is_device_array(innermost(leaf)):
            return leaf
        if not self._changed.touches(array := _memory(leaf)):
            return leaf
        x = cast(Array, leaf)
        if isinstance(x, Tracer):
            found = self._after(x if x.successor is None else _without_closed(x.successor), x.since)
            x.since, x.successor = tick(), cast(Tracer, found) if found is not x else None
        else:
            since, known = self._plain.get(array.elements, (0, x))
            found = self._after(_without_closed(known), since)
            self._plain[array.elements] = tick(), found
        if found is x or not isinstance(found, Tracer):
            return found if isinstance(x, Tracer) else x  # a constant may have replaced all of it
        return found.twin(getattr(x, "on_host", False), getattr(x, "is_number", False))

    def current(self, value: T) -> T:
        if not self._events:
            return value
        with writes.followed_by(None):
            return substituted(value, self._current)

    def _is_adopted(self, array: Strided, level: Level | None = None) -> bool:
        levels = (each for labels in self._adopted.sharing(array) for each in labels)
        return any(each.open if level is None else each is level for each in levels)

    def detached(self, value: Array) -> Array:
        if not self._adopted or not any(map(self._is_adopted, device_arrays(value))):
            return value
        with writes.followed_by(None):
            return copy(value)

    def expect_plain(self, user: str, array: Strided) -> None:
        if self._changed.touches(array) and isinstance(
            self.current(arrays.view(array, array.shape, array.strides)), Tracer
        ):
            raise UntraceableError(
                f"{user}: this array has been given traced values, as by y += x or y[i] = x, and "
                "so cannot leave the library's ops; use dk's functions, or dk.stop_gradient(y)"
            )

    def note_allocation(self, result: object, operands: object = ()) -> None:
        for leaf in leaves(result) if self._markers else ():
            shared = not self._markers.keys() <= set(levels_of(leaf))
            for array in device_arrays(leaf) if shared else ():
                if not any(map(array.overlaps, device_arrays(operands))):
                    self._allocations.append((tick(), array.flat(*array.reach()).on(None)))

    def _allocation(self, writer: str, array: Strided, batch: Level) -> Strided:
        """Examples may write to memory that they share only if it was made inside the `vmap`."""
        low, high = array.byte_range()
        for time, whole in reversed(self._allocations):
            if time < batch.depth:
                break
            first, end = whole.byte_range()
            if first <= low and high <= end and whole.dtype == array.dtype:
                return whole.on(array.owner)
        raise unbatched_write(writer)

    def _give_batches(self, writer: str, target: Array, needed: set[Level]) -> None:
        lacking = [batch for batch in self._markers if batch not in levels_of(target)]
        if lacking and not arrays.is_device_array(innermost(target)):
            raise unbatched_write(writer)
        for batch in lacking if target.size else ():
            self._allocation(writer, _memory(target), batch)
        for batch in (each for each in lacking if each in needed and target.size):
            whole = self._allocation(writer, _memory(self._current(target)), batch)
            self._log(whole, moved := Relocation.of(whole, self._markers[batch]()))
            self._allocations.append((tick(), moved.copies.flat(*moved.copies.reach()).on(None)))

    def _preserve(self, array: Strided) -> None:
        """An inner tape's copy is an op to the outer ones."""
        for level in sorted(self._levels, key=lambda each: -each.depth):
            level.preserve(array)

    def is_watched(self, array: Strided) -> bool:
        """Whether a plain write to it would change a traced array."""
        opened = (level for level in self._levels if level.open)
        return self._changed.touches(array) or any(level.is_exposed(array) for level in opened)

    def _overwrite(self, writer: str, array: Strided) -> None:
        self._preserve(array)
        if self.is_watched(array):
            self._log(array, _RawWrite(writer))

    def before_raw_write(self, user: str, array: Strided) -> None:
        with writes.followed_by(None):
            for batch in self._markers if array.nbytes else ():
                self._allocation(user, array, batch)
            self._overwrite(user, array)

    def before_effect(self, user: str, target: Array) -> None:
        """`before_raw_write`, for an array that may be batched."""
        with writes.followed_by(None):
            self._give_batches(user, target, set())
            self._overwrite(user, _memory(target))

    def _write(self, op: Definition, given: tuple, keywords: dict[str, object]) -> object:
        originals, values = op.schema.targets(given, keywords), op.schema.bind(given, keywords)
        needed = {
            batch
            for leaf in leaves(substituted(values, self._current))
            for batch in batches_of(leaf)
        }
        for target in originals:
            self._give_batches(op.name, cast(Array, self._current(target)), needed)
        values = substituted(values, self._current)
        targets = list(leaves([values[position] for position in op.schema.mutated]))
        memories, differentiated = (
            list(device_arrays(targets)),
            any(map(is_differentiated, leaves(values))),
        )
        if op.rules.pure is None or len(memories) < len(targets):
            for array in () if differentiated else memories:
                self._overwrite(op.name, array)
            with writes.known_to(self._levels):
                return op.schema.invoke(op, values)
        follows = differentiated or any(map(self.is_watched, memories))
        meanings = members_of(op.schema.invoke(op.rules.pure, values)) if follows else ()
        for array in memories:
            self._preserve(array)
        plain = substituted(values, _without_derivatives)
        with writes.known_to(self._levels):
            results = op.schema.invoke(op, plain)
        outs, plain_outs = (members_of(each[op.schema.mutated[0]]) for each in (values, plain))
        for target, constant, meaning in zip(outs, plain_outs, meanings):
            if target is not None and target.size:
                self._patch(target, assigned(constant, meaning))
        if results is None:
            return None
        remaining = iter(originals)
        found = [
            next(remaining) if out is not None else each
            for out, each in zip(outs, meanings or members_of(results))
        ]
        return tuple(found) if isinstance(results, tuple) else found[0]

    def _patch(self, target: Array, value: Array) -> None:
        array, own = _memory(target), _derivatives(target)
        private = frozenset(level for level in own if not self._is_adopted(array, level))
        for level in _derivatives(value) - own:
            self._adopted.add(array, level)
        self._log(array, _Patch(value, private))

    def call(self, op: Definition, given: tuple, keywords: dict[str, object]) -> object:
        token = writes.follower.set(None)
        try:
            if op.mutates and op.schema.targets(given, keywords):
                return self._write(op, given, keywords)
            if self._events:
                given, keywords = substituted((given, keywords), self._current)
            result = op(*given, **keywords)
            if self._markers and op.built_in:
                self.note_allocation(result, (given, keywords))
            return result
        finally:
            writes.follower.reset(token)


def current_ledger() -> Ledger | None:
    return cast(Ledger | None, writes.follower.get())


def run_followed(
    function: Callable[[], T],
    level: Level | None = None,
    marker: Callable[[], Tracer] | None = None,
) -> T:
    """The user's code, under a level. A `vmap` gives a marker, as `Relocation` has."""
    outer = current_ledger()
    ledger = outer or Ledger()
    with ExitStack() if outer else ledger.hooks, ledger.following(level, marker):
        return ledger.current(function())
