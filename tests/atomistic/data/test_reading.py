import gzip
import re
import warnings

import numpy as np
import pytest

from tests.atomistic.models import ase, atomistic, crystal

io = pytest.importorskip("ase.io")
read_dataset = atomistic.read_dataset
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def labels(number):
    rng = np.random.default_rng(number)
    stress = rng.standard_normal((3, 3))
    return -10.0 - number, rng.standard_normal((4, 3)), stress + stress.T


def frames(energy="REF_energy", forces="REF_forces", stress="REF_stress", count=5):
    found = [crystal(seed=n) for n in range(count)]
    for number, atoms in enumerate(found):
        atoms.info[energy], atoms.arrays[forces], atoms.info[stress] = labels(number)
        if "virial" in stress.lower():
            atoms.info[stress] *= -atoms.cell.volume
    return found


def as_results():
    from ase.calculators.singlepoint import SinglePointCalculator

    found = [crystal(seed=n) for n in range(5)]
    for number, atoms in enumerate(found):
        results = dict(zip(("energy", "forces", "stress"), labels(number)))
        atoms.calc = SinglePointCalculator(atoms, free_energy=0.5, energies=np.ones(4), **results)
    return found


def written(folder, structures, name="data.xyz"):
    io.write(path := folder / name, structures)
    return path


def expect_clean(data):
    assert len(data) == 5
    for number, example in enumerate(data):
        np.testing.assert_allclose(
            example.atoms.positions, crystal(seed=number).positions, atol=1e-7
        )
        for found, wanted in zip((example.energy, example.forces, example.stress), labels(number)):
            np.testing.assert_allclose(found, wanted, atol=1e-7)
        assert example.weight == 1 and example.atoms.calc is None


@pytest.mark.parametrize(
    "keys", [(), ("REF_energy", "REF_forces", "REF_virials"), ("Energy", "force", "virial")]
)
def test_the_usual_keys(tmp_path, keys):
    expect_clean(read_dataset(written(tmp_path, frames(*keys))))


@pytest.mark.parametrize("name", ["a.extxyz", "a.traj", "a.db", "a.xyz.gz"])
def test_a_calculators_results_in_any_format(tmp_path, name):
    expect_clean(read_dataset(written(tmp_path, as_results(), name)))
    expect_clean(read_dataset(as_results()))


def test_files_as_people_save_them(tmp_path):
    text = written(tmp_path, frames()).read_text()
    for name, changed in {
        "marked.xyz": "\ufeff" + text,
        "windows.XYZ": text.replace("\n", "\r\n"),
        "run@300K.xyz": text,
        "unknown.txt": text,
        "blank.xyz": "\n" + text.replace("\n4\n", "\n\n  \n# more\n4\n") + "\n\n",
        "unended.xyz": text.rstrip(),
    }.items():
        (tmp_path / name).write_bytes(changed.encode())
        expect_clean(read_dataset(str(tmp_path / name)))
    (tmp_path / "marked.xyz.gz").write_bytes(gzip.compress(f"\ufeff{text}".encode()))
    assert len(read_dataset([tmp_path / "marked.xyz.gz", tmp_path / "blank.xyz"])) == 10


@pytest.mark.parametrize("name", ["cut.xyz", "cut.traj"])
def test_a_file_that_is_cut_anywhere_gives_whole_frames_or_an_error(tmp_path, name):
    whole = written(tmp_path, as_results(), name).read_bytes()
    refused = 0
    for end in [*range(len(whole) - 30, len(whole) - 1), *range(1, len(whole), 37)]:
        (tmp_path / name).write_bytes(whole[:end])
        try:
            data = read_dataset(tmp_path / name)
        except ValueError as error:
            refused += 1
            assert re.search(rf"{name}(, frame \d|:| holds)", str(error))
        else:
            assert name == "cut.xyz" and re.search(b"[\r\n]", whole[end - 1 : end + 1])
            np.testing.assert_allclose(data[-1].forces, labels(len(data) - 1)[1], atol=1e-7)
    assert refused > 30


