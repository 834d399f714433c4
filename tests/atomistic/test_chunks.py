import numpy as np
import pytest

import dpkernels as dk
from dpkernels.atomistic.stepping import field
from tests.atomistic.models import (
    ThreeHops,
    assert_results,
    atomistic,
    crystal,
    mace,
    results_of,
    unpacked,
)


def model_named(name, device):
    if name == "user's":
        return ThreeHops(device)
    if name == "sevennet":
        return atomistic.SevenNet.load(unpacked("sevennet-parity.pth"), device, modal="scan")
    return mace(name, device, head="scan")


def shuffled(rng):
    atoms = crystal((2, 3, 3))
    atoms.pbc[2] = False
    atoms.positions[:9, 2] += 10 * np.arange(1, 10)  # a chunk without edges
    return atoms[[*range(9), *rng.permutation(np.arange(9, len(atoms)))]]


@pytest.mark.parametrize("name", ["mpa", "mh", "sevennet", "user's"])
def test_chunks_give_the_wholes_results(name, rng):
    model, atoms = model_named(name, dk.default_device()), shuffled(rng)
    whole = results_of(atomistic.PotentialCalculator(model), atoms)
    found = results_of(atomistic.PotentialCalculator(model, chunk=7), atoms)
    assert_results(found, whole, (1e-12 if name == "user's" else 2e-5) * abs(whole["forces"]).max())


@pytest.mark.parametrize("jit", [True, False])
def test_chunks_read_splines(device, jit):
    model, atoms = mace("mp", device), crystal((2, 2, 2))
    whole = results_of(atomistic.MACECalculator(model), atoms)
    assert_results(
        results_of(atomistic.MACECalculator(model, jit=jit, chunk=13), atoms), whole, 1e-5
    )


def test_a_large_structure_goes_by_chunks_and_repeats_each_layer_at_most_once(monkeypatch):
    monkeypatch.setattr(field, "is_bundling", lambda: False)  # which would add other plans' steps
    monkeypatch.setattr(field, "WHOLE_BYTES", 10**6)
    monkeypatch.setitem(field._CHUNK_BYTES, dk.default_device().tuning, 3 * 10**6)
    calculator, atoms = atomistic.MACECalculator(mace("mp", dk.default_device())), crystal(5)
    calculator.calculate(atoms)
    with dk.profile() as profile:
        calculator.calculate(atoms)
    names = [event.name for event in profile.events]
    assert (chunks := names.count("renumber_edges")) > 1
    assert names.count("channelwise_forward") == 3 * chunks
    assert names.count("channelwise_backward") == 2 * chunks


def test_a_chunk_has_atoms():
    with pytest.raises(ValueError, match="chunk must be at least one atom"):
        atomistic.PotentialCalculator(ThreeHops(), chunk=0)
