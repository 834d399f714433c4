"""Code that was written for NumPy, on our plain arrays and on traced ones."""

import numpy as np
import pytest

import dpkernels as dk
from tests.numpy_code import tutorial
from tests.support import assert_close, assert_equal, needs_sycl, run_python, write_script


def test_a_script_runs_with_its_import_changed():
    for number, (ours, theirs) in enumerate(zip(tutorial.run(dk), tutorial.run(np), strict=True)):
        for got, wanted in zip(dk.tree_leaves(ours), dk.tree_leaves(theirs), strict=True):
            if isinstance(wanted, str):
                assert got == wanted
            else:
                got, wanted = dk.asnumpy(got), np.asarray(wanted)
                assert (got.shape, got.dtype.kind) == (wanted.shape, wanted.dtype.kind), number
                np.testing.assert_allclose(got, wanted, 1e-4, 1e-5, err_msg=str(number))


@needs_sycl
def test_numpy_meets_dpnps_arrays():
    x, host = dk.asarray(np.arange(6, dtype="f4"), device="cpu"), np.arange(6, dtype="f4")
    for got in (
        host * x,
        x * host,
        np.multiply(x, x),
        np.einsum("i,i->i", x, x),
        x * host.tolist(),
    ):
        assert type(got) is type(x)
        assert_equal(got, host * host)
    view = np.asarray(x[::-2])
    assert view.dtype == np.float32 and view.tolist() == [5, 3, 1]
    view[0], np.array(x)[0] = 9, 9
    x += host
    assert_equal(x, [0, 2, 4, 6, 8, 14])
    assert_equal(np.trim_zeros(np.ediff1d(x)), [2, 2, 2, 2, 6])
    with pytest.raises(TypeError, match="values of a traced array"):
        dk.jit(lambda y: y + np.asarray(x))(x)


@pytest.mark.parametrize("transform", [lambda function: function, dk.jit, dk.vmap, dk.grad])
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: x.at[0].set(1), r"dk\.at\(x\)"),
        (lambda x: x.unsqueeze(0), "expand_dims"),
        (lambda x: dk.sum(x, dim=0), "write axis= for dim="),
        (lambda x: dk.median(x, dim=0), "median.*dim"),
        (lambda x: x.reshape(2, side=1), "side"),
        (lambda x: x.astype("f4", bits=3), "astype.*bits"),
        (lambda x: x(), "not callable"),
        (lambda x: x.nothing, "nothing"),
    ],
)
def test_errors_name_the_cure_and_no_inner_class(transform, call, words):
    with pytest.raises((TypeError, AttributeError), match=words) as raised:
        transform(call)(dk.ones((2, 2)))
    assert not any(name in str(raised.value) for name in ("Virtual", "Taped", "Batched", "lambda"))


def escaped(z, c, weight):
    z = z.copy()
    for _ in range(3):
        inside = abs(z) < 2
        z[inside] = z[inside] ** 2 * weight + np.sqrt(c[inside])
        z[z > 3] -= 1
    return z


def test_what_a_mask_selects_may_be_changed_under_jit(device, rng):
    z, c = rng.uniform(-3, 3, (2, 5, 7)).astype("f4")
    given = z, np.where(abs(z) < 2, abs(c), -1).astype("f4"), np.float32(0.7)
    assert_close(dk.jit(escaped)(*given), escaped(*given))
    slopes = dk.grad(lambda *x: dk.sum(escaped(*x)), (0, 1, 2))
    dk.tree_map(assert_close, dk.jit(slopes)(*given), slopes(*given))


def test_other_uses_of_a_selection_are_refused_under_jit():
    def crossed(x):
        x[x > 2] = x[x < 3]

    for function in (lambda x: x[x > 0], lambda x: dk.sum(x[x > 0]), lambda x: x[x > 0] + x):
        with pytest.raises(TypeError, match=r"length of x\[mask\]"):
            dk.jit(function)(dk.arange(6.0))
    with pytest.raises(ValueError, match="equal mask"):
        dk.jit(crossed)(x := dk.arange(6.0))
    assert_equal(x, np.arange(6))


def test_einops(rng):
    einops = pytest.importorskip("einops")

    def function(x):
        tiles = einops.rearrange(x, "b (h i) w -> b h (i w)", i=2)
        means = einops.repeat(einops.reduce(tiles, "b h k -> b h", "mean"), "b h -> h b 2")
        packed, _ = einops.pack([x[:, 0], x[:, 1, 0]], "b *")
        return means, packed, einops.einsum(x, x, "b h w, b k w -> h k")

    x = rng.random((2, 4, 3), "f4")
    for each in (function, dk.jit(function)):
        dk.tree_map(assert_close, each(dk.asarray(x)), function(x))


@needs_sycl
def test_scipy_and_scikit_learn(tmp_path):
    pytest.importorskip("sklearn")
    script = """
        import numpy as np, sklearn
        from scipy import fft, integrate, signal, special, stats
        from scipy.cluster import vq
        from scipy.spatial.transform import Rotation
        from sklearn import decomposition, linear_model, metrics, preprocessing
        from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
        import dpkernels as dk
        from tests.support import assert_close

        x = np.random.default_rng(0).random((12, 4)) + 0.5
        traceable = [
            lambda x: special.softmax(x, 1), lambda x: special.logsumexp(x, 0), special.erf,
            special.gammaln, integrate.trapezoid, integrate.cumulative_trapezoid,
            lambda x: fft.irfft(fft.rfft(x) ** 2), lambda x: abs(fft.fftn(x)), stats.gmean,
            stats.entropy,
        ]
        others = [
            stats.zscore, stats.moment, stats.skew, stats.variation, vq.whiten, special.expit,
            fft.dct,
            lambda x: stats.ttest_1samp(x, 1.0).pvalue, lambda x: signal.fftconvolve(x, x),
            lambda x: Rotation.from_quat(x).as_matrix(),
            lambda x: abs(decomposition.PCA(2, svd_solver="full").fit_transform(x)),
            lambda x: linear_model.Ridge(solver="svd").fit(x, x[:, 0] ** 2).predict(x),
            lambda x: preprocessing.MinMaxScaler().fit_transform(x),
            lambda x: LinearDiscriminantAnalysis().fit(x, 1 * (x[:, 0] > 1)).decision_function(x),
            lambda x: metrics.r2_score(x[:, 0], x[:, 1]), metrics.pairwise.cosine_similarity,
        ]
        sklearn.set_config(array_api_dispatch=True)
        for function in traceable + others:
            assert_close(function(dk.asarray(x, device="cpu")), function(x), 1e-6)
        for function in traceable:
            assert_close(dk.jit(function)(dk.asarray(x, device="cpu")), function(x), 1e-6)
        for function in traceable + others[:2]:
            slope = dk.jvp(function, (x,), (x * x,))[1]
            ahead, behind = (function(x + step * x * x) for step in (1e-6, -1e-6))
            assert_close(slope, (ahead - behind) / 2e-6, 1e-4)
    """
    run_python(write_script(tmp_path, script), SCIPY_ARRAY_API=1, DPKERNELS_DEVICE="cpu")
