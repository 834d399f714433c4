"""dpnp's operators raise on an unknown right operand. For traced values, make them defer.

While `jit` traces, they would also compute once on an array that the function closes over, and
never again. So there they become ops.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from dpkernels.core.tape import Tracer, in_place
from dpkernels.runtime import arrays, modes
from dpkernels.runtime.geometry import Traced
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.virtual import Virtual

_ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
)
_OTHERS = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "setitem")


def _deferring(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    updates = name[1:] in _ARITHMETIC and name[0] == "i"

    @functools.wraps(method)
    def operator(array: Any, *others: Any) -> Any:
        if (recording := modes.current().recording) is not None:
            traced = Virtual(recording.own(arrays.describe(array)))
            result = getattr(traced, f"__{name}__")(*others)
            return array if result is traced else result
        if name == "setitem" or not others or not isinstance(others[0], (Traced, Number)):
            return method(array, *others)
        if updates and type(others[0]) is Tracer:
            return in_place(array, getattr(others[0], f"__r{name[1:]}__")(array))
        return NotImplemented

    return operator


@functools.cache
def _wrap_operators(array_class: type) -> None:
    for name in (*(prefix + each for each in _ARITHMETIC for prefix in ("", "r", "i")), *_OTHERS):
        if method := vars(array_class).get(f"__{name}__"):
            setattr(array_class, f"__{name}__", _deferring(method, name))


def make_dpnp_defer() -> None:
    if dpnp := sys.modules.get("dpnp"):
        _wrap_operators(dpnp.ndarray)
