import numpy as np
import pytest

import dpkernels as dk
from tests.atomistic.models import (
    ThreeHops,
    ase,
    assert_results,
    atomistic,
    crystal,
    mace,
    results_of,
)
from tests.support import assert_equal

units = pytest.importorskip("ase.units")
constraints = pytest.importorskip("ase.constraints")
dynamics = atomistic.dynamics
BATH = {"temperature_K": 900, "friction": 0.05 / units.fs, "seed": 3}


@pytest.fixture
def calculator():
    return atomistic.PotentialCalculator(ThreeHops(), skin=0.3)


def hot(repeats=(1, 2, 2), seed=0, kelvin=2000):
    atoms = crystal(repeats, seed)
    atoms.set_masses(np.resize([28, 17, 4, 29], len(atoms)))
    spread = np.sqrt(atoms.get_masses() * units.kB * kelvin)[:, None]
    atoms.set_momenta(spread * np.random.default_rng(seed).standard_normal((len(atoms), 3)))
    return atoms


def by_ase(calculator, atoms, steps, timestep):
    from ase.md.verlet import VelocityVerlet

    atoms = atoms.copy()
    atoms.calc = calculator
    VelocityVerlet(atoms, timestep).run(steps)
    return atoms


def test_constant_energy_is_ases_velocity_verlet(device):
    calculator = atomistic.PotentialCalculator(ThreeHops(device), skin=0.3)
    structures = [hot(), hot((1, 1, 1), 1), hot((2, 1, 1), 2)]
    structures[1].pbc, structures[2].pbc = False, [True, False, True]
    structures[0].set_constraint(constraints.FixAtoms([1, 5]))
    before = [atoms.copy() for atoms in structures]
    frames = list(dynamics(calculator, structures, 25, units.fs, every=10))
    assert [frame[0].info["step"] for frame in frames] == [10, 20, 25] and structures == before
    for found, atoms in zip(frames[-1], structures, strict=True):
        wanted = by_ase(calculator, atoms, 25, units.fs)
        np.testing.assert_allclose(found.positions, wanted.positions, rtol=0, atol=1e-10)
        np.testing.assert_allclose(found.get_momenta(), wanted.get_momenta(), rtol=0, atol=1e-9)
        assert_results(found.calc.results, results_of(calculator, wanted), 1e-8)


def test_atoms_that_gather_outgrow_the_room_for_edges(calculator):
    atoms = ase.Atoms("Si216", np.indices((6, 6, 6)).reshape(3, -1).T * 3.9, masses=[1e5] * 216)
    atoms.set_velocities((atoms.positions.mean(0) - atoms.positions) / (100 * units.fs))
    ((found, _),) = dynamics(calculator, [atoms, hot()], 50, units.fs)
    wanted = by_ase(calculator, atoms, 50, units.fs)
    np.testing.assert_allclose(found.positions, wanted.positions, rtol=0, atol=1e-9)
    assert len(calculator.model.prepare(found).vectors) > 3000


def test_the_host_meets_the_device_only_at_frames(calculator):
    reads = []
    for every in (2, 20):
        frames = dynamics(calculator, hot(kelvin=300), 2 * every, units.fs / 2, every)
        next(frames)
        with dk.profile() as profile:
            next(frames)
        reads.append(sum(event.name in ("read", "write") for event in profile.events))
    assert reads[0] > 0 and reads[1] <= reads[0] + 3


@pytest.mark.parametrize("bath", [{}, BATH])
def test_resuming_continues_bit_for_bit(bath, tmp_path):
    import ase.io

    calculator = atomistic.MACECalculator(mace("mp", dk.default_device()))
    first, *_, last = dynamics(calculator, hot(), 30, units.fs, 10, **bath)
    ase.io.write(tmp_path / "frame.traj", first)
    *_, again = dynamics(calculator, ase.io.read(tmp_path / "frame.traj"), 20, units.fs, 10, **bath)
    assert_equal(again.positions, last.positions)
    assert_equal(again.get_momenta(), last.get_momenta())
    (seldom,) = dynamics(calculator, hot(), 30, units.fs, **bath)
    np.testing.assert_allclose(seldom.positions, last.positions, rtol=0, atol=1e-6)


