"""The operators and methods of dpnp's and CuPy's arrays, inside a transformation.

Beside a traced value, or on memory that holds one, they are ops. While `jit` traces, they would
compute once on an array that the function closes over, and never again, so there they are ops too.
"""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

from dpkernels.core.tracer import Tracer, open_levels
from dpkernels.errors import NoSuchMethodError
from dpkernels.language.primitives import BINARY_OPERATORS, OTHER_OPERATORS
from dpkernels.plumbing.trees import leaves
from dpkernels.runtime import arrays, writes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.recording import current_recording
from dpkernels.runtime.traced import Traced
from dpkernels.transforms.foreign import HARMLESS, ForeignWorkError
from dpkernels.transforms.ledger import Ledger, current_ledger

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


def _ends(part: object) -> tuple:
    return (part.start, part.stop, part.step) if type(part) is slice else (part,)


def _stays_as_it_is(array: Any, name: str, others: tuple) -> bool:
    """Whether it gives a view, without any work."""
    if name == "__getitem__":
        parts = [x for each in leaves(others) for x in _ends(each)]
        return all(type(part) in (int, type(...), type(None)) for part in parts)
    return name in HARMLESS and array.flags.c_contiguous


def _as_op(array: Array, name: str, others: tuple, options: dict[str, object]) -> object:
    if name in _READS:
        arrays.asnumpy(array)  # which refuses, and says why
    if not hasattr(Traced, name):
        if current_recording() is not None:
            raise ForeignWorkError(f"an array's {name}")
        raise NoSuchMethodError(f"a traced array has no {name}; use dk's functions, or assignment")
    return getattr(Traced, name)(array, *others, **options)


def _is_followed(ledger: Ledger, array: Array, name: str, others: tuple) -> bool:
    """Whether a transformation must see the call."""
    if any(isinstance(each, Tracer) for each in leaves(ledger.current((array, others)))):
        return True
    return (name in _UPDATES or name in ("__setitem__", "fill")) and ledger.is_watched(
        arrays.describe(array)
    )


def _intercepting(method: Callable[..., object], name: str) -> Callable[..., object]:
    is_operator, is_write = name in _OPERATORS, name in _UPDATES or name in _WRITES

    @functools.wraps(method)
    def intercepted(array: Array, *others: object, **options: object) -> object:
        recording, ledger = current_recording(), current_ledger()
        beside = is_operator and others and isinstance(others[0], (Traced, Number))
        if recording is None and ledger is None and not beside and not open_levels.get():
            return method(array, *others, **options)
        traced = any(
            issubclass(type(x), (Traced, Number)) for each in leaves(others) for x in _ends(each)
        )
        if recording is None and ledger is None and not traced:
            return method(array, *others, **options)
        if _stays_as_it_is(array, name, others) and not traced:
            with writes.followed_by(None):
                return method(array, *others, **options)
        if traced or recording or (ledger and _is_followed(ledger, array, name, others)):
            defers = is_operator and not is_write and traced and isinstance(others[0], Traced)
            return NotImplemented if defers else _as_op(array, name, others, options)
        assert ledger is not None
        if is_write:
            ledger.before_raw_write("an assignment", arrays.describe(array))
        result = method(array, *others, **options)
        ledger.note_allocation(result, array)
        return result

    return intercepted


@functools.cache
def _intercept(array_class: type) -> None:
    for name in (*_OPERATORS, *_READS, *_WRITES, *_METHODS.split()):
        if any(name in vars(base) for base in array_class.__mro__[:-1]):
            setattr(array_class, name, _intercepting(getattr(array_class, name), name))


def intercept_array_libraries() -> None:
    for library in filter(None, map(sys.modules.get, ("dpnp", "cupy"))):
        _intercept(library.ndarray)
