"""Traced arrays, and the transformations that they belong to.

Each running `grad`, `jvp` or `vmap` is a level. A call goes to the newest level among its arrays,
which takes its own wrappers off and calls ops again, so that levels nest and stay apart.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from dpkernels.plumbing.trees import leaves, tree_map
from dpkernels.runtime import arrays, modes, writes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array, Shape, Strided, Traced

if TYPE_CHECKING:
    from dpkernels.core.op import Op

_depths = itertools.count()
open_levels: ContextVar[tuple[Level, ...]] = ContextVar("open_levels", default=())


class ForeignTracerError(TypeError):
    """An op's body or a recording has met an array of a transformation that began outside it."""

    def __init__(self, user: str) -> None:
        super().__init__(
            f"{user} used a traced array that its gradient rule does not know of, from a "
            "static argument or a closure; pass it as a dk.Array or list[dk.Array] argument"
        )


class Level(ABC):
    differentiates = True
    leak = "its gradient call; return it with has_aux=True, or keep dk.stop_gradient(x)"

    def __init__(self) -> None:
        self.depth, self.open = next(_depths), True
        self.recording = modes.current().recording
        self._superseded: writes.Regions[object] = writes.Regions()
        self._inputs: writes.Regions[object] = writes.Regions()

    @abstractmethod
    def apply(self, op: Op, arguments: list[Any]) -> Any:
        """The op's result, given a value for each of its parameters."""

    @abstractmethod
    def constant(self, value: Array) -> Array:
        """A traced array that does not depend on this level's inputs."""

    @contextmanager
    def opened(self) -> Iterator[None]:
        token = open_levels.set((*open_levels.get(), self))
        try:
            yield
        finally:
            open_levels.reset(token)
            self.open = False

    def note_input(self, value: Array) -> None:
        self._inputs.add(arrays.describe(innermost(value)), None)

    def is_input(self, value: Array) -> bool:
        """Or a view of one, and so the caller's memory."""
        return self._inputs.touches(arrays.describe(innermost(value)).pointer)

    def expose(self, value: Array) -> None:  # noqa: B027
        """The user gets this array of ours as a plain one."""

    def owns(self, value: object) -> bool:
        return isinstance(value, Tracer) and value.level is self

    def process(self, op: Op, arguments: list[Any]) -> Any:
        if not self.open:
            raise RuntimeError(f"{op.name}: a traced array outlived {self.leak}")
        if self._superseded:
            self.refuse_if_superseded(op.name, [arguments[n] for n in op.schema.array_positions])
        if self.recording is not modes.current().recording:
            raise ForeignTracerError(f"the op that called {op.name}")
        return self.apply(op, arguments)

    def expect_traceable(self, name: str, members: Sequence[object]) -> None:
        """Of an op's results."""
        for result in members:
            if isinstance(result, Tracer) and result.level.depth >= self.depth:
                raise TypeError(*ForeignTracerError(name).args)
            if not hasattr(result, "dtype") and any(map(is_real_array, leaves(result))):
                raise TypeError(
                    f"{name}: a differentiable op returns an array or a flat tuple of them, "
                    f"got arrays inside a {type(result).__name__}"
                )

    def supersede(self, value: object) -> None:
        """After `y += 1`, other names for y and views of it hold what y no longer does."""
        array = innermost(value)
        self._superseded.add(arrays.describe(array), array)

    def refuse_if_superseded(self, user: str, values: object) -> None:
        if self._superseded and any(map(self._superseded.sharing, device_arrays(values))):
            raise writes.superseded_error(user)
        expect_current(user, values)

    def supersedes(self, value: object) -> bool:
        return any(map(self._superseded.sharing, device_arrays(value)))


class Tracer(Traced):
    """An array under one level, around what the levels beneath see."""

    __slots__ = ("level", "primal")

    def __init__(self, primal: Array, level: Level) -> None:
        self.primal, self.level, self.on_host, self.is_number = primal, level, False, False

    @property
    def shape(self) -> Shape:
        return self.primal.shape

    @property
    def dtype(self) -> np.dtype:
        return self.primal.dtype

    @property
    def home(self) -> Device:
        return arrays.device_of(self.primal)

    def blank(self, shape: Shape, dtype: np.dtype) -> Array:
        return arrays.blank_beside(self.primal, shape, dtype)

    def __repr__(self) -> str:
        return f"Traced({self.primal!r})"

    def __format__(self, specification: str) -> str:
        value = as_constant(self)
        if not self.is_number or isinstance(value, Traced):
            return format(repr(self), specification)
        return format(arrays.asnumpy(value)[()], specification)

    def __str__(self) -> str:
        return format(self)

    def __bool__(self) -> bool:
        traced = isinstance(self.primal, Tracer)
        return bool(self.primal if traced else arrays.asnumpy(self.primal))

    def __array__(self, *arguments: object, **keywords: object) -> Any:
        raise TypeError(
            "a traced array cannot leave the library's ops, as its gradient would be lost; "
            "use dk's functions, or take its value with dk.stop_gradient(x)"
        )

    __float__ = __int__ = __array__


def is_array(value: object) -> bool:
    return isinstance(value, Tracer) or arrays.is_array(value)


def is_real_array(value: Any) -> bool:
    return is_array(value) and value.dtype.kind == "f"


def members_of(result: Any) -> Sequence[Any]:
    """An op's results, however many."""
    return result if isinstance(result, (tuple, list)) else (result,)


def levels_of(value: object) -> Iterator[Level]:
    while isinstance(value, Tracer):
        yield value.level
        value = value.primal


def is_differentiated(value: object) -> bool:
    return any(level.differentiates for level in levels_of(value))


def innermost(value: object) -> Any:
    """The array that holds the memory, with an axis more for each `vmap`."""
    while isinstance(value, Tracer):
        value = value.primal
    return value


def device_arrays(values: object) -> Iterator[Strided]:
    found = (innermost(leaf) for leaf in leaves(values))
    return (arrays.describe(each) for each in found if arrays.is_device_array(each))


def _undifferentiated(value: Any) -> Any:
    if not isinstance(value, Tracer):
        return value
    inner = _undifferentiated(value.primal)
    return inner if value.level.differentiates else type(value)(inner, value.level)


def as_constant(x: Any) -> Any:
    """`stop_gradient` for the library's own code, which does not write to what it gets."""
    return tree_map(_undifferentiated, x)


def stop_gradient(x: Any) -> Any:
    """The same values, as constants of every differentiation."""
    for leaf in leaves(x):
        for level in levels_of(leaf):
            level.expose(leaf)
    return as_constant(x)


def expect_current(user: str, values: object) -> None:
    for array in device_arrays(values) if writes.superseded.get() else ():
        writes.expect_current(user, array)
