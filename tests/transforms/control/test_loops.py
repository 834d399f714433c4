import collections
import functools
import os
import signal
import threading

import numpy as np
import pytest

import dpkernels as dk
from tests.samples import increment, unique, vector
from tests.support import assert_close, assert_equal, not_on_windows
from tests.transforms import plainly
from tests.transforms.plainly import assert_trees_close

State = collections.namedtuple("State", "position steps")


def recurrent(engine, x):
    def cell(carry, given):
        hidden = dk.tanh(carry["hidden"] @ x[:3].T + given[0] * given[1])
        return {"before": carry["hidden"], "hidden": hidden}, (hidden * carry["before"], None)

    first = {"hidden": x[0], "before": dk.ones(3, x.dtype)}
    last, (ys, _) = engine.scan(cell, first, (x, dk.arange(4.0)), reverse=True)
    return ys + last["before"]


def leapfrog(engine, x):
    def step(fields, _):
        before, now = fields
        new = dk.zeros(now.shape, now.dtype)
        new[1:-1] = 2 * now[1:-1] - before[1:-1] + (x[1:-1] / 4) ** 2 * (now[2:] - now[:-2])
        return (now, new), new[1]

    (_, last), recorded = engine.scan(engine.checkpoint(step), (x, dk.cos(x)), length=4)
    return last + recorded


def nested(engine, x):
    def outer(total, row):
        inner = engine.fori_loop(1, 3, lambda i, y: dk.sin(y) * row[i] + x[i] * i, total)
        return inner, dk.sum(inner)

    total, sums = engine.scan(engine.checkpoint(outer), x[0], x)
    return total * sums[:, None]


def by_counter(engine, x):
    def body(i, y):
        y[i] = y[i - 1] * x[i] + 0.5 * i
        y[i - 1 : i + 1, 0] += y[0, 1]
        return y

    return engine.fori_loop(1, 4, body, x)


def into_closed_over_memory(engine, x):
    out, steps = dk.zeros(x.shape, x.dtype), dk.zeros(3, x.dtype)

    def body(i, total):
        steps[1:] += 1
        out[i] = x[i] * total * steps
        return total + dk.sum(out)

    return out * engine.fori_loop(0, 4, body, 1.0) + steps


def with_a_gradient_inside(engine, x):
    def descend(y, row):
        slope = dk.grad(lambda y: dk.sum(dk.sin(y * row) * x[0]))(y)
        return y - 0.1 * slope, dk.vmap(lambda z: dk.sum(z * slope))(x)[:3]

    return engine.scan(descend, x[1], x)[1]


def with_lapack(engine, x):
    def step(y, row):
        return dk.linalg.solve(dk.eye(3, dtype=x.dtype) * 3 + dk.outer(y, row), row), y

    return engine.scan(step, x[0], x)[1]


@pytest.mark.parametrize(
    "function",
    [
        recurrent,
        leapfrog,
        nested,
        by_counter,
        into_closed_over_memory,
        with_a_gradient_inside,
        with_lapack,
    ],
)
def test_a_loop_is_pythons_under_every_transformation(rng, function):
    ours, plain = (functools.partial(function, engine) for engine in (dk, plainly))
    plainly.assert_transforms_like(ours, plain, rng.uniform(-0.5, 0.5, (4, 3)))


def until_small(engine, x):
    def halved(state):
        return State(dk.sin(state.position) / 2 * (1 + x[state.steps % 4] ** 2), state.steps + 1)

    last = engine.while_loop(
        lambda state: dk.max(abs(state.position)) > 0.02, halved, State(x[0], 0)
    )
    return 10 * last.position * last.steps


def test_a_while_loop_has_forward_mode_and_examples_stop_on_their_own(rng):
    ours, plain = (functools.partial(until_small, engine) for engine in (dk, plainly))
    plainly.assert_transforms_like(ours, plain, x := rng.uniform(-1, 1, (4, 3)), backward=False)
    for gradient in (dk.grad, lambda f: dk.grad(dk.jit(f))):
        with pytest.raises(NotImplementedError, match=r"while_loop.*dk\.scan"):
            gradient(lambda x: dk.sum(ours(x)))(x)
    x = dk.asarray(x)
    assert_close(
        dk.grad(lambda x: dk.sum(x[0] * ours(dk.stop_gradient(x))))(x)[0], dk.asnumpy(ours(x))
    )


