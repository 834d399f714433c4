"""`make test-lammps` runs these beside conda-forge's LAMMPS. Elsewhere most are skipped."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

from dpkernels.atomistic.ranks import share_of
from dpkernels.runtime import devices
from tests.atomistic.models import ThreeHops, atomistic, crystal, results_of, unpacked
from tests.support import ROOT, environment, host_only

needs_lammps = pytest.mark.skipif(
    importlib.util.find_spec("lammps") is None, reason="needs LAMMPS: run `make test-lammps`"
)
pytestmark = host_only
RANKS = ["-m", "tests.atomistic.lammps.ranks"]
INPUT = """
units ${units}
lattice diamond 5.0
region box block 0 2 0 1 0 1
create_box 2 box
create_atoms 1 box basis 2 2
mass * 28
pair_style dpkernels  # the model
pair_coeff * * Si ${second}
run 0
print "energy $(pe:%.12f)"
"""


def mpirun(*arguments, cwd=ROOT, **variables):
    """No `-m mpi4py`, which would end all ranks by itself."""
    launcher = [Path(sys.executable).with_name("mpirun"), "--allow-run-as-root", "--oversubscribe"]
    return subprocess.run(
        [*map(str, launcher), "--bind-to", "none", *map(str, arguments)],
        env=environment(**variables), cwd=cwd, capture_output=True, text=True, timeout=850,
    )  # fmt: skip


def expect_finished(done, ranks):
    assert done.stdout.count("has finished") == ranks, done.stdout + done.stderr


@needs_lammps
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_results_equal_ases_at_rest_and_in_motion(ranks):
    scenarios = ["cores", "agreement", "motion"]
    expect_finished(mpirun("-n", ranks, sys.executable, *RANKS, *scenarios), ranks)


@needs_lammps
def test_an_error_on_one_rank_ends_all():
    done = mpirun("-n", 2, sys.executable, *RANKS, "one_rank_fails")
    assert done.returncode and re.search("the ids [12] and [12] overlap", done.stderr)


@needs_lammps
def test_across_two_network_namespaces():
    """Each rank has its own host name and network, and the two meet only through a cable."""
    script = Path(__file__).with_name("two_hosts.sh")
    apart = ["unshare", "--map-root-user", "--net", "--uts"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"]).returncode:
        pytest.skip("this system does not let a user make namespaces")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [*apart, "bash", script, sys.executable, *RANKS, "motion"],
        env=environment(PATH=path), cwd=ROOT, capture_output=True, text=True, timeout=850,
    )  # fmt: skip
    expect_finished(done, 2)
    assert int(re.search(r"(\d+) bytes crossed", done.stdout)[1]) > 100_000


@needs_lammps
def test_the_command_runs_an_input_file(tmp_path):
    from ase.build import bulk

    (tmp_path / "in.silica").write_text(INPUT, "utf-8-sig", newline="\r\n")
    (tmp_path / "in.other").write_text(INPUT.replace("pair_style", "pair_style zero 3 #"))
    model = unpacked("mace-mpa.model")

    def run(ranks, name="in.silica", units="metal", second="O"):
        command = [sys.executable, "-m", "dpkernels", "lammps", "--head", "pbe", model, name]
        variables = ["-var", "units", units, "-var", "second", second]
        return mpirun("-n", ranks, *command, *variables, cwd=tmp_path)

    atoms = bulk("Si", a=5.0, cubic=True)
    atoms.numbers[atoms.positions.tolist().index([0, 2.5, 2.5])] = 8
    wanted = results_of(atomistic.MACECalculator(model, head="pbe"), atoms.repeat((2, 1, 1)))
    for ranks in (1, 2):
        done = run(ranks)
        assert done.returncode == 0, done.stdout + done.stderr
        energy = float(re.search(r"(?m)^energy (\S+)", done.stdout)[1])
        assert energy == pytest.approx(wanted["energy"], abs=1e-4)
    for ranks, changes, message in (
        (1, {"units": "real"}, "dpkernels: LAMMPS has `units real`"),
        (2, {"second": "Fe"}, "does not know 'Fe'; give each atom type one of: H O Si"),
        (1, {"name": "in.other"}, "does not use the model"),
    ):
        done = run(ranks, **changes)
        assert done.returncode and message in done.stderr


@needs_lammps
def test_mistakes_name_their_cure():
    from tests.atomistic.lammps.ranks import ELEMENTS, instance, upright

    atoms, attach = upright(crystal()), atomistic.lammps.attach
    with pytest.raises(ValueError, match="start the input with `units metal`"):
        attach(instance(atoms, unit_style="real"), ThreeHops(), ELEMENTS)
    with pytest.raises(ValueError, match="does not know 'Sx'; give each atom type one of: H O Si"):
        attach(instance(atoms), ThreeHops(), ["Sx", "O", "H"])
    with pytest.raises(ValueError, match="an element for each of 3 atom types"):
        attach(instance(atoms), ThreeHops(), ["Si"])


@needs_lammps
def test_a_rank_takes_more_atoms_than_ml_iaps_pairs_would_allow():
    from tests.atomistic.lammps.ranks import ELEMENTS, instance, upright

    cell = upright(crystal())
    style = atomistic.lammps.attach(lmp := instance(cell), ThreeHops(), ELEMENTS)
    lmp.commands_list(["replicate 30 30 30", "run 0"])
    wanted = 30**3 * results_of(style.calculator, cell)["energy"]
    assert lmp.get_thermo("pe") == pytest.approx(wanted, 1e-10)


def test_a_lammps_without_the_coupling_names_the_cure():
    settings = {"units": "metal", "ntypes": 1, "box_exist": 1}
    plain = types.SimpleNamespace(
        installed_packages=["MANYBODY"], extract_global=settings.get, extract_setting=settings.get
    )
    with pytest.raises(RuntimeError, match=r"lacks the package ML-IAP.*conda-forge lammps"):
        atomistic.lammps.attach(plain, ThreeHops(), ["Si"])


def test_ranks_share_cores_and_take_gpus_in_turn(monkeypatch):
    assert [share_of([[*range(7)]] * 3, n) for n in range(3)] == [[0, 1], [2, 3], [4, 5, 6]]
    assert [share_of([[0, 1]] * 4, n) for n in range(4)] == [[0], [0], [1], [1]]
    assert [share_of([[0, 1], [2, 3], [0, 1]], n) for n in range(3)] == [[0], [2, 3], [1]]
    cards = [types.SimpleNamespace(filter_string=f"cuda:gpu:{n}") for n in range(3)]
    monkeypatch.setattr(devices, "devices", lambda _: cards)
    assert [devices.device_in_turn(n) for n in range(4)] == [*cards, cards[0]]
