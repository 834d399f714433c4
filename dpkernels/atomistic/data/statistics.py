"""What a new model takes from its training set, and which examples count."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dpkernels.atomistic.data.dataset import Dataset, Example
from dpkernels.atomistic.data.frames import naming
from dpkernels.atomistic.structure import host_edges


def counting(
    caller: str, data: Iterable[Example], type_weights: Mapping[str, float] | None = None
) -> Dataset:
    """The examples that have a weight, with that of their `config_type` in it."""
    if isinstance(data, str) or not isinstance(data, Iterable):
        raise TypeError(f"{caller}: expected what read_dataset gives, got {data!r}")
    weighted = []
    for number, each in enumerate(data):
        if not isinstance(each, Example):
            raise TypeError(
                f"{caller}: expected examples, got {type(each).__name__}; read_dataset makes them "
                "of files, and of Atoms with their results"
            )
        weight = each.weight * (type_weights or {}).get(each.config_type, 1)
        weighted.append(each._replace(weight=weight, origin=each.origin or f"example {number}"))
    found = Dataset((x for x in weighted if any(x.weights)), getattr(data, "isolated", None))
    if not found:
        raise ValueError(f"{caller}: no example has a label with a weight above 0")
    return found


def least_change(
    examples: Sequence[Example], gaps: np.ndarray, elements: Sequence[int]
) -> np.ndarray:
    """The smallest constants for these elements that best close the gaps in the examples' energies.
    Where compositions do not tell elements apart, the gap is shared by their counts."""
    counted = [(x, gap) for x, gap in zip(examples, gaps) if x.weights[0]]
    if not counted or not len(elements):
        return np.zeros(len(elements))
    scales = np.array([math.sqrt(x.weights[0]) / len(x.atoms) for x, _ in counted])
    counts = np.array(
        [np.bincount(x.atoms.numbers, minlength=128)[list(elements)] for x, _ in counted]
    )
    wanted = scales * [gap for _, gap in counted]
    return np.linalg.lstsq(counts * scales[:, None], wanted, rcond=1e-9)[0]


class Statistics(NamedTuple):
    elements: list[int]
    neighbours: float  # of an atom that has any, on average
    force_scale: float  # the root mean square of the forces' components
    reference_energies: np.ndarray  # of isolated atoms, or else by least squares

    @staticmethod
    def of(caller: str, data: Iterable[Example], cutoff: float) -> "Statistics":
        if not 0 < cutoff < math.inf:
            raise ValueError(f"{caller}: the cutoff must be a positive length, got {cutoff}")
        examples, edges, connected = counting(caller, data), 0, 0
        for each in examples:
            with naming(each.origin):
                receivers = host_edges(each.atoms, cutoff)[0]
            edges, connected = edges + len(receivers), connected + len(np.unique(receivers))
        if not edges:
            raise ValueError(f"{caller}: no atom has a neighbour within {cutoff:g} angstroms")
        squares = [np.square(x.forces).ravel() for x in examples if x.weights[1]]  # type: ignore[arg-type]
        scale = math.sqrt(np.concatenate(squares).mean()) if squares else 1
        by_number = np.zeros(128)
        by_number[list(examples.isolated)] = list(examples.isolated.values())
        gaps = np.array([(x.energy or 0) - by_number[x.atoms.numbers].sum() for x in examples])
        others = [z for z in examples.elements if z not in examples.isolated]
        by_number[others] = least_change(examples, gaps, others)
        return Statistics(
            examples.elements, edges / connected, scale or 1, by_number[examples.elements]
        )
