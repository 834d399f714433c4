"""OpenEquivariance's grouped matrix multiplication, in both ragged forms."""

import numpy as np

from dpkernels.core.placement import Placement
from dpkernels.functions.indexing.alarm import expect_integers
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.shapes import concatenate, split, stack
from dpkernels.functions.views import reshape, transpose
from dpkernels.o3.checks import expect_one_precision
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_NAME = "grouped_matmul"


def grouped_matmul(a: Array, b: Array, counts: Array, ragged_inner: int = 0) -> Array:
    """Products over rows that are sorted into groups of `counts` rows. `b` is (rows, F, K).

    With `ragged_inner=0`, `a` is (groups, F, M, K) and out[r, f] = a[group of r, f] @ b[r, f].
    With 1, `a` is (rows, F, M) and out[g, f] sums outer(a[r, f], b[r, f]) over the rows of g.
    """
    call = Placement(_NAME, a=a, b=b)
    (a, b), counts = call.arrays, arrays.description(counts)
    expect_one_precision(_NAME, a=a, b=b)
    expect_integers(_NAME, "counts", counts)
    if ragged_inner not in (0, 1):
        raise ValueError(f"{_NAME}: ragged_inner must be 0 or 1, got {ragged_inner}")
    if (
        b.ndim != 3
        or counts.ndim != 1
        or not counts.size
        or counts.min() < 0
        or counts.sum() != len(b)
    ):
        raise ValueError(
            f"{_NAME}: counts {counts.tolist()} must add up to the rows of b, of shape {b.shape}"
        )
    fits = a.ndim == 3 and a.shape[:2] == b.shape[:2]
    if not ragged_inner:
        fits = a.ndim == 4 and (a.shape[0], a.shape[1], a.shape[3]) == (counts.size, *b.shape[1:])
    if not fits:
        raise ValueError(
            f"{_NAME}: with ragged_inner={ragged_inner}, "
            f"a of shape {a.shape} does not fit b of shape "
            f"{b.shape} and {counts.size} groups"
        )
    cuts = np.cumsum(counts)[:-1].tolist()
    rows = split(transpose(b, (1, 0, 2)), cuts, 1)
    if ragged_inner:
        return call.result(stack(list(map(matmul, split(transpose(a, (1, 2, 0)), cuts, 2), rows))))
    matrices = [
        reshape(each, each.shape[1:]) for each in split(transpose(a, (0, 1, 3, 2)), counts.size)
    ]
    return call.result(
        concatenate([transpose(matmul(*pair), (1, 0, 2)) for pair in zip(rows, matrices)])
    )
