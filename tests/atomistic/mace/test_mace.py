import json
import pickle

import numpy as np
import pytest

import dpkernels as dk
from tests.atomistic.models import (
    assert_results,
    atomistic,
    atoms_of,
    crystal,
    expected,
    mace,
    results_of,
    unpacked,
)
from tests.support import DATA, assert_close


@pytest.mark.parametrize("name", ["mp", "mpa", "l2", "unscaled", "mh", "mixed"])
def test_agreement_with_mace_torch(name):
    model = mace(name, dk.default_device())
    for head, cases in expected("mace")[name].items():
        calculator = atomistic.MACECalculator(model, dtype="float64", head=head)
        for case in cases.values():
            assert_results(results_of(calculator, atoms_of(case)), case, 1e-9)


def test_float32_keeps_the_digits_of_large_reference_energies(device):
    calculator = atomistic.MACECalculator(mace("mpa", device), head="scan", splines=True)
    for case in expected("mace")["mpa"]["scan"].values():
        assert abs(case["energy"]) > 1000
        assert_results(results_of(calculator, atoms_of(case)), case, 5e-5)


def test_the_hessian():
    case = expected("mace")["unscaled"]["Default"]["crystal"]
    calculator = atomistic.MACECalculator(mace("unscaled", dk.default_device()), dtype="float64")
    assert_close(calculator.get_hessian(atoms_of(case)), case["hessian"], 1e-9)


@pytest.mark.parametrize("name", ["mpa", "mh"])
def test_each_pair_of_elements_has_its_spline(device, name):
    atoms, model = crystal((4, 4, 5)), mace(name, device, head="scan")
    exact = atomistic.MACECalculator(model, splines=False).get_forces(atoms)
    found = atomistic.MACECalculator(model).get_forces(atoms)
    assert_close(found, exact, 2e-4)
    assert not np.array_equal(found, exact)


def test_a_head_must_be_named():
    path = unpacked("mace-mpa.model")
    with pytest.raises(ValueError, match="choose head= among 'pbe', 'scan'"):
        atomistic.MACECalculator(path)
    with pytest.raises(ValueError, match="no head 'hse'; it has 'pbe', 'scan'"):
        atomistic.MACECalculator(path, head="hse")


def test_files_that_are_refused(tmp_path):
    with pytest.raises(ValueError, match="GaussianBasis"):
        atomistic.MACE.load(unpacked("mace-gaussian.model"))
    with pytest.raises(ValueError, match="not a whole MACE model"):
        atomistic.MACE.load(unpacked("sevennet-base.pth"))
    with pytest.raises(ValueError, match=r"not a dpkernels\.mace checkpoint"):
        atomistic.MACE.load(DATA / "checkpoints" / "sevennet-v1.safetensors")
    (tmp_path / "cut").write_bytes(unpacked("mace-l2.model").read_bytes()[:100_000])
    with pytest.raises(ValueError, match="truncated"):
        atomistic.MACE.load(tmp_path / "cut")
    with pytest.raises(ValueError, match="float32 or float64"):
        atomistic.MACE.load(unpacked("mace-l2.model"), dtype="float16")


def test_saving_keeps_the_head_the_digits_and_any_change(tmp_path):
    model = atomistic.MACE.load(unpacked("mace-mpa.model"), head="scan")
    model.params["shift"] = dk.add(model.params["shift"], 1)
    model.save(tmp_path / "model")
    again = pickle.loads(
        pickle.dumps(atomistic.load_potential(tmp_path / "model", dtype="float64"))
    )
    case = expected("mace")["mpa"]["scan"]["close"]
    found = results_of(atomistic.PotentialCalculator(again), atoms_of(case))
    assert (again.head, again.heads) == ("scan", ["pbe", "scan"])
    assert_close(found["forces"], case["forces"], 1e-10)
    assert found["energy"] == pytest.approx(case["energy"] + 4, abs=1e-5)


@pytest.mark.parametrize("name", ["mace-v1", "mace-v2", "sevennet-v2"])
def test_a_released_format_opens_whole(name):
    model = atomistic.load_potential(DATA / "checkpoints" / f"{name}.safetensors")
    case = json.loads((DATA / "checkpoints" / f"{name}.json").read_text())
    found = results_of(atomistic.PotentialCalculator(model, splines=False), atoms_of(case))
    assert_results(found, case, 2e-4)
