"""What follows from an energy: forces, the virial and the Hessian."""

from __future__ import annotations

import abc
import contextlib
import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeAlias, TypeVar

import numpy as np
from ase import Atoms
from numpy.typing import DTypeLike

import dpkernels as dk
from dpkernels import Array
from dpkernels.atomistic.neighbourhood import Neighbourhood
from dpkernels.atomistic.neighbours.skin import NeighbourList
from dpkernels.atomistic.saved import Arguments, Saved, storable
from dpkernels.atomistic.structure import Batch, Structure, host_edges, neighbour_graph, species_of
from dpkernels.extending import DeviceLike, sum_rows, untraced

Params = Mapping[str, Array]
Structures: TypeAlias = Structure | Batch | Atoms
P = TypeVar("P", bound="Potential")

_HESSIAN_EDGES = 1 << 14  # over all the columns that are made at once


class Prediction(NamedTuple):
    """Per-atom energies, forces and the virial, in eV and angstroms.

    The stress is `virial / volume`.
    """

    energies: Array
    forces: Array
    virial: Array


def precision(dtype: DTypeLike, device: DeviceLike) -> np.dtype:
    if dtype is None or np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"a potential's dtype must be float32 or float64, got {dtype!r}")
    return dk.empty(0, dtype, device).dtype  # which a device without float64 refuses


def expect_finite(params: Mapping[str, np.ndarray], consequence: str = "") -> None:
    for name, values in params.items():
        if not np.isfinite(values).all():
            raise ValueError(f"the parameter {name} holds NaN or infinity{consequence}")


def forces_of(pulls: Array, structure: Structure) -> Array:
    """From the energy's gradient in the edges' vectors."""
    edges = structure.graph.edges(dk.device_of(pulls))
    return dk.subtract(sum_rows(pulls, edges.receivers), sum_rows(pulls, edges.senders))


def atomic_virials(pulls: Array, structure: Structure) -> Array:
    outer = dk.multiply(dk.reshape(structure.vectors, (-1, 3, 1)), dk.reshape(pulls, (-1, 1, 3)))
    return sum_rows(outer, structure.graph.edges(dk.device_of(pulls)).receivers)


