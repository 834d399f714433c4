"""`dk.nn.attention`, against the formula in float64."""

import functools

import numpy as np
import pytest

import dpkernels as dk
from tests.fuzz.budget import seeds
from tests.support import assert_close, assert_equal, host_only, not_on_windows, run_python
from tests.transforms.plainly import assert_trees_close

attention = dk.nn.attention


def by_formula(q, k, v, pull, causal=False, scale=None, mask=None):
    """The result, and the gradients for q, k and v."""
    q, k, v, pull = (np.asarray(x, float) for x in (q, k, v, pull))
    sharing, scale = q.shape[1] // k.shape[1], q.shape[3] ** -0.5 if scale is None else scale
    keys, values = k.repeat(sharing, 1), v.repeat(sharing, 1)
    scores = q @ keys.swapaxes(2, 3) * scale
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[2:], k.shape[2] - q.shape[2]), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
    slopes = pull @ values.swapaxes(2, 3)
    slopes = scale * weights * (slopes - (weights * slopes).sum(-1, keepdims=True))
    shared = slopes.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ pull
    summed = (x.reshape(*k.shape[:2], sharing, *x.shape[2:]).sum(2) for x in shared)
    return weights @ values, slopes @ keys, *summed


def drawn(rng, heads, queries, keys, widths=(6, 4), dtype="f4", batch=2):
    sizes = [(heads[0], queries), (heads[1], keys), (heads[1], keys), (heads[0], queries)]
    return [
        rng.standard_normal((batch, *size, widths[n // 2])).astype(dtype)
        for n, size in enumerate(sizes)
    ]


def expect_formula(given, tolerance, wrap=lambda f: f, **options):
    # Heads inside positions, as they come from a projection.
    q, k, v, pull = (dk.asarray(x.swapaxes(1, 2).copy()).swapaxes(1, 2) for x in given)
    out, pull_back = dk.vjp(wrap(functools.partial(attention, **options)), q, k, v)
    for got, wanted in zip((out, *pull_back(pull)), by_formula(*given, **options), strict=True):
        assert got.dtype == q.dtype
        bound = tolerance * max(np.abs(wanted).max(initial=0), 1)
        np.testing.assert_allclose(dk.asnumpy(got), wanted, rtol=0, atol=bound)


@seeds(3)
def test_any_lengths_heads_and_masks(device, seed):
    rng = np.random.default_rng(seed)
    for _ in range(8):
        shared, (queries, keys) = rng.integers(1, 3), rng.choice([0, 1, 2, 17, 64, 65, 131], 2)
        heads = shared * rng.integers(1, 4), shared
        given = drawn(rng, heads, queries, keys, rng.integers(1, 17, 2))
        shape = np.where(rng.random(4) < 0.6, (2, heads[0], queries, keys), 1)[rng.integers(3) :]
        flags, noise = rng.random(shape) < 0.6, rng.standard_normal(shape, "f4")
        mask = [None, flags, np.where(flags, noise, np.float32(-np.inf))][seed % 3]
        wrap, scale = dk.jit if rng.random() < 0.3 else lambda f: f, [None, -0.7][rng.integers(2)]
        expect_formula(given, 2e-5, wrap, causal=bool(rng.integers(2)), scale=scale, mask=mask)


def test_float16_is_summed_in_float32(device, rng):
    for queries, keys in [(200, 200), (70, 333)]:
        expect_formula(drawn(rng, (2, 1), queries, keys, (32, 24), "f2"), 2e-3, causal=True)


def test_long_sequences_and_float64(device, rng):
    expect_formula(drawn(rng, (1, 1), 530, 600, batch=1), 5e-6, causal=True)
    expect_formula(drawn(rng, (2, 1), 530, 600, dtype="f8", batch=1), 1e-12, causal=True)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_the_widest_heads(device, rng, dtype):
    if device.kind == "cpu" and device.tuning == "cpu" and dtype == "f2":
        pytest.skip("a CPU keeps float16's tiles as float32")
    given = drawn(rng, (1, 1), 20, 40, (256, 5), dtype, batch=1)
    assert_close(attention(*given[:3]), by_formula(*given)[0], 2e-3 if dtype == "f2" else 2e-5)


def test_tf32_is_used_only_on_matrix_units(device, rng):
    given = drawn(rng, (2, 2), 100, 100)
    exact = attention(*given[:3])
    with dk.matmul_precision("tf32"):
        expect_formula(given, 3e-3, causal=True)
        assert (attention(*given[:3]) != exact).any() == device.limits.matrix_units


def test_large_scores_masked_rows_and_nan(device, rng):
    q, k, v, pull = drawn(rng, (1, 1), 70, 70)
    expect_formula([40 * q, k, v, pull], 1e-4)
    mask = np.zeros((70, 70), "f4")
    mask[3], mask[4] = -np.inf, np.finfo("f4").min  # the second absorbs the scores
    out, pull_back = dk.vjp(functools.partial(attention, mask=mask), q, k, v)
    assert_equal(out[:, :, 3], 0)
    assert_close(out[:, :, 4], v.mean(2))
    assert_close(pull_back(pull)[2], by_formula(q, k, v, pull, mask=mask)[3])
    q[0, 0, 9, 0] = np.nan
    assert np.argwhere(np.isnan(attention(q, k, v)).all(3)).tolist() == [[0, 0, 9]]


def plain(q, k, v, bias):
    scores = q @ dk.repeat(k, 2, axis=1).swapaxes(2, 3) * 6**-0.5 + bias
    seen = dk.tri(*scores.shape[2:], k.shape[2] - q.shape[2], dtype=bool)
    return dk.softmax(dk.where(seen, scores, -np.inf)) @ dk.repeat(v, 2, axis=1)


def fused(q, k, v, bias):
    return attention(q, k, v, True, mask=bias)


def loss(f):
    return lambda *given: dk.sum(dk.sin(f(*given)))


def penalty(f):
    return lambda *given: sum(dk.sum(x**2) for x in dk.grad(loss(f), (0, 1, 2))(*given))


TRANSFORMATIONS = {
    "the mask's gradient": lambda f, *x: dk.grad(loss(f), (0, 3))(*x),
    "jvp": lambda f, *x: dk.jvp(f, x, tuple(map(np.cos, x))),
    "grad of grad": lambda f, *x: dk.grad(penalty(f), (0, 1, 2, 3))(*x),
    "jvp of grad": lambda f, *x: dk.jvp(dk.grad(loss(f), (0, 1, 2)), x, tuple(map(np.cos, x))),
    "vmap of grad": lambda f, q, k, v, bias: dk.vmap(dk.grad(loss(f), (0, 1)), (0, None, None, 0))(
        np.stack([q, -q]), k, v, np.stack([bias, -bias])
    ),
    "jit of checkpoint": lambda f, *x: dk.jit(dk.grad(dk.checkpoint(loss(f)), (0, 1, 2)))(*x),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations_across_blocks_of_queries(rng, name):
    given = *drawn(rng, (2, 1), 260, 270)[:3], rng.standard_normal((260, 270), "f4")
    assert_trees_close(*(TRANSFORMATIONS[name](f, *given) for f in (fused, plain)), 1e-4)


@host_only
@not_on_windows("resource module")
def test_derivatives_need_less_memory_than_the_scores():
    script = """
import resource
import dpkernels as dk

loss = lambda *x: dk.sum(dk.nn.attention(*x, causal=True))
for length in (600, 8192):
    x = dk.ones((1, 1, length, 16), "float32")
    dk.grad(lambda x: dk.sum(dk.grad(loss)(x, x, x)))(x)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""
    short, long = map(int, run_python("-c", script).stdout.split())
    assert long - short < 4 * 8192**2


def test_bad_arguments_are_named(rng):
    q, k, v, _ = drawn(rng, (4, 2), 3, 5)
    wide = np.zeros((1, 1, 2, 257), "f4")
    for given, options, error, message in [
        ((q[0], k[0], v[0]), {}, ValueError, r"\(batch, heads, length, width\)"),
        ((q, k, v[:, :, :4]), {}, ValueError, "one length"),
        ((q, k[..., :5], v), {}, ValueError, "the same width"),
        ((q[:, :3], k, v), {}, ValueError, "must divide"),
        ((wide, wide, wide), {}, ValueError, "at most 256"),
        ((q, k, v.astype(int)), {}, TypeError, "expected floats"),
        ((q, k, v), {"mask": np.ones((3, 4), bool)}, ValueError, r"broadcast to \(2, 4, 3, 5\)"),
        ((q, k, v), {"mask": np.ones(5, int)}, TypeError, "bools, or floats"),
        ((q, k, v, np.ones(5, bool)), {}, TypeError, "use mask="),
        ((q, k, v), {"scale": np.ones(1)}, TypeError, "multiply q"),
    ]:
        with pytest.raises(error, match=message):
            attention(*given, **options)