def test_an_example_that_has_stopped_meets_no_bad_index(device):
    x = vector(1, 2, 4)
    partial_sum = dk.vmap(lambda n: dk.fori_loop(0, n, lambda i, total: total + x[i], 0.0))
    assert_equal(partial_sum(dk.asarray([3, 0, 1])), [7, 0, 1])
    from_the_middle = dk.vmap(lambda n: dk.fori_loop(n, 3, lambda i, total: total + x[i], 0.0))
    assert_equal(dk.jit(from_the_middle)(dk.asarray([3, 0, 2])), [0, 7, 4])
    assert partial_sum(dk.zeros(0, "i8")).shape == (0,)


def test_carries_change_places(device):
    def turned(carry, _):
        a, b, c, d = carry
        return (b, a, d + 1, a), c

    start = tuple(vector(n, -n) for n in range(4))
    for length in (1, 2, 3, 5):
        wanted = plainly.scan(turned, start, length=length)
        found = dk.scan(turned, start, length=length)
        assert_trees_close(found, wanted)
        found[0][1][...] = 9
        assert_trees_close((found[0][3], start[0]), (wanted[0][3], np.zeros(2)))


def test_pythons_numbers_take_the_types_that_they_meet(device):
    x = vector(1, 2, 3)
    total, running = dk.scan(lambda total, value: (total + value, total), 0, x)
    assert total.dtype == running.dtype == "f4"
    assert_equal(running, [0, 1, 3])
    count, y = dk.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * (s[0] + 0.5)), (0, x))
    assert (count.dtype, y.dtype) == ("i8", "f4")
    assert_equal(y, [1.875, 3.75, 5.625])
    assert dk.fori_loop(0, 3, lambda i, n: n + i, dk.zeros((), "i4")).dtype == "i4"
    assert type(dk.scan(lambda c, x: (c, x), 0.0, np.ones(2))[1]) is np.ndarray


def test_no_iterations(device):
    x = vector(1, 2)
    last, ys = dk.scan(lambda c, row: (c * row, c), x, dk.zeros((0, 2)))
    assert ys.shape == (0, 2)
    for found in (
        last,
        dk.fori_loop(5, 2, lambda i, y: y * 2, x),
        dk.while_loop(lambda y: False, dk.sin, x),
    ):
        assert_equal(found, [1, 2])
    assert_equal(
        dk.grad(lambda x: dk.sum(dk.scan(lambda c, _: (c * x, None), x, length=0)[0]))(x), 1
    )


def test_tracing_does_not_grow_with_the_length(device):
    traces = []

    def loss(x, length):
        return dk.sum(
            dk.scan(lambda c, _: (traces.append(1) or dk.sin(c), None), x, length=length)[0]
        )

    gradient = dk.jit(dk.grad(loss), static_argnums=1)
    short, long = (str(gradient.lower(vector(1), length)) for length in (7, 10**6))
    assert short.replace("[7", "[1000000") == long and len(traces) == 2


def test_a_bound_may_change_from_call_to_call(device):
    traces = []
    power = dk.jit(lambda x, n: traces.append(1) or dk.fori_loop(0, n, lambda i, y: y * x, x))
    for n in (0, 3, 5):
        assert_equal(power(vector(2), n), [2 ** (n + 1)])
        assert_equal(dk.grad(lambda x, n=n: power(x, n)[0])(vector(2)), [(n + 1) * 2**n])
    assert len(traces) == 1
    assert_equal(power(vector(2), dk.asarray(2)), [8])


def test_kernels_tables_and_opaque_ops_run_at_each_iteration(device):
    seen = []

    @dk.custom_op(unique())
    def noted(x: dk.Array) -> dk.Array:
        seen.append(float(x[0]))
        return dk.asarray(dk.asnumpy(x) * 2)

    def train(engine):
        tables, count = dk.embedding.TableBatchedEmbedding([(5, 8)], seed=1), dk.zeros(2)
        offsets = dk.asarray([0, 1, 2])

        def step(carry, indices):
            tables.step(pooled := tables(indices, offsets), indices, offsets)
            dk.launch(increment, 2, count)
            dk.launch(increment, 1, carry)
            return noted(carry), dk.sum(pooled)

        def run(batches):
            return engine.scan(step, dk.zeros(2), batches)

        batches = dk.asarray([[0, 1], [1, 1], [4, 0]])
        return run(batches), engine.jit(run)(batches), count, tables.weights[0]

    assert_trees_close(train(dk), train(plainly))
    assert seen[-6:] == [1, 3, 7] * 2


