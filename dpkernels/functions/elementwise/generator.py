"""The one generator of elementwise kernels.

A kernel sees each array as a flat run and a `walk`: its first offset and its strides. Shapes and
strides are run-time values, so one kernel serves every broadcast and view, and every batch size.
"""

import functools
from typing import NamedTuple

import numpy as np

from dpkernels.functions.elementwise.statements import (
    AllLanes,
    Conversion,
    InputType,
    Statements,
    infer,
    needs_scalars,
)
from dpkernels.functions.elementwise.tasks import Named
from dpkernels.kernels.kernel import Kernel
from dpkernels.kernels.source import Source

_LANES = {"cpu": 16, "gpu": 4}
_CPU_SPAN = 4096
_OWN_NAMES = ("shape", "parts", "part", "stream", "first", "at", "count")


class Generated(NamedTuple):
    kernel: Kernel
    span: int  # elements per work-item
    arrays: list[int]  # the inputs that it reads
    scalars: list[tuple[int, np.dtype, Conversion]]  # the inputs that it takes by value


class _Walked(NamedTuple):
    array: str
    walk: str
    row: str

    @staticmethod
    def named(source: Source, stem: str) -> "_Walked":
        return _Walked(*(source.name(f"{stem}_{field}") for field in _Walked._fields))

    @property
    def place(self) -> str:
        return f"{self.array}, {self.row} + at * {self.walk}[-1]"


def _find_row(source: Source, walked: list[_Walked], axes: list[str]) -> None:
    source.line("part = item.get_id(0)")
    source.line(" = ".join([*axes, "0"]))
    with source.block("if part >= parts"):
        source.line(f"{axes[0]} = part // parts")
        source.line(f"part -= {axes[0]} * parts")
        for number in range(len(axes) - 1, 0, -1):
            size = f"shape[{number - 1}]"
            source.line(f"{axes[number]}, {axes[0]} = {axes[0]} % {size}, {axes[0]} // {size}")
    for _, walk, row in walked:
        steps = (f"{axis} * {walk}[{number}]" for number, axis in enumerate(axes, 1))
        source.line(f"{row} = {walk}[0] + {' + '.join(steps)}")


@functools.lru_cache(maxsize=4096)
def generate(
    function: Named,
    operands: tuple[InputType, ...],
    dtypes: tuple[np.dtype, ...],
    rank: int,
    tuning: str,
    float64: bool,
) -> Generated:
    """The results are stored as `dtypes`. `rank` counts the axes of a walk."""
    source = Source(*_OWN_NAMES)
    axes = [source.name(f"i{axis}") for axis in range(rank - 1)]
    name, lanes_name = source.name(function.name.rpartition("::")[2]), source.name("LANES")
    read: dict[int, _Walked] = {}

    def load(number: int) -> str:
        read[number] = each = _Walked.named(source, function.inputs[number])
        return f"dl.load({each.place}, {lanes_name}, {each.walk}[-1], count)"

    body, expression = AllLanes(source, function.inputs, load, lanes_name), function.expression
    statements = Statements(body, expression, operands, float64)
    values = [statements.value(*pair) for pair in zip(expression.results, dtypes)]
    written = [_Walked.named(source, "out") for _ in values]
    is_scalar = needs_scalars(expression, infer(expression, operands, float64))
    is_scalar |= any(dtype.kind == "c" for dtype in dtypes)
    lanes, on_cpu = 1 if is_scalar else _LANES[tuning], tuning == "cpu"
    source.define(lanes_name, lanes)
    span, walked = _CPU_SPAN if on_cpu else lanes, [*read.values(), *written]
    parameters = [*(f"{each.array}, {each.walk}" for each in walked), *body.scalars.values()]

    def store(options: str) -> None:
        for each, value in zip(written, values):
            source.line(f"dl.store({each.place}, {value}, {each.walk}[-1], count{options})")

    with source.block(f"def {name}(item, shape, parts, stream, {', '.join(parameters)})"):
        _find_row(source, walked, axes)
        source.line(f"{'first' if on_cpu else 'at'} = part * {span}")
        loop = f"for at in range(first, min(first + {span}, shape[-1]), {lanes_name})"
        with source.block(loop if on_cpu else None):
            for line in ["count = shape[-1] - at", *body.lines]:
                source.line(line)
            if on_cpu:
                with source.block("if stream"):
                    store(", True")
            with source.block("else" if on_cpu else None):
                store("")
    alive = max(len(read), len(body.lines) // 6)  # a guess
    kernel = source.kernel(name, statements.uses_float64, lanes * alive)
    return Generated(kernel, span, list(read), list(body.scalars))
