"""Telling the user why a function cannot be traced, or keeps being traced."""

import collections
import inspect
import warnings
from collections.abc import Callable, Hashable, Sequence

from dpkernels.runtime.programs.numbers import LeakError, Number

_TRACES, _AMONG_CALLS = 10, 20


def argument_names(
    function: Callable[..., object], count: int, keywords: Sequence[str]
) -> list[str]:
    known = positional_names(function)[:count]
    return [*known, *(f"argument {n}" for n in range(len(known), count)), *keywords]


def positional_names(function: Callable[..., object]) -> list[str]:
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        each.name
        for each in listed
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]


def statics(
    function: Callable[..., object], numbers: Sequence[int], names: Sequence[str]
) -> tuple[set[int], set[str]]:
    """A static argument is so however it is passed."""
    positional = positional_names(function)
    try:
        listed = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return set(numbers), set(names)
    kinds, count = {each.kind for each in listed.values()}, len(positional)
    open_ended = inspect.Parameter.VAR_POSITIONAL in kinds
    if not open_ended and (past := [n for n in numbers if not -count <= n < count]):
        raise ValueError(
            f"jit: static_argnums has {past[0]}, and the function takes {count} by position"
        )
    if inspect.Parameter.VAR_KEYWORD not in kinds and (unknown := set(names) - set(listed)):
        raise ValueError(
            f"jit: static_argnames has {min(unknown)!r}, which is not among {list(listed)}"
        )
    places = {n if open_ended else n % count for n in numbers}
    places |= {positional.index(name) for name in names if name in positional}
    return places, {*names, *(positional[n] for n in places if 0 <= n < count)}


def unsigned(function: str, argument: str, value: object, static: bool) -> TypeError:
    kind = type(value).__name__
    if type(value) is Number:
        return LeakError()
    if static:
        return TypeError(f"{function}: the static argument {argument} must be hashable, got {kind}")
    return TypeError(
        f"{function}: dk.jit takes arrays, numbers and trees of them, but {argument} holds "
        f"a {kind}; name it in static_argnums or static_argnames, or close over it"
    )


class Retracing:
    """Warns once, if most of the recent calls were traced."""

    def __init__(self, name: str, warns: bool) -> None:
        self._name, self._warns = name, warns
        self.calls = 0
        self._recent: collections.deque[tuple[int, dict]] = collections.deque(maxlen=_TRACES)

    def note(self, arguments: dict[str, Hashable]) -> None:
        self._recent.append((self.calls, arguments))
        if (
            not self._warns
            or len(self._recent) < _TRACES
            or self.calls - self._recent[0][0] > _AMONG_CALLS
        ):
            return
        self._warns = False
        kinds = {name: len({each.get(name) for _, each in self._recent}) for name in arguments}
        name = max(kinds, key=kinds.__getitem__, default="")
        cause = (
            f"its argument {name} keeps changing in shape, type or static value; pad it to a few "
            "sizes, or pass numbers as ordinary arguments"
            if kinds.get(name, 1) > 1
            else "what it closes over, a number that it prints, or how its arguments overlap keeps "
            "changing; pass changing values as arguments, and draw random numbers with dk.random"
        )
        warnings.warn(
            f"dk.jit keeps tracing {self._name} again: {cause}", RuntimeWarning, stacklevel=6
        )
