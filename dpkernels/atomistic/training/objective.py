"""The loss: mean squares of the errors in energies per atom, forces and stresses, as in MACE."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import dpkernels as dk
from dpkernels import Array
from dpkernels.atomistic.calculator import PotentialCalculator
from dpkernels.atomistic.data.dataset import Example
from dpkernels.atomistic.data.statistics import least_change
from dpkernels.atomistic.neighbourhood import Neighbourhood
from dpkernels.atomistic.potential import Params, Potential
from dpkernels.atomistic.stepping.sites import ENERGY, FORCE, VIRIAL, tallied
from dpkernels.atomistic.training.packing import (
    Pack,
    Packer,
    Room,
    Sized,
    Targets,
    total_weights_of,
    totals_of,
)
from dpkernels.extending import compiled

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_PACK_BYTES = {"cpu": 1 << 29, "gpu": 3 << 30}
_OVER_A_STEP = 2.5  # the memory of a gradient of the forces, beside that of the forces


class Errors(NamedTuple):
    """Root mean squares in eV an atom, eV/Å and eV/Å³; NaN where there is no such label."""

    loss: float
    energy: float
    forces: float
    stress: float


def _predicted(model: Potential, params: Params, pack: Pack) -> tuple[Array, Array, Array]:
    """Each structure's seven numbers, the forces, and the lone atoms' energies. Those are taken
    from the structures', so that they can be made anything afterwards."""
    structure, (structures, lone) = pack.pairs.structure(pack.species), pack.lone.shape

    def total(vectors: Array) -> tuple[Array, Array]:
        energies = model._site_energies(params, Neighbourhood(structure._replace(vectors=vectors)))
        return dk.sum(energies), energies

    pulls, energies = dk.grad(total, has_aux=True)(structure.vectors)
    tallies, alone = tallied(energies, pulls, structure), energies[len(energies) - lone :]
    totals = dk.segment_sum(tallies, pack.owners, structures + 1)[:structures]
    bound = totals[:, ENERGY] - dk.sum(pack.lone * alone, 1) if lone else totals[:, ENERGY]
    found = dk.concatenate([bound[:, None], totals[:, VIRIAL:]], 1)
    return dk.multiply(found, pack.scales), tallies[:, FORCE:VIRIAL], alone


def _gradient(
    model: Potential, trained: Params, frozen: Params, pack: Pack, targets: Targets
) -> tuple[Array, Params]:
    def loss(trained: Params) -> Array:
        totals, forces, _ = _predicted(model, {**frozen, **trained}, pack)
        of_totals = dk.sum(targets.total_weights * dk.square(dk.subtract(totals, targets.totals)))
        return of_totals + dk.sum(
            targets.force_weights * dk.square(dk.subtract(forces, targets.forces))
        )

    return dk.value_and_grad(loss)(trained)


def _added(first: tuple, second: tuple) -> tuple:
    return dk.tree_map(dk.add, first, second)


