"""dpnp's operators raise on an unknown right operand. For traced arrays, make them defer."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from dpkernels.core.tape import Tracer, in_place

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def _deferring(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def operator(array: Any, other: Any, *more: Any) -> Any:
        return NotImplemented if type(other) is Tracer else method(array, other, *more)

    return operator


def _deferring_in_place(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def operator(array: Any, other: Any) -> Any:
        if type(other) is Tracer:
            return in_place(array, getattr(other, f"__r{name}__")(array))
        return method(array, other)

    return operator


@functools.cache
def _wrap_operators(array_class: type) -> None:
    for name in (*_ARITHMETIC, *_COMPARISONS):
        if method := vars(array_class).get(f"__{name}__"):
            setattr(array_class, f"__{name}__", _deferring(method))
        if method := vars(array_class).get(f"__i{name}__"):
            setattr(array_class, f"__i{name}__", _deferring_in_place(method, name))


def make_dpnp_defer() -> None:
    if dpnp := sys.modules.get("dpnp"):
        _wrap_operators(dpnp.ndarray)
