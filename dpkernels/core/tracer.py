"""Traced arrays, and the transformations that they belong to.

Each running `grad`, `jvp` or `vmap` is a level. A call goes to the newest level among its arrays,
which takes its own wrappers off and calls ops again, so that levels nest and stay apart.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NoReturn, TypeVar, cast

import numpy as np

from dpkernels.core.definition import Definition
from dpkernels.errors import UntraceableError
from dpkernels.plumbing.trees import leaves, substituted
from dpkernels.runtime import arrays, modes, writes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array, Shape, in_c_order
from dpkernels.runtime.programs.recording import current_stage
from dpkernels.runtime.regions import Regions
from dpkernels.runtime.strided import Strided
from dpkernels.runtime.traced import Traced

tick = itertools.count(1).__next__  # orders levels, tracers and writes in time
T = TypeVar("T")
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
        self.depth, self.open = tick(), True
        self.recording = modes.current().recording
        self._reachable: Regions[None] = Regions()

    @abstractmethod
    def apply(self, op: Definition, arguments: list) -> object:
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

    def expose(self, value: Array) -> None:
        """The user holds this array's memory as a plain array too, as with an input."""
        self._reachable.add(arrays.describe(innermost(value)), None)

    def is_exposed(self, array: Strided) -> bool:
        return self._reachable.touches(array)

    def preserve(self, array: Strided) -> None:  # noqa: B027
        """The function is about to overwrite this memory."""

    def checkpointed(self) -> AbstractContextManager:
        return nullcontext()

    def owns(self, value: object) -> bool:
        return isinstance(value, Tracer) and value.level is self

    def expect_in_force(self, user: str) -> None:
        if not self.open:
            raise RuntimeError(f"{user}: a traced array outlived {self.leak}")
        if self.recording is not modes.current().recording:
            raise ForeignTracerError(f"the op that called {user}")

    def process(self, op: Definition, arguments: list) -> object:
        self.expect_in_force(op.name)
        return self.apply(op, arguments)

    def expect_traceable(self, name: str, members: Sequence[object]) -> None:
        """Of an op's results."""
        for result in members:
            if isinstance(result, Tracer) and result.level.depth >= self.depth:
                raise TypeError(*ForeignTracerError(name).args)
            if not hasattr(result, "dtype") and any(map(is_inexact_array, leaves(result))):
                raise TypeError(
                    f"{name}: a differentiable op returns an array or a flat tuple of them, "
                    f"got arrays inside a {type(result).__name__}"
                )


class Tracer(Traced):
    """An array under one level, around what the levels beneath see. It knows of the writes before
    the time `since`; `successor` is the same array after later ones."""

    __slots__ = ("level", "primal", "since", "successor")

    def __init__(self, primal: Array, level: Level) -> None:
        self.primal, self.level, self.on_host, self.is_number = primal, level, False, False
        self.since, self.was_updated = tick(), False
        self.successor: Tracer | None = None

    def around(self, primal: Array) -> Tracer:
        """The same to this level, but with another array beneath."""
        made = self.twin(False)
        made.primal, made.since, made.successor = primal, tick(), None
        return made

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
        primal = writes.current(self).primal
        with writes.followed_by(None):
            return bool(primal if isinstance(primal, Tracer) else arrays.asnumpy(primal))

    def __array__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise UntraceableError(
            "a traced array cannot leave the library's ops, as its gradient would be lost; "
            "use dk's functions, or take its value with dk.stop_gradient(x)"
        )

    __float__ = __int__ = __array__


def is_array(value: object) -> bool:
    return isinstance(value, Tracer) or arrays.is_array(value)


def is_inexact_array(value: object) -> bool:
    return is_array(value) and value.dtype.kind in "fc"  # type: ignore[attr-defined]


def members_of(result: Any) -> Sequence[Any]:
    """An op's results, however many."""
    return result if isinstance(result, (tuple, list)) else (result,)


def levels_of(value: object) -> Iterator[Level]:
    while isinstance(value, Tracer):
        yield value.level
        value = value.primal


def is_differentiated(value: object) -> bool:
    return any(level.differentiates for level in levels_of(writes.current(value)))


def innermost(value: object) -> Any:
    """The array that holds the memory, with an axis more for each `vmap`."""
    while isinstance(value, Tracer):
        value = value.primal
    return value


def newest_level(values: Iterable[object]) -> Level | None:
    levels = (each.level for each in values if isinstance(each, Tracer))
    return max(levels, key=lambda level: level.depth, default=None)


def first_example(value: object) -> Strided:
    """Where the elements of an array lie: under `vmap`, those of its first example."""
    array = arrays.describe(innermost(value))
    if not (count := sum(not level.differentiates for level in levels_of(value))):
        return array
    shape, strides = array.shape[count:], array.strides[count:]
    return replace(array, shape=shape, strides=strides, contiguous=in_c_order(shape, strides))


def device_arrays(values: object) -> Iterator[Strided]:
    found = (innermost(leaf) for leaf in leaves(values))
    return (arrays.describe(each) for each in found if arrays.is_device_array(each))


def without_levels(value: T, dropped: Callable[[Level], bool]) -> T:
    if not isinstance(value, Tracer):
        return value
    inner = without_levels(value.primal, dropped)
    if dropped(value.level):
        return cast(T, inner)
    return value if inner is value.primal else cast(T, value.around(inner))


def constant_of(value: T) -> T:
    """Without its derivatives. A graph keeps this as an equation, to be differentiated later."""
    stage = current_stage()
    if isinstance(value, Tracer) and (stage is None or value.level.depth > stage.depth):
        inner = constant_of(value.primal)
        return cast(T, inner if value.level.differentiates else value.around(inner))
    if stage is None or not arrays.is_device_array(innermost(value)):
        return value
    return stage.equation(stop_gradient, (value,))


def as_constant(x: T) -> T:
    """`stop_gradient` for the library's own code, which does not write to what it gets."""
    if (follower := writes.follower.get()) is None:
        return substituted(x, constant_of)
    return substituted(follower.current(x), lambda leaf: follower.detached(constant_of(leaf)))


def stop_gradient(x: T) -> T:
    """Return the same values, which every gradient then treats as constants."""
    for leaf in leaves(x := writes.current(x)):
        for level in levels_of(leaf):
            level.expose(leaf)
    return as_constant(x)
