"""What the transformations mean, as loops and differences over plain calls."""

import numpy as np

import dpkernels as dk
from tests.support import assert_close


def on_host(tree):
    return dk.tree_map(dk.asnumpy, tree)


def vmap(function, in_axes=0, out_axes=0):
    def looped(*arguments):
        axes = in_axes if isinstance(in_axes, tuple) else [in_axes] * len(arguments)
        listed = [
            x if n is None else np.moveaxis(dk.asnumpy(x), n, 0) for x, n in zip(arguments, axes)
        ]
        size = next(len(x) for x, n in zip(listed, axes) if n is not None)
        examples = (
            [x if n is None else dk.asarray(x[k, ...]) for x, n in zip(listed, axes)]
            for k in range(size)
        )
        results = [on_host(function(*each)) for each in examples]
        return dk.tree_map(lambda *parts: np.stack(parts, out_axes), *results)

    return looped


def jvp(function, primals, tangents, step=1e-7):
    def at(distance):
        moved = dk.tree_map(lambda x, t: x + distance * t, on_host(primals), on_host(tangents))
        return on_host(function(*dk.tree_map(dk.asarray, moved)))

    return at(0), dk.tree_map(lambda a, b: (a - b) / (2 * step), at(step), at(-step))


def jacobian(function):
    def by_differences(x):
        units = np.eye(x.size).reshape(-1, *x.shape)
        columns = np.stack([jvp(function, (x,), (unit,))[1] for unit in units], -1)
        return columns.reshape(columns.shape[:-1] + x.shape)

    return by_differences


grad = jacfwd = jacrev = jacobian
jit = checkpoint = lambda function: function


def scan(f, init, xs=None, length=None, reverse=False):
    count = len(dk.tree_leaves(xs)[0]) if length is None else length
    carry, ys = dk.tree_map(_own, init), [None] * count
    for n in range(count)[:: -1 if reverse else 1]:
        carry, y = f(carry, dk.tree_map(lambda x, n=n: x[n, ...], xs))
        carry, ys[n] = dk.tree_map(_own, (carry, y))
    return carry, dk.tree_map(lambda *parts: dk.stack(list(map(dk.asarray, parts))), *ys)


def _own(leaf):
    return dk.copy(leaf) if hasattr(leaf, "shape") else leaf


def fori_loop(lower, upper, body, init):
    value = dk.tree_map(_own, init)
    for i in range(int(lower), int(upper)):
        value = dk.tree_map(_own, body(i, value))
    return value


def while_loop(condition, body, init):
    value = dk.tree_map(_own, init)
    while condition(value):
        value = dk.tree_map(_own, body(value))
    return value


def cond(flag, if_true, if_false, *operands):
    return switch(int(bool(flag)), (if_false, if_true), *operands)


def switch(index, branches, *operands):
    return dk.tree_map(_own, branches[min(max(int(index), 0), len(branches) - 1)](*operands))


def assert_trees_close(got, wanted, tolerance=1e-5):
    dk.tree_map(lambda a, b: assert_close(a, dk.asnumpy(b), tolerance), got, wanted)


def assert_transforms_like(function, plain, x, tolerance=1e-6, backward=True):
    """`function` of one float64 array under each transformation, against `plain` by differences
    and loops. Without `backward`, only forward mode is tried."""
    x, batch = dk.asarray(x), dk.asarray(np.stack([x, x * 0.75, x[::-1]]))
    along = dk.cos(x)

    def total(f):
        return lambda x: dk.sum(dk.sin(f(x)))

    def expect(got, wanted, scale=1):
        assert_close(dk.add(got, 1), dk.asnumpy(wanted) + 1, tolerance * scale)

    value, slope = jvp(lambda x: plain(dk.copy(x)), (x,), (along,))
    mapped = vmap(plain)(batch)
    for f in (function, dk.jit(function)):
        expect(f(dk.copy(x)), value)
        expect(dk.jvp(f, (dk.copy(x),), (along,))[1], slope)
        expect(dk.vmap(f)(dk.copy(batch)), mapped)
    expect(dk.jit(dk.vmap(function, 1))(dk.copy(dk.moveaxis(batch, 0, 1))), mapped)
    if not backward:
        return
    gradients = vmap(grad(total(plain)))(batch)
    for g in (
        dk.grad(total(function)),
        dk.grad(dk.jit(total(function))),
        dk.jit(dk.grad(total(dk.checkpoint(function)))),
    ):
        expect(g(dk.copy(x)), gradients[0])
        expect(dk.vmap(g)(dk.copy(batch)), gradients)
    expect(dk.grad(total(dk.checkpoint(function)))(dk.copy(x)), gradients[0])
    expect(dk.grad(total(dk.vmap(function)))(dk.copy(batch)), gradients)
    first = dk.grad(total(function))
    curvature = jvp(first, (x,), (along,))[1]
    expect(dk.jvp(first, (dk.copy(x),), (along,))[1], curvature, 10)
    for g in (first, dk.jit(first)):
        expect(dk.grad(lambda x, g=g: dk.sum(g(x) * along))(dk.copy(x)), curvature, 10)


def assert_maps_like_a_loop(function, *batches, tolerance=1e-5):
    """With each argument mapped alone and all together, nested, empty, and in steps whose number
    does not follow the batch's size."""
    count, batches = len(batches), [dk.asarray(each) for each in batches]
    choices = [tuple(0 if n == k else None for n in range(count)) for k in range(count)]
    for axes in dict.fromkeys([*choices, (0,) * count]):
        given = [x[0] if n is None else x for x, n in zip(batches, axes)]
        wanted = vmap(function, axes)(*given)
        assert_trees_close(dk.vmap(function, axes)(*given), wanted, tolerance)
    repeated = [dk.asarray(np.stack([x, x[::-1]] * 2)) for x in on_host(batches)]
    nested = dk.vmap(dk.vmap(function))(*repeated)
    assert_trees_close(dk.tree_map(lambda x: x[1, ::-1], nested), wanted, tolerance)
    empty = dk.vmap(function)(*(x[:0] for x in batches))
    assert [x.shape for x in dk.tree_leaves(empty)] == [x[:0].shape for x in dk.tree_leaves(wanted)]
    counts = []
    for given in (batches, [dk.reshape(x, (4 * x.shape[1], *x.shape[2:])) for x in repeated]):
        with dk.profile() as profile:
            dk.vmap(function)(*given)
        counts.append(len(profile.events))
    assert counts[1] <= counts[0] + 4


def events(function, *arguments, tolerance=1e-5):
    """The work of a compiled function's second call, whose results must be the plain function's."""
    step = dk.jit(function)
    step(*arguments)
    with dk.profile() as profile:
        got = step(*arguments)
    dk.tree_map(lambda a, b: assert_close(a, dk.asnumpy(b), tolerance), got, function(*arguments))
    return [event.name for event in profile.events]
