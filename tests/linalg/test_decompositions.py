"""Factorisations and solvers beside NumPy and SciPy, for tall, wide, singular and empty input."""

import itertools

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import linalg
from tests.support import assert_close, assert_equal, has_eig

SHAPES = [(5, 3), (3, 5), (2, 4, 4), (2, 1, 6, 2), (1, 1), (0, 3), (3, 0), (0, 2, 2)]


@pytest.fixture(params=["f4", "c16"])
def normal(request, rng):
    dtype = dk.default_device().narrowed(request.param)

    def drawn(*shape):
        x = rng.standard_normal((2, *shape))
        return (x[0] + 1j * x[1] if dtype.kind == "c" else x[0]).astype(dtype)

    return drawn


def adjoint(x):
    return x.swapaxes(-1, -2).conj()


def assert_near(got, wanted, tolerance=1e-4):
    got = dk.asnumpy(got)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_allclose(got, wanted, tolerance, tolerance)


def test_qr_in_blocks_and_beside_a_bad_matrix(normal):
    x = normal(2, 300, 140)
    x[0, 5, 5] = np.nan
    for mode in ("reduced", "complete"):
        q, r = linalg.qr(x, mode)
        assert np.isnan(r[0]).any()
        assert_near(q[1] @ r[1], x[1])
        assert_near(adjoint(q[1]) @ q[1], np.eye(q.shape[-1], dtype=x.dtype))


@pytest.mark.parametrize("shape", SHAPES)
def test_qr_svd_and_pinv(normal, shape):
    x, count = normal(*shape), min(shape[-2:])
    for mode in ("reduced", "complete"):
        dk.tree_map(assert_near, tuple(linalg.qr(x, mode)), tuple(np.linalg.qr(x, mode)))
    assert_near(linalg.qr(x, "r"), np.linalg.qr(x, "r"))
    for full in (True, False):
        (u, s, vh), wanted = linalg.svd(x, full), np.linalg.svd(x, full)
        assert [(y.shape, y.dtype) for y in (u, s, vh)] == [(y.shape, y.dtype) for y in wanted]
        assert_near(u[..., :count] * s[..., None, :] @ vh[..., :count, :], x)
        for gram in (adjoint(u) @ u, vh @ adjoint(vh)):
            assert_near(gram, np.broadcast_to(np.eye(gram.shape[-1], dtype=x.dtype), gram.shape))
    assert_near(linalg.svd(x, compute_uv=False), wanted[1])
    assert_near(linalg.pinv(x), np.linalg.pinv(x))
    assert_equal(linalg.matrix_rank(x), np.full(shape[:-2], count))


@pytest.mark.parametrize(
    ("rows", "columns", "rank"), [(6, 3, 3), (6, 3, 2), (3, 6, 3), (4, 4, 0), (0, 2, 0)]
)
def test_least_squares_at_any_rank(normal, rows, columns, rank):
    a = normal(rows, rank) @ normal(rank, columns)
    for b in (normal(rows), normal(rows, 2)):
        x, residuals, found, values = linalg.lstsq(a, b, rcond=1e-5)
        wanted = np.linalg.lstsq(a, b, rcond=1e-5)
        dk.tree_map(assert_near, (x, residuals, values), (*wanted[:2], wanted[3]))
        assert found == wanted[2] == linalg.matrix_rank(a) == rank
        assert_near(dk.jit(lambda a, b: linalg.lstsq(a, b)[0])(a, b), wanted[0])


def test_derivatives_at_repeated_and_vanishing_singular_values(rng):
    left, right, along = (rng.standard_normal(shape, "f4") for shape in ((5, 2), (2, 4), (5, 2)))
    ends = [np.linalg.pinv((left + h * along.astype("f8")) @ right, 1e-9) for h in (1e-6, -1e-6)]
    moved = dk.jvp(lambda x: linalg.pinv(x @ right), (left,), (along,))[1]
    assert_close(moved, (ends[0] - ends[1]) / 2e-6, 1e-3)
    unit = np.eye(3, dtype="f4")
    assert_close(
        dk.grad(lambda x: dk.sum(linalg.lstsq(x, unit[0])[0]))(unit), -np.outer([1, 1, 1], unit[0])
    )
    assert_close(dk.grad(lambda x: dk.sum(linalg.svd(x).S))(np.eye(4, 3, dtype="f4")), np.eye(4, 3))
    assert_close(
        dk.jvp(lambda x: dk.sum(linalg.svd(x).S), *[(np.eye(4, 3, dtype="f4"),)] * 2)[1], 3
    )


