"""How the calls of this thread or task are carried out. One read tells a call all of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

from dpkernels.plumbing.choices import choice


class Recorder:
    """What traced arrays and numbers know of their `programs.recording.Recording`."""

    parent: Recorder | None  # of a loop's body or a branch: what takes the loop as a step
    root: Recorder | None  # computes the numbers. A loop outside dk.jit has real ones, and no root
    numbers: list
    pins_flags = False  # whether a comparison of numbers gives Python's own True or False
    speculates = False  # whether an op's body is being tried, which may need real arrays


class Mode(NamedTuple):
    recording: Recorder | None = None  # takes the steps, which then do not run
    checked: bool = False  # kernels test their indices
    poison: int | None = None  # fills new arrays, so that an element which nothing writes shows
    profiles: tuple[Callable[..., None], ...] = ()  # each is told of every timed event
    # If given, a recording compiles nothing, but leaves the jobs here and makes no program.
    missing: dict[str, Callable[..., object]] | None = None
    precision: str = "float32"  # the least that a product of float32 may use inside
    rehearses: bool = False  # steps run only to show shapes, so none may change hidden state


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


def matmul_precision(precision: str) -> AbstractContextManager[None]:
    """Inside a `with`, float32 products may round their factors to "tf32" or "bfloat16", where the
    device has matrix units. They still add in float32. "float32" forbids it, as is the default.

    A product's gradient keeps the precision that the product had.
    """
    allowed = "float32", "tf32", "bfloat16"
    return changed(precision=choice("matmul_precision", "precision", precision, allowed))


def precision_now() -> str:
    return current().precision


def with_precision(precision: str) -> AbstractContextManager[None]:
    """For work that was put off: that of the call which asked for it."""
    return nullcontext() if precision == current().precision else changed(precision=precision)
