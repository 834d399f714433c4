"""Long sums, narrow types, overflow on the way, and gradients at awkward points."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

import dpkernels as dk
from tests.support import assert_close, assert_equal


@pytest.mark.parametrize(
    ("left", "right"),
    [((4_000_037,), (4_000_037,)), ((3, 10**6), (10**6,)), ((10**6,), (10**6, 5)),
     ((2, 3, 70_001), (2, 70_001, 4))],
)  # fmt: skip
def test_a_long_product_is_as_accurate_as_a_sum(left, right):
    a, b = dk.full(left, 0.1, "f4"), dk.ones(right, "f4")
    for multiply in (dk.matmul, dk.jit(lambda a, b: a @ b)):
        np.testing.assert_allclose(dk.asnumpy(multiply(a, b)), left[-1] / 10, 4e-6)


@pytest.mark.parametrize("turned", list(itertools.product([False, True], repeat=2)))
def test_long_products_in_every_layout(turned):
    a, b = (np.random.default_rng(n).standard_normal((n, 9001), "f4") for n in (3, 5))
    x, y = (dk.asarray(z.T.copy()).T if t else dk.asarray(z) for z, t in zip((a, b), turned))
    assert_close(dk.matmul(x, y.T), a.astype("f8") @ b.T)


def test_products_of_float16_do_not_overflow_before_their_sum():
    a, b = dk.asarray([300, 300], "f2"), dk.asarray([300, -299], "f2")
    for found in (dk.vecdot(a, b), dk.einsum("i,i", a, b), dk.dot(a, b), dk.tensordot(a, b, 1)):
        assert found.dtype == np.float16 and float(found) == 300
    assert float(dk.einsum("i,i,", a, a, dk.asarray(2.0**-10, "f2"))) == np.float16(180000 / 1024)


def test_signed_and_unsigned_integers_are_searched_exactly():
    signed, unsigned = [-5, 2**60, 2**60 + 2], [3, 2**60 + 1, 2**60 + 2, 2**64 - 5]
    pair = (signed, dk.asarray(signed, "i8")), (unsigned, dk.asarray(np.array(unsigned, "u8")))
    for (rows, x), (values, y) in itertools.permutations(pair):
        assert_equal(dk.isin(y, x), [each in rows for each in values])
        assert_equal(dk.searchsorted(x, y), [sum(r < each for r in rows) for each in values])


@pytest.mark.parametrize("dtype", ["i8", "u8", "i2"])
def test_integers_round_exactly(dtype):
    top = int(np.iinfo(dtype).max) // 2
    values = [5, 15, 25, 149, top, top - 8] + [-5, -15, -26, -top] * (dtype != "u8")
    for decimals in (-1, -2, -30):
        wanted = [round(each, decimals) for each in values]
        assert dk.asnumpy(dk.round(dk.asarray(values, dtype), decimals)).tolist() == wanted


def test_rounding_a_float_does_not_overflow():
    assert_equal(dk.round(dk.asarray([1000, 0.126], "f2"), 2), np.array([1000, 0.13], "f2"))
    assert_equal(dk.round(dk.asarray([3e37], "f4"), 3), np.float32(3e37))


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f4", 1e19), ("f4", 1e-30), ("f8", 1e200), ("f8", 1e-200)]
)
def test_lengths_neither_overflow_nor_vanish(dtype, scale):
    x = dk.asarray([3 * scale, 4 * scale], dtype)
    for found, wanted in [
        (dk.linalg.norm(x), 5),
        (dk.linalg.norm(x, 3), 91 ** (1 / 3)),
        (dk.optim.global_norm([x[:1], x[1:]]), 5),
        (dk.std(x), 0.5),
    ]:
        assert float(found) / scale == pytest.approx(wanted, 1e-6) and found.dtype == dtype
    assert_close(dk.grad(dk.linalg.norm)(x), [0.6, 0.8])
    assert_close(
        dk.optim.clip_by_global_norm(min(scale, 1)).update(x, ())[0] / min(scale, 1), [0.6, 0.8]
    )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_running_products_overflow_only_where_their_values_do(dtype):
    assert_equal(dk.cumprod(dk.arange(300, dtype=dtype)), 0)
    assert_equal(dk.grad(lambda x: dk.prod(x))(dk.arange(300, dtype=dtype))[1:], 0)
    top = np.finfo(dtype).maxexp - 8
    powers = np.random.default_rng(0).integers(-top // 2, top // 2, 20_000)
    found = dk.cumprod(dk.asarray(-(2.0 ** np.diff(powers, prepend=0)), dtype))
    assert_equal(found, 2.0**powers * (-1) ** np.arange(1, 20_001))
    assert_equal(dk.cumprod(dk.asarray([2, np.inf, -1, 0], dtype)), [2, np.inf, -np.inf, np.nan])


def test_an_integer_to_a_negative_power_is_refused():
    bases, exponents = dk.asarray([2, 3]), dk.asarray([2, -1])
    for power in (dk.power, dk.jit(lambda a, b: dk.sum(a**b)), dk.fuse(lambda a, b: a ** (b * 1))):
        with pytest.raises(ValueError, match="negative power -1"):
            power(bases, exponents)
        assert dk.asnumpy(power(bases, abs(exponents))).sum() == 7


def test_offsets_that_would_wrap_are_refused():
    lengths = dk.full(3, 2**30, "i4")
    for name in ("complete", "inclusive", "exclusive"):
        cumsum = getattr(dk.ops.fbgemm, f"asynchronous_{name}_cumsum")
        for call in (cumsum, dk.jit(lambda x: cumsum(x))):  # noqa: B023
            with pytest.raises(OverflowError, match="2147483648, past int32"):
                call(lengths)
    assert_equal(dk.ops.fbgemm.asynchronous_exclusive_cumsum(lengths[:2]), [0, 2**30])


def test_a_large_unsigned_index_is_named_as_it_is():
    x, index = dk.ones((4, 2), "f4"), dk.asarray(np.array([1, 2**63 + 5], "u8"))
    for call in (
        lambda: dk.take(x, index, 0),
        lambda: dk.take_along_axis(x, index[None], 0),
        lambda: dk.segment_sum(x[:2], index, 4),
        lambda: dk.embedding_bag(index, x, dk.asarray([0])),
        lambda: dk.nn.one_hot(index, 4),
    ):
        with pytest.raises(IndexError, match=f" {2**63 + 5}"):
            call()


def test_a_long_bag_is_as_accurate_as_a_sum():
    indices, offsets = dk.zeros(10**6 + 3, "i8"), dk.asarray([0, 10**6 + 3])
    rows = [np.array([[0.1, 0.7, 0.1, 0.7]], "f4")]
    tables = dk.embedding.TableBatchedEmbedding.from_pretrained(rows, pooling="mean")
    for lookup in (tables, tables.quantize(bits=8), tables.quantize(bits=4)):
        wanted = dk.asnumpy(lookup(indices[:1], dk.asarray([0, 1])))
        assert_close(lookup(indices, offsets), wanted, 5e-6)


def test_gradients_at_infinities_and_at_zero_lengths():
    x = dk.asarray([-np.inf, -np.inf, 1], "f4")
    for nested in (
        lambda x: dk.logaddexp(dk.logaddexp(x[0], x[1]), x[2]),
        lambda x: dk.logaddexp(dk.logsumexp(x[:2]), x[2]),
    ):
        assert_equal(dk.grad(nested)(x), [0, 0, 1])
        assert_equal(dk.jacfwd(nested)(x), [0, 0, 1])
    for flat in (dk.std, lambda x: dk.hypot(x[0] - 2, x[1] - 2)):
        assert_equal(dk.grad(flat)(dk.full(3, 2, "f4")), 0)
    tie = dk.hessian(lambda x: dk.logaddexp(x[0], x[1]))(dk.ones(2, "f4"))
    assert_close(tie, [[0.25, -0.25], [-0.25, 0.25]])


def derivative_of_det(a, order):
    """Leibniz's formula, exactly."""
    size, found = len(a), np.zeros(a.shape * order, object)
    for columns in itertools.permutations(range(size)):
        sign = round(np.linalg.det(np.eye(size)[list(columns)]))
        for rows in itertools.permutations(range(size), order):
            rest = [Fraction(a[n, columns[n]]) for n in range(size) if n not in rows]
            found[tuple(x for n in rows for x in (n, columns[n]))] += sign * np.prod([1, *rest])
    return found.astype(float)


