"""An expression as a kernel's statements, with NumPy's types."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from dpkernels.kernels.source import Source
from dpkernels.language import promotion
from dpkernels.language.expression import Expression, operands_of
from dpkernels.language.primitives import EXACT_EXPRESSIONS, HELPERS, PRIMITIVES, Rule
from dpkernels.runtime.backend import single

_SCALAR_ONLY = ("floor_divide", "remainder", "power")  # on integers
_NOUNS = {"add": "total", "subtract": "difference", "multiply": "product", "divide": "quotient"}

# An input's dtype or Python class, whether it is an array, and whether it is weak. The last keeps
# caches from taking `float` for float64, which NumPy calls equal.
InputType = tuple[np.dtype | type, bool, bool]
Conversion = Callable[[Any, np.dtype], np.generic]


class Typed(NamedTuple):
    """Each live step's type, and those that its operands are cast to."""

    kinds: dict[int, Any]
    casts: dict[int, list[np.dtype]]


@functools.lru_cache(maxsize=4096)
def infer(expression: Expression, operands: tuple[InputType, ...], float64: bool) -> Typed:
    kinds: dict[int, Any] = {}
    casts = {}
    for index in expression.ancestors(expression.results):
        step = expression.steps[index]
        given = [kinds[operand] for operand in operands_of(step)]
        if step[0] == "input":
            kinds[index] = operands[step[1]][0]
        elif step[0] == "constant":
            kinds[index] = promotion.type_of(step[1].value)
        elif step[0] == "cast":
            if not float64 and single(step[2]) != step[2]:
                raise TypeError(f"the device has no {step[2]}; use single precision")
            casts[index], kinds[index] = [step[2]], step[2]
        else:
            cast, kind = promotion.signature(step[0], given)
            casts[index] = cast if float64 else list(map(single, cast))
            kinds[index] = kind if float64 else single(kind)
    return Typed(kinds, casts)


def dtype_name(dtype: np.dtype) -> str:
    return "np.bool_" if dtype.kind == "b" else f"np.{promotion.working(dtype).name}"


def as_half(text: str) -> str:
    return f"dl.from_half_bits(dl.to_half_bits({text}))"


def literal(source: Source, number: Any) -> str:
    plain = number.dtype.kind in "iuf" and abs(float(number)) < 2**31
    if not plain or (number == 0 and np.signbit(number)) or 0 < abs(float(number)) < 1e-30:
        return source.constant("CONSTANT", number)
    return f"{dtype_name(number.dtype)}({number.item()!r})"


def needs_scalars(expression: Expression, typed: Typed) -> bool:
    """Whether something in it has no form for vectors."""
    used = [*typed.kinds.values(), *itertools.chain(*typed.casts.values())]
    return any(promotion.strong(kind).kind == "c" for kind in used) or any(
        expression.steps[index][0] in _SCALAR_ONLY and dtypes[-1].kind in "iu"
        for index, dtypes in typed.casts.items()
    )


class Surroundings(Protocol):
    """Where an expression's inputs come from, and where its statements go."""

    source: Source

    def array(self, number: int) -> str:
        """The value of an input that is an array."""

    def number(self, number: int, dtype: np.dtype, convert: Conversion) -> str: ...

    def constant(self, text: str) -> str: ...

    def assign(self, wish: str, text: str) -> str:
        """The name of a variable with this value."""


class AllLanes:
    """Surroundings in which every value is a vector. `load(n)` is the text of array input n, and
    inputs that are numbers become the parameters in `scalars`."""

    def __init__(
        self, source: Source, inputs: Sequence[str], load: Callable[[int], str], lanes: str
    ) -> None:
        self.source, self._inputs, self._load, self._lanes = source, inputs, load, lanes
        self.lines: list[str] = []
        self.scalars: dict[tuple[int, np.dtype, Conversion], str] = {}

    def array(self, number: int) -> str:
        return self.assign(self._inputs[number], self._load(number))

    def number(self, number: int, dtype: np.dtype, convert: Conversion) -> str:
        if (number, dtype, convert) not in self.scalars:
            self.scalars[number, dtype, convert] = self.source.name(self._inputs[number])
        return self.constant(self.scalars[number, dtype, convert])

    def constant(self, text: str) -> str:
        return f"dl.full({self._lanes}, {text})"

    def assign(self, wish: str, text: str) -> str:
        self.lines.append(f"{(name := self.source.name(wish))} = {text}")
        return name


