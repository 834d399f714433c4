"""Random mixes of basic, advanced and boolean indices on traced arrays, against NumPy."""

import numpy as np
import pytest

import dpkernels as dk
from tests.fuzz.budget import seeds
from tests.support import assert_equal


def random_part(rng, sizes):
    """An index for the first of these axes, and how many of them it takes."""
    size, kind = sizes[0] if sizes else 1, rng.integers(11)
    wrong = rng.random() < 0.02
    if kind < 2:
        ends = [None if rng.random() < 0.4 else int(rng.integers(-6, 7)) for _ in range(2)]
        return slice(*ends, rng.choice([None, 1, 2, -1, -2])), 1
    if kind == 2:
        return (int, np.int16)[rng.integers(2)](
            rng.integers(-size, size + 1 - bool(size)) + 9 * wrong
        ), 1
    if kind < 7:
        shape = [(), (1,), (2,), (2,), (2,), (3, 1), (1, 2), (0,)][rng.integers(8)]
        ids = np.asarray(rng.integers(-size, max(size, 1), shape) + 9 * wrong)
        forms = [ids, ids.astype("i4"), np.asarray(ids % max(size, 1)).astype("u1"), ids.tolist()]
        return forms[rng.integers(4)], 1
    if kind == 7:
        mask = np.asarray(rng.random(sizes[: rng.integers(3)]) < 0.6)
        return (mask.tolist() if mask.size and rng.random() < 0.3 else mask), mask.ndim
    return (None, 0) if kind == 8 else (..., int(rng.integers(3)))


@seeds(2)
def test_values_and_gradients_are_numpys(device, seed):
    rng, compared = np.random.default_rng(seed), 0
    for _ in range(200):
        shape = rng.choice([0, 1, 2, 3, 4, 5], rng.integers(6), p=[0.02, 0.1, *[0.22] * 4]).tolist()
        x, parts, axis = np.asarray(rng.integers(-99, 99, shape), "f4"), [], 0
        while axis < len(shape) and rng.random() < 0.85:
            part, count = random_part(rng, shape[axis:])
            if part is not ... or not any(each is ... for each in parts):
                parts, axis = [*parts, part], axis + count
        index = tuple(parts)
        given = tuple(
            dk.asarray(part) if isinstance(part, np.ndarray) and rng.random() < 0.3 else part
            for part in parts
        )
        given = given[0] if len(given) == 1 else given
        try:
            wanted = x[index]
        except IndexError:
            with pytest.raises(IndexError):
                dk.vjp(lambda x, given=given: x[given], x)
            continue
        try:
            out, pullback = dk.vjp(lambda x, given=given: x[given], x)
        except IndexError:
            assert not wanted.size, (
                shape,
                index,
            )  # NumPy overlooks a bad index that selects nothing
            continue
        assert out.shape == wanted.shape, (shape, index)
        assert_equal(out, wanted)
        cotangent = np.asarray(rng.integers(-9, 9, out.shape), "f4")
        sources = np.arange(x.size).reshape(shape)[index]
        totals = np.bincount(np.ravel(sources), cotangent.ravel(), x.size)
        assert_equal(pullback(cotangent)[0], totals.reshape(shape))
        compared += 1
    assert compared > 120
