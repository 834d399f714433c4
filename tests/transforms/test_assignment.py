"""Writes to arrays, under every transformation, and `dk.at`."""

import numpy as np
import pytest

import dpkernels as dk
from tests.samples import unique, vector
from tests.support import assert_close, assert_equal
from tests.transforms import plainly

ROWS = np.array([2, 0, 2, 3])


def by_slices(x):
    new = dk.zeros_like(x)
    new[1:-1] = x[2:] * x[:-2]
    new[0] = 2
    new[-1, ::2] += x[0, :2]
    return new * x


def into_plain_memory(x):
    table = dk.zeros((2, 4, 3), x.dtype)
    first, column = table[0], table[:, :, 1]
    table[0] = x
    table[1, 1:] *= x[1:]
    table[1] += dk.sin(first)
    return first * table[1] + column.T[:, :1]


def through_views(x):
    y = dk.sin(x)
    flat, turned, row = y.reshape(-1), y.T, y[2]
    before = dk.sum(y * row)
    flat[1::5] *= x[0]
    turned[1:] += turned[:-1]
    row *= row
    return y * before + turned.T * flat[:3] + dk.broadcast_to(row, (4, 3))


def to_the_input(x):
    alias = x[::-1]
    x *= x
    x[0] = x[3] * 2
    return alias + x


def with_out(x):
    y = dk.empty((4, 3), x.dtype)
    dk.exp(x, out=y)
    dk.multiply(y, x[0], out=y)
    return y


def counting(x):
    count, total = dk.zeros(3, x.dtype), 0.0
    for _ in range(3):
        count += 1
        total += x * count
    return total


def by_recurrence(x):
    y = dk.copy(x)
    for n in range(1, 4):
        y[n] = dk.sin(y[n - 1]) * y[n]
    return y


@pytest.mark.parametrize(
    "function",
    [by_slices, into_plain_memory, through_views, to_the_input, with_out, counting, by_recurrence],
)
def test_a_write_is_followed(rng, function):
    plainly.assert_transforms_like(function, function, rng.uniform(-1, 1, (4, 3)))


INDICES = {
    "rows": (ROWS, (4, 3)),
    "columns": ((slice(1, None), np.array([[2], [-1]])), (3, 2, 1)),
    "points": ((ROWS, np.array([1, 1, 1, 0])), (4,)),
    "mask of rows": (np.array([True, False, True, True]), (3,)),
    "mask with values": (np.arange(12).reshape(4, 3) % 4 == 1, (3,)),
    "mask beside a slice": ((slice(None, None, 2), np.array([False, True, True])), (2, 1)),
    "one integer": ((slice(None), np.array(1)), (4,)),
    "slice": ((slice(1, 3), None), (3,)),
    "nothing": (np.array([], np.int64), ()),
}
UFUNCS = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}


def on_host(how, x, index, value):
    x, value = np.array(dk.asnumpy(x)), dk.asnumpy(value)
    if how == "set":
        x[index] = value
    else:
        UFUNCS[how].at(x, index, value)
    return x


@pytest.mark.parametrize("name", INDICES)
def test_assignment_by_index_arrays_and_masks(rng, name):
    (index, shape), real = INDICES[name], type(dk.zeros(0))

    def value(x):
        return dk.reshape(dk.reshape(dk.cos(3 * x), -1)[: int(np.prod(shape))], shape)

    def function(x):
        y = dk.sin(x)
        if type(y) is real:  # whose own assignment takes no NumPy index
            return plain(x)
        y[index] = value(x)
        y[index] += 1
        return y

    def plain(x):
        y = on_host("set", dk.sin(x), index, value(x))
        y[index] += 1
        return y

    plainly.assert_transforms_like(function, plain, rng.uniform(-1, 1, (4, 3)))


@pytest.mark.parametrize("how", UFUNCS)
def test_at_combines_repeated_indices_and_differentiates(rng, how):
    def function(x):
        return getattr(dk.at(x)[ROWS], how)(dk.cos(3 * x))

    plainly.assert_transforms_like(
        function, lambda x: on_host(how, x, ROWS, dk.cos(3 * x)), rng.uniform(-1, 1, (4, 3))
    )


@pytest.mark.parametrize("dtype", ["?", "u1", "i4", "f2", "c8"])
def test_at_has_numpys_values_for_every_type(device, rng, dtype):
    x = rng.integers(0, 3, (4, 3)).astype(dtype)
    for how in ("set", "add", "multiply", *["min", "max"] * (dtype != "c8")):
        for index, shape in (INDICES["rows"], INDICES["mask of rows"], INDICES["one integer"]):
            value = rng.integers(0, 3, shape).astype(dtype)
            found = getattr(dk.at(placed := dk.asarray(x))[index], how)(value)
            assert found.dtype == dtype
            assert_equal(found, on_host(how, x, index, value))
            assert_equal(placed, x)
    assert type(dk.at(x)[0].set(1)) is np.ndarray


def test_a_product_with_a_zero_has_its_gradient(device):
    gradient = dk.grad(lambda v: dk.sum(dk.at(dk.ones(2))[np.array([0, 0, 0, 1, 0])].multiply(v)))
    assert_equal(gradient(vector(2, 0, 3, 5, 7)), [0, 42, 0, 1, 0])


