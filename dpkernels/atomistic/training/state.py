"""All that a run needs to go on, and its file."""

import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import dpkernels as dk
from dpkernels.atomistic.data.dataset import Example
from dpkernels.atomistic.potential import Params, Potential

_FORMAT = "dpkernels.fit", 1


class State(NamedTuple):
    done: int  # steps
    params: Params  # those that are trained
    optimizer: object
    average: Params
    best: Params
    history: tuple[dict[str, float], ...]  # a row for each report
    recent: float  # the sum of the losses since the last


def _checksum(parts: Sequence[object]) -> int:
    total = 0
    for part in parts:
        total = zlib.crc32(np.asarray(0 if part is None else part, float).tobytes(), total)
    return total


def checksum_of(examples: Sequence[Example]) -> int:
    def parts(x: Example) -> list[object]:
        return [
            x.atoms.numbers,
            x.atoms.positions,
            x.atoms.cell[:],
            x.atoms.pbc,
            *x[1:4],
            x.weights,
        ]

    return _checksum([_checksum(parts(each)) for each in examples])


def identity_of(model: Potential) -> list[object]:
    values = [dk.asnumpy(model.params[name]) for name in sorted(model.params)]
    numbers = _checksum([*values, model.reference_energies, model.cutoff])
    return [type(model).__name__, model.dtype.name, getattr(model, "_chosen", None), numbers]


def differences(first: Mapping[str, object], second: Mapping[str, object]) -> str:
    return ", ".join(x for x in first if json.dumps(first[x]) != json.dumps(second.get(x)))


def save_state(path: Path, plan: Mapping[str, object], state: State, offsets: np.ndarray) -> None:
    described = {"format": _FORMAT, "plan": json.dumps(plan), "offsets": offsets.tolist()}
    dk.save(path, {**described, **state._asdict()})


def load_state(
    path: Path, plan: Mapping[str, object], model: Potential
) -> tuple[State, np.ndarray]:
    saved = dk.load(path, model.device)
    if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a checkpoint that fit can resume; name another file")
    if changed := differences(plan, json.loads(saved["plan"])):
        raise ValueError(
            f"{path} is of a run with another choice of {changed}; repeat that choice to resume "
            "it, or name another file to start anew"
        )
    return State(*(saved[name] for name in State._fields)), np.array(saved["offsets"])
