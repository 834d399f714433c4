"""The small models with random weights, and their authors' results for them."""

import copy
import functools
import json
import lzma
import tempfile
from pathlib import Path

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import o3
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


class ThreeHops(atomistic.Potential):
    """A user's model, which keeps nothing, convolves over the bare graph, and ends abruptly."""

    def __init__(self, device=None, dtype="float64"):
        rng = np.random.default_rng(0)
        params = {"embedding": rng.standard_normal((3, 4)), "rates": rng.uniform(0.3, 1, (1, 4))}
        product = o3.ChannelwiseTensorProduct("4x0e", "0e", shared_weights=False)
        self.convolution = o3.TensorProductConv(product)
        super().__init__(params, [14, 1, 8], 3.5, device, dtype)

    def site_energies(self, params, edges):
        x, r = dk.take(params["embedding"], edges.species, 0), edges.lengths
        w = dk.exp(-r * params["rates"]) * (r - self.cutoff) ** 2
        for _ in range(3):
            x = x + dk.tanh(self.convolution(x, dk.ones_like(r), w, edges.graph))
        return (dk.sum(x * x, 1) + 30 * edges.sum((r - self.cutoff) ** 4 / r**4)[:, 0]) / 10


def labelled(teacher, count=12, offsets=None):
    """Model-labelled crystals and clusters, whose energies hold a constant for each element."""
    rng, structures = np.random.default_rng(0), []
    for number in range(count):
        atoms = crystal((1, 1, 1 + number % 2), number)
        atoms.numbers, atoms.pbc = rng.choice([1, 8, 14], len(atoms)), number % 3 > 0
        atoms.cell[:] *= number % 3 > 0
        structures.append(atoms)
    for atoms, found in zip(
        structures, atomistic.PotentialCalculator(teacher).evaluate(structures)
    ):
        energy = found["energy"] + sum((offsets or {}).get(z, 0) for z in atoms.numbers)
        atoms.info.update(REF_energy=energy, REF_stress=found.get("stress"))
        atoms.arrays["REF_forces"] = found["forces"]
    return atomistic.read_dataset(structures)


def shaken(model, amount=0.2):
    rng, other = np.random.default_rng(1), copy.deepcopy(model)
    for name in sorted(model.params.keys() - {"frequencies", "scale"}):
        noise = 1 + amount * rng.standard_normal(model.params[name].shape)
        other.params[name] = dk.multiply(model.params[name], noise.astype(model.dtype))
    return other
