"""Random programs of views, joins, assignments, reductions and small products, on awkward sizes:
compiled, they and their gradients give what the eager calls give."""

import numpy as np

import dpkernels as dk
from tests.fuzz.budget import seeds

SIZES = [1, 2, 3, 5, 9, 16, 17, 37, 67, 131, 257, 1031]
STATEMENTS, MOST_ELEMENTS = 7, 300_000


def axis_of(rng, x):
    return int(rng.integers(x.ndim))


def cut(rng, x):
    def part(size):
        low, high = sorted(rng.integers(size + 1, size=2).tolist())
        choices = [slice(None)] * 3 + [slice(1, None), slice(-1), slice(low, high)]
        return [*choices, slice(None, None, -1), slice(low, None, 2)][rng.integers(8)]

    return tuple(map(part, x.shape))


def assigned(rng, x, y):
    index, out = cut(rng, x), x * 1
    out[index] = y[index] * 0.5 if y.shape == x.shape else dk.tanh(x[index])
    return out


def reduced(rng, x, y):
    axes = tuple(n for n in range(x.ndim) if rng.random() < 0.5)
    function = [dk.mean, dk.mean, dk.max, dk.min, dk.logsumexp][rng.integers(5)]
    is_empty = not all(x.shape[n] for n in axes)
    return (dk.sum if is_empty else function)(x, axes, rng.random() < 0.5)


def centred(rng, x, y):
    axis = axis_of(rng, x)
    return x - (dk.max if x.size and rng.random() < 0.3 else dk.sum)(x, axis, True) / max(
        x.shape[axis], 1
    )


def pairs(rng, x, y):
    other = y if y.shape[1:] == x.shape[1:] and y.ndim else x
    return x[:, None] - other[None] if x.size * len(other) <= MOST_ELEMENTS and x.ndim < 4 else x


def mixed(rng, x, y):
    try:
        fits = np.prod(np.broadcast_shapes(x.shape, y.shape)) <= MOST_ELEMENTS
    except ValueError:
        fits = False
    y = y if fits else dk.flip(x)
    return [x + y, x * dk.tanh(y), x - y * 0.5][rng.integers(3)]


def taken(rng, x, y):
    size = x.shape[axis := axis_of(rng, x)]
    return dk.take(x, rng.integers(-size, size, 11), axis) if size else x


def product(rng, x, y):
    right = rng.standard_normal((x.shape[-1], rng.choice([1, 3, 16, 32]))) / (x.shape[-1] + 1)
    return x @ dk.asarray(right, x.dtype) if right.size * x.size <= 30 * MOST_ELEMENTS else x


def joined(rng, x, y):
    join = dk.stack if x.ndim < 4 and rng.random() < 0.4 else dk.concatenate
    return join([x, -y if y.shape == x.shape else dk.sin(x)], axis_of(rng, x))


OPERATIONS = [
    *[mixed, reduced] * 3,
    *[centred, pairs, assigned, joined, taken, product],
    lambda rng, x, y: x[cut(rng, x)],
    lambda rng, x, y: dk.tanh(x),
    lambda rng, x, y: dk.transpose(x, rng.permutation(x.ndim).tolist()),
    lambda rng, x, y: x.reshape(x.shape[0] * np.prod(x.shape[1:2], dtype=int), *x.shape[2:]),
    lambda rng, x, y: x.reshape(x.shape[::-1]),
    lambda rng, x, y: dk.pad(x, rng.integers(3, size=(x.ndim, 2)), constant_values=0.5),
    lambda rng, x, y: dk.roll(x, int(rng.integers(-3, 4)), axis_of(rng, x)),
    lambda rng, x, y: x + dk.arange(x.shape[-1], dtype=x.dtype) / (x.shape[-1] + 1),
    lambda rng, x, y: dk.softmax(x, axis_of(rng, x)),
]


def random_program(seed):
    def program(*given):
        rng, pool = np.random.default_rng(seed), list(given)
        for _ in range(STATEMENTS):
            x, y = (pool[int(len(pool) * rng.random() ** 0.3)] for _ in range(2))
            x = x if x.ndim else x[None]
            pool.append(
                OPERATIONS[rng.integers(len(OPERATIONS))](rng, x, y)
                if x.size <= MOST_ELEMENTS
                else x
            )
        return pool[-1], pool[rng.integers(len(given), len(pool))]

    return program


def arguments(rng, dtype):
    shape = rng.choice(SIZES, rng.integers(1, 4))
    while shape.prod() > MOST_ELEMENTS // 4:
        shape[shape.argmax()] //= 3
    shape[0] *= rng.random() > 0.04
    x, y = (dk.asarray(rng.standard_normal(n).astype(dtype)) for n in (shape, 2 * shape[::-1]))
    return x, dk.transpose(y[(slice(None, None, 2),) * y.ndim]) if rng.random() < 0.3 else dk.cos(x)


def assert_agree(function, given, tolerance):
    compiled = dk.jit(function)
    for got, wanted in zip(compiled(*given), function(*given)):
        assert got.dtype == wanted.dtype
        wanted = dk.asnumpy(wanted).astype("f8")
        scale = max(np.abs(wanted[np.isfinite(wanted)]).max(initial=0), 1)
        message = str(compiled.lower(*given))
        np.testing.assert_allclose(dk.asnumpy(got), wanted, 0, tolerance * scale, err_msg=message)


@seeds(6)
def test_values_agree(device, seed):
    rng = np.random.default_rng(seed)
    dtype, tolerance = [("f4", 2e-5), ("f4", 2e-5), ("f2", 1e-2), ("f8", 1e-12)][
        seed % (3 + device.limits.float64)
    ]
    assert_agree(random_program(seed), arguments(rng, dtype), tolerance)


@seeds(3)
def test_gradients_agree(device, seed):
    def loss(given):
        return sum(dk.sum(dk.sin(x)) for x in random_program([seed, 1])(*given))

    given = arguments(np.random.default_rng([seed, 1]), "f8" if device.limits.float64 else "f4")
    assert_agree(
        lambda *given: dk.grad(loss)(given), given, 1e-9 if device.limits.float64 else 1e-2
    )


@seeds(3)
def test_integers_and_places_are_exact(device, seed):
    rng = np.random.default_rng([seed, 2])
    dtype = rng.choice(["?", "i1", "u2", "i4", "u8", "f4"])
    x, y = (dk.astype(dk.floor(3 * abs(each)), dtype) for each in arguments(rng, "f4"))
    axis, function = axis_of(rng, x), [dk.argmin, dk.argmax][seed % 2]

    def program(x, y):
        both = dk.concatenate(
            [
                dk.maximum(x, y),
                dk.pad(x, [(n == axis, 0) for n in range(x.ndim)] * np.ones((1, 2), int)),
            ],
            axis,
        )
        return (
            function(both, axis),
            dk.sum(both * dk.max(both, axis, True), axis),
            dk.min(both > y[:1].sum(), axis),
        )

    assert_agree(program, (x, y), 0)
