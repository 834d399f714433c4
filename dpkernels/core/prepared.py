"""Prepared calls: one pass over the arguments finds a program, and only a miss validates."""

import collections
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from dpkernels.core.signatures import STATIC, Signers, UnsignedError
from dpkernels.runtime import modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.programs.program import STALE, Program
from dpkernels.runtime.programs.recording import Recording
from dpkernels.settings import RAW_DEBUG, RAW_DEVICE, RAW_TUNING, raw

UNPREPARED = object()
_MOST_VARIANTS = 4  # of one key: for other overlaps, or other values in a description


class Shelf:
    """Bounds the keys of the caches that share it, by dropping the oldest."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._lock = capacity, threading.RLock()
        self._entries: collections.deque[tuple[dict, Hashable]] = collections.deque()

    def put(self, cache: dict, key: Hashable, program: Program) -> None:
        with self._lock:
            if key not in cache:
                self._entries.append((cache, key))
            cache[key] = (program, *cache.get(key, ()))[:_MOST_VARIANTS]
            if len(self._entries) > self._capacity:
                oldest, its_key = self._entries.popleft()
                del oldest[its_key]


_OPS_SHELF = Shelf(4096)


class Programs:
    """The programs of one function. Its arguments' signers are given by position and by name."""

    def __init__(
        self,
        function: Callable[[tuple, dict[str, Any]], Any],
        by_position: Sequence[Signers],
        by_name: Mapping[str, Signers],
        shelf: Shelf = _OPS_SHELF,
    ) -> None:
        self._function, self._shelf = function, shelf
        self._by_position, self._by_name = list(by_position), by_name
        self._cache: dict[Hashable, tuple[Program, ...]] = {}

    def signers(self, count: int, keywords: Iterable[str]) -> list[Signers]:
        positional = (self._by_position + [STATIC] * count)[:count]
        return positional + [self._by_name.get(name, STATIC) for name in keywords]

    def run(self, given: tuple, keywords: dict[str, Any]) -> Any:
        """The function's result, or UNPREPARED if nothing was done."""
        mode, signers = modes.current(), self._by_position
        key = [raw(RAW_TUNING), raw(RAW_DEBUG), raw(RAW_DEVICE)]
        if mode is not modes.PLAIN:
            if mode.recording is not None or mode.mapped:
                return UNPREPARED
            if mode.checked or mode.poison is not None:
                key.append((modes.Mode, mode.checked, mode.poison))
        if keywords or len(given) > len(signers):
            signers = self.signers(len(given), keywords)
            given += tuple(keywords.values())
            key.append((dict, *keywords))
        try:
            for table, value in zip(signers, given):
                key.append(table[type(value)](value))
        except UnsignedError:
            return UNPREPARED
        for program in self._cache.get(frozen := tuple(key), ()):
            result = program.run_timed(given) if mode.profiles else program.run(given)
            if result is not STALE:
                return result
        return self._miss(frozen, signers, given, tuple(keywords))

    def _miss(self, key: tuple, signers: list[Signers], given: tuple, names: tuple) -> Any:
        recording = self.new_recording()
        try:
            program = self.record(recording, self.virtual(recording, signers, given), names, key)
        finally:
            recording.release()
        if program is None:
            return UNPREPARED
        try:
            result = program.run_timed(given) if modes.current().profiles else program.run(given)
        finally:  # a guard may let the first run pass, which must be this one
            self._shelf.put(self._cache, key, program)
        if result is STALE:
            raise RuntimeError("a kernel's constant or a description changed while it was recorded")
        return result

    def virtual(self, recording: Recording, signers: list[Signers], given: tuple) -> list:
        return [t.virtual(v, recording, (n,)) for n, (t, v) in enumerate(zip(signers, given))]

    def call(self, virtual: list, names: tuple) -> Any:
        count = len(virtual) - len(names)
        return self._function(tuple(virtual[:count]), dict(zip(names, virtual[count:])))

    def new_recording(self) -> Recording:
        return Recording()

    def record(
        self, recording: Recording, virtual: list, names: tuple, key: tuple
    ) -> Program | None:
        queues = len({id(buffer.whole.device) for buffer in recording.outside})
        if queues > 1 or not (queues or any(isinstance(each, Device) for each in virtual)):
            return None  # a call on several queues moves its arrays, and one on none gives NumPy's
        with recording.opened():
            result = self.call(virtual, names)
        return Program(recording, result)
