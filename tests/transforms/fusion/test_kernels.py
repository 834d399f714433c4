import re

import numpy as np
import pytest

import dpkernels as dk
from dpkernels.functions.elementwise import catalogue
from tests.support import assert_close, assert_equal, not_on_windows
from tests.transforms.plainly import events


@pytest.fixture
def normal(device, rng):
    return lambda *shape: dk.asarray(rng.standard_normal(shape, "f4"))


def stencil(u):
    padded = dk.pad(u, 1)
    return u + padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]


def with_new_interior(u):
    new = dk.zeros(u.shape)
    new[1:-1] = u[2:] - u[:-2]
    new[0] = u[1]
    return new


def standardised(x, axis):
    centred = x - dk.mean(x, axis, True)
    return centred / dk.sqrt(dk.mean(centred * centred, axis, True) + 1e-5)


ONE_LAUNCH = {
    "pad": stencil,
    "the gradient of slices": dk.grad(lambda u: dk.sum(u[1:] * u[:-1])),
    "assignment": with_new_interior,
    "roll": lambda x: dk.roll(x, 2, 1) - dk.roll(x, -1, 0),
    "stack": lambda x: dk.stack([x, -x], -1) * 2,
    "arange": lambda x: dk.where(dk.arange(19)[:, None] < dk.arange(37), x, 0),
    "merged axes": lambda x: dk.sum(dk.tanh(x).reshape(-1) ** 2),
    "rows": lambda x: standardised(x, 1),
    "columns": lambda x: standardised(x, 0),
    "several over the same data": lambda x: (dk.mean(x, 1), dk.max(x * x, 1), dk.argmin(x, 1)),
    "logsumexp": lambda x: x - dk.logsumexp(2 * x, 1, True),
    "one inside another": lambda x: dk.argmin(dk.sum((x[:, None] - x[:5] + 1) ** 2, 2), 1),
    "a tiny product": lambda x: dk.tanh(x[:, :12] @ x[:12, :16]) + 1,
}


@pytest.mark.parametrize("name", ONE_LAUNCH)
def test_one_launch(normal, name):
    assert len(events(ONE_LAUNCH[name], normal(19, 37))) == 1


@pytest.mark.parametrize(
    "part", [np.s_[1:], np.s_[:, 1:], np.s_[:2, :2], np.s_[:0:-1]], ids=lambda part: str(part)
)
def test_a_result_is_stored_whole_where_a_part_of_it_is_moved(normal, part):
    def function(x):
        y, new = x * 0.5 + x[0], dk.zeros(x.shape)
        rows, columns = y[part].shape
        new[:rows, :columns] = y[part]
        return y, new * new

    events(function, normal(19, 37))


def test_what_is_taken_is_not_stored(normal):
    x, ids = normal(19, 37), dk.asarray(np.array([3, -1, 3, 0, 7]))
    for axis in (0, 1):
        function = lambda x, ids, axis=axis: dk.sum(dk.take(x, ids, axis) ** 2, 1)  # noqa: E731
        assert "take_power_sum" in events(function, x, ids)
    with pytest.raises(IndexError, match="is 37"):
        dk.jit(function)(x, ids + 30)


def test_no_pair_is_stored_in_a_gradient_either(normal):
    def energy(x):
        inverse = 1 / (dk.sum((x[None] - x[:, None]) ** 2, 2) + 0.8)
        return dk.sum(inverse**4 - dk.exp(-inverse))

    function, x = dk.value_and_grad(energy), normal(301, 3)
    events(function, x, tolerance=1e-4)
    assert not re.search(r"301, 301|90601", str(dk.jit(function).lower(x)))


@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 70_001), 1), ((70_001, 19), 0), ((3001, 37), None)]
)
def test_a_long_axis_is_shared_out_in_stages(normal, shape, axis):
    def function(x):
        return standardised(x, axis), dk.argmax(dk.floor(x), axis)

    assert len(events(function, normal(*shape))) > 2


@pytest.mark.parametrize("axis", [0, 1, None])
def test_long_sums_keep_their_accuracy(device, axis):
    x = dk.full((2, 1_000_003) if axis else (100_003, 20), 0.05)
    count = x.size if axis is None else x.shape[axis]
    got = dk.asnumpy(dk.jit(lambda x: dk.sum(2 * x, axis))(x))
    np.testing.assert_allclose(got, count * float(np.float32(0.1)), rtol=2e-6)


@pytest.mark.parametrize("name", ["argmin", "argmax"])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_first_nan_or_the_first_tie_wins(device, name, axis):
    x = np.zeros((20, 40_000), "f4")
    x[0], x[1], x[2, 5::7], x[3, [39_999, 20_001]] = np.inf, -np.inf, -0.0, np.nan
    x[4, [17, 30_000]], x[5, [17, 30_000]], x[6, 3], x[6, 35_000] = 1, -1, np.inf, np.nan
    for part in (x, x[:, :50]):
        part = np.ascontiguousarray(part if axis else part.T)
        got = dk.jit(lambda x: getattr(dk, name)(x * 2, axis))(dk.asarray(part))
        assert_equal(got, getattr(np, name)(part, axis))


