"""A loop or a branch under `vmap`, where only some examples take part.

The others still run, on the values of one that does. So they meet no bad index, no endless loop and
no NaN that the plain function would not meet.
"""

from collections.abc import Sequence

import numpy as np

from dpkernels.errors import UntraceableError
from dpkernels.functions import reductions
from dpkernels.functions.creation import iota
from dpkernels.functions.elementwise.catalogue import where
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.grouping import RowIndex
from dpkernels.functions.indexing.segments import take_rows
from dpkernels.functions.indexing.sorting import POSITION_BITS
from dpkernels.functions.views import reshape
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_records = fixed(
    lambda active, own, last: where(active, own, last) << POSITION_BITS | own, "donors"
)


def with_donors(active: Array, values: Sequence, flags: Sequence[bool]) -> list:
    """At least one example is active."""
    own = iota(len(active), arrays.device_of(active))
    last = reductions.max(where(active, own, np.int64(0)))
    index = RowIndex(_records(active, own, last), len(active))
    return [take_rows(x, index) if flag else x for x, flag in zip(values, flags)]


def selected(active: Array, new: Array, old: Array) -> Array:
    return where(reshape(active, (len(active), *[1] * (new.ndim - 1))), new, old)


def expect_no_effects(name: str, written: Sequence[int]) -> None:
    if written:
        raise UntraceableError(
            f"{name}: under dk.vmap the examples take different ways here, so a kernel or an op "
            "such as tables.step cannot write to an array from outside; return the new values"
        )
