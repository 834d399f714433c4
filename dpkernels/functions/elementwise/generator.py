"""The one generator of elementwise kernels.

A kernel sees each array as a flat run and a `walk`: its first offset and its strides. Shapes and
strides are run-time values, so one kernel serves every broadcast and view, and every batch size.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.kernels.kernel import Kernel, generated_kernel
from dpkernels.language import promotion
from dpkernels.language.expression import Expression, operands_of
from dpkernels.language.primitives import EXACT_EXPRESSIONS, PRIMITIVES, Rule

_LANES = {"cpu": 16, "gpu": 4}
_CPU_SPAN = 4096
_SCALAR_ONLY = ("floor_divide", "remainder", "power")  # on integers


# An input's dtype or Python class, whether it is an array, and whether it is weak. The last keeps
# caches from taking `float` for float64, which NumPy calls equal.
Operand = tuple[Any, bool, bool]
Conversion = Callable[[Any, np.dtype], np.generic]


class Typed(NamedTuple):
    """Each live step's type, and those that its operands are cast to."""

    kinds: dict[int, Any]
    casts: dict[int, list[np.dtype]]


@functools.lru_cache(maxsize=4096)
def infer(expression: Expression, operands: tuple[Operand, ...]) -> Typed:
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
            casts[index], kinds[index] = [step[2]], step[2]
        else:
            casts[index], kinds[index] = promotion.signature(step[0], given)
    return Typed(kinds, casts)


def integer_power(base: int, exponent: int) -> Any:
    """A negative exponent, which only an array can bring here, truncates the result."""
    if exponent < 0 and abs(base) != 1:
        return 0
    result, factor, left = dl.int64(1), dl.int64(base), dl.uint64(exponent)
    while left:
        if left & dl.uint64(1):
            result *= factor
        factor *= factor
        left >>= dl.uint64(1)
    return result


class Generated(NamedTuple):
    kernel: Kernel
    span: int  # elements per work-item
    arrays: list[int]  # the inputs that it reads
    scalars: list[tuple[int, np.dtype, Conversion]]  # the inputs that it takes by value
    exponents: list[int]  # the steps that are exponents of integers


def _dtype_name(dtype: np.dtype) -> str:
    return "np.bool_" if dtype.kind == "b" else f"np.{promotion.working(dtype).name}"


class _Body:
    """The statements that compute the results from loaded vectors."""

    def __init__(self, expression: Expression, operands: tuple, results: Sequence[int]) -> None:
        self.steps, self.typed = expression.steps, infer(expression, operands)
        self.arrays: list[int] = []
        self.scalars: list[tuple[int, np.dtype, Conversion]] = []
        self.assigned: set[int] = set()
        self.constants: dict[str, Any] = {}
        self.lines: list[str] = []
        self.used: set[np.dtype] = set()
        self.needs_scalars = False
        self.exponents: list[int] = []
        for index in expression.ancestors(results):
            step = self.steps[index]
            if step[0] == "input" and operands[step[1]][1]:
                name = f"a{len(self.arrays)}"
                self.arrays.append(step[1])
                self._assign(
                    index, f"dl.load({name}, {_address(name)}, LANES, {name}_walk[-1], count)"
                )
            elif index in self.typed.casts:
                self._compute(index)

    def _assign(self, index: int, text: str) -> None:
        self.used.add(self.typed.kinds[index])
        self.assigned.add(index)
        self.lines.append(f"v{index} = {text}")

    def _compare_with_python_integer(self, index: int) -> None:
        """It may lie outside the array's type. Clipped into it, it differs from the truth only
        for elements that it equals, and those compare as 0 does with the excess."""
        (name, *operands), dtype = self.steps[index], self.typed.casts[index][0]
        template = PRIMITIVES[name].expression
        pair = [self.value(operand, dtype, promotion.clipped) for operand in operands]
        ties = [
            self.value(operand, dtype, promotion.excess) if self.typed.kinds[operand] is int else 0
            for operand in operands
        ]
        choices = ", ".join(template.format(*each) for each in (ties, pair))
        self._assign(index, f"dl.where({pair[0]} == {pair[1]}, {choices})")

    def _compute(self, index: int) -> None:
        name, dtypes = self.steps[index][0], self.typed.casts[index]
        given = [self.typed.kinds[operand] for operand in operands_of(self.steps[index])]
        compares = name != "cast" and PRIMITIVES[name].rule is Rule.COMPARE
        if compares and dtypes[0].kind in "iu" and any(kind is int for kind in given):
            self._compare_with_python_integer(index)
            return
        texts = [self.value(*pair) for pair in zip(operands_of(self.steps[index]), dtypes)]
        if name == "cast":
            narrows = dtypes[0] == np.float16
            self._assign(
                index, f"dl.from_half_bits(dl.to_half_bits({texts[0]}))" if narrows else texts[0]
            )
            return
        kind, result = dtypes[-1].kind, self.typed.kinds[index]
        self.needs_scalars |= kind in "iu" and name in _SCALAR_ONLY
        if name == "power" and kind == "i":
            self.exponents.append(self.steps[index][2])
        template = EXACT_EXPRESSIONS.get((name, kind), PRIMITIVES[name].expression)
        text = template.format(*texts, dtype=_dtype_name(result))
        # numba widens scalar integers, where NumPy wraps them.
        self._assign(
            index, f"dl.cast({text}, {_dtype_name(result)})" if result.kind in "iu" else text
        )

    def value(self, index: int, dtype: np.dtype, convert: Conversion = promotion.converted) -> str:
        self.used.add(dtype)
        step = self.steps[index]
        if index in self.assigned:
            same = promotion.working(self.typed.kinds[index]) == promotion.working(dtype)
            return f"v{index}" if same else f"dl.cast(v{index}, {_dtype_name(dtype)})"
        if step[0] == "constant":
            name = f"c{len(self.constants)}"
            self.constants[name] = convert(step[1].value, dtype)
        else:
            if (index, dtype, convert) not in self.scalars:
                self.scalars.append((index, dtype, convert))
            name = f"s{self.scalars.index((index, dtype, convert))}"
        return f"dl.full(LANES, {name})"


