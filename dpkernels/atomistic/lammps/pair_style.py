"""The object that ML-IAP's unified interface calls at each step.

It takes no pairs from ML-IAP, whose release of July 2025 allocates the atoms times the pairs for
them, and overruns that array once atoms have migrated. So it declares a cutoff of next to nothing,
a style `zero` beside it makes LAMMPS keep ghosts, and the device finds the neighbours.
"""

from typing import TYPE_CHECKING, Protocol

import numpy as np
from ase.data import chemical_symbols

from dpkernels.atomistic.calculator import PotentialCalculator
from dpkernels.atomistic.lammps.domain import Domain
from dpkernels.atomistic.lammps.routes import Routes
from dpkernels.atomistic.lammps.virials import tally_virials
from dpkernels.atomistic.ranks import ending_all
from dpkernels.atomistic.stepping.sites import ENERGY, FORCE, VIRIAL

if TYPE_CHECKING:
    from lammps import lammps
    from mpi4py.MPI import Intracomm


_NO_CUTOFF = 1e-30
_BY_PAIR_OR_ATOM = 1 | 4  # of `vflag`. Otherwise LAMMPS makes the virial of the forces


class PairData(Protocol):
    """ML-IAP's. Its arrays cannot be read where they are empty."""

    ntotal: int
    nlistatoms: int
    elems: np.ndarray
    iatoms: np.ndarray
    f: np.ndarray
    vflag: int
    energy: float
    eatoms: np.ndarray


def expect_settings(lmp: "lammps") -> None:
    if (units := lmp.extract_global("units")) != "metal":
        raise ValueError(
            f"LAMMPS has `units {units}`, and a potential is in eV and angstroms; start the input "
            "with `units metal`"
        )


def unknown_element(symbol: str, rows: dict[int, int]) -> ValueError:
    known = " ".join(chemical_symbols[number] for number in sorted(rows))
    return ValueError(f"the model does not know {symbol!r}; give each atom type one of: {known}")


class PairStyle:
    """It offers LAMMPS every element, so that it can name one that the model lacks."""

    element_types, ndescriptors, nparams, rcutfac = chemical_symbols[1:], 1, 1, _NO_CUTOFF

    def __init__(
        self, lmp: "lammps", calculator: PotentialCalculator, comm: "Intracomm | None"
    ) -> None:
        self._lmp, self._comm, self.calculator = lmp, comm, calculator
        rows = calculator.model.element_rows
        self._species = np.array([rows.get(z, -1) for z in range(1, len(chemical_symbols))])
        routes = None if comm is None else Routes(comm)
        self._domain = Domain(calculator._recalled().field, calculator._neighbours(), routes)
        self.failure: BaseException | None = None

    @property
    def bytes_sent(self) -> int:
        """By this rank so far, beside LAMMPS's own messages."""
        return self._domain.routes.bytes_sent if self._domain.routes else 0

    @property
    def messages_sent(self) -> int:
        return self._domain.routes.messages_sent if self._domain.routes else 0

    def compute_gradients(self, data: PairData) -> None:
        """LAMMPS calls this before the forces, for models that are split in two."""

    compute_descriptors = compute_gradients

    def commands(self, elements: str) -> list[str]:
        cutoff = self.calculator.model.cutoff
        return [
            f"pair_style hybrid/overlay mliap unified EXISTS 0 zero {cutoff!r}",
            "pair_coeff * * zero",
            f"pair_coeff * * mliap {elements}",
        ]

    def _placed(self, data: PairData, count: int) -> np.ndarray:
        """Returns the positions."""
        ids, elements, positions = np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros((0, 3))
        if data.ntotal:
            ids, elements = self._lmp.numpy.extract_atom("id", nelem=data.ntotal), data.elems
            positions = self._lmp.numpy.extract_atom("x", nelem=data.ntotal, dim=3)
        species = np.where(elements < 0, -1, self._species[elements])
        if (unknown := (species < 0) & (elements >= 0)).any():
            symbol = self.element_types[elements[unknown][0]]
            raise unknown_element(symbol, self.calculator.model.element_rows)
        if not ids.all():
            raise ValueError("a potential needs the atoms' ids; remove `atom_modify id no`")
        self._domain.place(ids.astype(np.int64), species, count)
        return positions

    def _compute(self, data: PairData) -> None:
        expect_settings(self._lmp)
        tallies = self._domain.tallies(self._placed(data, self._lmp.extract_setting("nlocal")))
        data.energy = 0.0
        if data.nlistatoms:
            data.eatoms = energies = tallies[data.iatoms, ENERGY]
            data.energy = float(energies.sum())
            data.f[:] += tallies[:, FORCE:VIRIAL]
            if data.vflag & _BY_PAIR_OR_ATOM:
                tally_virials(self._lmp.lib, data, tallies[:, VIRIAL:])

    def compute_forces(self, data: PairData) -> None:
        try:
            with ending_all(self._comm):
                self._compute(data)
        except BaseException as error:  # LAMMPS reports only that there was one
            self.failure = error
            raise