@pytest.mark.parametrize("dtype", ["f4", "i1", "?"])
def test_an_operation_means_the_same_on_one_number_for_all_lanes(device, dtype):
    def applies(op, x):
        try:
            return op(*[x] * len(op.inputs)) is not None
        except (TypeError, ValueError):
            return False

    column = dk.asarray(np.array([[0], [1], [3], [100]]).astype(dtype))
    row, ops = dk.zeros(20, "?"), [op for op in catalogue.BY_NAME.values() if applies(op, column)]
    for first in range(0, len(ops), 8):

        def function(x, chosen=ops[first : first + 8]):
            wide, back = (dk.broadcast_to(each, (4, 20)) for each in (x, x[::-1]))
            return [dk.add(op(*[wide, back, wide][: len(op.inputs)]), row) for op in chosen]

        for got, wanted in zip(dk.jit(function)(column), function(column)):
            np.testing.assert_allclose(dk.asnumpy(got), dk.asnumpy(wanted), 1e-3)


def test_a_kernel_that_overwrites_its_input_reads_it_first(normal):
    def update(x, y):
        x -= dk.mean(x, 1, True)
        x[1:] += dk.tanh(x[:-1])
        y += dk.sum(x * y[:, None], 1)

    ours, theirs = ([dk.copy(x) for x in given] for given in [(normal(50, 37), normal(50))] * 2)
    dk.jit(update)(*ours), update(*theirs)
    for got, wanted in zip(ours, theirs):
        assert_close(got, dk.asnumpy(wanted))


def test_independent_arrays_share_a_launch(normal):
    def update(pairs, rate):
        return [p - rate / 2 * dk.tanh(g) for p, g in pairs], [dk.sum(g * g) for _, g in pairs[::2]]

    shapes = [(3, 11), (17,), (130, 129), (2,), (40_000,)] * 30
    pairs = [(normal(*shape), normal(*shape)) for shape in shapes]
    assert len(events(lambda *given: update(*given)[0], pairs, 0.1)) == 1
    assert "alike, in one launch" in str(dk.jit(update).lower(pairs, 0.1))
    events(update, pairs, 0.1)


def test_arguments_that_overlap_are_updated_in_order(device):
    def update(parts):
        for number, part in enumerate(parts):
            part *= 2
            part += number

    for starts in (range(0, 120, 20), range(0, 60, 10)):
        x, wanted = dk.ones(120), np.ones(120, "f4")
        (
            dk.jit(update)([x[n : n + 20] for n in starts]),
            update([wanted[n : n + 20] for n in starts]),
        )
        assert_equal(x, wanted)


@not_on_windows("direct route to BLAS")
def test_blas_scales_adds_and_works_on_heads_where_they_lie(normal):
    def heads(x):
        return x.reshape(2, 20, 3, 18).swapaxes(1, 2)

    def attended(q, k, v):
        scores = heads(q) @ heads(k).swapaxes(2, 3) * 0.125
        return (scores @ heads(v)).swapaxes(1, 2).reshape(2, 20, 54)

    q, k, v = (normal(2, 20, 54) for _ in range(3))
    assert set(events(attended, q, k, v, tolerance=1e-4)) == {"matmul"}
    assert events(lambda a, b: a @ b.T * 0.5 + b @ a.T, q[0], k[0]) == ["matmul"] * 2
    assert_equal(dk.jit(lambda a, b: a @ b.T * 0.0)(q[0] * np.inf, k[0]), np.full((20, 20), np.nan))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_dividing_a_row_by_one_number_rounds_as_a_division_does(device, rng, dtype):
    dtype = device.narrowed(dtype)
    odd = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-30, 1e30, 3, np.nextafter(dtype.type(2), 0)]
    top = np.r_[rng.standard_normal(4000), odd].astype(dtype)
    bottom = np.r_[rng.standard_normal(40), odd, 1e-40, 1e38].astype(dtype)[:, None]
    got = dk.asnumpy(dk.jit(lambda a, b: -(a / b))(dk.asarray(top), dk.asarray(bottom)))
    with np.errstate(all="ignore"):
        wanted = -(top / bottom)
    np.testing.assert_array_equal(got, wanted)
    assert_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]))


def test_a_padded_array_takes_no_memory(normal):
    assert "t1" not in str(dk.jit(stencil).lower(normal(19, 37)))


def test_several_results_are_written_where_they_are_assigned(normal):
    both = dk.fuse(lambda x, y: (x + y, x * y - x))

    def update(x, y):
        x[...], y[...] = both(x, y)

    def watched(x, y):
        new = both(x, y)
        total = dk.sum(x)
        x[...], y[::-1] = new
        return total

    def shifted(x, y):
        x[1:], y[1:] = both(x[:-1], y[1:])

    assert len(events(update, normal(19, 37), normal(19, 37))) == 1
    for function in (update, watched, shifted, lambda x, y: update(x, x)):
        given = [normal(19, 37), normal(19, 37)]
        copies = [x.copy() for x in given]
        results = [[f(*x), *x] for f, x in ((dk.jit(function), given), (function, copies))]
        dk.tree_map(lambda a, b: assert_close(a, dk.asnumpy(b)), *results)
