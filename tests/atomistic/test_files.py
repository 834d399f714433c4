"""Exporting and saving. `oracles/check_exports.py` has the authors' own code open such files."""

import json
import pickletools
import zipfile

import numpy as np
import pytest

import dpkernels as dk
from tests.atomistic.models import (
    ThreeHops,
    assert_results,
    atomistic,
    atoms_of,
    crystal,
    labelled,
    mace,
    results_of,
    shaken,
    unpacked,
)  # fmt: skip
from tests.support import DATA


def expect_alike(first, second, tolerance):
    found, wanted = (
        results_of(atomistic.PotentialCalculator(x), crystal()) for x in (first, second)
    )
    assert_results(found, wanted, tolerance)


def names_in(path):
    with zipfile.ZipFile(path) as archive:
        (name,) = (each for each in archive.namelist() if each.endswith("data.pkl"))
        return {x for op, x, _ in pickletools.genops(archive.read(name)) if op.name == "GLOBAL"}


@pytest.mark.parametrize("name", ["mp", "mpa", "l2", "unscaled", "mh", "mixed"])
def test_an_exported_mace_gives_the_same_results(name, tmp_path):
    head = "scan" if name in ("mpa", "mh") else None
    model = shaken(mace(name, dk.default_device(), "float64", head))
    model = model._with_references(model.reference_energies + 2, np.array([1.0, 2, 3]))
    model.export(path := tmp_path / "tuned.model")
    expect_alike(atomistic.MACE.load(path, dtype="float64", head=head), model, 1e-9)
    assert names_in(path) == names_in(unpacked(f"mace-{name}.model"))


@pytest.mark.parametrize(("name", "modal"), [("base", None), ("parity", "pbe")])
def test_an_exported_sevennet_gives_the_same_results(name, modal, tmp_path):
    model = shaken(
        atomistic.SevenNet.load(original := unpacked(f"sevennet-{name}.pth"), modal=modal)
    )
    model.save(tmp_path / "tuned")
    with pytest.raises(ValueError, match="export needs like="):
        atomistic.SevenNet.load(tmp_path / "tuned").export(tmp_path / "tuned.pth")
    atomistic.SevenNet.load(tmp_path / "tuned").export(tmp_path / "tuned.pth", like=original)
    expect_alike(atomistic.SevenNet.load(tmp_path / "tuned.pth", modal=modal), model, 2e-4)


def test_a_new_model_is_exported_like_any_file_of_its_architecture(tmp_path):
    data, path = labelled(mace("mp", dk.default_device())), tmp_path / "new.model"
    model = atomistic.MACE.new(
        data, dtype="float64", r_max=4, num_channels=4, num_radial_basis=6, radial_MLP=[8, 8],
        MLP_irreps="3x0e", interaction_first="RealAgnosticResidualInteractionBlock",
    )  # fmt: skip
    model.export(path, like=unpacked("mace-mp.model"))
    expect_alike(atomistic.MACE.load(path, dtype="float64"), model, 1e-9)
    before = path.read_bytes()
    for like, message in (
        ("mace-l2.model", "where the model's is"),
        ("sevennet-base.pth", "not a whole MACE"),
    ):
        with pytest.raises(ValueError, match=f"cannot write this model like .*{message}"):
            model.export(path, like=unpacked(like))
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["tuned.model", "tuned.PTH"])
def test_save_refuses_the_authors_suffixes(name, tmp_path):
    for model in (mace("mp", dk.default_device()), ThreeHops()):
        with pytest.raises(ValueError, match="call export"):
            model.save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_users_potential_saves_and_loads(tmp_path):
    from examples.own_potential import PowerSpectrum

    model, path = shaken(PowerSpectrum([14, 1, 8], cutoff=3.9, seed=2)), tmp_path / "own"
    model.reference_energies = np.array([-1e4, 2, 3.123456789])
    model.save(path)
    expect_alike(PowerSpectrum.load(path), model, 0)
    with pytest.raises(ValueError, match="not the model that was saved"):
        PowerSpectrum.load(path, like=PowerSpectrum([1, 8, 14], cutoff=3.9))
    with pytest.raises(ValueError, match="holds a PowerSpectrum"):
        ThreeHops.load(path)
    with pytest.raises(ValueError, match="with its class's `load`"):
        atomistic.load_potential(path)

    class Scaled(ThreeHops):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def site_energies(self, params, edges):
            return self.function(super().site_energies(params, edges))

    (model := shaken(Scaled(dk.sqrt))).save(path)
    expect_alike(Scaled.load(path, dtype="float64", like=Scaled(dk.sqrt)), model, 0)
    with pytest.raises(ValueError, match="lacks the arguments"):
        Scaled.load(path)
    with pytest.raises(ValueError, match="not the model that was saved"):
        Scaled.load(path, like=Scaled(dk.square))


def test_a_users_released_file_opens_whole():
    model = ThreeHops.load(DATA / "checkpoints" / "potential-v1.safetensors", dtype="float64")
    case = json.loads((DATA / "checkpoints" / "potential-v1.json").read_text())
    assert_results(results_of(atomistic.PotentialCalculator(model), atoms_of(case)), case, 1e-10)
