"""`scan`, `fori_loop`, `while_loop`, `cond` and `switch`, as users call them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import numpy as np

from dpkernels.core.tracer import is_array
from dpkernels.functions.elementwise.catalogue import add, astype, copy, less, not_equal
from dpkernels.language import promotion
from dpkernels.language.expression import NUMBERS
from dpkernels.plumbing import trees
from dpkernels.runtime import arrays, modes, writes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import derive, example, fixed_integer
from dpkernels.runtime.traced import Traced
from dpkernels.transforms.boundary import Boundary
from dpkernels.transforms.control.bodies import Body, lifted, staged
from dpkernels.transforms.control.branch import Index, switched
from dpkernels.transforms.control.loop import Length, looped
from dpkernels.transforms.control.values import (
    Carry,
    as_weak,
    described,
    flat_arrays,
    in_order_of,
    is_weak,
    takes,
)

C = TypeVar("C")
X = TypeVar("X")
Y = TypeVar("Y")


def _expect_functions(caller: str, **named: object) -> None:
    for name, function in named.items():
        if not callable(function):
            raise TypeError(f"{caller}: {name} must be a function, got {type(function).__name__}")


def _scalar(what: str, value: object, kinds: str, boundary: Boundary) -> Index:
    """One number: Python's own, unless only the device knows it."""
    is_number = isinstance(example(value), NUMBERS)
    dtype = promotion.strong(promotion.type_of(value)) if is_number or is_array(value) else None
    if dtype is None or dtype.kind not in kinds or (not is_number and cast(Array, value).shape):
        wanted = "one integer" if kinds == "iu" else "one boolean or number"
        got = described(cast(Array, value)) if is_array(value) else type(example(value)).__name__
        raise TypeError(f"{what} must be {wanted}, got {got}")
    if is_number:
        return cast(Index, value)
    value = writes.current(value)
    if isinstance(value, Traced) or (arrays.is_device_array(value) and modes.current().recording):
        return boundary.placed(value)
    return arrays.asnumpy(cast(Array, value)).item()


def _flag(what: str, value: object, boundary: Boundary) -> Index:
    flag = _scalar(what, value, "biuf", boundary)
    if not is_array(flag):
        return derive(bool, flag)
    return flag if cast(Array, flag).dtype == bool else not_equal(flag, 0)


def _body(
    carry: Carry, step: Callable[[object, list], list], scanned: Sequence[Array], theirs: object
) -> Body:
    while True:
        body = staged(
            lambda now, slices: step(carry.inside(now), slices), carry.arrays, scanned, theirs
        )
        if not carry.promote():
            return body


def _length(scanned: Sequence[Array], paths: Sequence[str], length: object) -> int:
    sizes = {} if length is None else {fixed_integer(length): "length"}
    for x, path in zip(scanned, paths):
        if not x.ndim:
            raise ValueError(f"scan: xs{path} has no axis to scan along")
        sizes.setdefault(len(x), f"xs{path}")
    if len(sizes) > 1:
        listed = " and ".join(f"{size} ({name})" for size, name in sizes.items())
        raise ValueError(f"scan: the lengths disagree: {listed}")
    if not sizes or min(sizes) < 0:
        raise ValueError(f"scan: needs xs, or a length that is not negative, got {length}")
    return next(iter(sizes))


def scan(
    f: Callable[[C, X], tuple[C, Y]],
    init: C,
    xs: X | None = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[C, Y]:
    """Run `carry, y = f(carry, x)` for each x along the first axis of `xs`, starting from `init`.

    It returns the last carry, and all the y stacked in the order of `xs`. Each of these may be a
    tree. Without `xs`, x is None and `length` gives the number of steps. `f` is traced once, so its
    Python does not run at each step.
    """
    _expect_functions("scan", f=f)
    boundary = Boundary((init, xs))
    carry, scanned = Carry("scan", init, boundary), flat_arrays("scan: xs", xs, boundary)
    count = _length(scanned, list(trees.paths(xs)), length)
    outputs: list[object] = [None]

    def step(now: object, slices: list) -> list:
        result = f(cast(C, now), trees.with_leaves(xs, slices))
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"scan: f must return a pair (carry, y), got {_kind(result)}")
        outputs[0] = trees.tree_map(lambda leaf: 0, result[1])
        return carry.following(result[0]) + flat_arrays("scan: y", result[1], boundary)

    body, carried = _body(carry, step, scanned, f), len(carry.arrays)
    if any(carried <= n < carried + len(scanned) for n in body.graph.positions(body.graph.written)):
        raise TypeError("scan: f writes to its x, which is a part of xs; write to a copy")
    results = looped("scan", body, count, carry.arrays, scanned, bool(reverse))
    boundary = Boundary((init, xs, body.captured))
    ys = trees.with_leaves(outputs[0], map(boundary.returned, results[carried:]))
    return carry.result(results[:carried], boundary), ys


def _kind(value: object) -> str:
    return f"{len(value)} values" if isinstance(value, (tuple, list)) else "one value"


def _while(caller: str, carry: Sequence[Array], body: Body, condition: Body) -> list:
    """The first of the loop's own carry is the condition, which it computes after each step."""

    def step(now: list, slices: list) -> list:
        following = body(*now[1:])
        return [*condition(*following), *following]

    values = [*condition(*carry), *carry]
    return looped(caller, staged(step, values), None, values, [], False)[1:]


