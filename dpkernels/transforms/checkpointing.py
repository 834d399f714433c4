"""`checkpoint`: a tape keeps a function's calls as a graph, and runs that again on the way back.

Its ops are repeated, and not its Python, so what it closes over needs no care.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from dpkernels.transforms.graphs.equations import checkpointed

P = ParamSpec("P")
T = TypeVar("T")


def checkpoint(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function whose gradient stores only its inputs, and computes the rest a second
    time."""
    if not callable(function):
        raise TypeError(f"checkpoint: expected a function, got {type(function).__name__}")

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        with checkpointed():
            return function(*arguments, **keywords)

    return call
