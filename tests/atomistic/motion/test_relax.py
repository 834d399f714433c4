import numpy as np
import pytest

import dpkernels as dk
from dpkernels.atomistic.motion import batch, relaxation
from tests.atomistic.models import ThreeHops, ase, assert_results, atomistic, crystal, results_of
from tests.support import assert_equal, sevennet_checkpoint

build = pytest.importorskip("ase.build")
constraints = pytest.importorskip("ase.constraints")
relax = atomistic.relax
TRACES = []


class Springs(atomistic.Potential):
    """A smooth well for each pair."""

    def __init__(self, device=None, dtype="float64"):
        super().__init__({"depth": np.ones(1)}, [14, 1, 8], 3.5, device, dtype)

    def site_energies(self, params, edges):
        TRACES.append(None)
        decay = dk.exp(1.5 * (2.5 - edges.lengths))
        well = (decay - 2) * decay * atomistic.polynomial_cutoff(edges.lengths, self.cutoff, 6)
        return edges.sum(well * params["depth"])[:, 0]


def close_packed(count, sides=(3.4, 3.7)):
    rng, found = np.random.default_rng(0), []
    for _ in range(count):
        atoms = build.bulk("Si", "fcc", a=rng.uniform(*sides)).repeat(rng.integers(1, 4, 3))
        atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.02, (3, 3))), scale_atoms=True)
        atoms.rattle(0.08, rng=rng)
        found.append(atoms)
    return found


def largest_force(calculator, atoms, cell):
    from ase.filters import FrechetCellFilter

    atoms = atoms.copy()
    atoms.calc = calculator
    return np.linalg.norm((FrechetCellFilter(atoms) if cell else atoms).get_forces(), axis=1).max()


@pytest.mark.parametrize("cell", [False, True])
def test_results_are_minima_whatever_the_batch(device, cell):
    calculator, structures = atomistic.PotentialCalculator(Springs(device)), close_packed(9)
    structures[0].cell[2] += 6 * structures[0].cell[0]
    before = [atoms.copy() for atoms in structures]
    found = relax(calculator, iter(structures), 1e-4, cell=cell, batch_atoms=32, progress=False)
    assert structures == before and structures[0].calc is None
    for atoms, start in zip(found, structures, strict=True):
        assert atoms.info["converged"] is True and atoms.info["steps"] < 80
        assert largest_force(calculator, atoms, cell) < 1e-4
        assert_results(atoms.calc.results, results_of(calculator, atoms), 1e-10)
        assert np.array_equal(atoms.cell, start.cell) != cell
    for atoms, other in zip(found, relax(calculator, structures, 1e-4, cell=cell, progress=False)):
        np.testing.assert_allclose(atoms.positions, other.positions, rtol=0, atol=1e-8)


def test_sevennet_finds_ases_minimum():
    from ase.filters import FrechetCellFilter
    from ase.optimize import BFGS

    calculator = atomistic.SevenNetCalculator(sevennet_checkpoint("sevennet-0"))
    atoms = build.bulk("NaCl", "rocksalt", a=5.3).repeat((2, 1, 1))
    atoms.rattle(0.1, seed=0)
    found, atoms.calc = relax(calculator, atoms, 2e-3, cell=True, progress=False), calculator
    (theirs := BFGS(FrechetCellFilter(atoms), logfile=None)).run(2e-3)
    assert found.get_potential_energy() == pytest.approx(atoms.get_potential_energy(), abs=1e-4)
    assert found.get_volume() == pytest.approx(atoms.get_volume(), 2e-3)
    assert found.info["converged"] and found.info["steps"] <= theirs.nsteps


def test_structures_join_with_no_new_trace():
    counts = []
    for count in (4, 30):
        calculator = atomistic.PotentialCalculator(Springs())
        TRACES.clear()
        relax(calculator, close_packed(count), cell=True, batch_atoms=32, progress=False)
        counts.append(len(TRACES))
    assert counts[1] <= counts[0] + 1


def test_cells_that_shrink_outgrow_the_room_for_edges():
    calculator = atomistic.PotentialCalculator(Springs(), skin=0)
    chains = [ase.Atoms("Si", cell=[3.3, 3.6, 3.6], pbc=True).repeat(3) for _ in range(3)]
    for atoms in chains:
        atoms.set_cell(atoms.cell + np.array([[0, 0, 0], [1.6, -0.7, 0], [1.6, 1, -0.9]]) * 3, True)
    for atoms in relax(calculator, chains, cell=True, batch_atoms=54, progress=False):
        assert atoms.info["converged"] and largest_force(calculator, atoms, True) < 0.05
        assert len(calculator.model.prepare(atoms).vectors) > 1.3 * len(
            calculator.model.prepare(chains[0]).vectors
        )