@pytest.mark.parametrize("count", [1, 3, 40])
@pytest.mark.parametrize("direct", [True, False])
def test_triangular_systems(normal, monkeypatch, count, direct):
    scipy = pytest.importorskip("scipy.linalg")
    if not direct:
        monkeypatch.setattr(type(dk.default_device()), "triangular_solver", lambda *given: None)
        monkeypatch.setattr(dk.ops.dk._solve_triangular, "_programs", None)
    a, b = normal(count, 5, 5) / 4 + 2 * np.eye(5, dtype="f4"), normal(count, 3, 5)
    for options in itertools.product((0, "T", 2), (False, True), (False, True)):
        wanted = np.stack([scipy.solve_triangular(x, y.T, *options) for x, y in zip(a, b)])
        for sides in (dk.asarray(b).swapaxes(1, 2), b.swapaxes(1, 2)):
            assert_near(linalg.solve_triangular(dk.asarray(a), sides, *options), wanted)
    positive = a @ adjoint(a)
    for upper in (False, True):
        found = linalg.cho_solve((linalg.cholesky(positive, upper=upper), not upper), b[0, 0])
        assert_near(found, np.linalg.solve(positive, b[:1, 0, :, None])[..., 0])
    a[-1, 2, 2] = 0
    for call in (linalg.solve_triangular, dk.jit(linalg.solve_triangular)):
        with pytest.raises(linalg.LinAlgError, match="Singular"):
            call(a, b[0, 0])


def test_eigenvalues_of_general_matrices(normal):
    if not has_eig():
        pytest.skip("the device has no eig")
    x = normal(2, 6, 6)
    values, vectors = linalg.eig(x)
    assert_near(x @ vectors, vectors * values[:, None])
    assert_close(np.linalg.norm(vectors, axis=1), np.ones((2, 6)))
    assert_close(np.sort(abs(linalg.eigvals(x))), np.sort(abs(np.linalg.eigvals(x))), 1e-4)
    assert linalg.eig(x[:, :0, :0]).eigenvalues.shape == (2, 0)


def test_eigenvalues_of_hermitian_matrices(normal):
    x = normal(2, 6, 6)
    for side in "LU":
        values, vectors = linalg.eigh(x, side)
        assert_near(values, np.linalg.eigvalsh(x, side))
        assert_near(
            abs(adjoint(vectors) @ np.linalg.eigh(x, side)[1]),
            np.stack([np.eye(6, dtype=values.dtype)] * 2),
        )
    assert_near(linalg.cond(x), np.linalg.cond(x), 1e-3)


def test_the_exponential(normal):
    scipy = pytest.importorskip("scipy.linalg")
    x = normal(4, 5, 5) * np.array([0, 1e-3, 1, 8], "f4")[:, None, None]
    for got, each in zip(linalg.expm(x), x):
        assert_close(got, scipy.expm(each.astype("c16")), 1e-4 if x.dtype.char in "fF" else 1e-12)
    assert_close(linalg.expm(np.array([[0, 3], [0, 0]], x.dtype)), [[1, 3], [0, 1]])
    x[1, 0, 0] = np.nan
    assert_equal(np.isnan(linalg.expm(x)).all((1, 2)), [False, True, False, False])


@pytest.mark.parametrize("name", ["svd", "pinv", "matrix_rank", "eig", "eigvals"])
def test_matrices_that_are_not_finite_are_refused(name):
    with pytest.raises(linalg.LinAlgError, match="NaN or infinity"):
        getattr(linalg, name)(np.array([[1, np.nan], [0, 1]], "f4"))
