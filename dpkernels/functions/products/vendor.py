"""Matrix products as tasks, and as calls of the vendor's BLAS on arrays where they lie."""

import dataclasses
import functools
import itertools
import math
import operator

import numpy as np

from dpkernels.functions.elementwise.evaluation import COPY, ELEMENTWISE, dense
from dpkernels.functions.elementwise.tasks import Multiplication, Named, Reduction, Task
from dpkernels.language.expression import Expression
from dpkernels.language.promotion import working
from dpkernels.runtime import arrays, modes
from dpkernels.runtime.backend import Device, Factor, Product
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.recording import perform
from dpkernels.runtime.programs.steps import Step, StepKind
from dpkernels.runtime.strided import Strided

_SHORT_SUM = 1024
_TINY = 16
_MOST_CALLS = 16  # for a stack with two steps, as attention's heads within a batch have
_TERMS = Named("matmul", ("left", "right"), Expression.trace(operator.mul, 2))


def _factor(x: Strided) -> Factor | None:
    """None if one call of BLAS cannot read it where it lies."""
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    stack = [(size, stride) for size, stride in zip(x.shape[:-2], x.strides) if size > 1]
    even = all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(stack))
    for transposed, lines, length, between, within in (
        (False, rows, columns, down, across),
        (True, columns, rows, across, down),
    ):
        leading = between if lines > 1 else length
        step = stack[-1][1] if stack else lines * leading
        if (within == 1 or length == 1) and leading >= length and even and step >= 0:
            return Factor(transposed, leading, step)
    return None


def _result(x: Strided) -> Factor | None:
    found = _factor(x)
    fits = found and not found.transposed and found.step >= found.leading * x.shape[-2]
    return found if fits else None


def _turned(x: Strided) -> Strided:
    rank = len(x.shape)
    return x.permuted([*range(rank - 2), rank - 1, rank - 2])


def _member(x: Strided, number: int) -> Strided:
    """Along the last of the stack's axes."""
    rest = x.arranged(x.shape[:-3] + x.shape[-2:], x.strides[:-3] + x.strides[-2:])
    return dataclasses.replace(rest, pointer=x.pointer + number * x.strides[-3] * x.dtype.itemsize)


def _has_few_members(x: Strided) -> bool:
    return len(x.shape) > 3 and x.shape[-3] <= _MOST_CALLS


def _is_readable(x: Strided) -> bool:
    return bool(_factor(x) or (_has_few_members(x) and _factor(_member(x, 0))))


def lies_by_columns(x: Strided) -> bool:
    return x.strides[-2] == 1 and min(x.shape[-2:]) > 1


def _packed(x: Strided) -> Strided:
    """A copy that transposes nothing, which is quick, and which a gradient's products share."""
    return _turned(dense(_turned(x))) if lies_by_columns(x) else dense(x)


def _product(a: Strided, b: Strided, out: Strided) -> Product | None:
    left, right, result = _factor(a), _factor(b), _result(out)
    if not (left and right and result):
        return None
    (*stack, m, n), k = out.shape, a.shape[-1]
    room = out.device.limits.product_scratch[k > _SHORT_SUM]
    return Product(out.dtype, math.prod(stack), m, n, k, left, right, result, room)


def _calls(a: Strided, b: Strided, out: Strided) -> list[tuple[Strided, Strided, Strided]]:
    """Empty if BLAS cannot work on the arrays where they lie, or cannot be called directly.

    For float16 that is as for float32, so that a bundle has the same kernels on any device.
    """
    if lies_by_columns(out):
        a, b, out = map(_turned, (b, a, out))
    calls = [(a, b, out)]
    if not _product(a, b, out) and _has_few_members(out):
        calls = [(_member(a, n), _member(b, n), _member(out, n)) for n in range(out.shape[-3])]
    product = _product(*calls[0])
    is_able = product and out.device.multiplier(product._replace(dtype=working(out.dtype)))
    return calls if is_able else []


def is_direct(task: Task) -> bool:
    """Whether BLAS itself takes the product, which can then scale, add and have any target."""
    return bool(_calls(task.arrays[0], task.arrays[1], task.targets[0]))


