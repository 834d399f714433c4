import numpy as np
import pytest

import dpkernels as dk
from tests.atomistic.models import (
    ThreeHops,
    atomistic,
    atoms_of,
    crystal,
    expected,
    mace,
    results_of,
    shaken,
    unpacked,
)
from tests.support import assert_close


def test_a_committee_has_mace_torchs_keys():
    first = mace("mp", dk.default_device())
    members, atoms = [unpacked("mace-mp.model"), shaken(first)], crystal((2, 2, 2))
    atoms.calc = committee = atomistic.MACECalculator(members)
    atoms.get_forces()
    alone = [results_of(atomistic.MACECalculator(each), atoms) for each in members]
    for name in ("energy", "forces", "stress"):
        values = np.array([each[name] for each in alone])
        assert_close(committee.results[name], values.mean(0))
        assert_close(committee.results[f"{name}_comm"], values)
        assert_close(committee.get_property(f"{name}_var"), values.var(0))
    (frame,) = atomistic.dynamics(committee, atoms, 1, 0.1)
    pushes = (atoms.get_forces() + frame.get_forces()) * 0.05
    assert_close(frame.get_momenta(), pushes, 1e-4)
    assert frame.calc.results["energy_var"] == pytest.approx(committee.results["energy_var"], 0.1)
    members[1].params["shift"] += 1
    assert atoms.get_potential_energy() - np.mean([x["energy"] for x in alone]) == pytest.approx(16)
    assert [each.shape for each in committee.get_descriptors()] == [(32, 8)] * 2


def test_a_committee_shares_its_cutoff():
    with pytest.raises(ValueError, match="one cutoff and one list of elements"):
        atomistic.PotentialCalculator([mace("mp", dk.default_device()), ThreeHops()])


@pytest.mark.parametrize(
    ("name", "head"), [("l2", "Default"), ("mpa", "scan"), ("unscaled", "Default")]
)
def test_descriptors_are_mace_torchs(name, head):
    case = expected("mace")[name][head]["crystal"]
    calculator = atomistic.MACECalculator(
        unpacked(f"mace-{name}.model"), dtype="float64", head=head
    )
    assert_close(calculator.get_descriptors(atoms := atoms_of(case)), case["descriptors"], 1e-9)
    assert_close(calculator.get_descriptors(atoms, invariants_only=False), case["features"], 1e-9)
    first = calculator.get_descriptors(atoms, num_layers=1)
    assert_close(first, np.array(case["descriptors"])[:, : 2 if name == "l2" else 4], 1e-9)


def test_mace_torchs_keywords_name_ours():
    path = unpacked("mace-mp.model")
    with pytest.raises(TypeError, match=r"no model_paths; .* `model`"):
        atomistic.MACECalculator(model_paths=path)
    with pytest.raises(TypeError, match="no default_dtype; pass `dtype`"):
        atomistic.MACECalculator(path, default_dtype="float64")
    with pytest.raises(TypeError, match=r"pass `dtype`.*`model`"):
        atomistic.MACECalculator(model_paths=[path], default_dtype="float64", device="cpu")
