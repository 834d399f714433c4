import numpy as np
import pytest

import dpkernels as dk
from tests.support import assert_close
from tests.transforms.plainly import events


def unrolled(step, carry, xs, reverse=False):
    ys = {}
    for n in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[n] = step(carry, xs[n])
    return carry, dk.stack([ys[n] for n in range(len(xs))])


def swing(state, push):
    x, v = state
    v = v - 0.01 * dk.sin(x) + 0.01 * push
    return (x + 0.01 * v, v), v * 2


def spread(state, push):
    x, v = state
    return (0.5 * (dk.roll(x, 1) + v) / (1 + dk.mean(x * x)), x), dk.max(x) + push


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("step", "size"), [(swing, 1031), (spread, 300)])
def test_a_loop_runs_in_one_kernel(device, rng, monkeypatch, step, size, reverse):
    monkeypatch.setattr("dpkernels.transforms.control.one_kernel.running._MOST_STEPS", 15)
    x, v, xs = (dk.asarray(rng.standard_normal(n, "f4")) for n in (size, size, 37))
    function = lambda x, v, xs: dk.scan(step, (x, v), xs[::-1], reverse=reverse)  # noqa: E731
    assert events(function, x, v, xs).count("scan_in_one") == 3
    wanted = unrolled(step, (x, v), xs[::-1], reverse)
    dk.tree_map(lambda a, b: assert_close(a, dk.asnumpy(b), 1e-4), function(x, v, xs), wanted)


def test_a_gpu_does_not_leave_long_arrays_to_one_work_group(device, rng):
    x, v, xs = (dk.asarray(rng.standard_normal(n, "f4")) for n in (16_000, 16_000, 37))
    names = events(lambda x, v, xs: dk.scan(spread, (x, v), xs), x, v, xs)
    assert ("scan_in_one" in names) == (device.tuning == "cpu")


def test_a_recurrence_with_small_products_and_its_gradient(device, rng):
    def loss(scan, w, xs, h):
        last, sums = scan(lambda h, x: (dk.tanh(h @ w + x), dk.sum(h, 1)), h, xs)
        return dk.sum(last**2) + dk.mean(sums)

    given = [dk.asarray(rng.standard_normal(n, "f4") / 6) for n in ((32, 32), (33, 5, 32), (5, 32))]
    ours, theirs = (dk.grad(lambda *x, scan=each: loss(scan, *x)) for each in (dk.scan, unrolled))
    assert events(ours, *given).count("scan_in_one") == 2
    assert_close(ours(*given), dk.asnumpy(theirs(*given)), 1e-4)


def test_the_number_of_steps_may_change_from_call_to_call(device):
    counted = dk.jit(lambda x, steps: dk.fori_loop(0, steps, lambda n, x: x + n, x))
    for steps in (0, 1, 5, 5001):
        assert_close(counted(dk.zeros(20, "i8"), steps), np.full(20, sum(range(steps))), 0)


def test_independent_arrays_share_a_launch_in_a_body(device):
    def halved(parts):
        return dk.fori_loop(0, 3, lambda _, parts: [x * 0.5 + 1 for x in parts], parts)

    names = events(halved, [dk.arange(float(n)) for n in range(10, 16)])
    assert names.count("multiply_add") == 3


@pytest.mark.parametrize("steps", [0, 1, 14, 15, 16, 30, 37])
def test_a_while_loop_runs_in_one_kernel(device, rng, monkeypatch, steps):
    monkeypatch.setattr("dpkernels.transforms.control.one_kernel.running._MOST_STEPS", 15)

    def counted(x, end):
        body = lambda state: (dk.roll(state[0], 1) + 1, state[1] + 1)  # noqa: E731
        return dk.while_loop(lambda state: dk.min(state[0]) < end, body, (x, 0))

    x, end = dk.asarray(host := rng.permutation(300).astype("f4")), dk.asarray(np.float32(steps))
    assert events(counted, x, end).count("while_loop_in_one") == steps // 15 + 1
    last, count = counted(x, end)
    assert int(count) == steps
    assert_close(last, np.roll(host, steps) + steps, 0)
