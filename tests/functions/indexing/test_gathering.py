import numpy as np
import pytest

import dpkernels as dk
from tests.support import assert_close, assert_equal


def test_index_add_sums_repeats_into_a_new_array(rng):
    x, updates = rng.standard_normal((2, 3, 4), "f4"), rng.standard_normal((2, 5, 4), "f4")
    places, wanted, given = np.array([2, 0, -1, 2, 0]), x.copy(), dk.asarray(x)
    np.add.at(wanted, (slice(None), places), updates)
    assert_close(dk.jit(dk.index_add, 3)(given, places, updates, 1), wanted)
    assert_equal(given, x)
    of_x, of_updates = dk.vjp(lambda x, u: dk.index_add(x, places, u, 1), x, updates)[1](x)
    assert_equal(of_x, x)
    assert_equal(of_updates, x[:, places])
    assert_equal(dk.index_add(np.zeros(3, int), places, 1), [2, 0, 3])
    with pytest.raises(IndexError, match="indices"):
        dk.index_add(x, places, 1.0)
    with pytest.raises(TypeError, match="would be float"):
        dk.index_add(np.zeros(3, int), places, 0.5)


def test_segment_means_and_maxima(device, rng):
    x, ids = rng.standard_normal((700, 3), "f4"), rng.choice([0, 1, 3], 700, p=[0.9, 0.05, 0.05])
    for function, reduce, empty in (
        (dk.segment_mean, np.mean, 0),
        (dk.segment_max, np.max, -np.inf),
    ):
        wanted = [reduce(x[ids == n], 0) if n != 2 else [empty] * 3 for n in range(4)]
        assert_close(function(x, ids, 4), wanted)
    tied, ids = np.array([1, 5, 5, np.nan, 2], "f4"), np.array([0, 0, 0, 1, 1])
    assert_equal(dk.segment_max(tied, ids), [5, np.nan])
    assert_equal(dk.grad(lambda x: dk.segment_max(x, ids, 2)[0])(tied), [0, 0.5, 0.5, 0, 0])


def test_take_along_axis_checks_each_row():
    with pytest.raises(IndexError, match="indices"):
        dk.take_along_axis(np.ones((2, 3)), np.array([[3], [0]]))