class Objective:
    """`offsets` are the energies by species that the labels hold and the site energies need not."""

    def __init__(
        self, model: Potential, training: Sequence[Example], validation: Sequence[Example],
        lone: Mapping[int, float], weights: Sequence[float], batch_size: int,
        comm: "Intracomm | None",
    ) -> None:  # fmt: skip
        """`lone` gives isolated energies by species."""
        calculator = PotentialCalculator(model, splines=False)
        neighbours, self._comm = calculator._neighbours(0), comm
        self._model, self._weights, self._lone = model, weights, dict(lone)
        self.training, self.validation = (
            [Sized.of(model, each, neighbours.radius) for each in examples]
            for examples in (training, validation)
        )
        self._rank, self._ranks = (comm.Get_rank(), comm.Get_size()) if comm else (0, 1)
        share = -(-batch_size // self._ranks)
        whole = Room.of(self.training, (), share, 1)
        needed = _OVER_A_STEP * calculator._recalled().field.bytes_for(*whole[1:], tabulated=False)
        packs = min(math.ceil(needed / _PACK_BYTES[model.device.tuning]), share)
        neighbours.room = max(each.most for each in (*self.training, *self.validation)) + 1
        room = Room.of(self.training, self.validation, share, packs)
        self._packer = Packer(model, neighbours, room, np.array(list(lone), np.int64))
        self._predicted, self._gradient = compiled(_predicted, (0,)), compiled(_gradient, (0,))
        self._added, own = compiled(_added, ()), model.reference_energies
        self.offsets = np.zeros(len(model.elements)) if own is None else np.array(own, float)
        self.offsets[list(lone)] = list(lone.values())

    def _summed_over_ranks(self, values: np.ndarray) -> np.ndarray:
        if self._comm is None:
            return values
        self._comm.Allreduce(values, total := np.empty_like(values))
        return total

    def _own_packs(self, sized: Sequence[Sized]) -> list[list[int]]:
        """The ranks take the examples in turn, from the largest down."""
        own = sorted(range(len(sized)), key=lambda n: -sized[n].edges)[self._rank :: self._ranks]
        return [
            [own[n] for n in pack] for pack in self._packer.room.packed([sized[n] for n in own])
        ]

    def _predictions(self, params: Params, sized: Sequence[Sized]) -> np.ndarray:
        """For each example its seven numbers, and the sum of its forces' squared errors."""
        found = np.zeros((len(sized), 8))
        for places in self._own_packs(sized):
            members = [sized[n] for n in places]
            predicted = self._predicted(self._model, params, self._packer.pack(members))
            totals, forces = (dk.asnumpy(each).astype(float) for each in predicted[:2])
            ends = np.cumsum([len(each.species) for each in members])
            for place, each, row, own in zip(places, members, totals, np.split(forces, ends)):
                labels = each.example.forces if each.example.weights[1] else own
                found[place] = *row, np.square(own - labels).sum()
        return self._summed_over_ranks(found)

    def _energies(self, sized: Sequence[Sized]) -> list[float]:
        return [(x.example.energy or 0) - self.offsets[x.species].sum() for x in sized]

    def align(self, params: Params) -> None:
        """Elements whose isolated energy is not given change as little as the labels allow."""
        labelled = [each for each in self.training if each.example.weights[0]]
        free = {z: row for z, row in self._model.element_rows.items() if row not in self._lone}
        if free and labelled:
            ours = self._predictions(params, labelled)[:, 0] * [len(x.species) for x in labelled]
            if not (finite := np.isfinite(ours)).all():
                raise ValueError(
                    f"{labelled[finite.argmin()].example.origin}: the model's energy is not finite"
                )
            examples, gaps = [x.example for x in labelled], self._energies(labelled) - ours
            self.offsets[list(free.values())] += least_change(examples, gaps, list(free))

    def model_with(self, params: Params) -> Potential:
        shifts = np.zeros(len(self.offsets))
        if self._lone:
            lone = self._predicted(self._model, params, self._packer.pack(self.training[:1]))[2]
            shifts[list(self._lone)] = -dk.asnumpy(lone)
        return self._model._with(params)._with_references(self.offsets, shifts)

    def errors(self, params: Params, sized: Sequence[Sized]) -> Errors:
        found, examples = self._predictions(params, sized), [each.example for each in sized]
        squares = np.square(found[:, :7] - [*map(totals_of, examples, self._energies(sized))])
        weights, sizes = (
            np.array([x.weights for x in examples]),
            3 * np.array([len(x.species) for x in sized]),
        )
        loss = np.sum(squares * [total_weights_of(x, self._weights) for x in examples]) / len(sized)
        loss += self._weights[1] * (weights[:, 1] @ found[:, 7]) / sizes.sum()
        sums = np.column_stack([squares[:, 0], found[:, 7], squares[:, 1:] @ [1, 1, 1, 2, 2, 2]])
        counts = np.column_stack([np.ones(len(sized)), sizes, np.full(len(sized), 9)])
        with np.errstate(invalid="ignore"):
            means = np.sum(sums, 0, where=weights > 0) / np.sum(counts, 0, where=weights > 0)
        return Errors(float(loss), *np.sqrt(means).tolist())

    def packs_for(self, chosen: Sequence[int]) -> list[tuple[Pack, Targets]]:
        sized = [self.training[n] for n in chosen]
        counts = len(sized), 3 * sum(len(each.species) for each in sized), len(sized)
        weights, packer = np.divide(self._weights, counts).tolist(), self._packer
        packs = [[sized[n] for n in places] for places in self._own_packs(sized)]
        return [(packer.pack(x), packer.targets(x, self._energies(x), weights)) for x in packs]

    def gradient(
        self, trained: Params, frozen: Params, packs: Sequence[tuple[Pack, Targets]]
    ) -> tuple[Array, Params]:
        """With the loss, both over all ranks' packs."""
        model, total = self._model, None
        for pack in packs:
            part = self._gradient(model, trained, frozen, *pack)
            total = part if total is None else self._added(total, part)
        if total is None:
            total = dk.zeros((), model.dtype, model.device), dk.tree_map(dk.zeros_like, trained)
        if self._comm is None:
            return total
        return dk.tree_map(
            lambda x: dk.asarray(
                self._summed_over_ranks(np.array(dk.asnumpy(x))), device=model.device
            ),
            total,
        )
