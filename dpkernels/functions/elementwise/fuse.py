"""`fuse`: a NumPy-style elementwise function as one kernel, with its gradient derived."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpkernels.core.op import Op, OpFamily
from dpkernels.core.registry import ops, register
from dpkernels.core.schema import Kind, Parameter
from dpkernels.core.tasks import Named
from dpkernels.functions.elementwise import evaluation
from dpkernels.functions.elementwise.surroundings import Surroundings
from dpkernels.language import promotion
from dpkernels.language.expression import NUMBERS, Expression, Symbol
from dpkernels.language.primitives import PYTHON_NUMBERS
from dpkernels.plumbing.pickling import reduce_decorated
from dpkernels.runtime.programs.numbers import Number, derive, example

_FLAGS = (bool, str, type(None))
_MOST_TRACES = 64  # of one function, with different flags


def _as_numpy_takes_them(operands: Sequence[Any]) -> list[Any]:
    """For a built-in op, which is NumPy's function and not Python's operator."""
    kinds = [type(example(operand)) for operand in operands]
    if all(kind in PYTHON_NUMBERS for kind in kinds):
        return [derive(promotion.converted, each, promotion.promote(kinds)) for each in operands]
    return [derive(np.bool_, each) if kind is bool else each for each, kind in zip(operands, kinds)]


class ElementwiseOp(Op):
    """The op that evaluates one expression. It takes an array or a number per input, and `out`."""

    def __init__(self, name: str, expression: Expression, inputs: Sequence[str]) -> None:
        self.expression = expression
        count, named = len(expression.results), Named(name, tuple(inputs), expression)

        def function(*values: Any) -> Any:
            out = values[-1]
            outs = [None] * count if out is None else out if expression.returns_tuple else [out]
            if len(outs) != count:
                raise ValueError(f"{name}: out must hold {count} arrays, got {len(outs)}")
            operands = _as_numpy_takes_them(values[:-1]) if "::" in name else values[:-1]
            results = evaluation.evaluate(named, operands, outs)
            return tuple(results) if expression.returns_tuple else results[0]

        style = inspect.Parameter.POSITIONAL_OR_KEYWORD
        listed = [inspect.Parameter(each, style) for each in inputs]
        vars(function)["__signature__"] = inspect.Signature(
            [*listed, inspect.Parameter("out", style, default=None)]
        )
        function.__name__ = function.__qualname__ = name.rpartition("::")[2]
        out = Parameter(
            "out", Kind.ARRAYS if expression.returns_tuple else Kind.ARRAY, optional=True
        )
        parameters = [*(Parameter(each, Kind.OPERAND) for each in inputs), out]
        super().__init__(name, function, parameters, ["out"], prepared=True)
        self.inputs = named.inputs
        self.register_reference(self._with_numpy)
        self.register_vjp(self._gradients)
        self.rules.takes_absent_cotangents = True

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        if "::" in self.name:
            return super().__reduce__()
        return anonymous, (self.name, self.expression, self.inputs)

    def call_slowly(self, given: tuple, keywords: dict[str, Any]) -> Any:
        count = self.expression.inputs
        for operand in (*given[:count], *keywords.values()):
            if type(operand) is Symbol:
                *operands, out = self.schema.bind(given, keywords)
                if out is not None:
                    raise TypeError(f"{self.name}: out= is not available inside a fused function")
                return self.expression(*operands)
            if type(operand) in (list, tuple) and operand is not keywords.get("out"):
                listed = [np.asarray(x) if type(x) in (list, tuple) else x for x in given[:count]]
                return super().call_slowly((*listed, *given[count:]), keywords)
        return super().call_slowly(given, keywords)

    def _with_numpy(self, *values: Any) -> Any:
        result, out = self.expression(*values[:-1]), values[-1]
        if out is None:
            return result
        for target, each in zip(out, result) if self.expression.returns_tuple else [(out, result)]:
            target[...] = each
        return out

    def _gradients(self, grad: Any, result: Any, *values: Any, needs: Sequence[bool]) -> list[Any]:
        cotangents = grad if self.expression.returns_tuple else (grad,)
        groups: dict[tuple, list[int]] = {}
        for number, cotangent in enumerate(cotangents):
            if cotangent is not None:
                groups.setdefault(cotangent.shape, []).append(number)
        gradients: list[Any] = [None] * len(values)
        # Results of different shapes must not be broadcast into each other's gradients.
        for members in groups.values():
            results = tuple(self.expression.results[number] for number in members)
            backward, computed, passed = _backward(self, results, tuple(needs))
            given = [*values[:-1], *(cotangents[number] for number in members)]
            found = {number: given[source] for number, source in passed}
            found.update(zip(computed, backward(*given) if backward else ()))
            for number, gradient in found.items():
                if len(groups) > 1:
                    gradient = ops.dk._sum_to_shape(gradient, values[number].shape)
                earlier = gradients[number]
                gradients[number] = gradient if earlier is None else ops.dk.add(earlier, gradient)
        return gradients


@functools.lru_cache(maxsize=4096)
def _backward(
    op: ElementwiseOp, results: tuple[int, ...], needs: tuple[bool, ...]
) -> tuple[ElementwiseOp | None, list[int], list[tuple[int, int]]]:
    """The op for the gradients that need computing, their inputs, and those that pass through."""
    wanted = [number for number, needed in enumerate(needs) if needed]
    everything = op.expression.pullback(results, wanted)
    steps = {number: everything.steps[index] for number, index in zip(wanted, everything.results)}
    passed = [(number, step[1]) for number, step in steps.items() if step[0] == "input"]
    computed = [number for number, step in steps.items() if step[0] not in ("input", "constant")]
    if not computed:
        return None, computed, passed
    inputs = list(op.inputs)
    for _ in results:
        inputs.append(
            next(n for n in (f"grad{k or ''}" for k in itertools.count()) if n not in inputs)
        )
    name = f"{op.name.rpartition('::')[2]}_gradient"
    return (
        anonymous(name, op.expression.pullback(results, computed), tuple(inputs)),
        computed,
        passed,
    )


@functools.lru_cache(maxsize=4096)
def anonymous(name: str, expression: Expression, inputs: tuple[str, ...] = ()) -> ElementwiseOp:
    return ElementwiseOp(name, expression, inputs or [f"x{n}" for n in range(expression.inputs)])


def fixed(function: Callable[..., Any], name: str = "") -> ElementwiseOp:
    """`fuse` for the library's own functions, which can be traced once and for all."""
    inputs = list(inspect.signature(function).parameters)
    op = ElementwiseOp(name or function.__name__, Expression.trace(function, len(inputs)), inputs)
    op.__doc__ = function.__doc__
    return op


