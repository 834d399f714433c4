"""Structures on a device, end to end.

Positions and boxes are float64, or on a device without that type int64 multiples of a unit. Either
way differences lose next to nothing, so an edge's vector is as precise in a large cell as in a
small one. Along an open direction, a box is as wide as the radius of the search.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms

import dpkernels as dk
from dpkernels import Array
from dpkernels import language as dl
from dpkernels.atomistic.structure import SKEWED, THINNEST_CELL, box_of, expect_placed
from dpkernels.extending import Device, Memory

_FIXED_UNIT = 2.0**-34  # angstroms


def unit_on(device: Device) -> float:
    return 1.0 if device.limits.float64 else _FIXED_UNIT


def lengths_on(device: Device, angstroms: np.ndarray) -> Array:
    stored = (
        angstroms if device.limits.float64 else np.rint(angstroms / _FIXED_UNIT).astype(np.int64)
    )
    return dk.asarray(stored, device=device, copy=True)


def angstroms_of(lengths: Array) -> np.ndarray:
    return dk.asnumpy(lengths) * unit_on(dk.device_of(lengths))


def boxes_of(structures: Sequence[Atoms], radius: float) -> np.ndarray:
    """`box_of` for each, where most cells are kept as they are."""
    boxes, pbc = (np.array(x) for x in zip(*((each.cell.array, each.pbc) for each in structures)))
    finite = np.isfinite(boxes).all((1, 2))
    boxes[~pbc.any(1) | ~finite] = np.eye(3)
    sides = np.linalg.svd(boxes, compute_uv=False)
    upright = np.linalg.norm(boxes, axis=2).prod(1) <= SKEWED * sides.prod(1)  # however long
    plain = upright & (sides[:, 2] >= THINNEST_CELL)
    for number in np.flatnonzero(~(plain & finite & (pbc.all(1) | ~pbc.any(1)))):
        boxes[number] = box_of(structures[number])
    return boxes * np.where(pbc, 1, radius)[:, :, None]


def positions_of(structures: Sequence[Atoms]) -> np.ndarray:
    if not all(map(len, structures)):
        raise ValueError("the structure has no atoms")
    expect_placed(positions := np.concatenate([atoms.positions for atoms in structures]))
    return positions


def padded(rows: np.ndarray, length: int, value: object = 0) -> np.ndarray:
    return np.concatenate([rows, np.full((length - len(rows), *rows.shape[1:]), value, rows.dtype)])


class Frames(NamedTuple):
    positions: Array  # (atoms, 3)
    boxes: Array  # (structures, 3, 3)
    periodic: Array  # (structures, 3)
    firsts: Array  # each structure's first atom, and then the end
    owners: Array  # each atom's structure; -1 leaves it without neighbours

    @staticmethod
    def of(
        device: Device,
        positions: np.ndarray,
        boxes: np.ndarray,
        pbc: np.ndarray,
        counts: Sequence[int] | np.ndarray,
        room: tuple[int, int] | None = None,
    ) -> "Frames":
        """Padded to the `room` for atoms and for structures."""
        atoms, structures = room or (len(positions), len(boxes))
        firsts = padded(np.cumsum([0, *counts]), structures + 1, len(positions))
        owners = padded(np.repeat(np.arange(len(boxes)), counts), atoms, -1)
        lengths = padded(positions, atoms), padded(boxes, structures, np.eye(3))
        indices = padded(pbc, structures), firsts, owners
        return Frames(
            *(lengths_on(device, each) for each in lengths),
            *(dk.asarray(each.astype(np.int32), device=device) for each in indices),
        )


def _cofactor(boxes: Memory, owner: int, i: int, j: int, unit: float, like: Memory) -> float:
    a, b, c, d = (i + 1) % 3, (i + 2) % 3, (j + 1) % 3, (j + 2) % 3
    first = (dl.cast(boxes[owner, a, c], like.dtype) * unit) * (
        dl.cast(boxes[owner, b, d], like.dtype) * unit
    )
    return first - (dl.cast(boxes[owner, a, d], like.dtype) * unit) * (
        dl.cast(boxes[owner, b, c], like.dtype) * unit
    )


def invert_box(boxes: Memory, owner: int, unit: float, inverse: Memory) -> None:
    """In a kernel. The inverse is per angstrom."""
    volume = dl.cast(0, inverse.dtype)
    for j in range(3):
        side = dl.cast(boxes[owner, 0, j], inverse.dtype) * unit
        volume += side * _cofactor(boxes, owner, 0, j, unit, inverse)
    for i in range(3):
        for j in range(3):
            inverse[j, i] = _cofactor(boxes, owner, i, j, unit, inverse) / volume
