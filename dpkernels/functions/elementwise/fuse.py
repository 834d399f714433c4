"""`fuse`: a NumPy-style elementwise function as one kernel, with its gradient derived."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dpkernels.core.op import Op, OpFamily
from dpkernels.functions.elementwise.op import parametrised
from dpkernels.language.expression import NUMBERS, Expression, Symbol
from dpkernels.plumbing.pickling import reduce_decorated
from dpkernels.plumbing.watching.watcher import Watcher
from dpkernels.runtime.programs.numbers import Number, example

_FLAGS = (bool, str, type(None))
_MOST_TRACES = 64  # of one function, with different flags


class _Trace(NamedTuple):
    op: Op
    inputs: list[int]  # the positions of the arguments that are no flags
    numbers: tuple  # what it has read from elsewhere, which the op takes last
    watcher: Watcher

    def holds(self) -> bool:
        return "type" not in self.watcher.questions and self.watcher.unchanged()


class Fused(OpFamily):
    """Flags, strings and None stay Python values; every other argument becomes an input."""

    def __init__(self, function: Callable[..., object]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._name = function, getattr(function, "__name__", "fused").strip("<>")
        self.inlined_function = function
        self._traces: dict[tuple, _Trace] = {}

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return reduce_decorated(self, self._function, Fused)

    def _trace(self, values: tuple, keywords: Sequence[str]) -> _Trace:
        count, watcher = len(values) - len(keywords), Watcher([self._function])
        # Here a flag must have its value, even under jit.
        values = tuple(bool(each) if type(example(each)) is bool else each for each in values)
        # Nothing can stand in for a number whose type is asked for, so each value is traced.
        kept = (*_FLAGS, *NUMBERS) if "type" in watcher.questions else _FLAGS
        values = tuple(x.pinned() if type(x) is Number and kept != _FLAGS else x for x in values)
        traced = [n for n, value in enumerate(values) if not isinstance(value, kept)]

        def body(*symbols: Symbol) -> object:
            merged = list(values)
            for position, symbol in zip(traced, symbols):
                merged[position] = symbol
            return self._function(*merged[:count], **dict(zip(keywords, merged[count:])))

        code = getattr(self._function, "__code__", None)
        known = code.co_varnames[: min(code.co_argcount, count)] if code else ()
        names = [*known, *(f"argument{n}" for n in range(len(known), count)), *keywords]
        names = [f"{name}_" if name == "out" else name for name in names]
        numbers = [n for n, at in enumerate(traced) if isinstance(example(values[at]), NUMBERS)]
        expression = Expression.trace(body, len(traced), numbers)
        watcher.settle()
        op, read = parametrised(
            self._name, expression, [names[n] for n in traced], watcher.literals
        )
        return _Trace(op, traced, read, watcher)

    def specialised(self, given: tuple, keywords: dict[str, object]) -> tuple[Op, tuple]:
        out, names = None, []
        if keywords:
            out, names = keywords.get("out"), [name for name in keywords if name != "out"]
            given += tuple(keywords[name] for name in names)
        kinds = [each if isinstance(each, _FLAGS) else type(each) for each in given]
        trace = self._traces.get(key := (*kinds, len(names), *names))
        if trace is None or Number in kinds or not trace.holds():
            if len(self._traces) >= _MOST_TRACES:
                self._traces.clear()
            trace = self._traces[key] = self._trace(given, names)
        operands = given if len(trace.inputs) == len(given) else [given[n] for n in trace.inputs]
        return trace.op, (*operands, *trace.numbers, out)

    def __call__(self, *given: object, **keywords: object) -> Any:
        if Symbol in map(type, (*given, *keywords.values())):
            return self._function(*given, **keywords)
        op, operands = self.specialised(given, keywords)
        return op(*operands)


def fuse(function: Callable[..., object]) -> Fused:
    """Turn an elementwise function of arrays and numbers into one kernel.

    The result broadcasts and promotes as NumPy 2 does, takes `out=`, and is differentiable.
    """
    if not callable(function):
        raise TypeError(f"fuse: expected a function, got {type(function).__name__}")
    return Fused(function)
