"""What an op takes, read from its annotations."""

import collections.abc
import enum
import inspect
import numbers
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    Array = Any
else:

    class Array:
        """Annotates an op's argument or result as a dpnp, usm_ndarray, CuPy or NumPy array."""


class Kind(enum.Enum):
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
    kind: Kind
    optional: bool = False
    classes: tuple[type, ...] = ()  # of a static value; none means any

    def accept_static(self, op: str, value: Any) -> Any:
        if not self.classes or type(value) in self.classes or (value is None and self.optional):
            return value
        for wanted in self.classes:
            if isinstance(value, _NUMBERS.get(wanted, wanted)):
                return wanted(value) if wanted in _NUMBERS else value
        raise self.refusal(op, value)

    def refusal(self, op: str, value: Any) -> TypeError:
        expected = " or ".join(wanted.__name__ for wanted in self.classes) or self.kind.value
        return TypeError(f"{op}: {self.name} must be {expected}, got {type(value).__name__}")


def _options(annotation: Any) -> list[Any]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return list(typing.get_args(annotation)) if is_union else [annotation]


def _parameter(name: str, annotation: Any, optional: bool) -> Parameter:
    options = [option for option in _options(annotation) if option is not type(None)]
    optional = optional or len(options) < len(_options(annotation))
    if Array in options:
        takes_numbers = any(option in _NUMBERS for option in options)
        return Parameter(name, Kind.OPERAND if takes_numbers else Kind.ARRAY, optional)
    sequences = (list, tuple, collections.abc.Sequence)
    if typing.get_origin(options[0]) in sequences and Array in _options(
        typing.get_args(options[0])[0]
    ):
        return Parameter(name, Kind.ARRAYS, optional)
    plain = all(type(option) is type and option is not Any for option in options)
    return Parameter(name, Kind.STATIC, optional, tuple(options) if plain else ())


def read_schema(op: str, function: Callable[..., Any]) -> list[Parameter]:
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
                        f"{op}: cannot resolve {given}; import dpkernels globally"
                    ) from None
                annotation = Any
        parameters.append(_parameter(given.name, annotation, given.default is None))
    return parameters
