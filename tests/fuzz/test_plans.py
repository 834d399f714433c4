"""Many small programs that move parts of arrays about: the plan that fuses them gives what the
eager calls give. NumPy carries the plan out, and `test_fusion.py` checks the kernels."""

import numpy as np

import dpkernels as dk
from tests.fuzz import plans
from tests.fuzz.budget import seeds

PROGRAMS, STATEMENTS = 40, 9
SHAPES = [(3, 3), (4, 2), (9, 9), (10, 3), (2, 12), (2, 9, 3)]


def window(rng, x, shape):
    """Some part of x of that shape, at any place and in either direction."""

    def part(size, length):
        step = 2 if 2 * length - 1 <= size and rng.random() < 0.2 else 1
        start = int(rng.integers(size - step * (length - 1)))
        return slice(start, start + step * (length - 1) + 1, step)

    found = x[tuple(map(part, x.shape, shape))]
    return dk.flip(found, int(rng.integers(x.ndim))) if rng.random() < 0.15 else found


def seen_otherwise(rng, x):
    """Never a copy, as x is contiguous."""
    return [x, x, x, x, x.T, x.reshape(-1), x.reshape(x.shape[::-1])][rng.integers(7)]


def windows(rng, x, y):
    x, y = seen_otherwise(rng, x), seen_otherwise(rng, y)
    if x.ndim != y.ndim:
        x, y = (each[(-1,) * (each.ndim - min(x.ndim, y.ndim))] for each in (x, y))
    shape = [
        rng.choice([n, max(n - 1, 1), rng.integers(n) + 1]) for n in map(min, x.shape, y.shape)
    ]
    return window(rng, x, shape), window(rng, y, shape)


def assigned(rng, x, y):
    target, source = windows(rng, x, y)
    target[...] = [source, source * 0.5, target + source][rng.integers(3)]
    return x


def summed(rng, x, y):
    axis, function = int(rng.integers(x.ndim)), [dk.sum, dk.mean, dk.max][rng.integers(3)]
    return function(x, axis, True)


def padded(rng, x, y):
    """To its old shape."""
    shape = [max(n - int(rng.integers(3)), 1) for n in x.shape]
    before = [int(rng.integers(n - k + 1)) for n, k in zip(x.shape, shape)]
    widths = [(b, n - k - b) for b, n, k in zip(before, x.shape, shape)]
    return dk.pad(window(rng, x, shape), widths)


def joined(rng, x, y):
    """To its old shape, from two parts that may overlap."""
    axis = int(rng.integers(x.ndim))
    first = int(rng.integers(size := x.shape[axis]))
    shapes = [(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in (first, size - first) if n]
    return dk.concatenate([window(rng, *pair) for pair in zip((x, y), shapes)], axis)


def like(x, y):
    return y if y.shape == x.shape else x


OPERATIONS = [
    assigned,
    lambda rng, x, y: assigned(rng, x * 1.5, y),
    *[lambda rng, x, y: assigned(rng, dk.zeros(x.shape, x.dtype), y)] * 2,
    padded,
    lambda rng, x, y: joined(rng, x, like(x, y)),
    *[lambda rng, x, y: x * 0.5 + like(x, y)] * 2,
    lambda rng, x, y: x * dk.tanh(like(x, y)),
    lambda rng, x, y: dk.add(x, dk.tanh(like(x, y)), out=x),
    lambda rng, x, y: x + like(x, y)[:1],
    lambda rng, x, y: x + window(rng, dk.arange(x.shape[-1] + 3, dtype=x.dtype), x.shape[-1:]),
    lambda rng, x, y: x - summed(rng, like(x, y), y),
    summed,
    lambda rng, x, y: dk.add(*windows(rng, x, y)),
    lambda rng, x, y: dk.copy(seen_otherwise(rng, x)),
    lambda rng, x, y: dk.roll(x, int(rng.integers(-2, 3)), int(rng.integers(x.ndim))),
]


def random_program(seed):
    def program(*given):
        rng, pool = np.random.default_rng(seed), list(given)
        for _ in range(rng.integers(3, STATEMENTS)):
            x, y = (pool[int(len(pool) * rng.random() ** 0.35)] for _ in range(2))
            pool.append(OPERATIONS[rng.integers(len(OPERATIONS))](rng, x, y))
        return [pool[-1], *(x for x in pool[len(given) : -1] if rng.random() < 0.25)]

    return program


def gradient(program):
    def loss(given):
        return sum(dk.sum(x * x) for x in program(*map(dk.copy, given)))

    return lambda *given: dk.grad(loss)(given)


@seeds(2)
def test_a_plan_computes_what_the_calls_do(seed):
    rng = np.random.default_rng(seed)
    for number in range(PROGRAMS):
        program = random_program([seed, number])
        program = gradient(program) if number % 4 == 3 else program
        shape = SHAPES[rng.integers(len(SHAPES))]
        given = [dk.asarray(rng.standard_normal(shape, "f4")) for _ in range(2)]
        schedule = dk.jit(program).lower(*given)
        message = f"program {number}\n{schedule}"
        for got, wanted in zip(plans.run(schedule, given), [*program(*given), *given], strict=True):
            wanted = dk.asnumpy(wanted)
            np.testing.assert_allclose(
                got, wanted, 0, 1e-4 * (1 + abs(wanted).max()), err_msg=message
            )
