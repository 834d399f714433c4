import functools
import json
import os
import pickle
import zipfile

import numpy as np
import pytest

import dpkernels as dk
from dpkernels.kernels.store import bundle
from tests.atomistic.sevennet.archives import write_torch_archive
from tests.support import DATA, assert_close, sevennet_checkpoint

ase = pytest.importorskip("ase")
bulk = pytest.importorskip("ase.build").bulk
atomistic = pytest.importorskip("dpkernels.atomistic")

MODELS = {"structures": "sevennet-0", "edge_cases": "sevennet-0", "l3i5": "sevennet-l3i5"}


@functools.cache
def load(name, device):
    return atomistic.SevenNet.load(sevennet_checkpoint(name), device)


@pytest.fixture
def model(device):
    return load("sevennet-0", device)


def cases(file):
    return json.loads((DATA / "sevennet" / f"{file}.json").read_text())["cases"]


def atoms_of(case, model):
    atoms = ase.Atoms(**{key: case[key] for key in ("numbers", "positions", "cell", "pbc")})
    atoms.calc = atomistic.SevenNetCalculator(model, splines=True)
    return atoms


@pytest.mark.parametrize("file", MODELS)
def test_agreement_with_the_authors_calculator(device, file):
    model, calculator = load(MODELS[file], device), None
    for case in cases(file).values():
        atoms = atoms_of(case, model)
        atoms.calc = calculator = calculator or atoms.calc  # which keeps its splines
        assert atoms.get_potential_energy() == pytest.approx(case["energy"], abs=2e-5 * len(atoms))
        np.testing.assert_allclose(atoms.get_forces(), case["forces"], rtol=0, atol=1e-4)
        if "stress" in case:
            np.testing.assert_allclose(atoms.get_stress(), case["stress"], rtol=0, atol=1e-5)
        if "energies" in case:
            np.testing.assert_allclose(
                atoms.get_potential_energies(), case["energies"], rtol=0, atol=2e-5
            )


def test_a_prediction_is_at_most_180_events(model):
    structure = model.prepare(bulk("NaCl", "rocksalt", a=5.64, cubic=True).repeat(3))
    model.predict(model.params, structure)
    with dk.profile() as profile:
        model.predict(model.params, structure)
    assert len(profile.events) <= 180


def test_a_changing_edge_count_meets_few_programs(model):
    atoms, counts = bulk("Cu", cubic=True).repeat((2, 1, 1)), set()
    compiled, eager = (
        atomistic.SevenNetCalculator(model, jit=jit, splines=True) for jit in (True, False)
    )
    for seed in range(12):
        moved = atoms.copy()
        moved.rattle(0.1, seed=seed)
        counts.add(model.prepare(moved).graph.num_edges)
        assert_close(compiled.get_forces(moved), eager.get_forces(moved), 1e-4)
    ways = 6 if bundle.recording() else 1  # a bundle gets the networks and the chunks too
    assert len(compiled._memory.field._step._traces.cache) / ways <= 2 < len(counts)


def test_forces_match_finite_differences(model, rng):
    atoms = atoms_of(cases("structures")["ethanol"], model)
    direction, start, energies = rng.standard_normal((len(atoms), 3)), atoms.get_positions(), []
    slope = -np.sum(atoms.get_forces() * direction)
    for step in (1e-3, -1e-3):
        atoms.positions = start + step * direction
        energies.append(atoms.get_potential_energy())
    assert (energies[0] - energies[1]) / 2e-3 == pytest.approx(slope, abs=0.02)


def test_the_gradient_of_a_force_loss_and_saving(model, tmp_path):
    structure = model.prepare(atoms_of(cases("structures")["Si"], model))

    def loss(params):
        return dk.sum(dk.square(model.predict(params, structure).forces))

    gradient = dk.grad(loss)(model.params)
    squared = sum(float(np.sum(dk.asnumpy(each, "f8") ** 2)) for each in gradient.values())
    step = 0.01 * float(loss(model.params)) / squared
    moved = [
        dk.tree_map(lambda p, g, s=sign: dk.muladd(g, s * step, p), model.params, gradient)
        for sign in (1, -1)
    ]
    assert float(loss(moved[0])) - float(loss(moved[1])) == pytest.approx(
        2 * step * squared, rel=0.02
    )
    tuned = atomistic.SevenNet.load(sevennet_checkpoint("sevennet-0"))
    tuned.params = moved[1]
    tuned.save(tmp_path / "tuned")
    again = atomistic.SevenNet.load(tmp_path / "tuned")
    assert float(again.energy(again.params, structure)) == float(tuned.energy(moved[1], structure))


