import numpy as np
import pytest

import dpkernels as dk
from dpkernels import linalg
from tests.support import assert_close, assert_equal, host_only, run_python

SINGULAR, INDEFINITE = np.array([[1, 2], [2, 4]], "f4"), np.array([[1, 2], [2, 1]], "f4")


@pytest.mark.parametrize("wrap", [lambda f: f, dk.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("stacked", [False, True])
def test_bad_matrices_give_numpys_errors(wrap, stacked):
    def given(x):
        return dk.asarray(np.stack([np.eye(2, dtype="f4"), x]) if stacked else x)

    for function in (linalg.inv, lambda a: linalg.solve(a, dk.ones(2))):
        compiled = wrap(function)
        compiled(given(INDEFINITE))
        with pytest.raises(np.linalg.LinAlgError, match="Singular matrix"):
            compiled(given(SINGULAR))
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
        wrap(linalg.cholesky)(given(INDEFINITE))
    sign, logarithm = wrap(linalg.slogdet)(given(SINGULAR))
    assert (dk.asnumpy(sign).flat[-1], dk.asnumpy(logarithm).flat[-1]) == (0, -np.inf)
    assert dk.asnumpy(wrap(linalg.det)(given(SINGULAR))).flat[-1] == 0


@pytest.mark.parametrize("shape", [(1, 1), (7, 7), (1, 5, 5), (3, 2, 6, 6), (0, 3, 3), (0, 0)])
def test_random_matrices_in_any_layout(rng, shape):
    a = rng.standard_normal(shape)
    positive = a @ a.swapaxes(-1, -2) + np.eye(shape[-1])
    for name, x in [("inv", a), ("det", a), ("eigvalsh", a), ("cholesky", positive)]:
        turned = dk.matrix_transpose(dk.asarray(x.swapaxes(-1, -2).copy()))
        assert_close(getattr(linalg, name)(turned), getattr(np.linalg, name)(x), 1e-10)
        assert_equal(turned, x)
    assert_equal(linalg.slogdet(a).sign, np.linalg.slogdet(a)[0])
    assert_close(linalg.solve(a, positive), np.linalg.solve(a, positive), 1e-10)
    values, vectors = linalg.eigh(positive, "U")
    assert_close(vectors * values[..., None, :], positive @ vectors, 1e-10)


def test_gradients_where_formulas_divide_by_zero():
    assert_equal(dk.grad(linalg.vector_norm)(np.zeros(3, "f4")), 0)
    unit = np.eye(3, dtype="f4")
    assert_close(dk.grad(lambda a: dk.sum(linalg.eigvalsh(a)))(unit), unit)


@host_only
def test_a_failed_factorisation_does_not_end_the_process_later():
    script = """
import numpy as np, dpkernels as dk
for function in (dk.linalg.cholesky, dk.linalg.eigh, dk.linalg.svdvals, dk.linalg.inv) * 2:
    for bad in (-np.ones((40, 40)), np.full((2, 40, 40), np.nan), np.full((40, 40), np.inf)):
        try:
            function(bad)
        except np.linalg.LinAlgError:
            pass
        dk.zeros(2)[1] = 1
print(dk.linalg.cholesky(4 * np.eye(1)).item())
"""
    assert run_python("-c", script).stdout.split()[-1] == "2.0"


def test_refusals():
    with pytest.raises(np.linalg.LinAlgError, match="square"):
        linalg.det(np.ones((2, 3)))
    with pytest.raises(TypeError, match="float16"):
        linalg.inv(np.eye(2, dtype="f2"))
    with pytest.raises(ValueError, match="3 elements"):
        linalg.cross(np.ones(2), np.ones(2))
