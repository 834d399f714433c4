"""Finding a frame's labels among all that it holds."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.stress import voigt_6_to_full_3x3_stress

QUANTITIES = ("energy", "forces", "stress")
_USUAL = {
    "energy": r"(ref_)?energy",
    "forces": r"(ref_)?forces?",
    "stress": r"(ref_)?(stress|virials?)",
}
_LIKE = {
    "energy": r"energy|^e$|^toten$",
    "forces": r"force|^f$|gradient",
    "stress": r"stress|virial",
}
_BESIDE = (
    "free_energy",
    "energies",
    "stresses",
)  # which ASE's calculators store with their results
_NO_LABELS = re.compile(r"numbers|positions|head|config_(type|(\w+_)?weight)")
_AGREEMENT = {
    "energy": (0, 1e-6),
    "forces": (0, 1e-6),
    "stress": (1e-3, 1e-6),
}  # relative, absolute


class Labelled(NamedTuple):
    values: dict[str, np.ndarray]  # by quantity
    unused: dict[str, str | None]  # the other keys, and the quantity that each looks like


def _held(atoms: Atoms) -> list[tuple[str, object]]:
    places = atoms.info, atoms.arrays, getattr(atoms.calc, "results", {})
    held = [pair for place in places for pair in place.items()]
    return [(key, x) for key, x in held if x is not None and not (type(x) is str and x == "None")]


def _numbers(quantity: str, value: object, atoms: Atoms) -> np.ndarray | None:
    """If they have that quantity's shape."""
    shapes: dict[str, list] = {
        "energy": [(), (1,)],
        "forces": [(len(atoms), 3)],
        "stress": [(6,), (9,), (3, 3)],
    }
    found = np.asarray(value)
    return (
        found.astype(float)
        if found.dtype.kind in "fiu" and found.shape in shapes[quantity]
        else None
    )


def _value(quantity: str, key: str, given: object, atoms: Atoms, is_virial: bool) -> np.ndarray:
    if (value := _numbers(quantity, given, atoms)) is None:
        shown = f"of shape {np.shape(given)}" if np.ndim(given) else repr(given)  # type: ignore[arg-type]
        raise ValueError(f"{key} is {shown}, which cannot be its {quantity}")
    if quantity != "stress":
        return value.reshape(()) if quantity == "energy" else value
    full = voigt_6_to_full_3x3_stress(value) if value.size == 6 else value.reshape(3, 3)
    return (full + full.T) / 2 / (-atoms.cell.volume if is_virial else 1)


def _is_virial(key: str, named_as_virial: bool) -> bool:
    return "virial" in key.lower() or (named_as_virial and "stress" not in key.lower())


def labels_of(atoms: Atoms, named: Mapping[str, str], ignored: frozenset[str]) -> Labelled:
    """`named` gives the caller's keys, by quantity or for "virial"."""
    held = [(key, x) for key, x in _held(atoms) if key not in ignored]
    values: dict[str, np.ndarray] = {}
    used = set()
    for quantity in QUANTITIES:
        keys = [named[x] for x in (quantity, "virial" * (quantity == "stress")) if x in named]
        usual = re.compile(_USUAL[quantity], re.IGNORECASE)
        found = [(key, x) for key, x in held if (key in keys if keys else usual.fullmatch(key))]
        if quantity == "stress" and not atoms.cell.volume:
            used |= {key for key, x in found if not np.any(x)}  # type: ignore[call-overload]
            continue
        for key, given in found:
            value = _value(quantity, key, given, atoms, _is_virial(key, key == named.get("virial")))
            share, least = _AGREEMENT[quantity]
            first = values.setdefault(quantity, value)
            if first is not value and not np.allclose(
                first, value, 0, least + share * abs(value).max(), True
            ):
                raise ValueError(
                    f"{found[0][0]} and {key} give different values for its {quantity}; choose one "
                    f"with {quantity}_key="
                )
            used.add(key)
    unused: dict[str, str | None] = {}
    for key, given in held:
        if key not in used and not _NO_LABELS.fullmatch(key):
            alike = (x for x in QUANTITIES if re.search(_LIKE[x], key, re.IGNORECASE))
            like = next((x for x in alike if _numbers(x, given, atoms) is not None), None)
            unused[key] = None if key in _BESIDE and like in (None, *values) else like
    return Labelled(values, unused)


def weight_of(atoms: Atoms, *keys: str) -> float:
    """Under the first of these keys that the frame has."""
    key = next((each for each in keys if each in atoms.info), None)
    weight = _numbers("energy", 1 if key is None else atoms.info[key], atoms)
    if weight is None or not 0 <= weight.item() < np.inf:
        raise ValueError(f"its {key} is {atoms.info[key]}, and must be a number of at least 0")
    return weight.item()
