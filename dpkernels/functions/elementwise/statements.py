"""An expression as a kernel's statements, with NumPy's types."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.kernels.source import Source
from dpkernels.language import promotion
from dpkernels.language.expression import Expression, operands_of
from dpkernels.language.primitives import EXACT_EXPRESSIONS, PRIMITIVES, Rule
from dpkernels.language.types import Lanes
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


def integer_power(base: int, exponent: int) -> Lanes:
    result, factor, left = dl.int64(1), dl.int64(base), dl.uint64(exponent)
    while left:
        if left & dl.uint64(1):
            result *= factor
        factor *= factor
        left >>= dl.uint64(1)
    return result


def _dtype_name(dtype: np.dtype) -> str:
    return "np.bool_" if dtype.kind == "b" else f"np.{promotion.working(dtype).name}"


def _as_half(text: str) -> str:
    return f"dl.from_half_bits(dl.to_half_bits({text}))"


class Statements:
    """`lines` compute the steps `results`. `load(n)` is the text of a vector of array input n, and
    `lanes` that of its length. Inputs that are numbers become the parameters in `scalars`."""

    def __init__(
        self,
        source: Source,
        expression: Expression,
        operands: tuple[InputType, ...],
        names: Sequence[str],
        load: Callable[[int], str],
        lanes: str,
        float64: bool,
    ) -> None:
        self._source, self._names, self._lanes = source, names, lanes
        self._steps, self._typed = expression.steps, infer(expression, operands, float64)
        self._variables: dict[int, str] = {}
        self.scalars: dict[tuple[int, np.dtype, Conversion], str] = {}
        self.lines: list[str] = []
        self._used: set[np.dtype] = set()
        self._needs_scalars = False
        for index in expression.ancestors(expression.results):
            step = self._steps[index]
            if step[0] == "input" and operands[step[1]][1]:
                self._assign(index, names[step[1]], load(step[1]))
            elif index in self._typed.casts:
                self._compute(index)

    @property
    def is_scalar(self) -> bool:
        """Whether something in it has no form for vectors."""
        return self._needs_scalars or any(dtype.kind == "c" for dtype in self._used)

    @property
    def width(self) -> int:
        """A guess at how many values are alive at once."""
        loads = sum(self._steps[index][0] == "input" for index in self._variables)
        return max(loads, len(self.lines) // 6)

    @property
    def uses_float64(self) -> bool:
        return any(dtype.char in "dD" for dtype in self._used)

    def _assign(self, index: int, wish: str, text: str) -> None:
        self._used.add(self._typed.kinds[index])
        if not text.isidentifier():
            self.lines.append(f"{(name := self._source.name(wish))} = {text}")
            text = name
        self._variables[index] = text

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

    def _compute(self, index: int) -> None:
        name = self._steps[index][0]
        self._assign(index, _NOUNS.get(name, name.strip("_")), self._text(index))

    def _text(self, index: int) -> str:
        step, dtypes = self._steps[index], self._typed.casts[index]
        name, given = step[0], [self._typed.kinds[operand] for operand in operands_of(step)]
        compares = name != "cast" and PRIMITIVES[name].rule is Rule.COMPARE
        if compares and dtypes[0].kind in "iu" and any(kind is int for kind in given):
            return self._compare_with_python_integer(index)
        texts = [self.value(*pair) for pair in zip(operands_of(step), dtypes)]
        if name == "cast":
            return _as_half(texts[0]) if dtypes[0] == np.float16 else texts[0]
        kind, result = dtypes[-1].kind, self._typed.kinds[index]
        self._needs_scalars |= kind in "iu" and name in _SCALAR_ONLY
        if name == "power" and kind in "iu":
            self._source.define("integer_power", integer_power)
        template = EXACT_EXPRESSIONS.get((name, kind), PRIMITIVES[name].expression)
        text = template.format(*texts, dtype=_dtype_name(result))
        # numba widens scalar integers, where NumPy wraps them.
        return f"dl.cast({text}, {_dtype_name(result)})" if result.kind in "iu" else text

    def _literal(self, number: Any) -> str:
        plain = number.dtype.kind in "iuf" and abs(float(number)) < 2**31
        if not plain or (number == 0 and np.signbit(number)) or 0 < abs(float(number)) < 1e-30:
            return self._source.constant("CONSTANT", number)
        return f"{_dtype_name(number.dtype)}({number.item()!r})"

    def value(self, index: int, dtype: np.dtype, convert: Conversion = promotion.converted) -> str:
        self._used.add(dtype)
        step = self._steps[index]
        if name := self._variables.get(index):
            if dtype == np.float16 and self._typed.kinds[index] == np.float64:
                return _as_half(name)  # through float32 it would be rounded twice
            same = promotion.working(self._typed.kinds[index]) == promotion.working(dtype)
            return name if same else f"dl.cast({name}, {_dtype_name(dtype)})"
        if step[0] == "constant":
            return f"dl.full({self._lanes}, {self._literal(convert(step[1].value, dtype))})"
        if (index, dtype, convert) not in self.scalars:
            self.scalars[index, dtype, convert] = self._source.name(self._names[step[1]])
        return f"dl.full({self._lanes}, {self.scalars[index, dtype, convert]})"
