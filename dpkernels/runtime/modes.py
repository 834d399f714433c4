"""How the calls of this thread or task are carried out. One read tells a call all of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from dpkernels.runtime.profiling import Profile
    from dpkernels.runtime.programs.recording import Recording


class Mode(NamedTuple):
    recording: Recording | None = None  # takes the steps, which then do not run
    checked: bool = False  # kernels test their indices
    poison: int | None = None  # fills new arrays, so that an element which nothing writes shows
    profiles: tuple[Profile, ...] = ()
    mapped: tuple[object, ...] = ()  # the vmaps whose function is calling, and not an op's body
    # If given, a recording compiles nothing, but leaves the jobs here and makes no program.
    missing: dict[str, Callable[..., object]] | None = None


PLAIN = Mode()
_mode = ContextVar("mode", default=PLAIN)
current = _mode.get


@contextmanager
def changed(**fields: Any) -> Iterator[None]:
    token = _mode.set(current()._replace(**fields))
    try:
        yield
    finally:
        _mode.reset(token)
