import copy

import numpy as np
import pytest

import dpkernels as dk
from dpkernels.atomistic import calculator as calculator_module
from dpkernels.atomistic.neighbours import candidates
from dpkernels.kernels.store import bundle
from dpkernels.o3.product import tabulated
from tests.atomistic.models import ase, assert_results, atomistic, crystal, mace, results_of
from tests.support import assert_close, assert_equal, sevennet_checkpoint

bulk = pytest.importorskip("ase.build").bulk


@pytest.fixture
def model():
    return mace("mpa", dk.default_device(), head="scan")


def searches(calculator):
    return int(calculator._memory.neighbours.found.states[0, candidates.SEARCHES])


def history():
    atoms = crystal((1, 2, 2))
    for step in range(6):
        atoms.rattle(0.05, seed=step)
        yield atoms
    atoms.positions[3] += [0.9, 0.4, 0]
    yield atoms
    atoms.positions[5] += 7 * atoms.cell[1]
    yield atoms
    atoms.set_cell(atoms.cell * 0.98, scale_atoms=True)
    yield atoms
    atoms.set_cell(atoms.cell * 0.8, scale_atoms=True)
    yield atoms
    atoms.numbers[:] = 14
    yield atoms
    atoms.pbc = [True, False, True]
    yield atoms
    yield atoms[:-3]


def test_no_bit_depends_on_what_came_before(model):
    seasoned, fresh = atomistic.MACECalculator(model), atomistic.MACECalculator(model, skin=0)
    counts = []
    for atoms in history():
        fresh._memory = None
        found, wanted = results_of(seasoned, atoms), results_of(fresh, atoms)
        for name in wanted:
            assert_equal(found[name], wanted[name])
        counts.append(searches(seasoned))
    assert 3 <= max(counts) <= 6


def test_dynamics_conserves_energy():
    from ase import units
    from ase.md.verlet import VelocityVerlet

    atoms = bulk("NaCl", "rocksalt", a=5.64, cubic=True)
    atoms.calc = atomistic.SevenNetCalculator(
        sevennet_checkpoint("sevennet-0"), skin=0.2, splines=True
    )
    spread = np.sqrt(atoms.get_masses() * units.kB * 1500)[:, None]
    atoms.set_momenta(spread * np.random.default_rng(0).standard_normal((8, 3)))
    run = VelocityVerlet(atoms, units.fs).irun(60)
    total, kinetic = np.array(
        [(atoms.get_total_energy(), atoms.get_kinetic_energy()) for _ in run]
    ).T
    assert np.ptp(total) < 1e-3 * np.ptp(kinetic)
    assert 2 < searches(atoms.calc) < 20


def test_the_splines_error(device):
    """The manual states this bound."""
    atoms = bulk("Si", cubic=True).repeat((2, 1, 1))
    atoms.numbers[::3], atoms.numbers[1::5] = 8, 1
    atoms.rattle(0.3, seed=0)
    model = atomistic.SevenNet.load(sevennet_checkpoint("sevennet-0"))
    found, exact = (
        results_of(atomistic.SevenNetCalculator(model, splines=flag), atoms)
        for flag in (True, False)
    )
    assert_results(found, exact, 1e-4)


def uses_splines(calculator, atoms):
    with dk.profile() as profile:
        calculator.calculate(atoms)
    return any(event.name == "sum_by_sender" for event in profile.events)


@pytest.mark.skipif(bundle.recording() is not None, reason="a bundle gets both ways")
def test_splines_are_the_default_from_24_atoms_on():
    calculator = atomistic.SevenNetCalculator(sevennet_checkpoint("sevennet-0"))
    silicon = bulk("Si", cubic=True).repeat((3, 1, 1))
    assert uses_splines(calculator, silicon) and not uses_splines(calculator, silicon[:23])


@pytest.mark.parametrize("gain", [1, 2, 4])
def test_sharp_networks_get_finer_knots_or_none(gain):
    model, atoms = copy.deepcopy(mace("mp", dk.default_device())), crystal()
    calculator = atomistic.MACECalculator(model, splines=True)
    calculator.calculate(atoms)
    for name in ("layer0.radial0", "layer0.radial1", "layer1.radial0", "layer1.radial1"):
        model.params[name] *= gain
    exact = dk.asnumpy(model.predict(model.params, atoms).forces)
    assert_close(calculator.evaluate([atoms])[0]["forces"], exact, 2e-5)
    assert_close(calculator.get_forces(atoms), exact, 2e-5)


def test_a_result_does_not_depend_on_its_companions():
    calculator = atomistic.SevenNetCalculator(sevennet_checkpoint("sevennet-mf-0"), modal="PBE")
    pair = ase.Atoms("CuO", [[0, 0, 0], [0, 0, 0.95]])
    for copies in (15, 60):
        found = calculator.evaluate([pair] * copies)[0]
        assert_close(found["forces"], calculator.get_forces(pair), 5e-6)


def test_a_calculator_keeps_the_models_precision():
    model = mace("mp", dk.default_device(), "float64")
    assert atomistic.MACECalculator(model).model is model


