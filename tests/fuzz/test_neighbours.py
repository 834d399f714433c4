"""The device's neighbour list beside vesin's, while cells and atoms change at random."""

import numpy as np
import pytest

import dpkernels as dk
from tests.fuzz.budget import seeds

ase = pytest.importorskip("ase")
skin = pytest.importorskip("dpkernels.atomistic.neighbours.skin")
host_edges = pytest.importorskip("dpkernels.atomistic.structure").host_edges


def random_structure(rng):
    cell = np.diag(rng.choice([1.5, 4, 7, 15], 3)) + rng.uniform(-0.4, 0.4, (3, 3))
    cell[2] += rng.choice([0, 0, 5]) * cell[0]
    positions = rng.uniform(-1, 2, (rng.integers(1, 25), 3)) @ cell + rng.choice([0, 1e4])
    return ase.Atoms(["H"] * len(positions), positions, cell=cell, pbc=rng.random(3) < 0.7)


def in_order(receivers, senders, vectors):
    order = np.lexsort([vectors @ [1, np.e, np.pi], senders, receivers])
    return np.column_stack([receivers, senders, vectors])[order]


@seeds(4)
def test_the_same_edges_as_vesin(device, seed):
    rng = np.random.default_rng(seed)
    structures, cutoff = [random_structure(rng) for _ in range(1 + seed % 4)], rng.uniform(2, 5)
    neighbours = skin.NeighbourList(cutoff, rng.choice([0, 0.5, 1.5]), device, np.dtype("f8"))
    firsts = np.cumsum([0, *map(len, structures)])
    for _ in range(12):
        found, _ = neighbours.pairs_of(structures)
        each = [host_edges(atoms, cutoff) for atoms in structures]
        wanted = [in_order(i + first, j + first, d) for (i, j, d), first in zip(each, firsts)]
        ours = in_order(*(dk.asnumpy(x)[: int(found.used[0])] for x in found[:3]))
        np.testing.assert_allclose(ours, np.concatenate(wanted), rtol=0, atol=1e-8)
        for atoms in structures:
            strain = np.eye(3) + rng.normal(0, rng.choice([0, 0.001, 0.03]), (3, 3))
            atoms.set_cell(atoms.cell.array @ strain, scale_atoms=rng.random() < 0.7)
            atoms.rattle(rng.choice([0.02, 0.1]), rng=rng)
            atoms.positions[0] += rng.integers(-2, 3, 3) * atoms.pbc @ atoms.cell.array
