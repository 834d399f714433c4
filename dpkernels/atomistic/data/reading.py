"""`read_dataset`."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import numpy as np
from ase import Atoms

from dpkernels.atomistic.data.dataset import Dataset, Example, note_isolated
from dpkernels.atomistic.data.frames import frames_of, naming
from dpkernels.atomistic.data.labels import QUANTITIES, labels_of, weight_of
from dpkernels.plumbing.files import PathLike, user_path

Source: TypeAlias = PathLike | Atoms


def _frames(sources: list[Source]) -> Iterator[tuple[str, Atoms]]:
    for number, source in enumerate(sources):
        if isinstance(source, Atoms):
            yield f"structure {number}", source
        else:
            yield from frames_of(user_path(source))


def _example(origin: str, atoms: Atoms, labels: Mapping[str, np.ndarray]) -> Example:
    weights = (
        weight_of(atoms, "config_energy_weight"),
        weight_of(atoms, "config_forces_weight"),
        weight_of(atoms, "config_stress_weight", "config_virials_weight"),
    )
    example = Example(
        atoms.copy(),
        float(labels["energy"]) if "energy" in labels else None,
        labels.get("forces"),
        labels.get("stress"),
        weight_of(atoms, "config_weight"),
        weights,
        str(atoms.info.get("config_type", "Default")),
        origin,
    )
    for quantity, weight in zip(QUANTITIES, example.weights):
        if weight and not np.isfinite(labels[quantity]).all():
            raise ValueError(f"its {quantity} is not finite; remove it, or set config_weight=0")
    if any(example.weights) and not np.isfinite(atoms.positions).all():
        raise ValueError("a position is not finite")
    return example


class _Reading:
    def __init__(self, named: Mapping[str, str], ignored: frozenset[str]) -> None:
        self._named, self._ignored = named, ignored
        self.examples: list[Example] = []
        self.isolated: dict[int, float] = {}
        self.unused: set[str] = set()
        self._alike: dict[str, tuple[str, str]] = {}  # a key's quantity, and its first frame
        self._found: set[str] = set()

    def add(self, origin: str, atoms: Atoms) -> None:
        labels, unused = labels_of(atoms, self._named, self._ignored)
        example = _example(origin, atoms, labels)
        self.unused |= unused.keys()
        self._found |= labels.keys()
        for key, quantity in unused.items():
            if quantity:
                self._alike.setdefault(key, (quantity, origin))
        if not re.fullmatch("isolated_?atom", example.config_type, re.IGNORECASE):
            self.examples.append(example)
        elif example.weight and example.label_weights[0]:
            if len(atoms) != 1 or example.energy is None:
                others = f"; it has {', '.join(unused)}" * bool(unused)
                raise ValueError(f"an IsolatedAtom frame needs one atom and an energy{others}")
            note_isolated(self.isolated, int(atoms.numbers[0]), example.energy)

    def expect_all_used(self, source: str) -> None:
        others = ", ".join(sorted(self.unused)) or "nothing else"
        for name, key in self._named.items():
            if name.replace("virial", "stress") not in self._found and key not in self._alike:
                raise ValueError(f"{source}: no frame has {key!r}; the frames have {others}")
        has_volume = any(each.atoms.cell.volume for each in self.examples)
        for key, (quantity, origin) in self._alike.items():
            if quantity not in self._found and (has_volume or quantity != "stress"):
                raise ValueError(
                    f"{origin}: it has no {quantity} under a usual key, but has {key}; take that "
                    f"with {quantity}_key={key!r}, or leave it with ignore=[{key!r}]"
                )
        if not self._found:
            raise ValueError(
                f"{source}: no frame has an energy, forces or a stress under a usual key; the "
                f"frames have {others}. Name the labels with energy_key=, forces_key= "
                "or stress_key="
            )
        if self._alike:
            keys = sorted(self._alike)
            warnings.warn(f"{source}: labels that are not used: {keys}; see ignore=", stacklevel=3)


def read_dataset(
    path: Source | Iterable[Source],
    *,
    energy_key: str | None = None,
    forces_key: str | None = None,
    stress_key: str | None = None,
    virial_key: str | None = None,
    head: str | None = None,
    ignore: Iterable[str] | str = (),
) -> Dataset:
    """The labelled frames of any file that ASE reads, of several, or of Atoms with their results.

    Labels are found under their usual keys, such as `REF_energy` and `energy`, or under those
    given. `head` selects the frames of one head, and `ignore` names keys that are not to be read.
    """
    sources = [path] if isinstance(path, str | os.PathLike | Atoms) else list(path)
    keys = zip((*QUANTITIES, "virial"), (energy_key, forces_key, stress_key, virial_key))
    ignored = frozenset([ignore] if isinstance(ignore, str) else ignore)
    reading, heads = _Reading({name: key for name, key in keys if key is not None}, ignored), set()
    for origin, atoms in _frames(sources):
        with naming(origin):
            own = atoms.info.get("head", head)
            heads |= {own} - {None}
            if head is None and len(heads) > 1 and "head" not in ignored:
                raise ValueError(f"the frames are of the heads {sorted(heads)}; choose with head=")
            if head in (None, own):
                reading.add(origin, atoms)
    source = ", ".join(
        dict.fromkeys("the Atoms" if isinstance(x, Atoms) else str(x) for x in sources)
    )
    if not reading.examples and not reading.isolated:
        of_head = f" of the head {head!r}, only of {sorted(heads)}" * bool(heads)
        raise ValueError(f"{source or 'the list'} holds no frames{of_head}")
    reading.expect_all_used(source)
    return Dataset(reading.examples, reading.isolated, reading.unused)
