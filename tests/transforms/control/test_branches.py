import functools

import numpy as np
import pytest

import dpkernels as dk
from tests.samples import counted, increment, vector
from tests.support import assert_equal
from tests.transforms import plainly


def guarded_root(engine, x):
    def row(values):
        return engine.cond(values[0] > 0, lambda y: dk.sqrt(y[0]) * y, lambda y: y * x[0], values)

    return dk.stack([row(x[0]), row(x[1]), row(-x[0])])


def three_ways(engine, x):
    ways = [
        lambda a, b: {"y": a * b, "k": 1.0},
        lambda a, b: {"k": a[0], "y": b},
        lambda a, b: {"y": dk.sin(x[3]), "k": 2},
    ]
    found = engine.switch(dk.astype(dk.floor(4 * x[0, 0]), "i4"), ways, x[1], x[2])
    return found["y"] * found["k"]


def in_a_loop(engine, x):
    def step(y, row):
        y = engine.cond(
            row[0] > y[0], lambda: engine.fori_loop(0, 2, lambda i, z: z * row + 0.5, y), lambda: -y
        )
        return y, y

    return engine.scan(step, x[0] / 3, x)[1]


def writing(engine, x):
    y = dk.sin(x)

    def clear(part):
        part[1:] *= x[0]

    engine.cond(x[0, 0] > 0, clear, lambda part: None, y)
    return y


@pytest.mark.parametrize("function", [guarded_root, three_ways, in_a_loop, writing])
def test_a_branch_is_pythons_under_every_transformation(rng, function):
    x = rng.uniform(-1, 1, (4, 3))
    x[0, 0], x[3, 0] = 0.6, -0.4
    plainly.assert_transforms_like(
        *(functools.partial(function, each) for each in (dk, plainly)), x
    )


def test_only_the_chosen_branch_runs(device):
    count = dk.zeros(1)

    def risky(x):
        dk.launch(increment, 1, count)
        return dk.linalg.cholesky(x)[0, dk.astype(x[0, 0], "i8")]

    run, traces = counted(lambda x, limit: dk.cond(dk.sum(x) > limit, risky, lambda x: 7, x))
    assert_equal(run(-dk.eye(2, dtype="f4"), 0), 7)
    assert_equal(run(dk.eye(2, dtype="f4"), 0), 0)
    with pytest.raises(IndexError):
        run(9 * dk.eye(2, dtype="f4"), 0)
    assert_equal(count, [2])
    assert len(traces) == 1


def test_an_index_may_be_a_number_and_is_clamped(device):
    run, traces = counted(
        lambda x, n: dk.switch(n - 1, [dk.negative, dk.square, lambda x: x + n], x)
    )
    assert [float(run(vector(3), n)[0]) for n in (-5, 1, 2, 3, 9)] == [-3, -3, 9, 6, 12]
    assert len(traces) == 1
    assert_equal(
        dk.vmap(run, (None, 0))(vector(3), dk.asarray([-5, 2, 9], "i1"))[:, 0], [-3, 9, 12]
    )
    assert dk.cond(True, lambda: 1.0, lambda: 2.0) == 1


def test_mistakes_are_named():
    x, kept = dk.zeros(3), dk.zeros(1)
    for call, message in [
        (
            lambda: dk.cond(True, lambda: [x], lambda: [x[:2]]),
            r"result\[0\] is float32\[2\] and float32\[3\]",
        ),
        (lambda: dk.cond(True, lambda: x, lambda: dk.astype(x, "i4")), "int32.* and float32"),
        (lambda: dk.cond(True, lambda: x, lambda: (x, x)), "one structure"),
        (lambda: dk.cond(x, dk.sin, dk.cos, x), r"flag must be one boolean.*float32\[3\]"),
        (lambda: dk.switch(0.5, [dk.sin], x), "index must be one integer"),
        (lambda: dk.cond(True, x, x), "if_true must be a function"),
        (
            lambda: dk.vmap(
                lambda y: dk.cond(y > 0, lambda: dk.launch(increment, 1, kept), lambda: None)
            )(x),
            "not batched",
        ),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    assert_equal(kept, np.zeros(1))