def builtin(function: Callable[..., Any], name: str = "", domain: Any = (-2, 2)) -> ElementwiseOp:
    """Register an elementwise op. `domain` is an interval of valid samples, or `bool`."""
    op = fixed(function, f"dk::{name or function.__name__}")

    @op.register_samples
    def samples(rng: np.random.Generator) -> Iterator[Sequence[object]]:
        shapes = [(3, 21), (21,), (3, 1)][: op.expression.inputs]
        if domain is bool:
            yield [rng.random(shape) < 0.5 for shape in shapes]
        else:
            yield [rng.uniform(domain[0], domain[1], shape).astype(np.float32) for shape in shapes]

    register(op)
    return op


class _Trace(NamedTuple):
    op: Op
    inputs: list[int]  # the positions of the arguments that are no flags
    surroundings: Surroundings


class Fused(OpFamily):
    """Flags, strings and None stay Python values; every other argument becomes an input."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._name = function, getattr(function, "__name__", "fused").strip("<>")
        self._traces: dict[tuple, _Trace] = {}

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return reduce_decorated(self, self._function, Fused)

    def _trace(self, values: tuple, keywords: Sequence[str]) -> _Trace:
        count, surroundings = len(values) - len(keywords), Surroundings(self._function, _own_code)
        # Here a flag must have its value, even under jit.
        values = tuple(bool(each) if type(example(each)) is bool else each for each in values)
        traced = [n for n, value in enumerate(values) if not isinstance(value, _FLAGS)]

        def body(*symbols: Symbol) -> Any:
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
        op = anonymous(self._name, expression, tuple(names[n] for n in traced))
        return _Trace(op, traced, surroundings)

    def specialised(self, given: tuple, keywords: dict[str, Any]) -> tuple[Op, tuple]:
        out, names = None, []
        if keywords:
            out, names = keywords.get("out"), [name for name in keywords if name != "out"]
            given += tuple(keywords[name] for name in names)
        kinds = [each if isinstance(each, _FLAGS) else type(each) for each in given]
        trace = self._traces.get(key := (*kinds, len(names), *names))
        if trace is None or Number in kinds or not trace.surroundings.unchanged():
            if len(self._traces) >= _MOST_TRACES:
                self._traces.clear()
            trace = self._traces[key] = self._trace(given, names)
        operands = given if len(trace.inputs) == len(given) else [given[n] for n in trace.inputs]
        return trace.op, (*operands, out)

    def __call__(self, *given: object, **keywords: object) -> Any:
        if Symbol in map(type, (*given, *keywords.values())):
            return self._function(*given, **keywords)
        op, operands = self.specialised(given, keywords)
        return op(*operands)


def _own_code(value: object) -> object:
    """What a call of one of our functions runs: None if that never changes."""
    return (
        value._function if type(value) is Fused else None if type(value) is ElementwiseOp else value
    )


def fuse(function: Callable[..., Any]) -> Fused:
    """Turn an elementwise function of arrays and numbers into one kernel.

    The result broadcasts and promotes as NumPy 2 does, takes `out=`, and is differentiable.
    """
    if not callable(function):
        raise TypeError(f"fuse: expected a function, got {type(function).__name__}")
    return Fused(function)