def _widened(x: Strided, is_read: bool = True) -> Strided:
    """As float32. What all of a stack share stays one matrix."""
    if lies_by_columns(x):
        return _turned(_widened(_turned(x), is_read))
    own = tuple(size if stride else 1 for size, stride in zip(x.shape[:-2], x.strides))
    shared = x.arranged(own + x.shape[-2:], x.strides) if set(own) == {1} else x
    wide = arrays.describe(arrays.allocate(shared.shape, np.dtype(np.float32), x.device))
    if is_read:
        Task(COPY, [shared], [wide], ELEMENTWISE).submit()
    return wide.arranged(x.shape, (0,) * len(own) + wide.strides[-2:]) if shared is not x else wide


def _by_library(device: Device, a: Array, b: Array, out: Array) -> None:
    device.call_library("matmul", a, b, out=out)


def _multiply(
    a: Strided, b: Strided, out: Strided, form: Multiplication, adds: bool = False
) -> None:
    device, calls = out.device, _calls(a, b, out)
    product = _product(*calls[0]) if calls else None
    run = product and device.multiplier(
        product._replace(scale=form.scale, adds=adds, precision=form.precision)
    )
    if out.dtype == np.float16 and not run:
        _multiply(_widened(a), _widened(b), wide := _widened(out, adds), form, adds)
        Task(COPY, [wide], [out], ELEMENTWISE).submit()
        return
    if product and run:
        scratch = arrays.describe(arrays.empty(product.scratch, np.uint8, device))
        for given in calls:
            perform(Step("matmul", device, run, [*given, scratch], [2, 3]))
        return
    # dpnp 0.15 is reliable for C-ordered stacks, and for matrices of which one is transposed.
    turned = [len(x.shape) == 2 and _turned(x).contiguous for x in (a, b)]
    a, b = a if turned[0] else dense(a), b if turned[1] > turned[0] else dense(b)
    by_library = functools.partial(_by_library, device)
    perform(Step("matmul", device, by_library, [a, b, out], [2], kind=StepKind.LIBRARY))


def _launch(task: Task) -> None:
    assert isinstance(task.form, Multiplication)
    a, b, *addend = task.arrays
    _multiply(a, b, task.targets[0], task.form, bool(addend))


def _without(x: Strided, axis: int) -> Strided:
    return x.arranged(*(each[:axis] + each[axis:][1:] for each in (x.shape, x.strides)))


def _with_axis(x: Strided, axis: int) -> Strided:
    at = len(x.shape) + 1 + axis
    return x.arranged((*x.shape[:at], 1, *x.shape[at:]), (*x.strides[:at], 0, *x.strides[at:]))


def _launch_sums(task: Task) -> None:
    a, b = _without(task.arrays[0], -2), _turned(_without(task.arrays[1], -3))
    a, b = (x if _is_readable(x) else _packed(x) for x in (a, b))
    _multiply(a, b, _without(task.targets[0], -1), Multiplication(_launch))


def as_sums(a: Strided, b: Strided, out: Strided) -> Task:
    """In the form that can go inside a fused kernel."""
    shape = (*out.shape, a.shape[-1])
    form = Reduction(_launch_sums, "sum", shape, (len(out.shape),), is_product=True)
    return Task(
        _TERMS, [_with_axis(a, -2), _with_axis(_turned(b), -3)], [_with_axis(out, -1)], form
    )


def multiply_into(out: Array, a: Array, b: Array) -> None:
    """`out[...] = a @ b` for a C-ordered `out`, and operands of its type and leading axes.

    Whether it is tiny does not depend on the batch: that is the rows, or in a weight's gradient
    the terms of the sums.
    """
    left, right, result = map(arrays.describe, (a, b, out))
    is_tiny = max(a.shape[-1 - lies_by_columns(left)], b.shape[-1]) <= _TINY
    if not a.size or not b.size:
        arrays.fill(result)
    elif is_tiny and out.dtype.char in "fd":
        as_sums(left, right, result).submit()
    else:
        factors = [x if _is_readable(x) else _packed(x) for x in (left, right)]
        precision = modes.precision_now() if out.dtype == np.float32 else modes.PLAIN.precision
        Task(_TERMS, factors, [result], Multiplication(_launch, precision=precision)).submit()
