import collections
import pickle
import shutil
import sys
import zipfile

import pytest

import dpkernels as dk
from tests.atomistic.models import (
    assert_results,
    atomistic,
    atoms_of,
    expected,
    results_of,
    unpacked,
)
from tests.support import assert_close, sevennet_checkpoint


@pytest.mark.parametrize("name", ["base", "parity"])
def test_presets_with_random_weights(name):
    model = atomistic.SevenNet.load(unpacked(f"sevennet-{name}.pth"))
    for modal, case in expected("sevennet")[name].items():
        calculator = atomistic.SevenNetCalculator(model, modal=modal or None, splines=False)
        found = results_of(calculator, atoms_of(case))
        for quantity in ("energies", "forces", "stress"):
            assert_close(found[quantity], case[quantity], 2e-5)


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    """As pip leaves it without its dependencies: it cannot be imported."""
    for ours, theirs in (
        ("sevennet-mf-0", "SevenNet_MF_0/checkpoint_sevennet_mf_0.pth"),
        ("sevennet-0-22may", "SevenNet_0__22May2024/checkpoint_sevennet_0.pth"),
    ):
        (path := tmp_path / "sevenn" / "pretrained_potentials" / theirs).parent.mkdir(parents=True)
        shutil.copy(sevennet_checkpoint(ours), path)
    (tmp_path / "sevenn" / "__init__.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("name", ["7net-0_22May2024", "7net-mf-0"])
def test_the_wheels_checkpoints_by_name(wheel, name):
    for modal, case in expected("sevennet")[name].items():
        calculator = atomistic.SevenNetCalculator(name, modal=modal or None, splines=True)
        assert_results(results_of(calculator, atoms_of(case)), case, 1e-4)


def test_a_name_without_the_wheel_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sevenn", None)
    with pytest.raises(FileNotFoundError, match="pip install --no-deps sevenn"):
        atomistic.SevenNetCalculator("7net-0")
    with pytest.raises(FileNotFoundError, match="Download it"):
        atomistic.SevenNetCalculator("7net-omni")


def test_a_modality_must_be_named():
    with pytest.raises(ValueError, match="choose modal= among 'pbe', 'scan'"):
        atomistic.SevenNetCalculator(unpacked("sevennet-parity.pth"))
    with pytest.raises(ValueError, match="no modal 'pbe'; it has none"):
        atomistic.SevenNetCalculator(unpacked("sevennet-base.pth"), modal="pbe")


def test_a_subclass_that_would_be_bypassed_is_refused():
    class Doubled(atomistic.SevenNet):
        def atomic_energies(self, params, structure):
            return dk.multiply(super().atomic_energies(params, structure), 2)

    with pytest.raises(TypeError, match=r"Doubled overrides atomic_energies.*site_energies"):
        atomistic.SevenNetCalculator(Doubled.load(unpacked("sevennet-base.pth")))


def test_a_checkpoint_with_a_schedulers_counter_opens(tmp_path):
    """MultiStepLR keeps its milestones in one."""
    counter = pickle.dumps(collections.Counter({10: 1}), 2)[2:-1].replace(b"q\0", b"")
    source = unpacked("sevennet-base.pth")
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(tmp_path / "run.pth", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            entry = b"Vmilestones\n" + counter + b"s."
            new.writestr(name, data[:-1] + entry if name.endswith("data.pkl") else data)
    found, wanted = (atomistic.SevenNet.load(x).params for x in (tmp_path / "run.pth", source))
    assert_close(found["shift"], dk.asnumpy(wanted["shift"]), 0)


def test_a_compiled_model_points_to_the_plain_one(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "water_compiled.model", "w") as archive:
        for name in ("data.pkl", "constants.pkl"):
            archive.writestr(f"water/{name}", b"N.")
    for load in (atomistic.MACE.load, atomistic.load_potential):
        with pytest.raises(ValueError, match=r"TorchScript; open water\.model"):
            load(path)
