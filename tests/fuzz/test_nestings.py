"""Random stacks of transformations over random functions. Each new one, taken over all before it,
must agree with a loop or with differences. Each closes over the variable of the one around it."""

import functools

import numpy as np

import dpkernels as dk
from tests.fuzz.budget import seeds
from tests.support import assert_close
from tests.transforms import plainly
from tests.transforms.users_ops import OPS

SIDE, ROWS = 3, np.array([2, 0, 2])

# Each takes two square arrays, and gives one.
OPERATIONS = [
    dk.multiply,
    lambda a, b: dk.sin(dk.add(a, b[1])),
    lambda a, b: dk.sin(dk.matmul(a, dk.transpose(b))),
    lambda a, b: dk.softmax(a, 0),
    lambda a, b: dk.rms_norm(a, b[0], 0.5),
    lambda a, b: dk.segment_sum(dk.take(a, ROWS, 1), ROWS, SIDE),
    lambda a, b: dk.concatenate([a[:1], b[:0:-1]]),
    lambda a, b: dk.subtract(a, dk.mean(b, 1, True)),
    lambda a, b: dk.embedding_bag(ROWS, a, [0, 1, 1], mode="sum", per_sample_weights=b[2]),
    lambda a, b: dk.reshape(OPS["ops"](dk.reshape(a, -1), dk.reshape(b, -1), 0.5), a.shape),
]


def random_function(rng):
    chosen = [(rng.choice(OPERATIONS), *rng.integers(n + 1, size=2)) for n in range(3)]

    def function(x):
        pool = [x]
        for operation, first, second in chosen:
            pool.append(operation(pool[max(first, len(pool) - 2)], pool[second]))
        return dk.add(pool[-1], pool[-2])

    return function


def by_jvp(engine, f, axis, x):
    return engine.jvp(lambda y: dk.multiply(f(y), x), (x,), (dk.sin(x),))[1]


def by_grad(engine, f, axis, x):
    return engine.grad(lambda y: dk.sum(dk.multiply(f(y), x)))(x)


def by_vmap(engine, f, axis, x):
    examples = dk.stack([x, dk.sin(x)], axis)
    mapped = engine.vmap(lambda y, z: f(dk.add(y, dk.multiply(x, z))), (axis, None), -axis)
    return dk.mean(mapped(examples, x[0]), -axis)


def by_jacobian(name, engine, f, axis, x):
    return getattr(engine, name)(lambda row: f(dk.multiply(x, row))[axis])(x[axis])


def by_wrapper(name, engine, f, axis, x):
    return getattr(engine, name)(lambda y: dk.add(f(y), x))(x)


TRANSFORMATIONS = [
    *(by_jvp, by_grad, by_vmap) * 2,
    *(functools.partial(by_jacobian, name) for name in ("jacfwd", "jacrev")),
    *(functools.partial(by_wrapper, name) for name in ("jit", "checkpoint")),
]


@seeds(2)
def test_nested_transformations_agree_with_loops_and_differences(device, seed):
    rng = np.random.default_rng(seed)
    for _ in range(6):
        function, x = random_function(rng), dk.asarray(rng.uniform(-1, 1, (SIDE, SIDE)))
        for _ in range(3):
            transformation, axis = rng.choice(TRANSFORMATIONS), int(rng.integers(SIDE))
            wanted = dk.asnumpy(transformation(plainly, function, axis, x))
            function = functools.partial(transformation, dk, function, axis)
            assert_close(dk.add(function(x), 1), wanted + 1, 1e-6)
    assert_close(dk.add(dk.jit(function)(x), 1), wanted + 1, 1e-6)
