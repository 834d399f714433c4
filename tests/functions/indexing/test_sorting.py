import numpy as np
import pytest

import dpkernels as dk
from dpkernels.functions.indexing.sorting import POSITION_BITS, sort_records
from tests.support import assert_equal


@pytest.mark.parametrize(
    ("size", "keys"), [(0, 5), (1, 1), (257, 3), (5000, 2**32), (300_000, 70_000)]
)
def test_records_are_sorted_stably(device, rng, size, keys):
    records = rng.integers(0, keys, size) << POSITION_BITS | np.arange(size)
    assert_equal(sort_records(dk.asarray(records), keys), np.sort(records))
