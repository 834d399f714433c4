"""The op that evaluates one expression, and its rules, which are derived from that."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpkernels.core.op import Op
from dpkernels.core.registry import register
from dpkernels.core.rules import Terms, declare_reads, example_shapes
from dpkernels.core.schema import Parameter, Takes
from dpkernels.core.tracer import is_inexact_array, members_of
from dpkernels.functions.elementwise import evaluation
from dpkernels.functions.elementwise.tasks import Named
from dpkernels.functions.views import aligned, reshape, stacked
from dpkernels.language import promotion
from dpkernels.language.expression import Constant, Expression, Symbol
from dpkernels.language.primitives import PYTHON_NUMBERS
from dpkernels.plumbing import trees
from dpkernels.runtime.arrays import on_host
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import derive, example
from dpkernels.runtime.programs.virtual import Virtual
from dpkernels.runtime.traced import Unshaped

_PYTHON_TYPES = {"i": int, "f": float, "c": complex}
# The ops for which an integer that is cut to fewer bits gives the result that is cut likewise.
_WRAPPING = {"add", "subtract", "multiply", "where", "bitwise_and", "bitwise_or", "bitwise_xor"}


def _as_numpy_takes_them(operands: Sequence[object]) -> list[object]:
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

        def function(*values: object) -> object:
            out: Any = values[-1]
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
            "out", Takes.ARRAYS if expression.returns_tuple else Takes.ARRAY, optional=True
        )
        parameters = [*(Parameter(each, Takes.OPERAND) for each in inputs), out]
        super().__init__(name, function, parameters, ["out"], prepared=True)
        self.inputs = named.inputs
        self.register_reference(self._with_numpy)
        self.register_vjp(self._gradients)
        self.register_jvp(self._tangents)
        self.register_batch(self._batch)
        self.rules.takes_absent_cotangents = True
        self.rules.pure = lambda *values: self(*values[:-1])
        declare_reads(self, lambda moving: _read_backward(self, frozenset(moving)))

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        if "::" in self.name:
            return super().__reduce__()
        return anonymous, (self.name, self.expression, self.inputs)

    def call_slowly(self, given: tuple, keywords: dict[str, object]) -> object:
        count = self.expression.inputs
        for operand in (*given[:count], *keywords.values()):
            if type(operand) is Symbol:
                *operands, out = self.schema.bind(given, keywords)
                if out is not None:
                    raise TypeError(f"{self.name}: out= is not available inside a fused function")
                return self.expression(*operands)
            if issubclass(type(operand), Unshaped):
                *operands, out = self.schema.bind(given, keywords)
                return operand.computed(self, tuple(operands)) if out is None else operand.refuse()  # type: ignore[attr-defined]
            if type(operand) in (list, tuple) and operand is not keywords.get("out"):
                listed = [on_host(x) if type(x) in (list, tuple) else x for x in given[:count]]
                return super().call_slowly((*listed, *given[count:]), keywords)
        if any(type(x) is Virtual and x.is_weak for x in given[:count]):
            return self._with_weak_arrays(given[:count], given[count:], keywords)
        return super().call_slowly(given, keywords)

    def _with_weak_arrays(
        self, operands: tuple, rest: tuple, keywords: dict[str, object]
    ) -> object:
        """A loop's counter, or a carry that began as Python's number, takes the type of the arrays
        that it meets. Only where an integer might not fit does it stay wide."""
        weak = [type(x) is Virtual and x.is_weak for x in operands]
        kinds = [
            _PYTHON_TYPES[x.dtype.kind] if flag else promotion.type_of(x)
            for x, flag in zip(operands, weak)
        ]
        all_weak = all(promotion.is_weak(kind) or kind == np.bool_ for kind in kinds)
        dtype = promotion.promote(kinds)
        narrows = dtype.kind in "fc" or (dtype == np.int32 and self.__name__ in _WRAPPING)
        if narrows and not all_weak:
            operands = tuple(x.astype(dtype) if flag else x for x, flag in zip(operands, weak))
        result = super().call_slowly((*operands, *rest), keywords)
        if all_weak and type(result) is Virtual and not result.ndim and not (rest or keywords):
            result.is_weak = result.dtype.kind in _PYTHON_TYPES
        return result

    def _with_numpy(self, *values: Any) -> Any:
        result, out = self.expression(*values[:-1]), values[-1]
        if out is None:
            return result
        for target, each in zip(out, result) if self.expression.returns_tuple else [(out, result)]:
            target[...] = each
        return out

    def _gradients(
        self, grad: Any, result: Any, *values: Array, needs: Sequence[bool]
    ) -> list[Terms]:
        cotangents = grad if self.expression.returns_tuple else (grad,)
        groups: dict[tuple, list[int]] = {}
        for number, cotangent in enumerate(cotangents):
            if cotangent is not None:
                groups.setdefault(cotangent.shape, []).append(number)
        terms: list[list[Array]] = [[] for _ in values]
        # Results of different shapes must not be broadcast into each other's gradients.
        for members in groups.values():
            results = tuple(self.expression.results[number] for number in members)
            backward, computed, passed = _backward(
                self, results, tuple(needs), _is_complex(self, values)
            )
            given = [*values[:-1], *(cotangents[number] for number in members)]
            found = {number: given[source] for number, source in passed}
            found.update(zip(computed, backward(*given) if backward else ()))
            for number, gradient in found.items():
                terms[number].append(gradient)
        return [Terms(each) for each in terms]

    def _tangents(self, tangents: tuple, result: object, *values: object, needs: tuple) -> list:
        moving = tuple(number for number, needed in enumerate(needs) if needed)
        reals = tuple(n for n, each in enumerate(members_of(result)) if is_inexact_array(each))
        forward, computed, passed = _forward(self, moving, reals, _is_complex(self, values))
        given = [*values[:-1], *(tangents[number] for number in moving)]
        found = {number: given[source] for number, source in passed}
        found.update(zip(computed, forward(*given) if forward else ()))
        return [found.get(number) for number in range(len(self.expression.results))]

    def _batch(self, size: int, batched: tuple, *values: Array) -> object:
        """The batch broadcasts as one more axis, in front of all those of an example."""
        *operands, out = values
        shapes, outs = example_shapes(batched, operands), () if out is None else members_of(out)
        wanted = [
            evaluation.broadcast_shape(self.name, [shapes[n] for n in read])
            for read in evaluation.inputs_read(self.expression)
        ]
        for shape, target in zip(wanted, outs):
            if target is not None and len(shape) >= target.ndim:
                raise ValueError(
                    f"{self.name}: out has shape {target.shape[1:]}, and the result {shape}"
                )
        ndim = max([*map(len, shapes), *(x.ndim - 1 for x in outs if x is not None)], default=0)
        results = self(
            *(aligned(x, ndim) if flag else x for flag, x in zip(batched, operands)),
            trees.tree_map(lambda target: aligned(target, ndim), out),
        )

        def finished(number: int, result: Array) -> Array:
            if outs and outs[number] is not None:
                return outs[number]
            if not any(batched[n] for n in evaluation.inputs_read(self.expression)[number]):
                return _copy(stacked(size, False, result))
            shape = (size, *wanted[number])
            return result if result.shape == shape else reshape(result, shape)

        found = tuple(itertools.starmap(finished, enumerate(members_of(results))))
        return found if self.expression.returns_tuple else found[0]


@functools.lru_cache(maxsize=4096)
def _makes_complex(op: ElementwiseOp) -> bool:
    return op.expression.makes_complex


def _is_complex(op: ElementwiseOp, values: Sequence[object]) -> bool:
    """The last of the values is `out`."""
    kinds = (promotion.strong(promotion.type_of(each)).kind for each in values[:-1])
    return _makes_complex(op) or "c" in kinds


class _Derivatives(NamedTuple):
    """By their numbers: those that `op` computes, and those that are one of its inputs."""

    op: ElementwiseOp | None
    computed: list[int]
    passed: list[tuple[int, int]]


def _derivatives(op: ElementwiseOp, kind: str, all_of: Expression, found: dict) -> _Derivatives:
    """`found` has the step of `all_of` for each derivative. The others are zero."""
    steps = {number: all_of.steps[index] for number, index in found.items()}
    passed = [(number, step[1]) for number, step in steps.items() if step[0] == "input"]
    computed = [number for number, step in steps.items() if step[0] not in ("input", "constant")]
    if not computed:
        return _Derivatives(None, computed, passed)
    stem = "grad" if kind == "gradient" else kind
    unused = (n for n in (f"{stem}{k or ''}" for k in itertools.count()) if n not in op.inputs)
    inputs = (*op.inputs, *itertools.islice(unused, all_of.inputs - len(op.inputs)))
    expression = all_of._replace(results=tuple(found[number] for number in computed))
    name = f"{op.name.rpartition('::')[2]}_{kind}"
    return _Derivatives(anonymous(name, expression, inputs), computed, passed)


@functools.lru_cache(maxsize=4096)
def _backward(
    op: ElementwiseOp, results: tuple[int, ...], needs: tuple, is_complex: bool
) -> _Derivatives:
    wanted = [number for number, needed in enumerate(needs) if needed]
    gradients = op.expression.pullback(results, wanted, is_complex=is_complex)
    return _derivatives(op, "gradient", gradients, dict(zip(wanted, gradients.results)))


@functools.lru_cache(maxsize=4096)
def _read_backward(op: ElementwiseOp, moving: frozenset[int]) -> frozenset[int]:
    pullback = functools.partial(op.expression.pullback, op.expression.results, sorted(moving))
    read = (n for x in (pullback(), pullback(is_complex=True)) for n in x.ancestors(x.results))
    return frozenset(n for n in read if n < op.expression.inputs)


@functools.lru_cache(maxsize=4096)
def _forward(
    op: ElementwiseOp, moving: tuple[int, ...], wanted: tuple[int, ...], is_complex: bool
) -> _Derivatives:
    tangents = op.expression.pushforward(moving, is_complex=is_complex)
    return _derivatives(op, "tangent", tangents, {n: tangents.results[n] for n in wanted})


@functools.lru_cache(maxsize=4096)
def anonymous(name: str, expression: Expression, inputs: tuple[str, ...] = ()) -> ElementwiseOp:
    return ElementwiseOp(name, expression, inputs or [f"x{n}" for n in range(expression.inputs)])


def fixed(
    function: Callable[..., object], name: str = "", kind: type[ElementwiseOp] = ElementwiseOp
) -> ElementwiseOp:
    """`fuse` for the library's own functions, which can be traced once and for all."""
    inputs = list(inspect.signature(function).parameters)
    op = kind(name or function.__name__, Expression.trace(function, len(inputs)), inputs)
    op.__doc__ = function.__doc__
    return op


