"""Copying and pickling objects that stand for a function: by name, as Python does functions."""

import importlib
import operator
import sys
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Immutable:
    """Its copies are itself."""

    inlined_function: object = None  # the user's Python that a call runs as part of its caller

    def __copy__(self: T) -> T:
        return self

    def __deepcopy__(self: T, memo: dict[int, object]) -> T:
        return self


def _imported(module: str, name: str) -> object:
    return operator.attrgetter(name)(importlib.import_module(module))


def reduce_decorated(
    decorated: object, function: Callable[..., object], decorator: Callable[..., object]
) -> tuple[Callable[..., object], tuple[object, ...]]:
    """By the function's name, if the decorated object has taken it."""
    place = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    try:
        named = place[0] in sys.modules and _imported(*place) is decorated
    except AttributeError:
        named = False
    return (_imported, place) if named else (decorator, (function,))