@pytest.mark.parametrize("values", [(3, 2, 1, 1), (3, 2, 1, 1e-16), (3, 2, 1, 0), (3, 2, 0, 0)])
def test_the_determinant_has_derivatives_at_any_matrix(values):
    u, v = np.linalg.qr(np.random.default_rng(0).standard_normal((2, 4, 4)))[0]
    for a in (u * values @ v, np.diag(values).astype(float)):
        for order, of in enumerate([dk.grad(dk.linalg.det), dk.hessian(dk.linalg.det)], 1):
            found = dk.asnumpy(of(dk.asarray(a)))
            np.testing.assert_allclose(found, derivative_of_det(a, order), 0, 1e-13)


@pytest.mark.parametrize("wrap", [lambda f: f, dk.jit])
def test_the_determinants_third_derivative_is_right_or_refused(wrap):
    third = wrap(dk.jacrev(dk.hessian(dk.linalg.det)))
    assert_close(third(dk.eye(3)), derivative_of_det(np.eye(3), 3))
    with pytest.raises(np.linalg.LinAlgError, match="nearly singular"):
        third(dk.ones((3, 3)))


@pytest.mark.parametrize("name", ["eigvalsh", "eigh", "svdvals"])
def test_a_factorisation_of_nan_is_a_linalg_error(name):
    for bad in (np.nan, np.inf):
        with pytest.raises(np.linalg.LinAlgError, match="NaN or infinity"):
            getattr(dk.linalg, name)(dk.asarray([[1, 0], [bad, 1]], "f4"))
    assert_close(dk.linalg.eigvalsh(dk.asarray([[1, np.nan], [0, 2]], "f4")), [1, 2])


@pytest.mark.parametrize("first", [1e4, 0, -1e9])
def test_the_variance_of_all_elements_survives_an_offset_and_an_outlier(device, rng, first):
    x = rng.standard_normal((301, 333), "f4") + np.float32(1e4)
    x[0, 0] = first
    assert_close(dk.var(dk.asarray(x), ddof=1), x.var(dtype="f8", ddof=1), 2e-7)
    assert_close(dk.std(dk.asarray(x).T, keepdims=True), x.std(dtype="f8", keepdims=True), 2e-7)
    assert float(dk.var(dk.full(1001, first, "f4"))) == 0