def while_loop(condition: Callable[[C], object], body: Callable[[C], C], init: C) -> C:
    """Run `value = body(value)` for as long as `condition(value)` is true, starting from `init`.

    `dk.jvp` can differentiate the loop, but `dk.grad` cannot. Use `scan` for a gradient.
    """
    _expect_functions("while_loop", condition=condition, body=body)
    boundary = Boundary(init)
    carry = Carry("while_loop", init, boundary)

    def tested(now: list, slices: list) -> list:
        flag = _flag("while_loop: the condition", condition(carry.inside(now)), boundary)
        return [boundary.placed(flag)]

    step = _body(carry, lambda now, _: carry.following(body(cast(C, now))), (), body)
    test = staged(tested, carry.arrays, (), condition)
    results = _while("while_loop", carry.arrays, step, test)
    return carry.result(results, Boundary((init, step.captured, test.captured)))


def fori_loop(lower: int | Array, upper: int | Array, body: Callable[[Array, C], C], init: C) -> C:
    """Run `value = body(i, value)` for each i in `range(lower, upper)`, starting from `init`.

    `dk.grad` can differentiate the loop unless a bound is a traced array.
    """
    _expect_functions("fori_loop", body=body)
    boundary = Boundary((init, lower, upper))
    first, end = (
        _scalar(f"fori_loop: {name}", each, "iu", boundary)
        for name, each in (("lower", lower), ("upper", upper))
    )
    carry, counter = Carry("fori_loop", init, boundary), astype(boundary.placed(first), np.int64)

    def step(now: list, slices: list) -> list:
        i, value = as_weak(copy(now[0]), True), carry.inside(now[1:])
        return [add(now[0], 1), *carry.following(body(i, value))]

    while True:
        staging = staged(step, values := [counter, *carry.arrays], (), body)
        if not carry.promote():
            break
    if is_array(first) or is_array(end):
        test = staged(lambda now, _: [less(now[0], end)], values)
        results = _while("fori_loop", values, staging, test)
    else:
        results = looped("fori_loop", staging, derive(_count, first, end), values, [], False)
    return carry.result(results[1:], Boundary((init, lower, upper, staging.captured)))


def _count(lower: int, upper: int) -> Length:
    return max(int(upper) - int(lower), 0)


def _common_types(
    caller: str, paths: Sequence[str], results: Sequence[Sequence[tuple[Array, bool]]]
) -> list[np.dtype]:
    """For each leaf, from each branch's array and whether that is weak."""
    dtypes = []
    for path, column in zip(paths, zip(*results)):
        strong = [x.dtype for x, weak in column if not weak]
        dtypes.append(
            dtype := strong[0] if strong else np.result_type(*(x.dtype for x, _ in column))
        )
        if any(
            x.shape != column[0][0].shape or not (takes(dtype, x) if weak else x.dtype == dtype)
            for x, weak in column
        ):
            found = " and ".join(dict.fromkeys(described(x) for x, _ in column))
            raise TypeError(
                f"{caller}: the branches must give the same shapes and types, but "
                f"result{path} is {found}"
            )
    return dtypes


def _branched(
    caller: str,
    index: Index,
    branches: Sequence[Callable[..., Y]],
    operands: tuple,
    boundary: Boundary,
) -> Y:
    given = trees.substituted(operands, lambda x: boundary.placed(x) if is_array(x) else x)
    models: list[object] = []
    found: list[list[tuple[Array, bool]]] = []

    def branch(function: Callable[..., Y], now: list, slices: list) -> list:
        result = function(*trees.tree_map(lambda leaf: lifted([leaf])[0], given))
        models.append(trees.tree_map(lambda leaf: 0, result))
        problem = f"{caller}: the branches must give trees of one structure, but result"
        ordered = in_order_of(models[0], result, problem)
        flat = flat_arrays(f"{caller}: result", ordered, boundary)
        found.append(list(zip(flat, map(is_weak, trees.leaves(ordered)))))
        return flat

    def converted(body: Body, now: list, slices: list) -> list:
        return list(map(astype, body(), dtypes))

    bodies = [staged(functools.partial(branch, each), theirs=each) for each in branches]
    dtypes = _common_types(caller, list(trees.paths(models[0])), found)
    for n, own in enumerate(found):
        if [x.dtype for x, _ in own] != dtypes:
            bodies[n] = staged(functools.partial(converted, bodies[n]))
    weak = [all(flag for _, flag in column) for column in zip(*found)]
    results = map(as_weak, switched(caller, index, bodies), weak)
    outside = [each for body in bodies for each in body.captured if is_array(each)] * (
        not any(map(is_array, trees.leaves(operands)))
    )
    return trees.with_leaves(models[0], map(Boundary((operands, index, outside)).returned, results))


def cond(
    flag: object, if_true: Callable[..., Y], if_false: Callable[..., Y], *operands: object
) -> Y:
    """`if_true(*operands) if flag else if_false(*operands)`, for a flag that may be traced.

    Both functions are traced, and must give the same shapes and types. Only the chosen one runs.
    """
    _expect_functions("cond", if_true=if_true, if_false=if_false)
    boundary = Boundary((operands, flag))
    return _branched(
        "cond", _flag("cond: flag", flag, boundary), (if_false, if_true), operands, boundary
    )


def switch(index: int | Array, branches: Sequence[Callable[..., Y]], *operands: object) -> Y:
    """`branches[index](*operands)`, for an index that may be traced.

    As in JAX, an index below 0 takes the first branch, and one past the end takes the last.
    """
    if not (branches := tuple(branches)):
        raise ValueError("switch: expected at least one branch")
    _expect_functions("switch", **{f"branch {n}": each for n, each in enumerate(branches)})
    boundary = Boundary((operands, index))
    return _branched(
        "switch", _scalar("switch: index", index, "iu", boundary), branches, operands, boundary
    )