def test_a_bad_index_raises_the_eager_error_after_the_writes_before_it(device):
    x, count, ids = dk.zeros(5), dk.zeros(()), np.zeros(1000, "i8")
    ids[700] = 5

    def step(carry, at):
        dk.take(x, at)
        count[...] += 1
        return carry, None

    with pytest.raises(IndexError) as eager:
        dk.take(x, dk.asarray(ids[700]))
    for run in (dk.scan, dk.jit(dk.scan, static_argnums=0)):
        count[...] = 0
        with pytest.raises(IndexError) as found:
            run(step, None, dk.asarray(ids))
        assert str(found.value) == str(eager.value)
        assert_equal(count, 700)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            lambda s: {"u": s["u"][:1], "v": s["v"]},
            r"carry\['u'\] comes in as float32\[2\] .* float32\[1\]",
        ),
        (
            lambda s: {"u": s["u"], "v": State(s["u"], 0.5)},
            r"\['v'\].steps comes in as int64.* float64",
        ),
        (lambda s: {"u": s["u"], "v": s["u"]}, r"carry\['v'\] is a State of 2 and then a leaf"),
        (lambda s: {"u": "text", "v": s["v"]}, r"carry\['u'\] is a str"),
    ],
)
def test_a_carry_that_changes_is_named(body, message):
    init = {"u": dk.zeros(2), "v": State(dk.zeros(2), dk.zeros((), "i8"))}
    for loop in (
        lambda: dk.scan(lambda s, _: (body(s), None), init, length=2),
        lambda: dk.fori_loop(0, 2, lambda i, s: body(s), init),
        lambda: dk.while_loop(lambda s: True, body, init),
    ):
        with pytest.raises(TypeError, match=message):
            loop()


def test_other_mistakes_are_named():
    x = dk.zeros(3)
    for call, error, message in [
        (lambda: dk.scan(lambda c, y: (c, y), x, (x, x[:2])), ValueError, r"3 \(xs\[0\]\) and 2"),
        (lambda: dk.scan(lambda c, y: (c, y), x), ValueError, "needs xs, or a length"),
        (lambda: dk.scan(lambda c, y: c, x, x), TypeError, r"pair \(carry, y\)"),
        (lambda: dk.scan(lambda c, y: (c, y.__iadd__(1)), x, x), TypeError, "writes to its x"),
        (lambda: dk.while_loop(lambda y: y > 0, dk.sin, x), TypeError, r"one boolean.*bool\[3\]"),
        (lambda: dk.fori_loop(0, 2.5, lambda i, y: y, x), TypeError, "upper must be one integer"),
        (lambda: dk.fori_loop(0, 2, lambda i, y: y if i else -y, x), TypeError, r"dk\.cond"),
        (
            lambda: dk.jit(lambda y: [y for _ in iter(lambda: bool(y[0]), 0)])(x),
            TypeError,
            "while_loop",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_updating_a_part_of_a_carry_touches_only_that_part(device):
    def update(i, y):
        new = dk.at(y)[i].set(dk.sin(y[i - 1]) * rows[i])
        new[0, :2] += y[i][:2]
        return new

    def loss(y, given):
        nonlocal rows
        rows = given
        return dk.sum(dk.fori_loop(1, 50, update, y)[-1])

    rows, given = None, (dk.ones((50, 7)), dk.ones((50, 7)))
    for function in (loss, dk.grad(loss, (0, 1))):
        inside = [
            line for line in str(dk.jit(function).lower(*given)).splitlines() if line[0] == " "
        ]
        assert inside and not [
            line
            for line in inside
            if "[50, 7]" in line.partition(" = ")[0] and "return" not in line
        ]


def test_a_gradient_stacks_only_what_changes(device):
    def stacks(wrap):
        def loss(w, x):
            step = wrap(lambda c, _: (dk.tanh(dk.tanh(c @ (w * w).T) @ w), None))
            return dk.sum(dk.scan(step, x, length=9)[0])

        lines = str(dk.jit(dk.grad(loss)).lower(dk.zeros((4, 4)), dk.zeros((2, 4)))).splitlines()
        made = next(line for line in lines if "= scan(" in line).partition(" = ")[0]
        assert "[9, 4, 4]" not in made
        return made.count("[9, 2, 4]")

    assert (stacks(lambda f: f), stacks(dk.checkpoint)) == (4, 1)


@not_on_windows("signal that Python handles at once")
@pytest.mark.parametrize("counted", [False, True])
def test_ctrl_c_ends_an_endless_loop_and_leaves_nothing_running(device, counted):
    seen = dk.zeros(2, "i8")

    def body(value):
        seen[...] += 1
        return dk.sin(value)

    @dk.jit
    def endless(x, n):
        seen[...] = 0
        x = (
            dk.fori_loop(0, n, lambda i, y: body(y), x)
            if counted
            else dk.while_loop(lambda y: n > 0, body, x)
        )
        seen[...] = -1
        return x

    endless(vector(1), 0)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        endless(vector(1), 10**15)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    stopped = dk.asnumpy(seen)
    assert stopped[0] > 0
    assert_equal(seen, stopped)
    assert_equal(endless(vector(1), 0), [1])
