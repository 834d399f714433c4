"""Replaying steps as CUDA graphs.

A graph fixes its addresses. In a loop, CuPy's pool hands the same few out again and again, so a
graph is built for each set of addresses that comes twice, and nothing is copied in or out. Steps
that take a number, or an address that never comes again, are launched between the graphs.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence

from cupy.cuda import get_current_stream

from dpkernels.runtime.backend import Command, play
from dpkernels.runtime.cuda import captures, nodes

_SHORTEST = 3  # steps, for which a graph is launched sooner than they are
_REMEMBERED = 16  # sets of addresses


class _Piece:
    """Steps in a row, and their graphs by the addresses that they use."""

    def __init__(self, calls: Sequence[Command], steady: bool) -> None:
        self.calls, self._as_graph = calls, steady and len(calls) >= _SHORTEST
        self._slots = sorted({slot for call in calls for slot, _ in call.pointers})
        self._graphs: dict[tuple, list[nodes.Part] | None] = {}
        self._lock = threading.Lock()
        self._strangers = 0  # the calls in a row whose addresses were new

    def run(self, values: Sequence[object], stream: int) -> set[int] | None:
        """Returns the slots whose addresses have turned out never to repeat."""
        if not self._as_graph:
            play(self.calls, values)
            return None
        key = tuple([values[slot] for slot in self._slots])
        with self._lock:
            if key in self._graphs:
                self._strangers = 0
                if (parts := self._graphs[key]) is None:
                    parts = self._graphs[key] = nodes.built(self.calls, values)
                for part in parts:
                    part(stream)
                return None
            self._strangers += 1
            self._graphs[key] = None
            if len(self._graphs) > _REMEMBERED:
                del self._graphs[next(iter(self._graphs))]
            seen = list(self._graphs) if self._strangers >= _REMEMBERED else []
        play(self.calls, values)
        kinds = {slot: len(set(each)) for slot, each in zip(self._slots, zip(*seen))}
        return {slot for slot, count in kinds.items() if 2 * count > max(kinds.values())}


class Replay:
    def __init__(self, calls: Sequence[Command]) -> None:
        self._calls = calls
        self._restless: set[int] = set()
        self._pieces = self._cut()

    def _cut(self) -> list[_Piece]:
        def is_steady(call: Command) -> bool:
            return not call.numbers and self._restless.isdisjoint(slot for slot, _ in call.pointers)

        return [
            _Piece(list(run), steady) for steady, run in itertools.groupby(self._calls, is_steady)
        ]

    def __call__(self, *values: object) -> None:
        if captures.is_capturing(stream := get_current_stream().ptr):
            captures.keep_with_graph(self._calls)
            play(self._calls, values)
            return
        for piece in self._pieces:
            if restless := piece.run(values, stream):
                self._restless |= restless
                self._pieces = self._cut()
