"""The small models with random weights, and their authors' results for them."""

import functools
import json
import lzma
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.support import DATA

ase = pytest.importorskip("ase")
atomistic = pytest.importorskip("dpkernels.atomistic")
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def unpacked(name):
    path = Path(_FOLDER.name, name)
    path.write_bytes(lzma.decompress((DATA / "potentials" / f"{name}.xz").read_bytes()))
    return path


@functools.cache
def expected(family):
    return json.loads((DATA / "potentials" / f"{family}.json").read_text())


@functools.cache
def mace(name, device, dtype="float32", head=None):
    return atomistic.MACE.load(unpacked(f"mace-{name}.model"), device, dtype, head)


def atoms_of(case):
    return ase.Atoms(**{key: case[key] for key in ("numbers", "positions", "cell", "pbc")})


def crystal(repeats=1, seed=0):
    atoms = atoms_of(expected("mace")["mp"]["Default"]["crystal"]).repeat(repeats)
    atoms.rattle(0.05, seed=seed)
    return atoms


def assert_results(found, wanted, tolerance):
    for name in found.keys() & wanted.keys():
        np.testing.assert_allclose(found[name], wanted[name], rtol=0, atol=tolerance, err_msg=name)
    assert ("stress" in found) == ("stress" in wanted)


def results_of(calculator, atoms):
    calculator.calculate(atoms)
    return calculator.results
