"""Recording: traced arrays, and the list of op calls that produced them."""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from dpkernels.runtime import arrays
from dpkernels.runtime.interface import ranges_overlap

_levels = itertools.count()
_live_tapes: weakref.WeakSet[Tape] = weakref.WeakSet()
_live_tapes_lock = threading.Lock()


class Call(NamedTuple):
    op: Any
    arguments: list[Any]
    result: Any
    sources: list[tuple[int, int | None, int]]  # argument, member if it is a list, slot
    first_slot: int


class Tape:
    """The calls of one differentiation. Later tapes have higher levels, so they nest."""

    def __init__(self) -> None:
        self.level = next(_levels)
        self.calls: list[Call] = []
        self.slots = 0
        self.bit_slots: set[int] = set()
        self.open = True
        self.writes: dict[tuple[int, int], int] = {}  # addresses -> calls recorded before the write
        with _live_tapes_lock:
            _live_tapes.add(self)

    def trace(self, value: Any, bfloat16: bool = False) -> Any:
        """Give a result the next slot. Only real floating-point arrays carry a gradient."""
        self.slots += 1
        kind = value.dtype.kind if hasattr(value, "dtype") else None
        if kind == "c":
            raise TypeError("gradients through complex arrays are not supported")
        if bfloat16 and kind == "u":
            self.bit_slots.add(self.slots - 1)
        return Tracer(value, self, self.slots - 1) if kind == "f" or bfloat16 else value

    def record(self, op: Any, arguments: list[Any]) -> Any:
        if not self.open:
            raise RuntimeError(
                f"{op.name}: a traced array outlived its gradient call; return it with "
                "has_aux=True, or keep dk.stop_gradient(x)"
            )
        sources: list[tuple[int, int | None, int]] = []
        for position in op._array_positions:
            value = arguments[position]
            if type(value) is Tracer:
                if value._tape is self:
                    sources.append((position, None, value._slot))
                    arguments[position] = value._primal
            elif type(value) is list:
                arguments[position] = value = list(value)
                for member, each in enumerate(value):
                    if type(each) is Tracer and each._tape is self:
                        sources.append((position, member, each._slot))
                        value[member] = each._primal
        if self.bit_slots and any(slot in self.bit_slots for _, _, slot in sources):
            raise TypeError(
                f"{op.name}: a bfloat16 result holds bits, and can only be an output of dk.vjp"
            )
        result = op._apply(arguments.copy())
        self.calls.append(Call(op, arguments, result, sources, self.slots))
        if isinstance(result, (tuple, list)):
            return tuple([self.trace(member) for member in result])
        return self.trace(result, op._returns_bfloat16)

    def refuse_if_overwritten(self, number: int, call: Call) -> None:
        later = [written for written, when in list(self.writes.items()) if when > number]
        if not later:
            return
        for saved in _saved_arrays([call.arguments, call.result]):
            if any(ranges_overlap(arrays.byte_range(saved), written) for written in later):
                raise RuntimeError(
                    f"an array that {call.op.name} saved for its gradient was overwritten "
                    "afterwards, through out= or a mutating op; write to a copy instead"
                )


def _saved_arrays(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _saved_arrays(value)
        elif arrays.is_device_array(plain := untraced(value)):
            yield plain


def note_write(array: Any) -> None:
    """Tell every live tape that these elements changed."""
    if _live_tapes:
        written = arrays.byte_range(array)
        with _live_tapes_lock:
            for tape in _live_tapes:
                tape.writes[written] = len(tape.calls)


def untraced(value: Any) -> Any:
    while type(value) is Tracer:
        value = value._primal
    return value


class Tracer:
    """An array that is being differentiated. `functions.methods` gives it NumPy's operators."""

    __slots__ = ("_primal", "_slot", "_tape")

    def __init__(self, primal: Any, tape: Tape, slot: int) -> None:
        self._primal, self._tape, self._slot = primal, tape, slot

    @property
    def shape(self) -> tuple[int, ...]:
        return self._primal.shape

    @property
    def dtype(self) -> Any:
        return self._primal.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Traced({self._primal!r})"

    def __bool__(self) -> bool:
        return bool(arrays.asnumpy(untraced(self)))

    def __array__(self, *arguments: Any, **keywords: Any) -> Any:
        raise TypeError(
            "a traced array cannot leave the library's ops, as its gradient would be lost; "
            "use dk's functions, or take its value with dk.stop_gradient(x)"
        )

    __float__ = __int__ = __array__
    __array_ufunc__ = None  # NumPy and CuPy then defer to our reflected operators

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
