"""What an op takes, read from its annotations."""

import collections.abc
import enum
import inspect
import numbers
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpkernels.language.expression import NUMBERS
from dpkernels.plumbing.trees import leaves
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import derive, example
from dpkernels.runtime.traced import Unshaped

Place = tuple[int, int | None]  # an argument, and a member if it is a list


class Takes(enum.Enum):
    ARRAY = "an array"
    OPERAND = "an array or a number"
    ARRAYS = "a list of arrays"
    STATIC = "a static value"


_NUMBERS: dict[Any, Any] = {
    float: numbers.Real,
    int: numbers.Integral,
    complex: numbers.Complex,
    bool: (bool, np.bool_),
}


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Takes
    optional: bool = False
    classes: tuple[type, ...] = ()  # of a static value; none means any

    def accept_static(self, op: str, value: object) -> object:
        if type(example(value)) in self.classes or (value is None and self.optional):
            return value
        for wanted in self.classes:
            if isinstance(example(value), _NUMBERS.get(wanted, wanted)):
                return derive(wanted, value) if wanted in _NUMBERS else value
        raise self.refusal(op, value)

    def refusal(self, op: str, value: object) -> TypeError:
        if isinstance(value, Unshaped):
            value.refuse()
        expected = " or ".join(wanted.__name__ for wanted in self.classes) or self.kind.value
        got = type(example(value)).__name__
        return TypeError(f"{op}: {self.name} must be {expected}, got {got}")


def _options(annotation: object) -> list[Any]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return list(typing.get_args(annotation)) if is_union else [annotation]


def _parameter(name: str, annotation: object, optional: bool) -> Parameter:
    options = [option for option in _options(annotation) if option is not type(None)]
    optional = optional or len(options) < len(_options(annotation))
    if Array in options:
        takes_numbers = any(option in _NUMBERS for option in options)
        return Parameter(name, Takes.OPERAND if takes_numbers else Takes.ARRAY, optional)
    sequences = (list, tuple, collections.abc.Sequence)
    if typing.get_origin(options[0]) in sequences and Array in _options(
        typing.get_args(options[0])[0]
    ):
        return Parameter(name, Takes.ARRAYS, optional)
    plain = all(type(option) is type and option is not Any for option in options)
    return Parameter(name, Takes.STATIC, optional, tuple(options) if plain else ())


def read_schema(op: str, function: Callable[..., object]) -> list[Parameter]:
    parameters = []
    for given in inspect.signature(function).parameters.values():
        if given.kind in (given.VAR_POSITIONAL, given.VAR_KEYWORD):
            raise TypeError(f"{op}: an op cannot take {given}; use one `list[dk.Array]` argument")
        annotation = given.annotation
        if annotation is given.empty:
            raise TypeError(f"{op}: annotate {given.name}, as dk.Array, float, int or a class")
        if isinstance(annotation, str):
            try:
                annotation = eval(annotation, function.__globals__)
            except NameError:
                if "Array" in annotation:
                    raise TypeError(
                        f"{op}: cannot resolve {given}; import dpkernels at the top of the module"
                    ) from None
                annotation = Any
        parameters.append(_parameter(given.name, annotation, given.default is None))
    return parameters


_OUR_WORDS = {"dim": "axis", "dims": "axes", "keepdim": "keepdims"}  # for torch's


class Schema:
    """An op's parameters, and how a call's arguments meet them."""

    def __init__(
        self,
        op: str,
        function: Callable[..., object],
        parameters: Sequence[Parameter],
        mutates: Sequence[str],
    ) -> None:
        self.op, self.parameters = op, list(parameters)
        self._signature = inspect.signature(function)
        listed = list(self._signature.parameters.values())
        self.positional = sum(each.kind != each.KEYWORD_ONLY for each in listed)
        self._defaults = [each.default for each in listed]
        self._required = max(
            (n + 1 for n, p in enumerate(listed) if p.default is p.empty), default=0
        )
        self.array_positions = [n for n, p in enumerate(parameters) if p.kind is not Takes.STATIC]
        self.static_positions = [n for n, p in enumerate(parameters) if p.kind is Takes.STATIC]
        self._typed_statics = [(n, p) for n, p in enumerate(parameters) if p.classes]
        writable = {parameters[n].name: n for n in self.array_positions}
        if unknown := set(mutates) - set(writable):
            raise ValueError(f"{op}: mutates names {sorted(unknown)}, which is no array argument")
        self.mutated = [writable[each] for each in mutates]

    def __str__(self) -> str:
        return f"<op {self.op}({', '.join(each.name for each in self.parameters)})>"

    def bind(self, given: tuple, keywords: Mapping[str, object]) -> list:
        """A value for each parameter."""
        if not keywords and self._required <= len(given) <= self.positional:
            values = [*given, *self._defaults[len(given) :]]
        else:
            try:
                bound = self._signature.bind(*given, **keywords)
            except TypeError as error:
                cures = "".join(
                    f"; write {_OUR_WORDS[x]}= for {x}=" for x in keywords if x in _OUR_WORDS
                )
                raise TypeError(f"{self.op}: {error}{cures}; the op is {self}") from None
            bound.apply_defaults()
            values = list(bound.arguments.values())
        for position, parameter in self._typed_statics:
            values[position] = parameter.accept_static(self.op, values[position])
        return values

    def unbind(self, values: Sequence[object]) -> tuple[tuple, dict[str, object]]:
        if (count := self.positional) >= len(values):
            return tuple(values), {}
        named = zip(self.parameters[count:], values[count:])
        return tuple(values[:count]), {parameter.name: value for parameter, value in named}

    def arrays_among(self, values: list) -> Iterator[tuple[Place, str, Array]]:
        """With their names. A list of arrays among the values is replaced by a copy."""
        for position in self.array_positions:
            value, parameter = values[position], self.parameters[position]
            if value is None and parameter.optional:
                continue
            if parameter.kind is not Takes.ARRAYS:
                if parameter.kind is not Takes.OPERAND or not isinstance(example(value), NUMBERS):
                    yield (position, None), parameter.name, value
            elif isinstance(value, (list, tuple)):
                values[position] = list(value)
                for n, member in enumerate(value):
                    if member is not None:
                        yield (position, n), f"{parameter.name}[{n}]", member
            else:
                raise parameter.refusal(self.op, value)

    def targets(self, given: tuple, keywords: Mapping[str, object]) -> list[object]:
        """What a call gives for the parameters that are written."""
        found = (
            given[n] if n < len(given) else keywords.get(self.parameters[n].name)
            for n in self.mutated
        )
        return [target for each in found if each is not None for target in leaves(each)]

    def flags(self, values: Sequence, places: Iterable[tuple]) -> tuple:
        """For each argument whether it is among the places; a list of flags for a list that is."""
        flags: list = [False] * len(values)
        for position, member, *_ in places:
            if member is None:
                flags[position] = True
            else:
                flags[position] = flags[position] or [False] * len(values[position])
                flags[position][member] = True
        return tuple(flags)

    def invoke(
        self,
        function: Callable[..., object],
        values: Sequence[object],
        *first: object,
        **more: object,
    ) -> Any:
        given, keywords = self.unbind(values)
        return function(*first, *given, **keywords, **more)