def test_fixed_atoms_and_open_directions_stay():
    calculator = atomistic.PotentialCalculator(Springs())
    slab = build.fcc111("Si", (2, 2, 3), a=3.7, vacuum=5)
    slab.rattle(0.05, seed=0)
    slab.set_constraint(constraints.FixAtoms(range(4)))
    still, strained = (relax(calculator, slab, 1e-3, cell=x, progress=False) for x in (False, True))
    assert_equal(still.positions[:4], slab.positions[:4])
    assert still.info["converged"] and abs(still.get_forces(apply_constraint=False)).max() > 0.1
    np.testing.assert_allclose(strained.cell[2], slab.cell[2], atol=1e-12)
    scaled = [x.get_scaled_positions(False)[:4] for x in (strained, slab)]
    np.testing.assert_allclose(*scaled, atol=1e-12)
    assert strained.info["converged"] and strained.cell[0, 0] < slab.cell[0, 0] - 0.1
    slab.set_constraint(constraints.FixBondLength(0, 1))
    with pytest.raises(ValueError, match="structure 1 has the constraint FixBondLength"):
        relax(calculator, [still, slab], progress=False)


def test_too_few_steps_give_the_best_point_so_far():
    calculator, atoms = atomistic.PotentialCalculator(ThreeHops()), crystal((1, 2, 2))
    found = [relax(calculator, atoms, 1e-9, steps, progress=False) for steps in range(6)]
    assert_equal(found[0].positions, atoms.positions)
    assert [x.info for x in found] == [{"converged": False, "steps": n} for n in range(6)]
    assert (np.diff([x.get_potential_energy() for x in found]) <= 0).all()
    assert_results(found[-1].calc.results, results_of(calculator, found[-1]), 1e-10)


def test_bad_structures_spoil_no_other():
    class Treacherous(Springs):
        """Hydrogen collapses, and oxygen has no energy."""

        def site_energies(self, params, edges):
            pull = edges.sum(dk.log(edges.lengths / 3.5))[:, 0]
            found = dk.where(edges.species == 1, pull, super().site_energies(params, edges))
            return dk.where(edges.species == 2, np.nan, found)

    calculator, good = atomistic.PotentialCalculator(Treacherous()), close_packed(3)
    bad = {
        "atom 0 is He": ase.Atoms("He"),
        "no atoms": ase.Atoms(),
        "atoms 0 and 1 overlap": ase.Atoms("Si2"),
        "not finite": ase.Atoms("O"),
        "in a cube as wide as the cutoff": ase.Atoms("H", cell=[1, 1, 1], pbc=True),
        "overlap": ase.Atoms("H2", [[0, 0, 0], [0, 0, 1]]),
    }
    found = relax(calculator, [*bad.values(), *good], cell=True, progress=False)
    for cause, atoms in zip(bad, found):
        assert cause in atoms.info["error"] and not atoms.info["converged"] and atoms.calc is None
    for atoms, alone in zip(found[len(bad) :], relax(calculator, good, cell=True, progress=False)):
        assert atoms.info == alone.info and np.allclose(atoms.positions, alone.positions)
    reports = calculator.evaluate([*list(bad.values())[:4], *good], errors="report")
    assert all(cause in report["error"] for cause, report in zip(bad, reports[:4]))
    assert_results(reports[-1], results_of(calculator, good[-1]), 1e-10)


def test_ctrl_c_keeps_what_has_finished(monkeypatch, capsys):
    calculator, structures, steps = (
        atomistic.PotentialCalculator(Springs()),
        close_packed(12),
        iter(range(10)),
    )
    whole, step = relax(calculator, structures, batch_atoms=32), batch.Batch.step
    assert "12/12" in capsys.readouterr().err

    def interrupted(*arguments):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        step(*arguments)

    monkeypatch.setattr(batch.Batch, "step", interrupted)
    with pytest.warns(UserWarning, match="interrupted"):
        found = relax(calculator, structures, batch_atoms=32, progress=False)
    assert 0 < sum(atoms.info["converged"] for atoms in found) < len(found) == 12
    for atoms, wanted in zip(found, whole):
        assert atoms == wanted if atoms.info["converged"] else atoms.info["error"] == "interrupted"


def test_the_batch_follows_free_memory(monkeypatch):
    calculator, rooms = atomistic.PotentialCalculator(Springs()), []
    monkeypatch.setattr(
        relaxation._Relaxation, "run", lambda self: rooms.append(self._batch.room[0])
    )
    assert dk.default_device().free_bytes() > 10**8
    for free in (10**10, 10**6):
        monkeypatch.setattr(type(dk.default_device()), "free_bytes", lambda self, free=free: free)
        relax(calculator, close_packed(40), progress=False)
    assert rooms[0] >= 64 and rooms[1] == 32