class Statements:
    """Writes the steps that the expression's results need."""

    def __init__(
        self,
        surroundings: Surroundings,
        expression: Expression,
        operands: tuple[InputType, ...],
        float64: bool,
    ) -> None:
        self._surroundings, self._source = surroundings, surroundings.source
        self._steps, self._typed = expression.steps, infer(expression, operands, float64)
        self._variables: dict[int, str] = {}
        self._used: set[np.dtype] = set()
        for index in expression.ancestors(expression.results):
            step = self._steps[index]
            if step[0] == "input" and operands[step[1]][1]:
                self._variables[index] = surroundings.array(step[1])
            elif index in self._typed.casts:
                wish, text = _NOUNS.get(step[0], step[0].strip("_")), self._text(index)
                is_name = text.isidentifier()
                self._variables[index] = text if is_name else surroundings.assign(wish, text)
        self._used.update(self._typed.kinds[index] for index in self._variables)

    @property
    def uses_float64(self) -> bool:
        return any(dtype.char in "dD" for dtype in self._used)

    def _compare_with_python_integer(self, index: int) -> str:
        """It may lie outside the array's type. Clipped into it, it differs from the truth only
        for elements that it equals, and those compare as 0 does with the excess."""
        (name, *operands), dtype = self._steps[index], self._typed.casts[index][0]
        template = PRIMITIVES[name].expression
        pair = [self.value(operand, dtype, promotion.clipped) for operand in operands]
        ties = [
            self.value(operand, dtype, promotion.excess) if self._typed.kinds[operand] is int else 0
            for operand in operands
        ]
        choices = ", ".join(template.format(*each) for each in (ties, pair))
        return f"dl.where({pair[0]} == {pair[1]}, {choices})"

    def _text(self, index: int) -> str:
        step, dtypes = self._steps[index], self._typed.casts[index]
        name, given = step[0], [self._typed.kinds[operand] for operand in operands_of(step)]
        compares = name != "cast" and PRIMITIVES[name].rule is Rule.COMPARE
        if compares and dtypes[0].kind in "iu" and any(kind is int for kind in given):
            return self._compare_with_python_integer(index)
        texts = [self.value(*pair) for pair in zip(operands_of(step), dtypes)]
        if name == "cast":
            return as_half(texts[0]) if dtypes[0] == np.float16 else texts[0]
        kind, result = dtypes[-1].kind, self._typed.kinds[index]
        template = EXACT_EXPRESSIONS.get((name, kind), PRIMITIVES[name].expression)
        if (helper := template.partition("(")[0]) in HELPERS:
            self._source.define(helper, HELPERS[helper])
        text = template.format(*texts, dtype=dtype_name(result))
        # numba widens scalar integers, where NumPy wraps them.
        return f"dl.cast({text}, {dtype_name(result)})" if result.kind in "iu" else text

    def value(self, index: int, dtype: np.dtype, convert: Conversion = promotion.converted) -> str:
        self._used.add(dtype)
        step = self._steps[index]
        if name := self._variables.get(index):
            if dtype == np.float16 and self._typed.kinds[index] == np.float64:
                return as_half(name)  # through float32 it would be rounded twice
            same = promotion.working(self._typed.kinds[index]) == promotion.working(dtype)
            return name if same else f"dl.cast({name}, {dtype_name(dtype)})"
        if step[0] == "constant":
            number = convert(step[1].value, dtype)
            return self._surroundings.constant(literal(self._source, number))
        return self._surroundings.number(step[1], dtype, convert)
