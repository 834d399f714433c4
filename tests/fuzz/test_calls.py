"""Each call beside array-api-strict or NumPy: plainly, and under every transformation."""

import numpy as np
import pytest

import dpkernels as dk
from tests.fuzz import calls
from tests.fuzz.budget import seeds
from tests.support import assert_close

STANDARD, BY_DATA = calls.lines(calls.STANDARD), calls.lines(calls.SHAPED_BY_DATA)
LOOSELY_TYPED = calls.lines(calls.EVERYDAY) + calls.lines(calls.COMPLEX)
NUMPYS, THROUGH_NUMPY = calls.lines(calls.NUMPYS) + LOOSELY_TYPED, calls.lines(calls.THROUGH_NUMPY)


def each_of(texts):
    return pytest.mark.parametrize("text", texts, ids=[text[:40] for text in texts])


def expected(text, *arrays):
    if text in NUMPYS + THROUGH_NUMPY:
        return list(map(np.asarray, calls.evaluated(text, np, *arrays)))
    strict = pytest.importorskip("array_api_strict")
    found = calls.evaluated(text, strict, *dk.tree_map(strict.asarray, arrays))
    return [np.asarray(each._array) for each in found]


def assert_all_agree(text, found, wanted):
    """NumPy computes many of its everyday functions in float64, whatever it is given."""
    for got, each in zip(found, wanted, strict=True):
        is_alike = text in LOOSELY_TYPED and got.dtype.kind == each.dtype.kind
        # Our default integer is int64 everywhere. NumPy 1's is int32 on Windows.
        assert is_alike or got.dtype == each.dtype or (got.dtype, each.dtype) == (np.int64, np.int_)
        assert_close(dk.asnumpy(got).astype("c16"), each.astype("c16"), 2e-5)


def inputs(seed):
    return calls.inputs(np.random.default_rng(seed))


@seeds(1)
@each_of(STANDARD + BY_DATA + NUMPYS)
def test_values_and_types(text, seed):
    given = inputs(seed)
    found = calls.evaluated(text, dk, *dk.tree_map(dk.asarray, given))
    assert_all_agree(text, found, expected(text, *given))
    assert not any(isinstance(each, (np.ndarray, np.generic)) for each in found)


@seeds(1)
@each_of(STANDARD + NUMPYS + THROUGH_NUMPY)
def test_under_jit_and_vmap(text, seed):
    examples = [inputs(seed), inputs(seed + 1000)]
    wanted = [expected(text, *given) for given in examples]

    def function(given):
        return calls.evaluated(text, dk, *given)

    compiled = dk.jit(function)
    for given, results in zip(examples, wanted):
        assert_all_agree(text, compiled(dk.tree_map(dk.asarray, given)), results)
    batch = dk.tree_map(lambda *both: dk.asarray(np.stack(both)), *examples)
    assert_all_agree(text, dk.vmap(function)(batch), list(map(np.stack, zip(*wanted))))


@seeds(1)
@each_of(STANDARD + BY_DATA + NUMPYS + THROUGH_NUMPY)
def test_derivatives_against_differences(text, seed):
    (reals, others), (direction, _), step = inputs(seed), inputs(seed + 1000), 1e-7
    ahead, behind = (
        expected(
            text.replace("xp.float32", "xp.float64"),
            dk.tree_map(lambda x, d, h=h: x + h * d.astype("f8"), reals, direction),
            others,
        )
        for h in (step, -step)
    )
    slopes = [(a - b) / (2 * step) for a, b in zip(ahead, behind) if a.dtype.kind in "fc"]
    weights = [np.exp(1j * np.arange(x.size, dtype="f4")).reshape(x.shape) for x in slopes]
    weights = [each if x.dtype.kind == "c" else each.real for x, each in zip(slopes, weights)]
    reals, others, moved = dk.tree_map(dk.asarray, (reals, others, direction))

    def function(reals):
        return [x for x in calls.evaluated(text, dk, reals, others) if x.dtype.kind in "fc"]

    for got, wanted in zip(dk.jvp(function, (reals,), (moved,))[1], slopes, strict=True):
        assert_close(got, wanted, 3e-4 if "linalg.qr" in text else 1e-4)  # it divides by R
    (gradient,) = dk.vjp(function, reals)[1](weights)
    along = sum(np.vdot(dk.asnumpy(gradient[name]), direction[name]) for name in direction)
    scale = sum(np.abs(each).sum() for each in slopes)
    assert abs(along - sum(np.sum(a * b).real for a, b in zip(slopes, weights))) <= 1e-5 * scale