def test_indices_and_masks_may_be_traced(device):
    def function(x, ids):
        y = dk.at(x)[ids].add(x[:3])
        y[y > 4] = 0
        y[ids[0]] *= 2
        return dk.at(y)[x < 2].add(10)

    x, ids = vector(1, 2, 3, 4), dk.asarray([[1, 1, 0], [3, -2, 3]])
    wanted = [[14, 0, 3, 4], [11, 2, 0, 0]]
    assert_equal(dk.jit(function)(x, ids[0]), wanted[0])
    for mapped in (dk.vmap(function, (None, 0)), dk.vmap(dk.jit(function), (None, 0))):
        assert_equal(mapped(x, ids), wanted)
        with pytest.raises(IndexError, match="is 4, out of range"):
            mapped(x, ids + 1)


def window(x, i):
    y = dk.at(x)[2 * i : 2 * (i + 1)].set(x[i : i + 2] * x[i + 3 : i + 1 : -1])
    y[i + 1 : 4 + i : 2] += 1
    return y


def test_a_slice_may_start_at_a_traced_integer(device):
    x, compiled = np.arange(1, 9, dtype="f4"), dk.jit(window)
    wanted = [window(x, i) for i in range(4)]
    for i in range(4):
        for start in (i, dk.asarray(i), np.int32(i)):
            assert_equal(compiled(dk.asarray(x), start), wanted[i])
    for mapped in (dk.vmap(window, (None, 0)), dk.vmap(compiled, (None, 0))):
        for run in (mapped, dk.jit(mapped)):
            assert_equal(run(dk.asarray(x), dk.arange(4)), wanted)
    gradient = dk.jit(dk.grad(lambda x, i: dk.sum(x[i : i + 2] ** 2)))
    assert_equal(gradient(x, -4), [0, 0, 0, 0, 10, 12, 0, 0])
    for start in (7, -2, -9):
        with pytest.raises(IndexError, match=f"slice {start}:{start + 2} is out of bounds"):
            gradient(x, start)
    for unknown in (lambda x, i: x[i:], lambda x, i: x[i : 2 * i]):
        with pytest.raises(TypeError, match=r"x\[i : i \+ 3\]"):
            dk.jit(unknown)(x, dk.asarray(1))


def test_a_write_to_the_copy_that_a_traced_integer_gives_is_refused(device):
    def chained(x, i):
        x[i][0] = 1

    def direct(x, i):
        x[i, 0] = 1
        x[i] += 1

    with pytest.raises(TypeError, match=r"x\[i, j\] = y"):
        dk.jit(chained)(dk.zeros((2, 2)), 1)
    dk.jit(direct)(x := dk.zeros((2, 2)), 1)
    assert_equal(x, [[0, 0], [2, 1]])


def test_stop_gradient_of_an_array_that_was_assigned_to(device):
    def function(w):
        y, z = dk.sin(w), dk.zeros(2)
        early = dk.stop_gradient(y)
        y[0], z[0] = w[1], w[0]
        return dk.sum((early + dk.stop_gradient(z)) * w)

    for gradient in (dk.grad(function), dk.grad(dk.jit(function))):
        assert_close(gradient(vector(3, 2)), [5, np.sin(2)])


def test_a_rule_may_assign(device):
    @dk.custom_op(unique())
    def shifted(x: dk.Array) -> dk.Array:
        return dk.square(x[1:])

    @shifted.register_vjp
    def _(grad, out, x):
        found = dk.zeros(x.shape)
        found[1:] = 2 * grad
        found *= x
        return (found,)

    assert_equal(dk.hessian(lambda x: dk.sum(shifted(x)))(vector(1, 2, 3)), np.diag([0, 2, 2]))


def test_what_cannot_be_assigned_is_refused_and_changes_nothing(device):
    x = vector(1, 2, 3)
    for index, value, error in [
        (np.array([0, 3]), 1.0, IndexError),
        (slice(2), dk.zeros(3), ValueError),
        (np.array([True, False]), 1.0, IndexError),
    ]:
        with pytest.raises(error):
            dk.jit(lambda x, index=index, value=value: x.__setitem__(index, value))(x)
    assert_equal(x, [1, 2, 3])
    with pytest.raises(TypeError, match="would be float64"):
        dk.at(dk.arange(3))[0].add(0.5)
    with pytest.raises(TypeError, match="is a tangent"):
        dk.jvp(lambda y: y * x.__iadd__(1), (dk.zeros(3),), (x,))


@pytest.mark.parametrize("clear", ["y.fill(0)", "y[...] = 0", "y[:] = dk.ones(2)", "dk.exp(c, y)"])
def test_a_constant_that_replaces_a_whole_array_ends_its_derivative(device, clear):
    def function(w):
        y, c = dk.sin(w), dk.ones(2)
        before = dk.sum(y)
        exec(clear, {"dk": dk, "y": y, "c": c})
        return before + dk.sum(y * y + y)

    w = dk.asarray(np.array([1, 2], "f4"))
    assert_close(dk.grad(function)(w), np.cos([1, 2]))
    assert_close(dk.jvp(function, (w,), (dk.ones(2),))[1], np.cos([1, 2]).sum())


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_factors_at_a_repeated_index_all_count(device, dtype):
    x, factors = np.array([1, 2j, 3], dtype), np.array([1j, 2, 1 + 1j, -1j], dtype)
    got = dk.at(dk.asarray(x))[dk.asarray([0, 2, 0, 0])].multiply(dk.asarray(factors))
    assert_equal(got, [1 + 1j, 2j, 6])