def test_langevin_reaches_the_temperature_with_noise_of_its_own(device):
    calculator = atomistic.PotentialCalculator(ThreeHops(device))
    gas = ase.Atoms("HSi" * 500, np.indices((10, 10, 10)).reshape(3, -1).T * 50.0)
    bath = {**BATH, "friction": 0.2 / units.fs}
    (early, _), (late, twin) = dynamics(calculator, [gas, gas], 40, units.fs, 20, **bath)
    (other,) = dynamics(calculator, gas, 40, units.fs, **{**bath, "seed": 4})
    scaled = [
        x.get_momenta() / np.sqrt(x.get_masses() * units.kB * 900)[:, None]
        for x in (late, early, twin, other)
    ]
    assert np.allclose([scaled[0][::2].var(), scaled[0][1::2].var()], 1, atol=0.12)
    assert np.abs(np.corrcoef(np.hstack(scaled).T) - np.eye(12)).max() < 0.13


def test_friction_slows_at_its_rate(calculator):
    atom = ase.Atoms("Si", momenta=[[1, 2, 3]])
    (found,) = dynamics(calculator, atom, 10, 0.1, temperature_K=0, friction=0.5)
    np.testing.assert_allclose(found.get_momenta(), atom.get_momenta() * np.exp(-0.5))


def test_a_run_that_blows_up_names_the_step(calculator):
    pair = ase.Atoms("H2", [[0, 0, 0], [0, 0, 7.3]], velocities=[[0, 0, 0], [0, 0, -0.9]])
    frames = dynamics(calculator, [hot(kelvin=0)[:1], pair], 100, 1.0, every=4)
    assert next(frames)[1].info["step"] == 4
    with pytest.raises(RuntimeError, match=r"structure 1 blew up at step [678]: an atom moved"):
        list(frames)
    pair.positions[1, 2], pair.arrays["masses"] = 4.5, np.full(2, 1e12)
    pair.set_velocities([[0, 0, 0], [0, 0, -0.9]])
    with pytest.raises(RuntimeError, match="the run blew up at step 5: atoms 0 and 1 overlap"):
        list(dynamics(calculator, pair, 100, 1.0))


def test_a_bad_index_in_a_model_raises_between_frames():
    class Tabled(atomistic.Potential):
        def site_energies(self, params, edges):
            rows = dk.astype(dk.stop_gradient(edges.lengths), "i8")
            return edges.sum(dk.take(params["table"], rows) * edges.lengths)[:, 0]

    calculator = atomistic.PotentialCalculator(Tabled({"table": np.zeros(3)}, [1], 4.0))
    pair = ase.Atoms("H2", [[0, 0, 0], [0, 0, 2]], velocities=[[0, 0, 0], [0, 0, 0.3]])
    with pytest.raises(IndexError, match="out of range"):
        list(dynamics(calculator, pair, 20, 1.0))
    pair.positions[1, 2] = 3.5
    with pytest.raises(IndexError, match="out of range"):
        calculator.get_forces(pair)


def test_bad_arguments(calculator):
    tied = hot()
    tied.set_constraint(constraints.FixBondLength(0, 1))
    for changes, error, message in (
        ({"atoms": tied}, ValueError, "only FixAtoms"),
        ({"atoms": ase.Atoms("He")}, ValueError, "atom 0 is He"),
        ({"atoms": ase.Atoms("H", masses=[0])}, ValueError, "positive masses"),
        ({"atoms": []}, ValueError, "at least one"),
        ({"temperature_K": 300}, ValueError, "both temperature_K and friction"),
        ({"timestep": np.nan}, ValueError, "timestep must be finite"),
        ({"every": 0}, ValueError, "every must be at least 1"),
        ({"steps": 1e3}, TypeError, "steps must be an integer"),
        ({"calculator": calculator.model}, TypeError, "expected a PotentialCalculator"),
    ):
        with pytest.raises(error, match=message):
            dynamics(
                **{"calculator": calculator, "atoms": hot(), "steps": 1, "timestep": 1, **changes}
            )