def test_changed_parameters_are_never_answered_from_the_last_result():
    model, atoms = copy.deepcopy(mace("mp", dk.default_device())), crystal()
    atoms.calc = atomistic.MACECalculator(model)
    start = atoms.get_potential_energy()
    with dk.profile() as profile:
        atoms.get_forces()
    assert {event.name for event in profile.events} <= {"digest"}
    model.params = {**model.params, "shift": model.params["shift"] + 1}
    assert atoms.get_potential_energy() - start == pytest.approx(len(atoms), 1e-5)
    model.params["shift"] += 1
    assert atoms.calc.get_potential_energy() - start == pytest.approx(2 * len(atoms), 1e-5)


def test_the_backward_pass_in_several_spans(device, monkeypatch):
    atoms, model = crystal((3, 4, 4), seed=1), mace("mpa", device, head="scan")
    whole = atomistic.MACECalculator(model).get_forces(atoms)
    monkeypatch.setattr(tabulated, "SCRATCH_BYTES", 90_000)
    with dk.profile() as profile:
        parts = atomistic.MACECalculator(model).get_forces(atoms)
    assert sum(event.name == "sum_by_sender" for event in profile.events) > 2
    assert_close(parts, whole)


def test_evaluate(model, monkeypatch):
    molecule = ase.Atoms("OH", [[0, 0, 0], [0, 0, 1]])
    structures = [crystal(), ase.Atoms("H"), crystal((2, 1, 1), 1), molecule, crystal(seed=2)]
    structures[-1].pbc = [True, False, True]
    calculator = atomistic.MACECalculator(model)
    wanted = [results_of(calculator, atoms) for atoms in structures]
    for most in (1000, 6):
        monkeypatch.setattr(calculator_module, "_BATCH_ATOMS", most)
        for found, each in zip(calculator.evaluate(iter(structures)), wanted, strict=True):
            assert found.keys() == each.keys()
            assert_results(found, each, 5e-5)
    assert calculator.evaluate([]) == []
    for wrong, message in (
        (ase.Atoms("He"), "structure 5: atom 0 is He"),
        (ase.Atoms("H2"), "structure 5: atoms 0 and 1 overlap"),
        (ase.Atoms(), "structure 5: the structure has no atoms"),
    ):
        with pytest.raises(ValueError, match=message):
            calculator.evaluate([*structures, wrong])


def test_a_batch_for_training(model):
    structures = [crystal(), crystal((2, 1, 1), 1)]
    batch = model.batch(structures)
    found, apart = (
        model.predict(model.params, batch),
        [model.predict(model.params, x) for x in structures],
    )
    assert_close(found.forces, np.concatenate([dk.asnumpy(each.forces) for each in apart]))
    assert_close(found.virial, [dk.asnumpy(each.virial) for each in apart])
    assert_close(model.energy(model.params, batch), [dk.asnumpy(x.energies).sum() for x in apart])


def test_changed_parameters_reach_the_splines():
    model, atoms = copy.deepcopy(mace("mp", dk.default_device())), crystal()
    calculator = atomistic.MACECalculator(model, splines=True)
    before = results_of(calculator, atoms)["forces"]
    dk.multiply(matrix := model.params["layer0.radial1"], 2, out=matrix)
    after = results_of(calculator, atoms)["forces"]
    assert_close(after, dk.asnumpy(model.predict(model.params, atoms).forces), 1e-3)
    assert np.abs(after - before).max() > 0.01


def test_dispersion_is_added_by_ase(model):
    from ase.calculators.mixing import SumCalculator

    dispersion = pytest.importorskip("dftd3.ase").DFTD3(method="PBE", damping="d3bj")
    ours, atoms = atomistic.MACECalculator(model), crystal()
    atoms.calc = SumCalculator([ours, dispersion])
    for name in ("get_potential_energy", "get_forces", "get_stress"):
        own, added = getattr(ours, name)(atoms), getattr(dispersion, name)(atoms)
        assert np.abs(added).max() > 1e-3
        assert_close(getattr(atoms, name)() - own, added)


def test_bad_options(model):
    with pytest.raises(ValueError, match="skin"):
        atomistic.MACECalculator(model, skin=-1)
    with pytest.raises(TypeError, match="expected a Potential"):
        atomistic.PotentialCalculator("7net-0")


def test_a_new_architecture_is_equivariant(rng):
    from dpkernels import o3
    from examples.own_potential import PowerSpectrum

    atoms, calculator = crystal(), atomistic.PotentialCalculator(PowerSpectrum([1, 8, 14]))
    turned, rotation = atoms[::-1], -o3.random_rotation(rng)
    turned.set_cell(atoms.cell.array @ rotation.T, scale_atoms=True)
    turned.translate([0.3, 9, -2])
    before, after = calculator.evaluate([atoms, turned])
    assert_close(after["energies"][::-1], before["energies"], 1e-4)
    assert_close(after["forces"][::-1], before["forces"] @ rotation.T, 1e-4)
    assert np.abs(before["forces"]).max() > 0.01
