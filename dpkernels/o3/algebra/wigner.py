"""Wigner's 3j tensors and D matrices in e3nn's real basis."""

import functools
import math
import operator
from fractions import Fraction
from typing import Any

import numpy as np

from dpkernels.runtime.geometry import Array

MAX_DEGREE = 12
_NEGATED_IN_0_4 = {
    (1, 2, 2), (1, 3, 3), (1, 4, 4), (1, 5, 5), (1, 6, 6),
    (3, 4, 6), (4, 4, 5), (4, 5, 6), (5, 5, 5), (5, 6, 6),
}  # fmt: skip


def checked_degree(caller: str, l: Any, limit: int = MAX_DEGREE) -> int:
    if not 0 <= operator.index(l) <= limit:
        raise ValueError(f"{caller}: a degree must be from 0 to the limit of {limit}, got {l}")
    return int(l)


def sign_convention(caller: str, cg_signs: str, *degrees: int) -> int:
    """The factor that turns the 3j tensor of e3nn 0.5 and later into that of `cg_signs`."""
    if cg_signs not in ("0.4", "0.5"):
        raise ValueError(f"{caller}: cg_signs must be '0.5' or '0.4', got {cg_signs!r}")
    if cg_signs == "0.4" and max(degrees, default=0) > 6 and 0 not in degrees:
        raise ValueError(f"{caller}: e3nn 0.4's signs are known up to degree 6, got {degrees}")
    return -1 if cg_signs == "0.4" and tuple(sorted(degrees)) in _NEGATED_IN_0_4 else 1


def _clebsch_gordan(l1: int, m1: int, l2: int, m2: int, l3: int) -> float:
    """Racah's formula, in exact arithmetic up to the final square root."""
    f, m3 = math.factorial, m1 + m2
    square = Fraction(
        (2 * l3 + 1) * f(l1 + l2 - l3) * f(l1 - l2 + l3) * f(l2 + l3 - l1), f(l1 + l2 + l3 + 1)
    )
    square *= math.prod(f(l + m) * f(l - m) for l, m in ((l1, m1), (l2, m2), (l3, m3)))
    series = Fraction(0)
    for t in range(l1 + l2 - l3 + 1):
        factors = (
            t,
            l1 + l2 - l3 - t,
            l1 - m1 - t,
            l2 + m2 - t,
            l3 - l2 + m1 + t,
            l3 - l1 - m2 + t,
        )
        if min(factors) >= 0:
            series += Fraction((-1) ** t, math.prod(map(f, factors)))
    return math.copysign(math.sqrt(square * series**2), series)


def _to_real(l: int, m: int) -> list[tuple[int, complex]]:
    """The real components that the complex one m enters, and its share in each."""
    phase, half, n = (1, -1j, -1, 1j)[l % 4], math.sqrt(0.5), abs(m)
    if m == 0:
        return [(l, phase)]
    cosine, sine = (half, -1j * half) if m < 0 else ((-1) ** n * half, (-1) ** n * 1j * half)
    return [(l + n, phase * cosine), (l - n, phase * sine)]


@functools.cache
def nonzeros(l1: int, l2: int, l3: int) -> tuple[tuple[int, int, int, float], ...]:
    """The entries (i, j, k, value) of a 3j tensor.

    They enter kernels' keys, so plain Python sums them: BLAS rounds differently between machines.
    """
    entries: dict[tuple[int, int, int], float] = {}
    for m1 in range(-l1, l1 + 1):
        for m2 in range(max(-l2, -l3 - m1), min(l2, l3 - m1) + 1):
            coupling = _clebsch_gordan(l1, m1, l2, m2, l3) / math.sqrt(2 * l3 + 1)
            for i, a in _to_real(l1, m1):
                for j, b in _to_real(l2, m2):
                    for k, c in _to_real(l3, m1 + m2):
                        term = (a * b * c.conjugate()).real * coupling
                        entries[i, j, k] = entries.get((i, j, k), 0.0) + term
    return tuple((*at, value) for at, value in sorted(entries.items()) if abs(value) > 1e-14)


def wigner_3j(l1: int, l2: int, l3: int, cg_signs: str = "0.5") -> np.ndarray:
    """The real (2 l1 + 1, 2 l2 + 1, 2 l3 + 1) tensor that rotations leave alone, of norm 1."""
    l1, l2, l3 = (checked_degree("wigner_3j", l, 2 * MAX_DEGREE) for l in (l1, l2, l3))
    if not abs(l1 - l2) <= l3 <= l1 + l2:
        raise ValueError(f"wigner_3j: degrees {l1} and {l2} do not couple to {l3}")
    sign = sign_convention("wigner_3j", cg_signs, l1, l2, l3)
    tensor = np.zeros((2 * l1 + 1, 2 * l2 + 1, 2 * l3 + 1))
    for i, j, k, value in nonzeros(l1, l2, l3):
        tensor[i, j, k] = sign * value
    return tensor


def checked_orthogonal(caller: str, matrix: np.ndarray) -> np.ndarray:
    matrix = np.asarray(matrix, np.float64)
    if matrix.shape != (3, 3) or not np.allclose(matrix @ matrix.T, np.eye(3), atol=1e-5):
        raise ValueError(f"{caller}: expected an orthogonal 3 x 3 matrix, got {matrix.tolist()}")
    return matrix


def wigner_D(l: int, rotation: Array) -> np.ndarray:
    """The matrix by which a 3 x 3 rotation acts on degree l. See `Irreps.D_from_matrix` for
    O(3)."""
    rotation = checked_orthogonal("wigner_D", rotation)  # type: ignore[arg-type]
    if np.linalg.det(rotation) < 0:
        raise ValueError(
            "wigner_D: the matrix is a reflection; use Irreps.D_from_matrix, which knows parity"
        )
    matrix = np.ones((1, 1))
    for degree in range(1, checked_degree("wigner_D", l, 2 * MAX_DEGREE) + 1):
        coupling = wigner_3j(degree - 1, 1, degree).reshape(-1, 2 * degree + 1)
        matrix = (2 * degree + 1) * coupling.T @ np.kron(matrix, rotation) @ coupling
    return matrix