class Potential(abc.ABC):
    """An architecture defines `site_energies`. `params` is a dict of device arrays, which the
    methods take as an argument, for `dk.grad`. Where they take a structure, ASE atoms do too.

    `elements` are atomic numbers, in the order that `species` counts them.
    """

    kink: float | None = None  # a distance where the radial functions' second derivative jumps
    reference_energies: np.ndarray | None = None  # by species; a calculator adds them in float64
    history: Sequence[Mapping[str, float]] = ()  # of the `fit` that made it
    _CONSTANTS: ClassVar[tuple[str, ...]] = ()  # parameters that `fit` leaves alone
    _NOTES_ARGUMENTS: ClassVar[bool] = True
    _arguments: Arguments | None = None  # of its constructor, for `load` to call again

    def __new__(cls: type[P], *arguments: object, **keywords: object) -> P:
        model = super().__new__(cls)
        if cls._NOTES_ARGUMENTS:
            model._arguments = storable(arguments, keywords)
        return model

    def __init__(
        self,
        params: Mapping[str, Array],
        elements: Sequence[int],
        cutoff: float,
        device: DeviceLike = None,
        dtype: DTypeLike = "float32",
    ) -> None:
        if len(set(elements)) < len(elements) or not 0 < cutoff < np.inf:
            raise ValueError(
                f"a potential needs distinct elements and a positive cutoff, "
                f"got {list(elements)} and {cutoff}"
            )
        self._numbers, self._cutoff = list(map(int, elements)), float(cutoff)
        self._doubles = {
            name: value.copy()
            for name, value in params.items()
            if isinstance(value, np.ndarray) and value.dtype == np.float64
        }
        self._place(params, device, dtype)

    def _place(self, params: Mapping[str, Array], device: DeviceLike, dtype: DTypeLike) -> None:
        self.device, self.dtype = dk.device(device), precision(dtype, device)
        self.params = {name: dk.asarray(p, self.dtype, self.device) for name, p in params.items()}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._place(self.params, self.device, self.dtype)

    def _unrounded(self) -> dict[str, np.ndarray]:
        """The parameters, with all the digits that they came with if they have not changed."""
        now = {name: dk.asnumpy(value) for name, value in self.params.items()}
        for name, value in self._doubles.items():
            if name in now and np.array_equal(value.astype(self.dtype), now[name]):
                now[name] = value
        return now

    def to(self: P, device: DeviceLike = None, dtype: DTypeLike = None) -> P:
        """The model on another device or in another precision; itself, if it is so already."""
        place = self.device if device is None else dk.device(device)
        kind = self.dtype if dtype is None else precision(dtype, place)
        if (place, kind) == (self.device, self.dtype):
            return self
        moved = copy.copy(self)
        moved._place(self._unrounded(), place, kind)
        return moved

    def _with(self: P, params: Params) -> P:
        model = copy.copy(self)
        model.params = {name: dk.copy(params[name]) for name in self.params}
        return model

    def _with_references(self: P, references: np.ndarray, shifts: np.ndarray) -> P:
        """With these reference energies, and these added to its site energies, by species."""
        model = copy.copy(self)
        model.reference_energies = references + shifts
        return model

    def _to_save(self, path: str | os.PathLike) -> dict[str, np.ndarray]:
        if (suffix := os.path.splitext(path)[1].lower()) in (".model", ".pth"):
            raise ValueError(
                f"save writes safetensors, which mace-torch and sevenn cannot open; end {path} in "
                f".safetensors, or call export for a {suffix} file that they can"
            )
        tensors = {name: value.copy() for name, value in self._unrounded().items()}
        expect_finite(tensors, f", so nothing is saved to {path}")
        return tensors

    def _signature(self) -> list[float]:
        """Some energies, which show whether another object is the same model."""
        positions = self.cutoff * np.array([[0, 0, 0], [0.5, 0, 0], [0.1, 0.6, 0], [0.2, 0.1, 0.8]])
        structure = self.prepare(Atoms(np.resize(self._numbers, 4), positions))
        return dk.asnumpy(self._site_energies(self.params, Neighbourhood(structure))).tolist()

    def save(self, path: str | os.PathLike) -> None:
        """Write `params`, the reference energies and the constructor's arguments, atomically."""
        params, references = self._to_save(path), self.reference_energies
        references = None if references is None else np.asarray(references, float).tolist()
        kind, identity = type(self).__name__, (self._numbers, self.cutoff)
        Saved(kind, self._arguments, params, references, identity, self._signature()).write(path)

    @classmethod
    def load(
        cls: type[P],
        path: str | os.PathLike,
        device: DeviceLike = None,
        dtype: DTypeLike = "float32",
        *,
        like: P | None = None,
    ) -> P:
        """Open what `save` wrote, into a copy of `like` or else a model of the saved arguments."""
        saved = Saved.read(path, cls.__name__, dk.device(device))
        if like is None and saved.arguments is None:
            raise ValueError(
                f"{path} lacks the arguments of {cls.__name__}, as only numbers, strings and "
                "arrays are saved; build such a model, and pass it as like="
            )
        model = copy.copy(like) if like else cls(*saved.arguments[0], **saved.arguments[1])  # type: ignore[index]
        model._doubles = {name: x for name, x in saved.params.items() if x.dtype == np.float64}
        shapes = [
            {name: x.shape for name, x in each.items()} for each in (model.params, saved.params)
        ]
        same = shapes[0] == shapes[1] and (model._numbers, model.cutoff) == saved.identity
        model._place(saved.params, device, dtype)
        model.reference_energies = None if saved.references is None else np.array(saved.references)
        rounding = 1e-4 * np.abs(saved.signature).max()
        if not (same and np.allclose(model._signature(), saved.signature, 0, rounding, True)):
            raise ValueError(
                f"this {cls.__name__} is not the model that was saved to {path}: its code or its "
                "settings differ; build that model, and pass it as like="
            )
        return model

    @property
    def cutoff(self) -> float:
        """The distance in angstroms within which atoms are neighbours."""
        return self._cutoff

    @property
    def elements(self) -> list[int]:
        """The atomic numbers that the model knows, rising. See `element_rows` for the weights."""
        return sorted(self._numbers)

    @property
    def element_rows(self) -> dict[int, int]:
        """Each atomic number's row in the parameters that differ by element."""
        return {number: row for row, number in enumerate(self._numbers)}

    @abc.abstractmethod
    def site_energies(self, params: Params, edges: Neighbourhood) -> Array:
        """Each atom's energy, in eV, without its reference energy."""

    def prepare(self, atoms: Structures, *, padded: bool = False) -> Structure:
        """Find a structure's neighbours, and put them on the device.

        `padded` rounds the number of edges up, so that a compiled function meets few shapes.
        """
        if isinstance(atoms, Structure | Batch):
            return atoms if isinstance(atoms, Structure) else atoms.structure
        return neighbour_graph(
            atoms, self.element_rows, self.cutoff, self.device, padded, self.dtype
        )

    def _site_energies(self, params: Params, edges: Neighbourhood) -> Array:
        if (energies := self.site_energies(params, edges)).shape != edges.species.shape:
            raise ValueError(
                f"{type(self).__name__}.site_energies must give one energy for each atom, "
                f"of shape {edges.species.shape}, got {energies.shape}"
            )
        return energies

    def _fault_of(self, atoms: Atoms) -> str | None:
        """Why the structure cannot be computed, found on the host."""
        try:
            species_of(atoms.numbers, self.element_rows)
            host_edges(atoms, self.cutoff)
        except ValueError as error:
            return str(error)
        return None

    @contextlib.contextmanager
    def _naming_the_fault(self, structures: Sequence[Atoms]) -> Iterator[None]:
        """Structures are checked together. If that fails, one by one."""
        try:
            yield
        except ValueError:
            for number, atoms in enumerate(structures):
                if (fault := self._fault_of(atoms)) is not None:
                    which = f"structure {number}: " * (len(structures) > 1)
                    raise ValueError(f"{which}{fault}") from None
            raise

    def batch(self, structures: Sequence[Atoms]) -> Batch:
        """Several structures as one graph, for training."""
        if not len(structures):
            raise ValueError("a batch needs at least one structure")
        with self._naming_the_fault(structures), untraced():
            species = species_of(np.concatenate([x.numbers for x in structures]), self.element_rows)
            pairs, _ = NeighbourList(self.cutoff, 0, self.device, self.dtype).pairs_of(structures)
        owners = np.repeat(np.arange(len(structures)), [len(atoms) for atoms in structures])
        placed = [dk.asarray(each, np.int64, self.device) for each in (species, owners)]
        sizes = dk.asarray([len(atoms) for atoms in structures], self.dtype, self.device)
        return Batch(pairs.structure(placed[0]), placed[1], sizes)

    def atomic_energies(self, params: Params, structure: Structures) -> Array:
        """Each atom's energy in eV, with its reference energy."""
        structure = self.prepare(structure)
        energies = self._site_energies(params, Neighbourhood(structure))
        if self.reference_energies is None:
            return energies
        references = dk.asarray(self.reference_energies, self.dtype, self.device)
        return dk.add(energies, dk.take(references, structure.species))

    def energy(self, params: Params, structure: Structures) -> Array:
        """The total energy, as a 0-d array; for a batch, each structure's."""
        energies = self.atomic_energies(params, structure)
        return structure.totals(energies) if isinstance(structure, Batch) else dk.sum(energies)

    def predict(self, params: Params, structure: Structures) -> Prediction:
        """Per-atom energies, forces and the virial, each differentiable with respect to `params`.
        A batch has a virial for each structure."""
        graph = self.prepare(structure)

        def total(vectors: Array) -> tuple[Array, Array]:
            energies = self.atomic_energies(params, graph._replace(vectors=vectors))
            return dk.sum(energies), energies

        pulls, energies = dk.grad(total, has_aux=True)(graph.vectors)
        if isinstance(structure, Batch):
            virial = structure.totals(atomic_virials(pulls, graph))
        else:
            virial = dk.matmul(dk.transpose(graph.vectors), pulls)
        return Prediction(energies, forces_of(pulls, graph), virial)

    def hessian(self, params: Params, structure: Structures) -> np.ndarray:
        """The energy's second derivatives, as (3N, 3N) in eV per square angstrom.

        An atom's periodic images move with it.
        """
        structure = self.prepare(structure)
        size = 3 * len(structure.species)
        width = min(max(_HESSIAN_EDGES // max(len(structure.vectors), 1), 1), size)

        def column(moves: Array) -> Array:
            ends = (dk.take(moves, each, 0) for each in (structure.senders, structure.receivers))
            return dk.jvp(
                lambda vectors: self.predict(params, structure._replace(vectors=vectors)).forces,
                (structure.vectors,),
                (dk.subtract(*ends),),
            )[1]

        found = np.empty((size, size))
        for first in range(0, size, width):
            moves = np.eye(width, size, first).reshape(width, -1, 3)
            columns = dk.asnumpy(dk.vmap(column)(dk.asarray(moves, self.dtype, self.device)))
            found[first : first + width] = -columns.reshape(width, size)[: size - first]
        return (found + found.T) / 2
