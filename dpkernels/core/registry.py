"""`custom_op`, the op object and the `ops` namespaces."""

from __future__ import annotations

import functools
import importlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dpkernels.core.schema import Kind, Parameter, read_schema
from dpkernels.core.tape import Tape, Tracer
from dpkernels.core.trees import rebuilt
from dpkernels.plumbing.pickling import Immutable
from dpkernels.runtime import arrays, devices, writes

_registered: dict[str, Op] = {}
_SCALARS = (bool, int, float, complex, np.generic)


class Op(Immutable):
    """A function of arrays, with its NumPy reference, its gradient rule and sample inputs.

    The function sees dpnp or CuPy arrays on one device, whatever the caller passed.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        parameters: Sequence[Parameter],
        mutates: Sequence[str] = (),
    ) -> None:
        functools.update_wrapper(self, function)
        self.name, self.mutates = name, tuple(mutates)
        self.reference: Callable[..., Any] | None = None
        self._vjp: Callable[..., Any] | None = None
        self._vjp_takes_needs = False
        self._takes_absent_cotangents = False
        self._returns_bfloat16 = False  # a uint16 result then holds bits, and has a gradient
        self._samples: Callable[..., Any] | None = None
        self._function, self._parameters = function, list(parameters)
        self._signature = inspect.signature(function)
        listed = list(self._signature.parameters.values())
        self._positional = sum(each.kind != each.KEYWORD_ONLY for each in listed)
        self._defaults = [each.default for each in listed]
        self._required = max(
            (n + 1 for n, p in enumerate(listed) if p.default is p.empty), default=0
        )
        self._array_positions = [n for n, p in enumerate(parameters) if p.kind is not Kind.STATIC]
        self._static_positions = [n for n, p in enumerate(parameters) if p.kind is Kind.STATIC]
        self._typed_statics = [(n, p) for n, p in enumerate(parameters) if p.classes]
        writable = {parameters[n].name: n for n in self._array_positions}
        if unknown := set(mutates) - set(writable):
            raise ValueError(f"{name}: mutates names {sorted(unknown)}, which it takes as no array")
        self._mutated = [writable[each] for each in mutates]

    def __repr__(self) -> str:
        return f"<op {self.name}({', '.join(each.name for each in self._parameters)})>"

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
        self._vjp, self._vjp_takes_needs = rule, "needs" in inspect.signature(rule).parameters
        return rule

    def register_samples(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function()` or `function(rng)` yields tuples of arguments for `opcheck(op)`."""
        self._samples = function
        return function

    def samples(self, seed: int = 0) -> list[tuple]:
        if self._samples is None:
            return []
        seeded = (
            [np.random.default_rng(seed)] if inspect.signature(self._samples).parameters else []
        )
        return [tuple(sample) for sample in self._samples(*seeded)]

    def _bind(self, given: tuple, keywords: dict[str, Any]) -> list[Any]:
        if not keywords and self._required <= len(given) <= self._positional:
            values = [*given, *self._defaults[len(given) :]]
        else:
            try:
                bound = self._signature.bind(*given, **keywords)
            except TypeError as error:
                raise TypeError(f"{self.name}: {error}; the op is {self!r}") from None
            bound.apply_defaults()
            values = list(bound.arguments.values())
        for position, parameter in self._typed_statics:
            values[position] = parameter.accept_static(self.name, values[position])
        return values

    def _invoke(
        self, function: Callable[..., Any], values: list[Any], *first: Any, **more: Any
    ) -> Any:
        for parameter, value in zip(
            self._parameters[self._positional :], values[self._positional :]
        ):
            more[parameter.name] = value
        return function(*first, *values[: self._positional], **more)

    def __call__(self, *given: Any, **keywords: Any) -> Any:
        values = self._bind(given, keywords)
        survey = _Survey(self, values)
        if survey.tape is None and survey.ready and not self._mutated:
            return self._invoke(self._function, values)
        originals = [values[position] for position in self._mutated]
        if survey.tape is not None and any(value is not None for value in originals):
            raise TypeError(
                f"{self.name}: writing to {' or '.join(self.mutates)} cannot be differentiated; "
                "use the result instead, or pass dk.stop_gradient(x)"
            )
        if not survey.ready:
            survey.move(values)
        if survey.tape is not None:
            return survey.tape.record(self, values)
        pairs = [
            pair
            for position, original in zip(self._mutated, originals)
            for pair in zip(_members(original), _members(values[position]))
        ]
        for original, _ in pairs:
            if isinstance(original, np.ndarray) and not original.flags.writeable:
                raise ValueError(
                    f"{self.name} writes to {' or '.join(self.mutates)}, which is read-only"
                )
        result = self._invoke(self._function, values)
        for original, moved in pairs:
            if isinstance(original, np.ndarray):
                original[...] = arrays.asnumpy(moved)
            elif writes.watchers:
                writes.note(arrays.describe(moved))
        return result if survey.ready else survey.restore(result, pairs)

    def _apply(self, values: list[Any]) -> Any:
        """Run on arguments that are already in place, of which some may be on outer tapes."""
        tape = None
        for position in self._array_positions:
            for value in _members(values[position]):
                if type(value) is Tracer and (tape is None or value._tape.level > tape.level):
                    tape = value._tape
        return self._invoke(self._function, values) if tape is None else tape.record(self, values)


