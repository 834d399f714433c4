"""Several models as one."""

from collections.abc import Sequence

import numpy as np

import dpkernels as dk
from dpkernels import Array
from dpkernels.atomistic.neighbourhood import Neighbourhood
from dpkernels.atomistic.potential import Params, Potential
from dpkernels.atomistic.results import Results

_WITH_SPREAD = ("energy", "forces", "stress")


class Mean(Potential):
    """Of its members' energies, which follows any change of theirs."""

    _NOTES_ARGUMENTS = False

    def __init__(self, members: Sequence[Potential]) -> None:
        first, self.members = members[0], list(members)
        for number, each in enumerate(members):
            if (each.cutoff, each.element_rows) != (first.cutoff, first.element_rows):
                raise ValueError(
                    f"the models of a committee need one cutoff and one list of elements; model "
                    f"{number} has {each.cutoff:g} and {each._numbers}, and the first "
                    f"{first.cutoff:g} and {first._numbers}"
                )
        self._numbers, self._cutoff, self.kink = first._numbers, first.cutoff, first.kink
        self.device, self.dtype = first.device, first.dtype

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)

    @property
    def params(self) -> dict[str, Array]:  # type: ignore[override]
        pairs = enumerate(each.params for each in self.members)
        return {f"{n}.{name}": x for n, own in pairs for name, x in own.items()}

    @property
    def reference_energies(self) -> np.ndarray:  # type: ignore[override]
        own = (each.reference_energies for each in self.members)
        return sum((x for x in own if x is not None), np.zeros(len(self._numbers))) / len(
            self.members
        )

    def site_energies(self, params: Params, edges: Neighbourhood) -> Array:
        total = None
        for n, member in enumerate(self.members):
            energies = member._site_energies({x: params[f"{n}.{x}"] for x in member.params}, edges)
            total = edges.kept(energies if total is None else dk.add(total, energies))
        return dk.divide(total, len(self.members))


def verdict_of(opinions: Sequence[Results]) -> Results:
    """The means, and under mace-torch's keys each model's values and their variance."""
    if len(opinions) == 1:
        return opinions[0]
    found: Results = {}
    for name in opinions[0]:
        values = np.array([each[name] for each in opinions])
        found[name] = values.mean(0) if values.ndim > 1 else float(values.mean())
        if name in _WITH_SPREAD:
            found[f"{name}_comm"] = values
            found[f"{name}_var"] = values.var(0) if values.ndim > 1 else float(values.var())
    return found
