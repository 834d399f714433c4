"""The op: a function of arrays with its rules, and the way of a call through it."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpkernels.core import signatures
from dpkernels.core.placement import Placement
from dpkernels.core.prepared import UNPREPARED, Programs
from dpkernels.core.schema import Kind, Parameter, Schema
from dpkernels.core.tracer import (
    Level,
    Tracer,
    expect_current,
    is_differentiated,
    levels_of,
    open_levels,
)
from dpkernels.errors import unbatched_write
from dpkernels.language.expression import NUMBERS
from dpkernels.plumbing.interrupts import uninterrupted
from dpkernels.plumbing.pickling import Immutable
from dpkernels.plumbing.trees import leaves, rebuilt
from dpkernels.runtime import arrays, modes, writes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import Number, example

registered: dict[str, Op] = {}
revisions: collections.Counter[str] = collections.Counter()  # how often a name has been redefined
Place = tuple[int, int | None]  # an argument, and a member if it is a list


@dataclass
class Rules:
    vjp: Callable[..., Any] | None = None
    jvp: Callable[..., Any] | None = None
    batch: Callable[..., Any] | None = None
    takes_needs: bool = False
    # From the positions of the arguments that need a gradient, those whose values the rule reads.
    reads: Callable[[set[int]], Container[int]] | None = None
    reads_result: bool = True
    jvp_takes_needs: bool = False
    takes_absent_cotangents: bool = False
    returns_bfloat16: bool = False  # a uint16 result then holds bits, and has a gradient


class Op(Immutable):
    """A function of arrays, with its NumPy reference, its rules and sample inputs.

    The function sees dpnp or CuPy arrays on one device, whatever the caller passed.
    """

    __name__: str

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        parameters: Sequence[Parameter],
        mutates: Sequence[str] = (),
        prepared: bool = False,
    ) -> None:
        functools.update_wrapper(self, function)
        self.name, self.mutates = name, tuple(mutates)
        self.schema, self.rules = Schema(name, function, parameters, mutates), Rules()
        self.reference: Callable[..., Any] | None = None
        self._samples: Callable[..., Any] | None = None
        self._function = function
        self.built_in = str(getattr(function, "__module__", "")).startswith("dpkernels.")
        self._extension: Callable[..., Any] = function
        self._further: frozenset[str] = frozenset()
        signers = {
            each.name: signatures.ARRAY_OR_NUMBER
            if each.kind is Kind.OPERAND or Number in each.classes
            else signatures.STATIC
            for each in parameters
        }
        by_position = list(signers.values())[: self.schema.positional]
        self._programs = Programs(self.call_slowly, by_position, signers) if prepared else None

    def __repr__(self) -> str:
        return str(self.schema)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return _registered_by, (self.__module__, self.name)

    def register_reference(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The same computation in plain NumPy, which `opcheck` compares with."""
        self.reference = function
        return function

    def register_vjp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """`rule(grad, out, *arguments)` returns a gradient, or None, for each argument.

        A rule with a `needs` keyword gets one flag per argument, saying which are wanted.
        """
        revisions[self.name] += self.rules.vjp is not None
        self.rules.vjp, self.rules.takes_needs = rule, "needs" in inspect.signature(rule).parameters
        return rule

    def register_jvp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """`rule(tangents, out, *arguments)` returns a tangent, or None, for each result.

        `tangents` has one for each argument, and None for static ones. Those that do not move have
        zeros; a rule with a `needs` keyword gets None instead, and one flag per argument.
        """
        revisions[self.name] += self.rules.jvp is not None
        self.rules.jvp = rule
        self.rules.jvp_takes_needs = "needs" in inspect.signature(rule).parameters
        return rule

    def register_batch(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """`rule(size, batched, *arguments)` returns the results of `size` examples, batch first.

        `batched` has a flag per argument: whether it has the examples along a new first axis.
        """
        revisions[self.name] += self.rules.batch is not None
        self.rules.batch = rule
        return rule

    def register_samples(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function()` or `function(rng)` yields tuples of arguments for `opcheck(op)`."""
        self._samples = function
        return function

    def extended(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Calls with a keyword that only `function` has go to it, so the rules need not know it."""
        vars(self)["__signature__"] = signature = inspect.signature(function)
        own = {each.name for each in self.schema.parameters}
        self._extension, self._further = function, frozenset(signature.parameters) - own
        return function

    def samples(self, seed: int = 0) -> list[tuple]:
        if self._samples is None:
            return []
        seeded = (
            [np.random.default_rng(seed)] if inspect.signature(self._samples).parameters else []
        )
        return [tuple(sample) for sample in self._samples(*seeded)]

    def __call__(self, *given: object, **keywords: object) -> Any:
        if writes.superseded.get():
            expect_current(self.name, (given, keywords))
        if self._programs is not None:
            result = self._programs.run(given, keywords)
            if result is not UNPREPARED:
                return result
        if not self.built_in and (recording := modes.current().recording) is not None:
            recording.guards[_unrevised(self.name, revisions[self.name])] = ()
            if open_levels.get():
                recording.watch(self.rules.vjp, self.rules.jvp, self.rules.batch)
        return self.call_slowly(given, keywords)

    def _arrays_among(self, values: list[Any]) -> Iterator[tuple[Place, str, Any]]:
        for position in self.schema.array_positions:
            value, parameter = values[position], self.schema.parameters[position]
            if value is None and parameter.optional:
                continue
            if parameter.kind is not Kind.ARRAYS:
                if parameter.kind is not Kind.OPERAND or not isinstance(example(value), NUMBERS):
                    yield (position, None), parameter.name, value
            elif isinstance(value, (list, tuple)):
                values[position] = list(value)
                for n, member in enumerate(value):
                    if member is not None:
                        yield (position, n), f"{parameter.name}[{n}]", member
            else:
                raise parameter.refusal(self.name, value)

    def call_slowly(self, given: tuple, keywords: dict[str, Any]) -> Any:
        if keywords and not self._further.isdisjoint(keywords):
            return self._extension(*given, **keywords)
        values, schema = self.schema.bind(given, keywords), self.schema
        if mapped := modes.current().mapped:
            return self._call_in_vmap(mapped, values)
        level = self._batch_in_statics(values) if schema.static_positions else None
        places, named = [], {}
        for place, name, value in self._arrays_among(values):
            if isinstance(value, Tracer):
                level = value.level if level is None or value.level.depth > level.depth else level
            elif not arrays.is_array(value) and not isinstance(example(value), np.generic):
                raise schema.parameters[place[0]].refusal(self.name, value)
            places.append(place)
            named[name] = value
        if not schema.array_positions and level is None:
            return self._run(values, [])
        call = Placement(self.name, **named)
        mutated = []
        for (position, member), original, placed in zip(places, named.values(), call.arrays):
            if member is None:
                values[position] = placed
            else:
                values[position][member] = placed
            if position in schema.mutated:
                mutated.append((original, placed))
        if mutated:
            self._expect_writable([original for original, _ in mutated], named.values())
        if level is not None:
            result = level.process(self, values)
            twinned = call.moved and (call.from_host or mutated)
            return self._restored(result, call, mutated) if twinned else result
        hosts = [pair for pair in mutated if isinstance(pair[0], np.ndarray)]
        with _copied_back(self.name, hosts) if hosts else contextlib.nullcontext():
            result = UNPREPARED
            if call.moved and self._programs is not None:
                result = self._programs.run(*schema.unbind(values))
            if result is UNPREPARED:
                result = self._run(values, [placed for _, placed in mutated])
        for _, placed in mutated if writes.watchers else ():
            writes.note(arrays.describe(placed))
        return self._restored(result, call, mutated) if call.moved or not named else result

    def _call_in_vmap(self, mapped: tuple[object, ...], values: list[Any]) -> Any:
        """What the body and the rules write to memory of their own is no concern of a vmap."""
        for target in leaves([values[position] for position in self.schema.mutated]):
            if not set(mapped) <= set(levels_of(target)):
                raise unbatched_write(self.name)
        with modes.changed(mapped=()):
            return self.schema.invoke(self, values)

    def _batch_in_statics(self, values: list[Any]) -> Level | None:
        """Trees of index arrays are static to a gradient, yet may differ by example."""
        if all(level.differentiates for level in open_levels.get()):
            return None
        found = leaves([values[position] for position in self.schema.static_positions])
        levels = [x.level for x in found if isinstance(x, Tracer) and not x.level.differentiates]
        return max(levels, key=lambda level: level.depth, default=None)

    def _expect_writable(self, targets: list[Any], given: Iterable[object]) -> None:
        names = " or ".join(self.mutates)
        if any(map(is_differentiated, given)):
            raise TypeError(
                f"{self.name}: writing to {names} cannot be differentiated; "
                "use the result instead, or pass dk.stop_gradient(x)"
            )
        if any(isinstance(each, np.ndarray) and not each.flags.writeable for each in targets):
            raise ValueError(f"{self.name} writes to {names}, which is read-only")

    def _run(self, values: list[Any], mutated: list[Any]) -> Any:
        recording = modes.current().recording
        if recording is None:
            return self.schema.invoke(self._function, values)
        body = functools.partial(self.schema.invoke, self._function)
        theirs = None if self.built_in else self._function
        return recording.include(
            self.name, body, values, mutated, self._programs is not None, theirs
        )

    def _restored(self, result: object, call: Placement, mutated: list[tuple[Any, Any]]) -> Any:
        """The result as the caller's kind of array."""
        if isinstance(result, (tuple, list)):
            return rebuilt(result, [self._restored(member, call, mutated) for member in result])
        for original, placed in mutated:
            if result is placed:
                return original
        result = call.result(result)
        on_host = isinstance(result, np.ndarray) and result.dtype == np.uint16
        return (
            arrays.asnumpy(result, "bfloat16")
            if on_host and self.rules.returns_bfloat16
            else result
        )


class CompositeOp(Op):
    """Its function calls only other ops, which transformations see in its place."""

    def call_slowly(self, given: tuple, keywords: dict[str, Any]) -> Any:
        values = self.schema.bind(given, keywords)
        found = list(self._arrays_among(values))
        for (position, _), _, value in found:
            if not isinstance(value, Tracer) and not arrays.is_array(value):
                raise self.schema.parameters[position].refusal(self.name, value)
        call = Placement(self.name, **{name: value for _, name, value in found})
        for ((position, member), _, _), placed in zip(found, call.arrays):
            if member is None:
                values[position] = placed
            else:
                values[position][member] = placed
        if not self.built_in and (recording := modes.current().recording):
            recording.watch(self._function)
        result = self.schema.invoke(self._function, values)
        return self._restored(result, call, []) if call.moved else result


class OpFamily(Immutable, ABC):
    """A function that chooses an op for each call."""

    @abstractmethod
    def specialised(self, given: tuple, keywords: dict[str, Any]) -> tuple[Op, tuple]:
        """The op, and its arguments."""


@contextlib.contextmanager
def _copied_back(name: str, hosts: list[tuple[np.ndarray, Array]]) -> Iterator[None]:
    """NumPy arrays get what was written to their copies, however the op ends."""
    if modes.current().recording is not None:
        raise TypeError(
            f"{name}: under dk.jit, cannot write to a NumPy array that the function makes or "
            "closes over; use a device array, or pass it as an argument"
        )
    try:
        yield
    finally:
        with uninterrupted():
            for host, copy in hosts:
                host[...] = arrays.asnumpy(copy)


@functools.cache
def _unrevised(name: str, revision: int) -> Callable[[], bool]:
    """A program that has recorded an op is stale once a notebook has redefined it, or its rules."""
    return lambda: revisions[name] == revision


def _registered_by(module: str, name: str) -> Op:
    importlib.import_module(module)
    if name not in registered:
        raise LookupError(f"cannot unpickle the op {name}: importing {module} does not register it")
    return registered[name]
