"""Running an expression on arrays: broadcasting, outputs, overlap and the walk over strides."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dpkernels.functions.elementwise import generator
from dpkernels.kernels.launch import Integers, launch
from dpkernels.language import promotion
from dpkernels.language.expression import Expression
from dpkernels.language.primitives import PYTHON_NUMBERS
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.interface import Shape, Strided, c_strides

_USUAL_RANK = 3
_SHORT_ROW = 8
STREAM_BYTES = 16 << 20  # an output this large will not stay in a CPU's cache anyway

IDENTITY = Expression.trace(lambda x: x, 1)


class _Launch(NamedTuple):
    generated: generator.Generated
    outputs: list[int]
    items: int
    leading: tuple[Any, ...]
    spans: list[tuple[int, int, Integers]]  # each array's lowest and highest offset, and its walk


class _Plan(NamedTuple):
    results: list[tuple[Shape, np.dtype]]
    launches: list[_Launch]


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


def _broadcast_shape(name: str, shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"{name}: the shapes {list(shapes)} do not broadcast together") from None


@functools.lru_cache(maxsize=4096)
def _plan(name: str, expression: Expression, inputs: tuple, outs: tuple, tuning: str) -> _Plan:
    """An input is (type, weak) or (dtype, shape, strides); an output the latter, or None."""
    operands = tuple((each[0], len(each) == 3, promotion.is_weak(each[0])) for each in inputs)
    try:
        kinds = generator.infer(expression, operands).kinds
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None
    geometry = []
    for index, out in zip(expression.results, outs):
        read = [n for n in expression.ancestors([index]) if n < expression.inputs]
        shape = _broadcast_shape(name, [inputs[n][1] for n in read if operands[n][1]])
        dtype = promotion.strong(kinds[index])
        if out is not None:
            if _broadcast_shape(name, [shape, out[1]]) != out[1]:
                raise ValueError(f"{name}: out has shape {out[1]}, and the result {shape}")
            if not np.can_cast(dtype, out[0], "same_kind"):
                raise TypeError(
                    f"{name}: out has type {out[0]}, which cannot hold a {dtype} result"
                )
        geometry.append(out or (dtype, shape, c_strides(shape)))
    launches = []
    for shape in dict.fromkeys(shape for _, shape, _ in geometry):
        members = [number for number, each in enumerate(geometry) if each[1] == shape]
        rank = max(len(shape), _USUAL_RANK)
        stored = tuple((expression.results[n], geometry[n][0]) for n in members)
        generated = generator.generate(expression, operands, stored, rank, tuning)
        walked = [inputs[n] for n in generated.arrays] + [geometry[n] for n in members]
        strides = [
            (0,) * (len(shape) - len(sizes))
            + tuple(0 if n == 1 else s for n, s in zip(sizes, steps))
            for _, sizes, steps in walked
        ]
        sizes, walks = _collapsed(shape, strides, rank)
        spans = []
        for walk in walks:
            ends = [(size - 1) * step for size, step in zip(sizes, walk)]
            low, high = sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + 1
            spans.append((low, high, Integers((-low, *walk))))
        parts = -(-sizes[-1] // generated.span)
        stream = math.prod(shape) * stored[0][1].itemsize >= STREAM_BYTES
        items = parts * math.prod(sizes[:-1])
        launches.append(
            _Launch(generated, members, items, (Integers(sizes[1:]), parts, stream), spans)
        )
    return _Plan([(shape, dtype) for dtype, shape, _ in geometry], launches)


_separated = functools.lru_cache(maxsize=4096)(Expression.separated)


def _same_elements(first: Strided, second: Strided) -> bool:
    geometry = (first.pointer, first.shape, first.strides, first.dtype)
    return geometry == (second.pointer, second.shape, second.strides, second.dtype)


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
            source.overlaps(target) and not (one_launch and _same_elements(source, target))
            for target in targets
        )

    return [
        evaluate(name, IDENTITY, [operand], [None])[0]
        if arrays.is_device_array(operand) and endangered(arrays.describe(operand))
        else operand
        for operand in operands
    ]


def evaluate(
    name: str, expression: Expression, operands: Sequence[Any], outs: Sequence[Any]
) -> list[Any]:
    """The results, in the `outs` that are not None. All arrays are on one device."""
    targets = [None if out is None else arrays.describe(out) for out in outs]
    if any(targets):
        operands = _without_overlap(name, operands, targets)
    weak = tuple([type(operand) in PYTHON_NUMBERS for operand in operands])
    if any(weak):
        on_host, expression = _separated(expression, weak)
        operands = [*operands, *on_host(*operands)]
    found, inputs, device = [], [], None
    for operand in operands:
        describe = arrays.describer(type(operand))
        array = describe(operand) if describe else None
        found.append(array)
        if array is None:
            kind = promotion.type_of(operand)
            inputs.append((kind, promotion.is_weak(kind)))
        else:
            inputs.append((array.dtype, array.shape, array.strides))  # type: ignore[arg-type]
            device = (
                array.device
                if device is None or device is array.device
                else device._beside(array.device)
            )
    given = tuple([t and (t.dtype, t.shape, t.strides) for t in targets])
    device = device or next((t.device for t in targets if t), None) or devices.default_device()
    plan = _plan(name, expression, tuple(inputs), given, device.tuning)
    results = list(outs)
    for number, target in enumerate(targets):
        if target is None:
            results[number] = arrays.allocate(*plan.results[number], device)
            targets[number] = arrays.describe(results[number])
    for generated, members, items, leading, spans in plan.launches:
        for index in generated.exponents:
            step = expression.steps[index]
            exponent = operands[index] if step[0] == "input" else getattr(step[1], "value", None)
            if isinstance(exponent, (int, np.integer)) and exponent < 0:
                raise ValueError(
                    f"{name}: integers cannot be raised to the negative power {exponent}"
                )
        arguments: list[Any] = []
        walked: list[Any] = [found[n] for n in generated.arrays] + [targets[n] for n in members]
        for array, (low, high, walk) in zip(walked, spans):
            arguments += (array.flat(low, high), walk)
        arguments += [convert(operands[n], dtype) for n, dtype, convert in generated.scalars]
        launch(generated.kernel, items, *leading, *arguments)
    return results


def assign(destination: Any, source: Any) -> None:
    """`destination[...] = source`, for a device array or a number."""
    evaluate("assign", IDENTITY, [source], [destination])