def _members(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else () if value is None else (value,)


class _Survey:
    """One look at a call's arrays: their kinds, their device and the innermost tape."""

    __slots__ = ("has_native", "has_usm", "op", "placed", "ready", "tape")

    def __init__(self, op: Op, values: list[Any]) -> None:
        self.op = op
        self.tape: Tape | None = None
        self.placed: list[tuple[str, Any]] = []
        self.has_native = self.has_usm = False
        self.ready = True
        for position in op._array_positions:
            value, parameter = values[position], op._parameters[position]
            if parameter.kind is not Kind.ARRAYS:
                self._look(parameter, value)
            elif isinstance(value, (list, tuple)):
                values[position] = list(value)
                for member in value:
                    if member is not None:
                        self._look(parameter, member)
            elif value is not None or not parameter.optional:
                raise parameter.refusal(op.name, value)
        self.ready = self.ready and self.has_native

    def _look(self, parameter: Parameter, value: Any) -> None:
        while type(value) is Tracer:
            if self.tape is None or value._tape.level > self.tape.level:
                self.tape = value._tape
            value = value._primal
        place = arrays.place_of(value)
        if place is not None:
            if arrays.is_usm_ndarray(value):
                self.has_usm, self.ready = True, False
            else:
                self.has_native = True
            if self.placed and place is not self.placed[0][1]:
                self.ready = False
            self.placed.append((parameter.name, place))
        elif parameter.kind is Kind.OPERAND and isinstance(value, _SCALARS):
            return
        elif isinstance(value, (np.ndarray, np.generic)):
            self.ready = False
        elif value is not None or not parameter.optional:
            raise parameter.refusal(self.op.name, value)

    def move(self, values: list[Any]) -> None:
        """Put every array on the call's queue, as the library's own kind."""
        device = devices.common_device(self.op.name, self.placed) or devices.default_device()

        def moved(parameter: Parameter, value: Any) -> Any:
            if type(value) is list:
                return [moved(parameter, member) for member in value]
            scalar = isinstance(value, np.generic) and parameter.kind is not Kind.OPERAND
            try:
                return (
                    arrays.asarray(value, device=device)
                    if scalar or arrays.is_array(value)
                    else value
                )
            except TypeError as error:
                raise TypeError(f"{self.op.name}: {parameter.name}: {error}") from None

        for position in self.op._array_positions:
            values[position] = moved(self.op._parameters[position], values[position])

    def restore(self, result: Any, mutated: list[tuple[Any, Any]]) -> Any:
        """The result as the caller's kind of array."""
        if isinstance(result, (tuple, list)):
            return rebuilt(result, [self.restore(member, mutated) for member in result])
        for original, moved in mutated:
            if result is moved:
                return original
        if self.has_native or not self.op._array_positions or not arrays.is_device_array(result):
            return result
        if self.has_usm:
            return arrays.native(result).get_array()
        holds_bits = self.op._returns_bfloat16 and result.dtype == np.uint16
        return arrays.asnumpy(result, "bfloat16" if holds_bits else None)


def _registered_by(module: str, name: str) -> Op:
    importlib.import_module(module)
    if name not in _registered:
        raise LookupError(f"cannot unpickle the op {name}: importing {module} does not register it")
    return _registered[name]


def register(op: Op) -> Op:
    if _registered.setdefault(op.name, op) is not op:
        module = getattr(_registered[op.name], "__module__", "another module")
        raise ValueError(f"an op named {op.name} is already registered, by {module}")
    return op


def custom_op(name: str, *, mutates: Sequence[str] = ()) -> Callable[[Callable[..., Any]], Op]:
    """Register a function as the op "namespace::name". Its annotations give the schema."""
    if not isinstance(name, str) or not re.fullmatch(r"[^\W\d]\w*::[^\W\d]\w*", name):
        raise ValueError(f"custom_op: expected a name like 'namespace::op', got {name!r}")
    written = (mutates,) if isinstance(mutates, str) else mutates
    return lambda function: register(Op(name, function, read_schema(name, function), written))


class _Namespace(Immutable):
    """The ops whose names start with a prefix, by attribute or by iteration."""

    def __init__(self, prefix: str = "") -> None:
        self.__prefix = prefix

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return _Namespace, (self.__prefix,)

    def __iter__(self) -> Iterator[Op]:
        return iter([op for name, op in _registered.items() if name.startswith(self.__prefix)])

    def __dir__(self) -> list[str]:
        return sorted({op.name.removeprefix(self.__prefix).partition("::")[0] for op in self})

    def __getattr__(self, name: str) -> Any:
        if op := _registered.get(self.__prefix + name):
            return op
        if not self.__prefix and any(each.startswith(f"{name}::") for each in _registered):
            setattr(self, name, namespace := _Namespace(f"{name}::"))
            return namespace
        known = ", ".join(each for each in dir(self) if not each.startswith("_"))
        raise AttributeError(f"no op or namespace {self.__prefix}{name}; there are: {known}")


ops = _Namespace()
