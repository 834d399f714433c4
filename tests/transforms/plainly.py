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


def assert_trees_close(got, wanted, tolerance=1e-5):
    dk.tree_map(lambda a, b: assert_close(a, dk.asnumpy(b), tolerance), got, wanted)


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