def test_other_keys_are_taken_by_name_and_never_left_in_silence(tmp_path):
    path = written(tmp_path, frames("dft_energy", "dft_forces", "dft_virial"))
    named = {"energy_key": "dft_energy", "forces_key": "dft_forces"}
    for key in ("virial_key", "stress_key"):
        expect_clean(read_dataset(path, **named, **{key: "dft_virial"}))
    with pytest.raises(ValueError, match=r"data.xyz, frame 0: .* stress_key='dft_virial'"):
        read_dataset(path, **named)
    assert read_dataset(path, **named, ignore="dft_virial")[0].stress is None
    with pytest.raises(ValueError, match="no frame has 'E'; the frames have dft_energy"):
        read_dataset(path, energy_key="E")
    predicted = frames()
    predicted[3].info.update(MACE_energy=1.0, temperature=300)
    with pytest.warns(UserWarning, match="not used: ..MACE_energy.."):
        assert "not used: MACE_energy, temperature" in str(read_dataset(predicted))


def test_two_keys_must_agree(tmp_path):
    both = as_results()
    for atoms, other in zip(both, frames(stress="REF_virials")):
        atoms.info.update(other.info)
    expect_clean(read_dataset(written(tmp_path, both)))
    both[2].info["REF_energy"] += 0.01
    with pytest.raises(ValueError, match="frame 2: REF_energy and energy give different values"):
        read_dataset(path := written(tmp_path, both))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expect_clean(read_dataset(path, energy_key="energy"))
    both[1].info["REF_virials"] *= -1
    with pytest.raises(ValueError, match="structure 1: REF_virials and stress give different"):
        read_dataset(both)


def test_weights_missing_labels_and_isolated_atoms(tmp_path):
    mixed = frames()
    mixed[0].info.update(config_weight=0, REF_energy=np.nan)
    mixed[1].info.update(config_weight=2, config_virials_weight=0.25, config_type="surface")
    del mixed[2].info["REF_energy"], mixed[3].arrays["REF_forces"]
    lone = ase.Atoms("O", info={"config_type": "IsolatedAtom", "REF_energy": -2.5})
    data = read_dataset(written(tmp_path, [lone, *mixed, lone]))
    assert [x.weights for x in data] == [[0, 0, 0], [2, 2, 0.5], [0, 1, 1], [1, 0, 1], [1, 1, 1]]
    assert data[2].energy is data[3].forces is None
    assert data.isolated == data[1:].isolated == (data[[4]] + data[:1]).isolated == {8: -2.5}
    assert str(data).splitlines() == [
        "5 frames of 20 atoms in all",
        "  elements: H O Si",
        "  labels: energy 4, forces 4, stress 5",
        "  config types: Default 4, surface 1",
        "  isolated atoms: O",
        "  left out, with no label or a weight of 0: 1",
    ]


def test_bad_frames_are_named(tmp_path):
    for changes, message in (
        ({"REF_energy": np.inf}, "its energy is not finite"),
        ({"REF_energy": "failed"}, "REF_energy is 'failed'"),
        ({"REF_stress": np.ones(3)}, r"REF_stress is of shape \(3,\)"),
        ({"config_weight": -1}, "config_weight is -1"),
        ({"config_type": "IsolatedAtom"}, "needs one atom"),
        ({"head": "scan"}, "choose with head="),
    ):
        changed = frames()
        changed[0].info["head"] = "pbe"
        changed[3].info.update(changes)
        with pytest.raises(ValueError, match=f"data.xyz, frame 3: .*{message}"):
            read_dataset(path := written(tmp_path, changed))
    assert len(read_dataset(path, head="pbe")) == 4
    path.write_text("1\nenergy=1\nH 0 0 0 0.1 0.2 0.3\n")
    with pytest.raises(ValueError, match="frame 0: atom 0: its line has 7 values"):
        read_dataset(path)
    with pytest.raises(ValueError, match="no frame has an energy"):
        read_dataset(crystal())
    with pytest.raises(FileNotFoundError):
        read_dataset(tmp_path / "absent.xyz")
