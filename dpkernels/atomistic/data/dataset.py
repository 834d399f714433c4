"""Examples, and sequences of them."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, overload

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from dpkernels.atomistic.data.labels import QUANTITIES


class Example(NamedTuple):
    """A structure with its labels, in eV and angstroms. A missing label is None."""

    atoms: Atoms
    energy: float | None = None
    forces: np.ndarray | None = None
    stress: np.ndarray | None = None  # 3 x 3
    weight: float = 1.0
    label_weights: tuple[float, float, float] = (1.0, 1.0, 1.0)  # of those three, times `weight`
    config_type: str = "Default"
    origin: str = ""  # its file and frame

    @property
    def weights(self) -> list[float]:
        """The weights of its energy, forces and stress in a loss."""
        pairs = zip(self[1:4], self.label_weights)
        return [0.0 if label is None else self.weight * own for label, own in pairs]


class Dataset(Sequence[Example]):
    """A sequence of examples. `isolated` maps atomic numbers to the energies of lone atoms, and
    a slice keeps it."""

    def __init__(
        self,
        examples: Iterable[Example],
        isolated: Mapping[int, float] | None = None,
        unused: Iterable[str] = (),
    ) -> None:
        self._examples, self.isolated = list(examples), dict(isolated or {})
        self.unused = sorted(set(unused))  # keys of the file

    def __len__(self) -> int:
        return len(self._examples)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Dataset": ...

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> "Example | Dataset":
        if not isinstance(index, slice) and not np.ndim(index):
            return self._examples[index]  # type: ignore[index]
        chosen = np.arange(len(self))[
            index if isinstance(index, slice) or np.size(index) else slice(0)
        ]
        return Dataset((self._examples[n] for n in chosen), self.isolated, self.unused)

    def __add__(self, other: Sequence[Example]) -> "Dataset":
        isolated = dict(self.isolated)
        for number, energy in getattr(other, "isolated", {}).items():
            note_isolated(isolated, number, energy)
        return Dataset([*self, *other], isolated, [*self.unused, *getattr(other, "unused", ())])

    @property
    def elements(self) -> list[int]:
        """The atomic numbers in the examples whose weight is above 0."""
        return sorted({int(z) for x in self if any(x.weights) for z in np.unique(x.atoms.numbers)})

    def __repr__(self) -> str:
        labels = [f"{x} {sum(getattr(each, x) is not None for each in self):,}" for x in QUANTITIES]
        types = collections.Counter(each.config_type for each in self)
        idle = sum(not any(each.weights) for each in self)
        lines = {
            "elements": " ".join(chemical_symbols[z] for z in self.elements),
            "labels": ", ".join(labels),
            "config types": ", ".join(f"{name} {count:,}" for name, count in types.most_common()),
            "isolated atoms": " ".join(chemical_symbols[z] for z in sorted(self.isolated)),
            "left out, with no label or a weight of 0": f"{idle:,}" * bool(idle),
            "not used": ", ".join(self.unused),
        }
        heading = f"{len(self):,} frames of {sum(len(x.atoms) for x in self):,} atoms in all"
        return "\n  ".join([heading, *(f"{name}: {text}" for name, text in lines.items() if text)])


def note_isolated(isolated: dict[int, float], number: int, energy: float) -> None:
    if abs((earlier := isolated.setdefault(number, energy)) - energy) > 1e-6:
        raise ValueError(
            f"an isolated {chemical_symbols[number]} has the energy {energy}, and an earlier one "
            f"{earlier}; keep one of them"
        )
