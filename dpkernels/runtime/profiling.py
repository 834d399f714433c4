"""`profile`: the time of every launch, library call, fill and copy."""

from __future__ import annotations

import functools
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from dpkernels.plumbing.files import saving, user_path
from dpkernels.runtime import modes
from dpkernels.runtime.backend import Device

T = TypeVar("T")
Listing = Callable[[], str]


@dataclass(frozen=True)
class Event:
    """Times are the device's, in seconds; `start` counts from the start of the profile."""

    name: str
    start: float
    seconds: float
    device: Device
    _listing: Listing | None = field(repr=False, compare=False)

    @property
    def source(self) -> str | None:
        """The text of the kernel, if the event is a launch."""
        return self._listing() if self._listing else None


class Profile:
    def __init__(self) -> None:
        self._opened = time.perf_counter()
        self._origins: dict[Device, tuple[float, object]] = {}
        self._pending: list[tuple[str, Device, Listing | None, object, object]] = []
        self._events: list[Event] = []

    def _add(
        self, name: str, device: Device, listing: Listing | None, began: float, *marks: object
    ) -> None:
        self._origins.setdefault(device, (began - self._opened, marks[0]))
        self._pending.append((name, device, listing, marks[0], marks[1]))

    @property
    def events(self) -> list[Event]:
        """In the order of submission. Reading them waits for the device."""
        pending, self._pending = self._pending, []
        for name, device, listing, start, end in pending:
            offset, origin = self._origins[device]
            seconds = device.seconds_between(start, end)
            since = offset + device.seconds_between(origin, start)
            self._events.append(Event(name, since, seconds, device, listing))
        return list(self._events)

    def __repr__(self) -> str:
        events = self.events
        times: dict[str, list[float]] = {}
        for event in events:
            times.setdefault(event.name, []).append(event.seconds)
        rows = sorted(times.items(), key=lambda row: -sum(row[1]))
        rows.append(("total", [event.seconds for event in events]))
        width, whole = max(len(name) for name, _ in rows), sum(rows[-1][1]) or 1
        lines = [
            f"{name:{width}} {len(each):7} {1e3 * sum(each):10.3f} {sum(each) / whole:7.1%}"
            for name, each in rows
        ]
        return "\n".join([f"{'name':{width}}   calls   time, ms   share", *lines])

    def save(self, path: str | os.PathLike) -> None:
        """Write a trace in Chrome's JSON format, which Perfetto opens, with a track per device."""
        tracks = {device: number for number, device in enumerate(self._origins)}
        spans = [
            {
                "name": event.name,
                "ph": "X",
                "pid": 0,
                "tid": tracks[event.device],
                "ts": 1e6 * event.start,
                "dur": 1e6 * event.seconds,
                "args": {"device": event.device.filter_string},
            }
            for event in self.events
        ]
        with saving(user_path(path)) as scratch:
            scratch.write_text(json.dumps({"traceEvents": spans, "displayTimeUnit": "ms"}))


@contextmanager
def profile() -> Iterator[Profile]:
    """Record the device work that this thread does through dpkernels. Print it for a table."""
    opened = Profile()
    with modes.changed(profiles=(*modes.current().profiles, opened._add)):
        yield opened


def _run_timed(
    name: str, device: Device, listing: Listing | None, run: Callable[..., T], *arguments: object
) -> T:
    began, start = time.perf_counter(), device.mark()
    result = run(*arguments)
    end = device.mark()
    for add in modes.current().profiles:
        add(name, device, listing, began, start, end)
    return result


def timed(
    name: str, device: Device, run: Callable[..., T], listing: Listing | None = None
) -> Callable[..., T]:
    """`run` itself, unless a profile is open."""
    if not modes.current().profiles:
        return run
    return functools.partial(_run_timed, name, device, listing, run)
