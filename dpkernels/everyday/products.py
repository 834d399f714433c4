"""NumPy's further products."""

import operator

from dpkernels import linalg
from dpkernels.core.placement import placed
from dpkernels.functions.arranging import (
    ravel,
)
from dpkernels.functions.elementwise.catalogue import (
    multiply,
)
from dpkernels.functions.products.contractions import tensordot, vecdot
from dpkernels.functions.views import reshape
from dpkernels.runtime.geometry import Array


@placed("a", "b")
def inner(a: Array, b: Array, /) -> Array:
    """The sums of products over the last axes."""
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else multiply(a, b)


@placed("a", "b")
def vdot(a: Array, b: Array, /) -> Array:
    """The dot product of all elements, with a conjugated."""
    return vecdot(ravel(a), ravel(b))


@placed("a", "b")
def kron(a: Array, b: Array, /) -> Array:
    """The array of blocks, each of which is an element of a times all of b."""
    ndim = max(a.ndim, b.ndim)
    first, second = ((1,) * (ndim - x.ndim) + x.shape for x in (a, b))
    a = reshape(a, [n for size in first for n in (size, 1)])
    b = reshape(b, [n for size in second for n in (1, size)])
    return reshape(multiply(a, b), list(map(operator.mul, first, second)))


cross = linalg.cross
