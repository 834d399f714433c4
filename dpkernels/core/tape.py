"""Recording: traced arrays, and the list of op calls that produced them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dpkernels.core import statics
from dpkernels.plumbing.trees import leaves, rebuilt
from dpkernels.runtime import arrays, modes, writes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Shape, Strided, Traced

if TYPE_CHECKING:
    from dpkernels.core.op import Op

_levels = itertools.count()
differentiating = ContextVar("differentiating", default=False)  # whether a tape is open


class ForeignTapeError(TypeError):
    """A recording has met an array of a differentiation that began outside it."""

    def __init__(self, user: str) -> None:
        super().__init__(
            f"{user} used a traced array that its gradient rule does not know of, from a "
            "static argument or a closure; pass it as a dk.Array or list[dk.Array] argument"
        )


class Call(NamedTuple):
    op: Op
    arguments: list[Any]
    result: Any
    sources: list[tuple[int, int | None, int]]  # argument, member if it is a list, slot
    first_slot: int
    statics: list[tuple[int, statics.Recall]]


class Tape:
    """The calls of one differentiation. Later tapes have higher levels, so they nest."""

    def __init__(self) -> None:
        self.level = next(_levels)
        self.calls: list[Call] = []
        self.slots = 0
        self.bit_slots: set[int] = set()
        self.open = True
        self._recording = modes.current().recording
        self.of_numbers = False  # whether all inputs were numbers, which `+=` does not change
        self.number_slots: set[int] = set()
        self.overwritten: set[int] = set()  # calls whose arrays have changed since
        self._saved: writes.Regions[int] = writes.Regions()
        self._calls_in_saved = 0
        self._superseded: writes.Regions[Any] = writes.Regions()
        writes.watch(self)

    def trace(self, value: object, bfloat16: bool = False) -> Any:
        """Give a result the next slot. Only real floating-point arrays carry a gradient."""
        self.slots += 1
        kind = value.dtype.kind if hasattr(value, "dtype") else None
        if kind == "c":
            raise TypeError("gradients through complex arrays are not supported")
        if bfloat16 and kind == "u":
            self.bit_slots.add(self.slots - 1)
        return Tracer(value, self, self.slots - 1) if kind == "f" or bfloat16 else value

    def record(self, op: Op, arguments: list[Any]) -> Any:
        if not self.open:
            raise RuntimeError(
                f"{op.name}: a traced array outlived its gradient call; return it with "
                "has_aux=True, or keep dk.stop_gradient(x)"
            )
        if self._superseded:
            self.refuse_if_superseded(op.name, [arguments[n] for n in op.schema.array_positions])
        if self._recording is not modes.current().recording:
            raise ForeignTapeError(f"the op that called {op.name}")
        sources: list[tuple[int, int | None, int]] = []
        for position in op.schema.array_positions:
            value = arguments[position]
            if type(value) is Tracer:
                if value.tape is self:
                    sources.append((position, None, value.slot))
                    arguments[position] = value.primal
            elif type(value) is list:
                arguments[position] = value = list(value)
                for member, each in enumerate(value):
                    if type(each) is Tracer and each.tape is self:
                        sources.append((position, member, each.slot))
                        value[member] = each.primal
        if self.bit_slots and any(slot in self.bit_slots for _, _, slot in sources):
            raise TypeError(
                f"{op.name}: a bfloat16 result holds bits, and can only be an output of dk.vjp"
            )
        result = op.schema.invoke(op, arguments)
        kept = [
            (position, statics.remembered(arguments[position]))
            for position in op.schema.static_positions
            if type(arguments[position]) not in statics.UNCHANGING
        ]
        several = isinstance(result, (tuple, list))
        for member in result if several else (result,):
            self._refuse_if_untraceable(op.name, member)
        self.calls.append(Call(op, arguments, result, sources, self.slots, kept))
        if several:
            return rebuilt(result, [self.trace(member) for member in result])
        return self.trace(result, op.rules.returns_bfloat16)

    def _refuse_if_untraceable(self, name: str, result: object) -> None:
        if type(result) is Tracer and result.tape.level >= self.level:
            raise TypeError(*ForeignTapeError(name).args)
        if not hasattr(result, "dtype") and any(map(_is_real_array, leaves(result))):
            raise TypeError(
                f"{name}: a differentiable op returns an array or a flat tuple of them, "
                f"got arrays inside a {type(result).__name__}"
            )

    def note_write(self, array: Strided) -> None:
        """Calls are indexed only now, so that a tape which sees no write pays nothing."""
        for call in self.calls[self._calls_in_saved :]:
            for saved in _device_arrays([call.arguments, call.result]):
                self._saved.add(saved, self._calls_in_saved)
            self._calls_in_saved += 1
        for numbers in self._saved.sharing(array):
            self.overwritten.update(numbers)
            numbers.clear()

    def supersede(self, value: object) -> None:
        """After `y += 1`, other names for y and views of it hold what y no longer does."""
        array = untraced(value)
        self._superseded.add(arrays.describe(array), array)

    def refuse_if_superseded(self, user: str, values: Any) -> None:
        if self._superseded and any(map(self._superseded.sharing, _device_arrays(values))):
            raise TypeError(
                f"{user}: an array was changed in place, as by y += 1, and then used under another "
                "name or through a view, which differentiation cannot follow; write y = y + 1"
            )


def _is_real_array(value: Any) -> bool:
    return (type(value) is Tracer or arrays.is_array(value)) and value.dtype.kind == "f"


def _device_arrays(values: Any) -> Iterator[Strided]:
    found = (untraced(leaf) for leaf in leaves(values))
    return (arrays.describe(each) for each in found if arrays.is_device_array(each))


def in_place(target: Any, result: object) -> Any:
    """The outcome of `target += x` and its kin, given that of `target + x`."""
    if type(result) is not Tracer or result.shape != target.shape:
        return result
    tape = result.tape
    of_numbers = tape.of_numbers or getattr(target, "slot", None) in tape.number_slots
    if target.shape or not of_numbers:
        tape.supersede(target)
    narrows = target.dtype.kind == "f" and result.dtype != target.dtype
    return result.astype(target.dtype) if narrows else result


def untraced(value: object) -> Any:
    while type(value) is Tracer:
        value = value.primal
    return value


class Tracer(Traced):
    """An array that is being differentiated."""

    __slots__ = ("primal", "slot", "tape")

    def __init__(self, primal: Any, tape: Tape, slot: int) -> None:
        self.primal, self.tape, self.slot = primal, tape, slot

    @property
    def shape(self) -> Shape:
        return self.primal.shape

    @property
    def dtype(self) -> np.dtype:
        return self.primal.dtype

    @property
    def home(self) -> Device:
        return arrays.device_of(self.primal)

    def __repr__(self) -> str:
        return f"Traced({self.primal!r})"

    def __bool__(self) -> bool:
        return bool(arrays.asnumpy(untraced(self)))

    def __array__(self, *arguments: object, **keywords: object) -> Any:
        raise TypeError(
            "a traced array cannot leave the library's ops, as its gradient would be lost; "
            "use dk's functions, or take its value with dk.stop_gradient(x)"
        )

    __float__ = __int__ = __array__
