"""The matrix exponential, by scaling and squaring with Padé's approximant (Higham, 2005)."""

import math

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.core.tracer import as_constant
from dpkernels.functions import creation, reductions, statistics
from dpkernels.functions.arranging import along
from dpkernels.functions.arranging import matrix_transpose as transposed
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import (
    add,
    divide,
    multiply,
    subtract,
    total,
    where,
)
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.shapes import concatenate
from dpkernels.linalg.algebra import (
    identity_like,
    scalars,
)
from dpkernels.linalg.solving import solve
from dpkernels.linalg.vendor import (
    of_stacks,
)
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

# By bits: the approximant's degree, and the 1-norm up to which it is exact to rounding.
_DEGREES = {32: (7, 3.92), 64: (13, 5.37)}


def _approximant(a: Array, degree: int) -> Array:
    """(V - U)^-1 (V + U), where V has the even terms and U the odd ones."""
    weights = [math.comb(degree, k) / math.perm(2 * degree, k) for k in range(degree + 1)]
    powers = [identity_like(a), matmul(a, a)]
    while len(powers) <= degree // 2:
        powers.append(matmul(powers[-1], powers[1]))
    even, odd = (total(map(multiply, powers, weights[first::2])) for first in (0, 1))
    odd = matmul(a, odd)
    return solve(subtract(even, odd), add(even, odd))


@of_stacks
@custom_op("dk::_expm")
def expm(a: Array) -> Array:
    if not a.size:
        return catalogue.copy(a)
    degree, reach = _DEGREES[np.finfo(a.dtype).bits]
    norms = scalars(reductions.max(reductions.sum(catalogue.absolute(a), -2), -1))
    is_finite = catalogue.isfinite(norms)
    halvings = catalogue.ceil(catalogue.log2(catalogue.maximum(divide(norms, reach), 1)))
    halvings = where(is_finite, halvings, 0)
    found = _approximant(where(is_finite, divide(a, catalogue.exp2(halvings)), 0), degree)
    for done in range(int(arrays.asnumpy(reductions.max(halvings)))):
        found = where(catalogue.greater(halvings, done), matmul(found, found), found)
    return where(is_finite, found, math.nan)


def _derivative(a: Array, along_with: Array) -> Array:
    """The upper right block of exp([[A, E], [0, A]]). E is scaled so as to add no halvings."""
    if not a.size:
        return along_with
    size, sizes = a.shape[-1], catalogue.absolute(as_constant(along_with))
    scale = statistics.as_scale(reductions.max(reductions.sum(sizes, -2, True), -1, True))
    rows = [a, divide(along_with, scale)], [creation.zeros_like(as_constant(a)), a]
    whole = expm(concatenate([concatenate(row, -1) for row in rows], -2))
    return multiply(along(along(whole, -2, slice(size)), -1, slice(size, None)), scale)


@expm.register_reference
def _reference(a: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eig(a)
    found = vectors * np.exp(values)[..., None, :] @ np.linalg.inv(vectors)
    return found if a.dtype.kind == "c" else found.real


expm.register_jvp(lambda moved, out, a: _derivative(a, moved[0]))
expm.register_vjp(lambda grad, out, a: (_derivative(transposed(a), grad),))
expm.rules.blank = arrays.empty_like
