"""Running an expression on arrays: broadcasting, outputs, overlap and the walk over strides."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dpkernels.functions.elementwise import generator
from dpkernels.functions.elementwise.statements import InputType, infer
from dpkernels.functions.elementwise.tasks import Form, Named, Task
from dpkernels.functions.indexing.limits import expect_between
from dpkernels.kernels.arguments import Integers
from dpkernels.kernels.launch import launch
from dpkernels.language import promotion
from dpkernels.language.expression import Expression
from dpkernels.language.primitives import PYTHON_NUMBERS
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array, Shape
from dpkernels.runtime.programs.numbers import derive, example
from dpkernels.runtime.programs.recording import staged
from dpkernels.runtime.strided import Strided

_USUAL_RANK = 3
_SHORT_ROW = 8
_NEGATIVE = "integers cannot be raised to the negative power"
STREAM_BYTES = 16 << 20  # an output this large will not stay in a CPU's cache anyway

COPY = Named("copy", ("x",), Expression.trace(lambda x: x, 1))


def _collapsed(shape: Shape, strides: list[Shape], rank: int) -> tuple[Shape, list[Shape]]:
    """Merge the axes that every array walks as one, and put a good one last."""
    axes: list[tuple[int, Shape]] = []
    moving = [(size, steps) for size, steps in zip(shape, zip(*strides)) if size != 1]
    for size, steps in sorted(moving, key=lambda axis: -abs(axis[1][-1])):
        if axes and axes[-1][1] == tuple(step * size for step in steps):
            size *= axes.pop()[0]
        axes.append((size, steps))
    if len(axes) > 1 and axes[-1][0] < _SHORT_ROW <= axes[-2][0]:
        axes[-2:] = axes[:-3:-1]
    axes[:0] = [(1, (0,) * len(strides))] * (rank - len(axes))
    return tuple(size for size, _ in axes), list(zip(*(steps for _, steps in axes)))


def broadcast_shape(name: str, shapes: Sequence[Shape]) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"{name}: the shapes {list(shapes)} do not broadcast together") from None


def kinds_of(operands: Sequence[Any]) -> tuple[InputType, ...]:
    kinds = map(promotion.type_of, operands)
    return tuple((k, type(x) is Strided, promotion.is_weak(k)) for k, x in zip(kinds, operands))


def _expect_natural(name: str, exponent: object) -> None:
    if isinstance(exponent, (int, np.integer)) and exponent < 0:
        raise ValueError(f"{name}: {_NEGATIVE} {exponent}")


def _expect_natural_exponents(
    function: Named, operands: Sequence[object], casts: dict[int, list[np.dtype]]
) -> None:
    name, expression = function.name, function.expression
    for index in casts:
        operation, *given = expression.steps[index]
        if operation != "power" or casts[index][0].kind != "i":
            continue
        kind, detail, *_ = expression.steps[given[1]]
        if kind == "constant" or (kind == "input" and type(operands[detail]) is not Strided):
            derive(_expect_natural, name, detail.value if kind == "constant" else operands[detail])
            continue
        alone = function._replace(expression=expression._replace(results=(given[1],)))
        (exponents,) = evaluate(alone, operands, [None])
        expect_between(exponents, 0, 2**63 - 1, ValueError, f"{name}: {_NEGATIVE} {{value}}")


def _launch(task: Task) -> None:
    function, operands, targets, _ = task
    shape, rank = targets[0].shape, max(len(targets[0].shape), _USUAL_RANK)
    dtypes, device = tuple(target.dtype for target in targets), targets[0].device
    generated = generator.generate(
        function, kinds_of(operands), dtypes, rank, device.tuning, device.limits.float64
    )
    walked: list[Any] = [*(operands[n] for n in generated.arrays), *targets]
    sizes, walks = _collapsed(shape, [each.broadcast(shape).strides for each in walked], rank)
    arguments: list[object] = []
    for array, walk in zip(walked, walks):
        ends = [(size - 1) * step for size, step in zip(sizes, walk)]
        low, high = sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + 1
        arguments += (array.flat(low, high), Integers((-low, *walk)))
    arguments += [derive(convert, operands[n], dtype) for n, dtype, convert in generated.scalars]
    parts, stream = -(-sizes[-1] // generated.span), targets[0].nbytes >= STREAM_BYTES
    items = parts * math.prod(sizes[:-1])
    launch(generated.kernel, items, Integers(sizes[1:]), parts, stream, *arguments)


ELEMENTWISE = Form(_launch)


@functools.lru_cache(maxsize=4096)
def _separated(function: Named, weak: tuple[bool, ...]) -> tuple[Expression, Named]:
    on_host, rest = function.expression.separated(weak)
    return on_host, Named(function.name, function.inputs + ("number",) * len(on_host.results), rest)


@functools.lru_cache(maxsize=4096)
def inputs_read(expression: Expression) -> list[list[int]]:
    return [
        [n for n in expression.ancestors([index]) if n < expression.inputs]
        for index in expression.results
    ]


def _without_overlap(name: str, operands: Sequence[Any], outs: list[Strided | None]) -> list[Any]:
    """Replace by a copy each input that an output would overwrite before it is read."""
    targets = [target for target in outs if target is not None]
    if any(target.repeats_elements() for target in targets):
        raise ValueError(f"{name}: out is a broadcast view, whose elements share memory")
    if any(first.shares_elements(second) for first, second in itertools.combinations(targets, 2)):
        raise ValueError(f"{name}: the arrays of out share memory, so one result would be lost")
    one_launch = len({out and out.shape for out in outs}) == 1

    def endangered(source: Strided) -> bool:
        return any(
            source.overlaps(target) and not (one_launch and source.same_elements(target))
            for target in targets
        )

    return [
        arrays.describe(evaluate(COPY, [operand], [None])[0])
        if type(operand) is Strided and endangered(operand)
        else operand
        for operand in operands
    ]


def _device(operands: Sequence[object], targets: Sequence[Strided | None]) -> Device:
    for group in (operands, targets):
        if places := [each.device for each in group if type(each) is Strided]:
            return functools.reduce(lambda a, b: a if a is b else a.beside(b), places)
    return devices.default_device()


def _expect_room(name: str, out: Strided, shape: Shape, dtype: np.dtype) -> None:
    if broadcast_shape(name, [shape, out.shape]) != out.shape:
        raise ValueError(f"{name}: out has shape {out.shape}, and the result {shape}")
    if not np.can_cast(dtype, out.dtype, "same_kind"):
        raise TypeError(f"{name}: out has type {out.dtype}, which cannot hold a {dtype} result")


def evaluate(function: Named, operands: Sequence[Any], outs: Sequence[Array | None]) -> list[Any]:
    """The results, in the `outs` that are not None. All arrays are on one device."""
    operands = [arrays.describe(x) if arrays.is_device_array(x) else x for x in operands]
    name, given = function.name, [None if out is None else arrays.describe(out) for out in outs]
    if any(given):
        operands = _without_overlap(name, operands, given)
    if any(weak := tuple([type(example(operand)) in PYTHON_NUMBERS for operand in operands])):
        on_host, function = _separated(function, weak)
        operands = [*operands, *on_host(*operands)]
    expression, device = function.expression, _device(operands, given)
    try:
        kinds, casts = infer(expression, kinds_of(operands), device.limits.float64)
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None
    _expect_natural_exponents(function, operands, casts)
    results = list(outs)
    by_shape: dict[Shape, list[tuple[int, Strided]]] = {}
    for number, (index, read) in enumerate(zip(expression.results, inputs_read(expression))):
        shapes = [operands[n].shape for n in read if type(operands[n]) is Strided]
        shape, dtype = (
            broadcast_shape(name, shapes),
            device.narrowed(promotion.strong(kinds[index])),
        )
        if (target := given[number]) is None:
            results[number] = arrays.allocate(shape, dtype, device)
            target = arrays.describe(results[number])
        else:
            _expect_room(name, target, shape, dtype)
        by_shape.setdefault(target.shape, []).append((index, target))
    for indices, targets in (zip(*members) for members in by_shape.values()):
        part = function._replace(expression=expression._replace(results=indices))
        Task(part, operands, targets, ELEMENTWISE).submit()
    return results


@staged
def assign(destination: Array, source: object) -> None:
    """`destination[...] = source`, for a device array or a number."""
    evaluate(COPY, [source], [destination])


def copied(x: Array) -> Array:
    """For the body of an op: the same values in new memory, in C order."""
    return evaluate(COPY, [x], [None])[0]


def dense(x: Strided) -> Strided:
    """In C order, copied only if it is not."""
    return x if x.contiguous else arrays.describe(evaluate(COPY, [x], [None])[0])
