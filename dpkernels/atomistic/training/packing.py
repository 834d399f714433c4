"""Examples in arrays of one shape for a whole run, so that nothing is traced again.

A step's examples go into as many *packs* as they need. A pack ends in lone atoms: padding, and then
one of each element whose isolated energy is given.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from ase.stress import full_3x3_to_voigt_6_stress

import dpkernels as dk
from dpkernels import Array
from dpkernels.atomistic.data.dataset import Example
from dpkernels.atomistic.data.frames import naming
from dpkernels.atomistic.neighbours.coordinates import Frames, boxes_of, padded
from dpkernels.atomistic.neighbours.selection import Pairs
from dpkernels.atomistic.neighbours.skin import NeighbourList
from dpkernels.atomistic.potential import Potential
from dpkernels.atomistic.structure import capacity_for, host_edges, species_of

_SPARE = 1.5  # standard deviations of a step's size, for which its packs have room


class Sized(NamedTuple):
    example: Example
    species: np.ndarray
    box: np.ndarray
    edges: int
    most: int  # candidates of one atom

    @staticmethod
    def of(model: Potential, example: Example, radius: float) -> "Sized":
        """Its edges are counted to the radius, so that no rounding can make more."""
        atoms = example.atoms
        with naming(example.origin):
            if example.forces is not None and np.shape(example.forces) != (len(atoms), 3):
                raise ValueError(f"its forces have the shape {np.shape(example.forces)}")
            species = species_of(atoms.numbers, model.element_rows)
            counts = np.bincount(host_edges(atoms, radius + 1e-3)[0], minlength=1)
            (box,) = boxes_of([atoms], radius)
        return Sized(example, species, box, int(counts.sum()), int(counts.max()))


class Room(NamedTuple):
    structures: int
    atoms: int
    edges: int

    @staticmethod
    def of(training: Sequence[Sized], others: Sequence[Sized], share: int, packs: int) -> "Room":
        """For `share` examples, which usually fit so many packs."""

        def enough(sizes: Sequence[int], largest: int) -> int:
            usual = float(share * np.mean(sizes) + _SPARE * math.sqrt(share) * np.std(sizes))
            spare = np.mean(sizes) / 2 * (packs > 1)
            return max(math.ceil(min(usual, share * max(sizes)) / packs + spare), largest)

        sizes = [(len(x.species), x.edges) for x in (*training, *others)]
        atoms, edges = (enough(each[: len(training)], max(each)) for each in zip(*sizes))
        return Room(share, atoms, capacity_for(edges))

    def packed(self, sized: Sequence[Sized]) -> Iterator[list[int]]:
        """Their places, by first fit among the last few packs."""
        packs: list[list[int]] = []
        spaces: list[np.ndarray] = []
        for place in sorted(range(len(sized)), key=lambda n: -sized[n].edges):
            size = np.array([1, len(sized[place].species), sized[place].edges])
            recent = range(max(len(packs) - 16, 0), len(packs))
            if (chosen := next((n for n in recent if (size <= spaces[n]).all()), -1)) < 0:
                packs.append([])
                spaces.append(np.array(self))
            packs[chosen].append(place)
            spaces[chosen] -= size
        return iter(packs)


class Pack(NamedTuple):
    species: Array
    pairs: Pairs
    owners: Array  # each atom's structure, and one more for the lone atoms
    lone: Array  # (structures, elements): how many atoms of each lone element a structure has
    scales: Array  # (structures, 7): from totals to the energy per atom, and the stress


class Targets(NamedTuple):
    """For those seven numbers, and for the forces."""

    totals: Array
    total_weights: Array
    forces: Array
    force_weights: Array


def totals_of(example: Example, energy: float) -> np.ndarray:
    """Zeros where it has no weight."""
    of_energy, _, of_stress = example.weights
    stress = full_3x3_to_voigt_6_stress(example.stress) if of_stress else np.zeros(6)
    return np.array([energy / len(example.atoms) if of_energy else 0, *stress])


def total_weights_of(example: Example, weights: Sequence[float]) -> np.ndarray:
    """The stress counts by the mean over its nine components."""
    of_energy, _, of_stress = np.multiply(example.weights, weights)
    return np.array([of_energy, *[of_stress / 9] * 3, *[2 * of_stress / 9] * 3])


class Packer:
    def __init__(
        self, model: Potential, neighbours: NeighbourList, room: Room, lone: np.ndarray
    ) -> None:
        """`lone` holds species."""
        self._model, self._neighbours, self.room, self._lone = model, neighbours, room, lone
        self._rows = room.atoms + len(lone)

    def _real(self, rows: Sequence[np.ndarray] | np.ndarray, length: int) -> Array:
        return dk.asarray(padded(np.asarray(rows), length), self._model.dtype, self._model.device)

    def pack(self, sized: Sequence[Sized]) -> Pack:
        device, room, atoms = self._model.device, self.room, [x.example.atoms for x in sized]
        counts, positions = [*map(len, atoms)], np.concatenate([x.positions for x in atoms])
        boxes, pbc = np.array([x.box for x in sized]), np.array([x.pbc for x in atoms])
        self._neighbours.start(
            Frames.of(device, positions, boxes, pbc, counts, (self._rows, room[0]))
        )
        species = np.concatenate([each.species for each in sized])
        species = np.concatenate([padded(species, room.atoms, species[0]), self._lone])
        owners = padded(np.repeat(np.arange(len(sized)), counts), self._rows, room.structures)
        lone = [(each.species[:, None] == self._lone).sum(0) for each in sized]
        scales = [np.reciprocal([len(x), *[x.cell.volume or 1.0] * 6]) for x in atoms]
        return Pack(
            dk.asarray(species, np.int64, device),
            self._neighbours.survey_and_pairs(room.edges)[1],
            dk.asarray(owners, np.int64, device),
            *(self._real(each, room.structures) for each in (lone, scales)),
        )

    def targets(
        self, sized: Sequence[Sized], energies: Sequence[float], weights: Sequence[float]
    ) -> Targets:
        """`energies` are what the site energies should sum to, and `weights` are for each label."""
        examples = [each.example for each in sized]
        totals = (
            [*map(totals_of, examples, energies)],
            [total_weights_of(x, weights) for x in examples],
        )
        forces = [x.forces if x.weights[1] else np.zeros((len(x.atoms), 3)) for x in examples]
        per_atom = np.repeat([weights[1] * x.weights[1] for x in examples], [*map(len, forces)])  # type: ignore[arg-type]
        return Targets(
            self._real(totals[0], self.room.structures),
            self._real(totals[1], self.room.structures),
            self._real(np.concatenate(forces), self._rows),  # type: ignore[arg-type]
            self._real(per_atom[:, None], self._rows),
        )
