"""dpnp's operators raise on an unknown right operand. For traced values, make them defer.

While `jit` traces, they would also compute once on an array that the function closes over, and
never again. So there they become ops.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from dpkernels.core.tracer import Tracer, in_place, is_differentiated
from dpkernels.errors import unbatched_write
from dpkernels.plumbing.trees import leaves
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
    "lshift",
    "rshift",
)
_OTHERS = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert")
# These have no right operand to defer to. Those that read a value raise while `jit` traces.
_METHODS = (
    *("__getitem__", "__setitem__", "sum", "mean", "max", "min", "astype", "copy"),
    *("__bool__", "__int__", "__index__", "__float__", "__complex__", "item"),
)


def _deferring(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    updates = name[2] == "i" and name[3:-2] in _ARITHMETIC

    @functools.wraps(method)
    def operator(array: Any, *others: Any, **options: Any) -> Any:
        recording, mapped = modes.current().recording, modes.current().mapped
        rebinds = updates and is_differentiated(others[0])
        if mapped and (updates or name == "__setitem__") and not rebinds:
            raise unbatched_write("an assignment")
        if name == "__getitem__" and any(isinstance(part, Tracer) for part in leaves(others)):
            return getattr(Tracer, name)(array, *others)
        if recording is not None and not _is_view(name, others):
            traced = Virtual(recording.own(arrays.describe(array)))
            result = getattr(traced, name)(*others, **options)
            return array if result is traced else result
        if name in _METHODS or not others or not isinstance(others[0], (Traced, Number)):
            return method(array, *others, **options)
        if rebinds:
            return in_place(array, getattr(others[0], f"__r{name[3:]}")(array))
        return NotImplemented

    return operator


def _is_view(name: str, others: tuple) -> bool:
    basic = (int, slice, type(...))
    return name == "__getitem__" and all(type(part) in basic for part in leaves(others))


@functools.cache
def _wrap_operators(array_class: type) -> None:
    operators = (*(prefix + each for each in _ARITHMETIC for prefix in ("", "r", "i")), *_OTHERS)
    for name in (*(f"__{each}__" for each in operators), *_METHODS):
        if method := vars(array_class).get(name):
            setattr(array_class, name, _deferring(method, name))


def make_dpnp_defer() -> None:
    if dpnp := sys.modules.get("dpnp"):
        _wrap_operators(dpnp.ndarray)
