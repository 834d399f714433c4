"""Prepared calls: one pass over the arguments finds a program, and only a miss validates."""

import collections
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Protocol

from dpkernels.core.signatures import STATIC, Signers, UnsignedError
from dpkernels.runtime import modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.programs.program import STALE, Program
from dpkernels.runtime.programs.recording import Recording
from dpkernels.settings import RAW_DEBUG, RAW_DEVICE, RAW_TUNING, raw

UNPREPARED = object()
_MOST_VARIANTS = 4  # of one key: for other overlaps, or other values in a description
_RESTLESS = 16  # misses in a row, after which a signature is unlikely to come again
_MOST_STRANGERS = 4096
_options = operator.attrgetter("checked", "poison", "precision")  # of a mode, which change steps


class Runnable(Protocol):
    """A program, whose `run` may answer STALE."""

    @property
    def run(self) -> Callable[[tuple], object]: ...

    def timed(self) -> Callable[[tuple], object]: ...


class Capacity:
    """Bounds the keys of the caches that share it, by dropping the oldest."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.RLock()
        self._entries: collections.deque[tuple[dict, Hashable]] = collections.deque()

    def put(self, cache: dict, key: Hashable, program: Runnable) -> None:
        with self._lock:
            if key not in cache:
                self._entries.append((cache, key))
            cache[key] = (program, *cache.get(key, ()))[:_MOST_VARIANTS]
            if len(self._entries) > self._most:
                oldest, its_key = self._entries.popleft()
                del oldest[its_key]


_FOR_ALL_OPS = Capacity(4096)


class Programs:
    """The programs of one function. Its arguments' signers are given by position and by name."""

    def __init__(
        self,
        function: Callable[[tuple, dict[str, object]], object],
        by_position: Sequence[Signers],
        by_name: Mapping[str, Signers],
        capacity: Capacity = _FOR_ALL_OPS,
        may_wait: bool = False,
    ) -> None:
        """While shapes keep changing, a function that `may_wait` is prepared only for signatures
        that come twice, as preparing doubles the cost of a call."""
        self._may_wait, self._misses = may_wait, 0
        self._strangers: set[int] = set()
        self._function, self.capacity = function, capacity
        self._by_position, self._by_name = list(by_position), by_name
        self.cache: dict[Hashable, tuple[Runnable, ...]] = {}

    def signers(self, count: int, keywords: Iterable[str]) -> list[Signers]:
        positional = (self._by_position + [STATIC] * count)[:count]
        return positional + [self._by_name.get(name, STATIC) for name in keywords]

    def signature(
        self, given: tuple, keywords: dict[str, object]
    ) -> tuple[tuple, list[Signers], tuple]:
        """The key, and the signers and values of all arguments. Raises UnsignedError."""
        mode, signers = modes.current(), self._by_position
        key = [raw(RAW_TUNING), raw(RAW_DEBUG), raw(RAW_DEVICE)]
        if mode is not modes.PLAIN and (options := _options(mode)) != _options(modes.PLAIN):
            key.append((modes.Mode, *options))
        if keywords or len(given) > len(signers):
            signers = self.signers(len(given), keywords)
            given += tuple(keywords.values())
            key.append((dict, *keywords))
        for table, value in zip(signers, given):
            key.append(table[type(value)](value))
        return tuple(key), signers, given

    def run(self, given: tuple, keywords: dict[str, object]) -> object:
        """The function's result, or UNPREPARED if nothing was done."""
        if (mode := modes.current()).recording is not None:
            return UNPREPARED
        try:
            key, signers, given = self.signature(given, keywords)
        except UnsignedError:
            return UNPREPARED
        for program in self.cache.get(key, ()):
            result = program.timed()(given) if mode.profiles else program.run(given)
            if result is not STALE:
                self._misses = 0
                return result
        return self._miss(key, signers, given, tuple(keywords))

    def _miss(self, key: tuple, signers: list[Signers], given: tuple, names: tuple) -> object:
        self._misses += 1
        if self._may_wait and self._misses > _RESTLESS and hash(key) not in self._strangers:
            if len(self._strangers) >= _MOST_STRANGERS:
                self._strangers.clear()
            self._strangers.add(hash(key))
            return UNPREPARED
        program = self.record(signers, given, names)
        return UNPREPARED if program is None else self.first_run(key, program, given)

    def first_run(self, key: tuple, program: Runnable, given: tuple) -> object:
        try:
            result = program.timed()(given) if modes.current().profiles else program.run(given)
        finally:  # a guard may let the first run pass, which must be this one
            self.capacity.put(self.cache, key, program)
        if result is STALE:
            raise RuntimeError(
                "a kernel's constant, or an array that describes the call (such as a table's "
                "sizes), changed during the call; did another thread change it?"
            )
        return result

    def virtual(self, recording: Recording, signers: list[Signers], given: tuple) -> list:
        return [t.virtual(v, recording, (n,)) for n, (t, v) in enumerate(zip(signers, given))]

    def call(self, virtual: list, names: tuple) -> object:
        count = len(virtual) - len(names)
        return self._function(tuple(virtual[:count]), dict(zip(names, virtual[count:])))

    def record(self, signers: list[Signers], given: tuple, names: tuple) -> Runnable | None:
        recording = Recording()
        try:
            virtual = self.virtual(recording, signers, given)
            queues = len({id(buffer.whole.device) for buffer in recording.outside})
            if queues > 1 or not (queues or any(isinstance(each, Device) for each in virtual)):
                return None  # on several queues a call moves its arrays; on none it gives NumPy's
            with recording.opened():
                result = self.call(virtual, names)
            return Program(recording, result)
        finally:
            recording.discard()