def _address(name: str) -> str:
    return f"{name}_row + at * {name}_walk[-1]"


@functools.lru_cache(maxsize=4096)
def generate(
    expression: Expression,
    operands: tuple,
    outputs: tuple[tuple[int, np.dtype], ...],
    rank: int,
    tuning: str,
) -> Generated:
    """`outputs` pairs a step with the type to store it as. `rank` counts the axes of a walk."""
    body = _Body(expression, operands, [index for index, _ in outputs])
    values = [body.value(index, dtype) for index, dtype in outputs]
    scalar = body.needs_scalars or any(dtype.kind == "c" for dtype in body.used)
    lanes = 1 if scalar else _LANES[tuning]
    span = _CPU_SPAN if tuning == "cpu" else lanes
    written = [f"out{n}" for n in range(len(outputs))]
    names = [f"a{n}" for n in range(len(body.arrays))] + written
    parameters = [f"{name}, {name}_walk" for name in names] + [
        f"s{n}" for n in range(len(body.scalars))
    ]

    def stores(options: str) -> list[str]:
        return [
            f"dl.store({name}, {_address(name)}, {value}, {name}_walk[-1], count{options})"
            for name, value in zip(written, values)
        ]

    step = ["count = shape[-1] - at", *body.lines]
    if tuning == "cpu":
        step += ["if stream:", *_indented(stores(", True")), "else:", *_indented(stores(""))]
        run = [f"for at in range(first, min(first + {span}, shape[-1]), LANES):", *_indented(step)]
    else:
        run = ["at = first", *step, *stores("")]
    outer = range(rank - 1)
    lines = [
        "part = item.get_id(0)",
        " = ".join([*(f"i{axis}" for axis in outer), "0"]),
        "if part >= parts:",
        "    i0 = part // parts",
        "    part -= i0 * parts",
        *(
            f"    i{axis}, i0 = i0 % shape[{axis - 1}], i0 // shape[{axis - 1}]"
            for axis in outer[:0:-1]
        ),
        f"first = part * {span}",
        *(
            f"{name}_row = {name}_walk[0] + "
            + " + ".join(f"i{a} * {name}_walk[{a + 1}]" for a in outer)
            for name in names
        ),
        *run,
    ]
    header = f"def elementwise(item, shape, parts, stream, {', '.join(parameters)}):"
    constants = {"dl": dl, "np": np, "math": math, "LANES": lanes, "integer_power": integer_power}
    float64 = any(dtype.char in "dD" for dtype in body.used)
    source = "\n".join([header, *_indented(lines), ""])
    kernel = generated_kernel("elementwise", source, {**constants, **body.constants}, float64)
    return Generated(kernel, span, body.arrays, body.scalars, body.exponents)


def _indented(lines: Sequence[str]) -> list[str]:
    return ["    " + line for line in lines]
