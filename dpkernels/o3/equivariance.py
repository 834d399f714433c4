"""The law as an assertion: transforming the inputs must equal transforming the outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dpkernels.o3.algebra.irreps import Irreps, IrrepsLike, checked_layout
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


def random_rotation(rng: np.random.Generator | int | None = None) -> np.ndarray:
    """A uniformly drawn 3 x 3 rotation. `rng` is a seed or a NumPy generator."""
    q, r = np.linalg.qr(np.random.default_rng(rng).standard_normal((3, 3)))
    q = q * np.sign(np.diag(r))
    return q * np.sign(np.linalg.det(q))


def _transformed(
    x: np.ndarray, irreps: Irreps | None, matrix: np.ndarray, layout: str
) -> np.ndarray:
    if irreps is None:
        return x
    if x.shape[-1:] != (irreps.dim,):
        raise ValueError(f"assert_equivariant: an array of shape {x.shape} does not hold {irreps}")
    out = np.empty_like(x)
    for (mul, ir), part, block in zip(irreps, irreps.slices(), irreps._blocks(matrix)):
        if layout == "mul_ir":
            moved = x[..., part].reshape(*x.shape[:-1], mul, ir.dim) @ block.T
        else:
            moved = block @ x[..., part].reshape(*x.shape[:-1], ir.dim, mul)
        out[..., part] = moved.reshape(out[..., part].shape)
    return out


def _listed(irreps: Any) -> list[Irreps | None]:
    given = [irreps] if irreps is None or isinstance(irreps, (str, Irreps)) else irreps
    return [None if each is None else Irreps(each) for each in given]


def assert_equivariant(
    function: Callable[..., Array | tuple[Array, ...]],
    irreps_in: IrrepsLike,
    irreps_out: IrrepsLike,
    args: Sequence[Array] | None = None,
    *,
    layout: str = "mul_ir",
    reflections: bool = True,
    trials: int = 2,
    tolerance: float | None = None,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless `function` commutes with random rotations and reflections.

    `irreps_in` and `irreps_out` give irreps for each argument and result, or None for one that does
    not transform, such as weights. Without `args`, four random float32 samples are drawn.
    """
    rng, inputs, outputs = np.random.default_rng(seed), _listed(irreps_in), _listed(irreps_out)
    layout = checked_layout("assert_equivariant", layout)
    if trials < 1:
        raise ValueError(f"assert_equivariant: trials must be at least 1, got {trials}")
    if args is None:
        args = [
            rng.standard_normal((4, each.dim), np.float32) for each in inputs if each is not None
        ]
    if len(args) != len(inputs):
        raise ValueError(f"assert_equivariant: expected args for all {len(inputs)} of irreps_in")

    def run(matrix: np.ndarray) -> list[np.ndarray]:
        moved = list(args)
        for n, irreps in enumerate(inputs):
            if irreps is not None:
                moved[n] = _transformed(arrays.asnumpy(args[n]), irreps, matrix, layout)
                if place := arrays.place_of(args[n]):
                    moved[n] = arrays.upload(moved[n], place)  # type: ignore[arg-type]
        result = function(*moved)
        return [
            arrays.asnumpy(each) for each in (result if isinstance(result, tuple) else [result])
        ]

    plain = run(np.eye(3))
    for sign in [1, -1][: 1 + reflections] * trials:
        matrix = sign * random_rotation(rng)
        for number, (got, before, irreps) in enumerate(
            zip(run(matrix), plain, outputs, strict=True)
        ):
            wanted = _transformed(before, irreps, matrix, layout)
            usual = 1e-10 if got.dtype == np.float64 else 1e-4
            allowed = usual if tolerance is None else tolerance
            error, scale = np.abs(got - wanted).max(initial=0), np.abs(wanted).max(initial=0)
            if not error <= allowed * scale:
                raise AssertionError(
                    f"result {number} is not equivariant under a "
                    f"{'rotation' if sign > 0 else 'reflection'}: "
                    f"it is off by {error:.3g}, beside values up to {scale:.3g}"
                )
