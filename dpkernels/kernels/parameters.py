"""A kernel's parameters: binding a launch's arguments to them, and which are constants."""

import inspect
import types
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from dpkernels.language import constexpr
from dpkernels.runtime import arrays
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.traced import Traced


def constant_names(function: types.FunctionType) -> list[str]:
    def marks(annotation: object) -> bool:
        if isinstance(annotation, str):  # under `from __future__ import annotations`
            spelled = annotation.rpartition(".")[2] == "constexpr"
            return spelled or function.__globals__.get(annotation) is constexpr
        return annotation is constexpr

    return [name for name, annotation in function.__annotations__.items() if marks(annotation)]


def defaults_of(function: types.FunctionType) -> dict[str, object]:
    code, trailing = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(trailing) : code.co_argcount]
    return {**dict(zip(names, trailing)), **(function.__kwdefaults__ or {})}


def key_of(value: object) -> Hashable:
    """Equal only for constants that compile alike, unlike 1 and True, or 0.0 and -0.0."""
    if type(value) is Number:
        bool(value)  # raises, and says how to make it static
    if isinstance(value, (np.ndarray, np.generic)):
        return str(value.dtype), value.shape, value.tobytes().hex()
    if isinstance(value, (tuple, list)):
        return type(value), *map(key_of, value)
    if isinstance(value, (float, complex)):
        return repr(value)
    if (
        arrays.is_device_array(value)
        or isinstance(value, Traced)
        or not isinstance(value, Hashable)
    ):
        kind = "an array on a device" if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise TypeError(f"{kind} cannot be a compile-time constant")
    return type(value), value


class Parameters:
    """Those after the work-item."""

    def __init__(self, function: types.FunctionType, kernel_name: str) -> None:
        code = self.code = function.__code__
        self._function, self._kernel_name = function, kernel_name
        if not code.co_argcount:
            raise TypeError(f"kernel: {kernel_name} must take the work-item as its first argument")
        if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            raise TypeError(f"kernel: {kernel_name} cannot take *args or **kwargs; name each one")
        self._item, *self.names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        self.constants = [name for name in constant_names(function) if name in self.names]
        self.at_run_time = [name for name in self.names if name not in self.constants]
        self._by_position = self.names[: code.co_argcount - 1]

    def defaults(self) -> dict[str, object]:
        return defaults_of(self._function)

    def bind(self, given: Sequence[object], keywords: Mapping[str, object]) -> dict[str, object]:
        """Each one's value."""
        bound = dict(zip(self._by_position, given))
        if len(given) == len(bound) == len(self.names) and not keywords:
            return bound
        if len(given) > len(bound) or self._item in keywords:
            raise self._refusal(f"got {len(given) + len(keywords)} arguments", given, keywords)
        for name in keywords:
            if name in bound or name not in self.names:
                problem = "twice" if name in bound else "besides"
                raise self._refusal(f"got {name} {problem}", given, keywords)
        bound = {**self.defaults(), **bound, **keywords}
        if missing := [name for name in self.names if name not in bound]:
            count = len(given) + len(keywords)
            raise self._refusal(f"got {count} arguments, and no {missing[0]}", given, keywords)
        return bound

    def _refusal(
        self, problem: str, given: Sequence[object], keywords: Mapping[str, object]
    ) -> TypeError:
        name, listed = self._kernel_name, ", ".join(self.names)
        one_more = len(given) + len(keywords) == len(self.names) + 1
        if (one_more or self._item in keywords) and not self._item.lower().endswith("item"):
            code = self.code
            return TypeError(
                f"{name} takes ({listed}), {problem}. A kernel's first parameter receives the "
                f"work-item, and here that is {self._item}: if it is not meant to, write "
                f"def {name}({', '.join(['item', self._item, *self.names])})\n"
                f'  File "{code.co_filename}", line {code.co_firstlineno}'
            )
        by_name = self.names[len(self._by_position) :]
        hint = f"; give {' and '.join(by_name)} by name" if by_name else ""
        return TypeError(f"{name} takes ({listed}), {problem}{hint}")
