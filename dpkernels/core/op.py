"""The op: a function of arrays that users call."""

from __future__ import annotations

import functools
import importlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from dpkernels.core import signatures
from dpkernels.core.definition import Definition, F, revisions
from dpkernels.core.dispatch import PlacedCall, dispatch
from dpkernels.core.prepared import UNPREPARED, Programs
from dpkernels.core.schema import Parameter, Takes
from dpkernels.core.tracer import open_levels
from dpkernels.plumbing.pickling import Immutable
from dpkernels.runtime import writes
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.recording import current_recording

registered: dict[str, Op] = {}


class Op(Definition):
    """A function of arrays, with its NumPy reference, its rules and sample inputs.

    The function sees dpnp or CuPy arrays on one device, whatever the caller passed.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., object],
        parameters: Sequence[Parameter],
        mutates: Sequence[str] = (),
        prepared: bool = False,
    ) -> None:
        super().__init__(name, function, parameters, mutates, prepared)
        self._extension = function
        self._further: frozenset[str] = frozenset()
        signers = {
            each.name: signatures.ARRAY_OR_NUMBER
            if each.kind is Takes.OPERAND or Number in each.classes
            else signatures.STATIC
            for each in parameters
        }
        by_position = list(signers.values())[: self.schema.positional]
        # Only a program lets Ctrl-C come before or after all of several writes.
        may_wait = self.built_in and set(mutates) <= {"out"}
        programs = Programs(self.call_slowly, by_position, signers, may_wait=may_wait)
        self._programs = programs if prepared else None

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return _registered_by, (self.__module__, self.name)

    def extended(self, function: F) -> F:
        """Calls with a keyword that only `function` has go to it, so the rules need not know it."""
        vars(self)["__signature__"] = signature = inspect.signature(function)
        own = {each.name for each in self.schema.parameters}
        self._extension, self._further = function, frozenset(signature.parameters) - own
        return function

    def __call__(self, *given: object, **keywords: object) -> Any:
        if keywords and not self._further.isdisjoint(keywords):
            return self._extension(*given, **keywords)
        if (follower := writes.follower.get()) is not None:
            return follower.call(self, given, keywords)
        if self._programs is not None:
            result = self._programs.run(given, keywords)
            if result is not UNPREPARED:
                return result
        if not self.built_in and (recording := current_recording()) is not None:
            recording.guards[_unrevised(self.name, revisions[self.name])] = ()
            if open_levels.get():
                recording.watch(self.rules.vjp, self.rules.jvp, self.rules.batch)
        return self.call_slowly(given, keywords)

    def call_slowly(self, given: tuple, keywords: dict[str, object]) -> object:
        prepared = self._programs.run if self._programs else None
        return dispatch(self, self.schema.bind(given, keywords), prepared)


class CompositeOp(Op):
    """Its function calls only other ops, which transformations see in its place."""

    def __call__(self, *given: object, **keywords: object) -> Any:
        if self._programs is not None and writes.follower.get() is None:
            result = self._programs.run(given, keywords)
            if result is not UNPREPARED:
                return result
        return self.call_slowly(given, keywords)

    def call_slowly(self, given: tuple, keywords: dict[str, object]) -> object:
        values = self.schema.bind(given, keywords)
        call = PlacedCall(self, values)
        if not self.built_in and (recording := current_recording()):
            recording.guards[_unrevised(self.name, revisions[self.name])] = ()
            recording.watch(self.body)
        with call.copying_back():
            result = self.schema.invoke(self.body, values)
        return call.restored(result) if call.placement.moved else result


class OpFamily(Immutable, ABC):
    """A function that chooses an op for each call."""

    @abstractmethod
    def specialised(self, given: tuple, keywords: dict[str, object]) -> tuple[Op, tuple]:
        """The op, and its arguments."""


@functools.cache
def _unrevised(name: str, revision: int) -> Callable[[], bool]:
    """A program that has recorded an op is stale once a notebook has redefined it, or its rules."""
    return lambda: revisions[name] == revision


def _registered_by(module: str, name: str) -> Op:
    importlib.import_module(module)
    if name not in registered:
        raise LookupError(f"cannot unpickle the op {name}: importing {module} does not register it")
    return registered[name]
