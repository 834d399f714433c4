"""A run's learning curves."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from dpkernels.plumbing.files import saving

_UNITS = {"energy": "meV an atom", "forces": "meV/Å", "stress": "meV/Å³"}


def draw(path: Path, history: Sequence[Mapping[str, float]]) -> None:
    from matplotlib.figure import Figure

    def curve(name: str, scale: float = 1) -> list[list[float]]:
        rows = [row for row in history if 0 < row.get(name, 0) < math.inf]
        return [[row["step"] for row in rows], [scale * row[name] for row in rows]]

    shown = [name for name in _UNITS if curve(name)[0]]
    figure = Figure((4 * (1 + len(shown)), 3.5), layout="constrained")
    first, *others = figure.subplots(1, 1 + len(shown), squeeze=False)[0]
    first.set(xlabel="step", ylabel="loss")
    for name, label in (("training loss", "training"), ("loss", "validation")):
        if curve(name)[0]:
            first.semilogy(*curve(name), ".-", label=label)
            first.legend()
    for axes, name in zip(others, shown):
        axes.semilogy(*curve(name, 1e3), "C1.-")
        axes.set(xlabel="step", ylabel=f"validation error of {name}, {_UNITS[name]}")
    with saving(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:] or "png")
