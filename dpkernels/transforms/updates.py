"""`y += x` under differentiation, which computes a new array and gives the name to that.

Where y is memory that others can see, such as a plain array or an input, it is out of bounds from
then on, and gets its last value when the outermost differentiation has ended.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from dpkernels.core.tracer import Tracer, as_constant, innermost, levels_of
from dpkernels.errors import unbatched_write
from dpkernels.functions.elementwise.catalogue import copy
from dpkernels.runtime import arrays, modes, writes
from dpkernels.runtime.geometry import Array, Traced
from dpkernels.runtime.programs.virtual import real_view
from dpkernels.transforms import foreign


class _Owed(NamedTuple):
    target: Array
    original: weakref.ref  # the object that the user had
    value: Tracer


class _Debts:
    def __init__(self) -> None:
        self.owed: dict[int, _Owed] = {}  # by the memory of the value
        self.regions: writes.Regions[object] = writes.Regions()
        self.watching = ExitStack()

    def add(self, target: Array, value: Tracer) -> None:
        if not self.regions:
            self.watching.enter_context(foreign.intercepted())
        plain, array = as_constant(target), arrays.describe(innermost(target))
        apart = plain.twin(False) if isinstance(plain, Traced) else real_view(array)
        self.regions.add(array, None)
        original = getattr(
            innermost(target), "_array_obj", innermost(target)
        )  # dpnp's has no weakref
        self.owed[id(innermost(value))] = _Owed(apart, weakref.ref(original), value)

    def settle(self) -> None:
        for target, original, value in reversed(self.owed.values()):
            plain = as_constant(value)
            if not {*levels_of(plain), *modes.current().mapped} <= set(levels_of(target)):
                error = unbatched_write("an update in place")
            elif value.level.supersedes(value):
                error = writes.superseded_error("an update in place")
            else:
                copy(plain, target)
                continue
            if original() is not None:
                raise error


_debts: ContextVar[_Debts | None] = ContextVar("debts", default=None)


class Settlement:
    """Around a differentiation, with `watching` around the user's function alone."""

    def __init__(self) -> None:
        self._debts = _Debts() if _debts.get() is None else None

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._debts is None:
            yield
            return
        tokens = _debts.set(self._debts), writes.superseded.set(self._debts.regions)
        try:
            with self._debts.watching:
                yield
        finally:
            _debts.reset(tokens[0])
            writes.superseded.reset(tokens[1])

    def settle(self) -> None:
        debts, self._debts = self._debts, None
        if debts is not None:
            debts.settle()


def in_place(target: Array, other: object, operation: Callable[[Array, object], Array]) -> Array:
    """The outcome of `target += other` and its kin, of which one is differentiated."""
    levels = [each for x in (target, other) for each in levels_of(x) if each.differentiates]
    level, debts = max(levels, key=lambda each: each.depth), _debts.get()
    visible = debts is not None and (not level.owns(target) or level.is_input(target))
    result = operation(copy(target) if visible else target, other)
    if not isinstance(result, Tracer) or result.shape != target.shape:
        return result
    if target.dtype.kind == "f" and result.dtype != target.dtype:
        result = result.astype(target.dtype)
    if debts is not None and visible:
        debts.add(target, result)
        return result
    level.supersede(target)
    if debts is not None and (owed := debts.owed.pop(id(innermost(target)), None)):
        debts.owed[id(innermost(result))] = owed._replace(value=result)
    return result
