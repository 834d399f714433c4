"""What the ops that the vendor's LAPACK computes have in common.

Vendors differ on bad matrices: dpnp 0.15 returns a wrong Cholesky factor without a word, and CuPy
infinities. So failures are read from the results.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.linalg import LinAlgError

from dpkernels.core.op import Op
from dpkernels.core.rules import keeps_leading_axes
from dpkernels.functions import statistics
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.views import reshape
from dpkernels.runtime import arrays, profiling
from dpkernels.runtime.geometry import Array, Shape
from dpkernels.runtime.programs.virtual import Virtual, refuse_reading


def by_vendor(
    name: str, given: Sequence[Array], tails: Sequence[Shape], **options: bool | str
) -> list[Array]:
    """Each result has the stack's axes, and then those of its tail."""
    stack, device = given[0].shape[:-2], arrays.device_of(given[0])
    if any(not x.size for x in given):
        return [arrays.zeros((*stack, *tail), given[0].dtype, device) for tail in tails]
    count = [math.prod(stack)] * (math.prod(stack) > 1)
    flat = [reshape(catalogue.contiguous(x), (*count, *x.shape[-2:])) for x in given]
    if type(flat[0]) is Virtual:
        refuse_reading(arrays.describe(flat[0]))
    found = profiling.timed(name, device, device.call_library)(f"linalg.{name}", *flat, **options)
    results = found if isinstance(found, tuple) else [found]
    return [reshape(x, (*stack, *tail)) for x, tail in zip(results, tails, strict=True)]


def anywhere(flags: Array) -> bool:
    return bool(arrays.asnumpy(statistics.any(flags)))


def expect_finite(a: Array, subject: str) -> None:
    if anywhere(catalogue.logical_not(catalogue.isfinite(a))):
        raise LinAlgError(f"{subject} did not converge: the matrix holds NaN or infinity")


def well_conditioned(rng: np.random.Generator, dtype: str = "f") -> np.ndarray:
    x = rng.standard_normal((2, 4, 4 * np.dtype(dtype).itemsize // 4), np.float32).view(dtype) / 4
    return x + np.diag(np.array([2, 4, 6, 8], np.float32))


def of_stacks(op: Op) -> Op:
    keeps_leading_axes(op)
    op.register_samples(lambda rng: [(well_conditioned(rng, dtype),) for dtype in "fF"])
    return op


def gives(
    op: Op, tails: Callable[[int, int], Sequence[Shape]], pack: type = tuple, kinds: str = ""
) -> None:
    """The results' last axes, from the first matrix's rows and columns. A trace then need not run
    the op, which might fail in a branch that is not taken. `kinds` has "f" for a result that is
    always real, and "c" for one that is always complex."""

    def blank(a: Array, *others: object) -> object:
        dtypes = {"f": np.finfo(a.dtype).dtype, "c": np.result_type(a.dtype, np.complex64)}
        made = [
            arrays.allocate(
                (*a.shape[:-2], *tail), dtypes.get(kinds[n : n + 1], a.dtype), arrays.device_of(a)
            )
            for n, tail in enumerate(tails(*a.shape[-2:]))
        ]
        return made[0] if len(made) == 1 else getattr(pack, "_make", pack)(made)

    op.rules.blank = blank