def test_version_1_opens_whole(device):
    """A tiny model with random weights."""
    tiny = atomistic.SevenNet.load(DATA / "checkpoints" / "sevennet-v1.safetensors")
    expected = json.loads((DATA / "checkpoints" / "sevennet-v1.json").read_text())
    assert_close(
        tiny.atomic_energies(tiny.params, ase.Atoms("OH", [[0, 0, 0], [0, 0, 1]])),
        expected["energies"],
    )


def in_nanometres(repeats, pbc):
    atoms = bulk("Cu", a=0.361, cubic=True).repeat(repeats)
    atoms.pbc = pbc
    return atoms


@pytest.mark.parametrize(
    ("atoms", "message"),
    [
        (ase.Atoms("HOg", [[0, 0, 0], [0, 0, 2]]), "atom 1 is Og"),
        (ase.Atoms("H3", [[0, 0, 0], [0, 0, 2], [0, 0, 2]]), "atoms 1 and 2 overlap"),
        (ase.Atoms("H2", [[0, 0, 0], [0, 0, 3]], cell=[3, 3, 3], pbc=True), "overlap"),
        (ase.Atoms("H", [[0, np.nan, 0]]), "atom 0 is not finite"),
        (ase.Atoms("H", cell=[[3, 0, 0], [6, 0, 0], [0, 0, 3]], pbc=True), "singular"),
        (ase.Atoms("H", pbc=True), "singular"),
        (in_nanometres(3, pbc=True), "limit is 1,000"),
        (in_nanometres(20, pbc=False), "limit is 1,000"),
    ],
)
def test_impossible_structures(model, atoms, message):
    with pytest.raises(ValueError, match=message):
        atomistic.SevenNetCalculator(model).get_forces(atoms)


def test_open_directions_need_no_cell(model):
    chains = [
        ase.Atoms("C2", [[0, 0, 0], [0.2, 0, 1.2]], cell=cell, pbc=pbc)
        for cell, pbc in (([0, 0, 2.6], [0, 0, 1]), ([20, 20, 2.6], True))
    ]
    assert_close(*(atomistic.SevenNetCalculator(model).get_forces(chain) for chain in chains))


def test_files_that_are_refused(tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / "model.pth"
    for saved, message in (
        (Hostile(), "refers to (posix|nt).mkdir"),
        ({"weights": 1}, "not a SevenNet checkpoint"),
    ):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps(saved))
        with pytest.raises(ValueError, match=message):
            atomistic.SevenNet.load(path)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(sevennet_checkpoint("sevennet-0").read_bytes()[:5_000_000])
    with pytest.raises(ValueError, match="truncated"):
        atomistic.SevenNet.load(path)
    tiny = atomistic.SevenNet.load(DATA / "checkpoints" / "sevennet-v1.safetensors")
    write_torch_archive(path, tiny, readout_as_fcn=True)
    with pytest.raises(ValueError, match=r"unsupported architecture.*readout_as_fcn"):
        atomistic.SevenNet.load(path)


@pytest.mark.parametrize("pbc", [True, [True, True, False]])
@pytest.mark.parametrize("skew", [9, 300])
def test_a_skewed_cell_changes_nothing(model, pbc, skew):
    plain = bulk("NaCl", "rocksalt", a=5.64)
    plain.pbc = pbc
    plain.rattle(0.05, seed=0)
    skewed = plain.copy()
    skewed.cell = [[1, 0, 0], [skew, 1, 0], [0, skew, 1]] @ plain.cell.array
    for name in ("get_potential_energy", "get_forces", "get_stress"):
        found = (getattr(atomistic.SevenNetCalculator(model), name)(x) for x in (skewed, plain))
        assert_close(*found, 1e-4)


def test_options_that_do_not_exist_are_refused(model):
    with pytest.raises(TypeError, match="dispersion"):
        atomistic.SevenNetCalculator(model, dispersion=True)
    with pytest.raises(TypeError, match="dispersion"):
        atomistic.SevenNetCalculator(model, label="ours").set(dispersion=True)


def test_element_rows_name_the_rows_that_an_element_uses(model):
    slopes = dk.grad(model.energy)(model.params, ase.Atoms("Cu"))["shift"]
    assert np.flatnonzero(dk.asnumpy(slopes)).tolist() == [model.element_rows[29]]
    assert sorted(model.element_rows) == model.elements


def test_weights_that_are_not_finite_are_neither_saved_nor_loaded(device, tmp_path):
    tiny = atomistic.SevenNet.load(DATA / "checkpoints" / "sevennet-v1.safetensors")
    tiny.params["scale"] = dk.multiply(tiny.params["scale"], np.nan)
    with pytest.raises(ValueError, match="scale holds NaN"):
        tiny.save(tmp_path / "model")
    write_torch_archive(tmp_path / "model.pth", tiny)
    with pytest.raises(ValueError, match=r"model\.pth.*scale holds NaN"):
        atomistic.SevenNet.load(tmp_path / "model.pth")
