"""Reducing the rows of an expression without storing it, which `jit` asks for."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.functions import teams
from dpkernels.functions.elementwise import evaluation
from dpkernels.functions.elementwise.statements import Conversion, InputType, Statements
from dpkernels.functions.elementwise.tasks import ElementwiseTask, Named
from dpkernels.functions.reducers import kernels
from dpkernels.kernels.arguments import Integers
from dpkernels.kernels.kernel import Kernel
from dpkernels.kernels.source import Source
from dpkernels.language.types import Lanes, Memory
from dpkernels.runtime.geometry import Shape
from dpkernels.runtime.programs.numbers import derive
from dpkernels.runtime.strided import Strided

_OWN_NAMES = ("term", "operands", "length", "row", "at", "count", "units", "team", "parts", "out")
_LANE = np.arange(max(teams.LANES.values()), dtype=np.int32)


class _Generated(NamedTuple):
    kernel: Kernel
    arrays: list[int]
    scalars: list[tuple[int, np.dtype, Conversion]]


def _load_by_lane(x: Memory, start: int, step: int, count: int, lanes: int) -> Lanes:
    """`dl.load` branches on the step and the alignment, and a GPU then waits for each operand in
    turn. Lanes from `count` on repeat the first."""
    values, lane = dl.full(lanes, dl.load(x, start, 1)), dl.load(_LANE, 0, lanes)
    for n in range(1, lanes):
        if n < count:
            values = dl.where(lane == n, dl.load(x, start + n * step, 1), values)
    return values


@functools.lru_cache(maxsize=1024)
def _generate(
    operation: str,
    function: Named,
    operands: tuple[InputType, ...],
    dtype: np.dtype,
    tuning: str,
    float64: bool,
) -> _Generated:
    source, read = Source(*_OWN_NAMES, "LANES", "reduce_rows"), {}

    def load(number: int) -> str:
        stem = function.inputs[number]
        read[number] = array, walk = source.name(f"{stem}_array"), source.name(f"{stem}_walk")
        start = f"{walk}[0] + row * {walk}[1] + at * {walk}[2]"
        if tuning == "cpu":
            return f"dl.load({array}, {start}, LANES, {walk}[2], count)"
        reader = source.constant("load_by_lane", _load_by_lane)
        return f"{reader}({array}, {start}, {walk}[2], count, LANES)"

    body = Statements(
        source, function.expression, operands, function.inputs, load, "LANES", float64
    )
    value, fill = (
        body.value(function.expression.results[0], dtype),
        kernels.neutral(operation, dtype),
    )
    lanes = 1 if body.is_scalar else teams.LANES[tuning]
    parameters = ", ".join(
        [*(name for pair in read.values() for name in pair), *body.scalars.values()]
    )
    source.define("LANES", lanes)
    with source.block("def term(operands, length, row, at, count)"):
        for line in [f"{parameters}, = operands", *body.lines]:
            source.line(line)
        inside = f"dl.load({source.constant('LANE', _LANE)}, 0, LANES) < count"
        rest = f"dl.where({inside}, {value}, {source.constant('NEUTRAL', fill)})"
        source.line(f"return {value} if count >= LANES else {rest}")
    outer = Source()
    term, name = source.function("term"), outer.name(function.name)
    outer.define("reduce_rows", kernels.row_reducer(operation, term, fill, lanes, tuning == "gpu"))
    with outer.block(f"def {name}(item, units, team, {parameters}, length, parts, out)"):
        outer.line(f"reduce_rows(item, units, team, ({parameters},), length, parts, out)")
    return _Generated(
        outer.kernel(name, body.uses_float64, lanes * (body.width + 3)),  # and its running sums
        list(read),
        list(body.scalars),
    )


def _step(shape: Shape, strides: Shape) -> int | None:
    """The stride of the axes taken as one, if they can be."""
    moving = [(size, stride) for size, stride in zip(shape, strides) if size != 1]
    even = all(a == size * b for (_, a), (size, b) in itertools.pairwise(moving))
    return None if not even else moving[-1][1] if moving else 0


class RowReducer(NamedTuple):
    """A first pass over the axes of `shape` from `split` on."""

    operation: str
    shape: Shape
    split: int

    def _walk(self, array: Strided) -> list[int | None]:
        strides, split = array.broadcast(self.shape).strides, self.split
        return [
            _step(self.shape[:split], strides[:split]),
            _step(self.shape[split:], strides[split:]),
        ]

    def accepts(self, array: Strided) -> bool:
        between, within = self._walk(array)
        return between is not None and within in (0, 1)

    def launch(self, task: ElementwiseTask) -> None:
        (function, operands, (out,)), length = task, math.prod(self.shape[self.split :])
        if len(function.expression.steps) == 1 and type(x := operands[0]) is Strided:
            kernels.reduce_rows(self.operation, x.flat(*x.reach()), length, out)
            return
        kinds = evaluation.kinds_of(operands)
        generated = _generate(
            self.operation, function, kinds, out.dtype, out.device.tuning, out.device.limits.float64
        )
        arguments: list[object] = []
        for array in (operands[n] for n in generated.arrays):
            assert isinstance(array, Strided)
            low, high = array.reach()
            arguments += (array.flat(low, high), Integers((-low, *self._walk(array))))
        arguments += [
            derive(convert, operands[n], dtype) for n, dtype, convert in generated.scalars
        ]
        kernels.launch_rows(generated.kernel, length, out, *arguments)
