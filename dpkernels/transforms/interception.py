"""The operators and methods of dpnp's and CuPy's arrays, inside a transformation.

Beside a traced value they defer to it. While `jit` traces, they would compute once on an array that
the function closes over, and never again, so there they become ops.
"""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

from dpkernels.core.tracer import Tracer, expect_current, is_differentiated, open_levels
from dpkernels.errors import unbatched_write
from dpkernels.language.primitives import BINARY_OPERATORS, OTHER_OPERATORS
from dpkernels.plumbing.trees import leaves
from dpkernels.runtime import arrays, modes
from dpkernels.runtime.geometry import Traced
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.virtual import Virtual, refuse_reading
from dpkernels.transforms.foreign import HARMLESS, ForeignWorkError
from dpkernels.transforms.updates import in_place

_ARITHMETIC = (*BINARY_OPERATORS, "matmul")
_UPDATES = {f"__i{name}__": getattr(operator, f"__{name}__") for name in _ARITHMETIC}
_OPERATORS = {
    *_UPDATES,
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    *(f"__{name}__" for name in OTHER_OPERATORS),
}
_READS = (
    *("__bool__", "__int__", "__index__", "__float__", "__complex__"),
    *("item", "tolist", "tobytes", "asnumpy", "get"),
)
_WRITES = ("__setitem__", "fill", "sort", "partition", "put", "set")
_METHODS = """
    __getitem__ __copy__ all any argmax argmin argpartition argsort astype choose clip compress conj
    conjugate copy cumprod cumsum dot flatten max mean min nonzero prod ptp repeat round
    searchsorted std sum take trace var reshape ravel
"""


def _stays_as_it_is(array: Any, name: str, others: tuple) -> bool:
    """Whether it gives a view, without any work."""
    if name == "__getitem__":
        return all(type(part) in (int, slice, type(...)) for part in leaves(others))
    return name in HARMLESS and array.flags.c_contiguous


def _recorded(array: Any, name: str, others: tuple, options: dict[str, object]) -> object:
    recording = modes.current().recording
    assert recording is not None
    traced = Virtual(recording.own(arrays.describe(array)))
    if name in _READS:
        refuse_reading(traced.strided)
    if not hasattr(traced, name):
        raise ForeignWorkError(f"an array's {name}")
    result = getattr(traced, name)(*others, **options)
    return array if result is traced else result


def _intercepting(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    is_operator, writes = name in _OPERATORS, name in _UPDATES or name in _WRITES

    @functools.wraps(method)
    def intercepted(array: Any, *others: Any, **options: Any) -> Any:
        mode = modes.current()
        defers = is_operator and others and isinstance(others[0], (Traced, Number))
        if not defers and mode is modes.PLAIN and not open_levels.get():
            return method(array, *others, **options)
        if name in _UPDATES and is_differentiated(others[0]):
            return in_place(array, others[0], _UPDATES[name])
        if mode.mapped and writes:
            raise unbatched_write("an assignment")
        if name == "__getitem__" and any(isinstance(part, Tracer) for part in leaves(others)):
            return getattr(Tracer, name)(array, *others)
        if not (stays := _stays_as_it_is(array, name, others)):
            expect_current(name.strip("_"), [array, *others])
        if mode.recording is not None and not stays:
            return _recorded(array, name, others, options)
        return NotImplemented if defers else method(array, *others, **options)

    return intercepted


@functools.cache
def _intercept(array_class: type) -> None:
    for name in (*_OPERATORS, *_READS, *_WRITES, *_METHODS.split()):
        if any(name in vars(base) for base in array_class.__mro__[:-1]):
            setattr(array_class, name, _intercepting(getattr(array_class, name), name))


def intercept_array_libraries() -> None:
    for library in filter(None, map(sys.modules.get, ("dpnp", "cupy"))):
        _intercept(library.ndarray)