_copy = fixed(lambda x: +x, "copy")


def parametrised(
    name: str, expression: Expression, inputs: Sequence[str], literals: Iterable[object] = ()
) -> tuple[ElementwiseOp, tuple]:
    """An op that takes the expression's other numbers as further arguments, and those."""
    kept = {Constant(each) for each in (0, 1, *literals) if isinstance(each, PYTHON_NUMBERS)}
    general, numbers = expression.with_numbers_as_inputs(kept)
    unused = (each for n in itertools.count() if (each := f"number{n}") not in inputs)
    return anonymous(name, general, (*inputs, *itertools.islice(unused, len(numbers)))), numbers


def builtin(
    function: Callable[..., object],
    name: str = "",
    domain: tuple[float, float] | type = (-2, 2),
    kind: type[ElementwiseOp] = ElementwiseOp,
) -> ElementwiseOp:
    """Register an elementwise op. `domain` is an interval of valid samples, or their type."""
    op = fixed(function, f"dk::{name or function.__name__}", kind)

    @op.register_samples
    def samples(rng: np.random.Generator) -> Iterator[Sequence[object]]:
        shapes = [(3, 21), (21,), (3, 1)][: op.expression.inputs]
        if isinstance(domain, type):
            yield [rng.integers(0, 2 if domain is bool else 40, shape, domain) for shape in shapes]
        else:
            yield [rng.uniform(domain[0], domain[1], shape).astype(np.float32) for shape in shapes]

    register(op)
    return op
