import numpy as np
import pytest

import dpkernels as dk
from dpkernels.atomistic.training import objective
from tests.atomistic.models import ThreeHops, ase, atomistic, labelled, mace, shaken, unpacked
from tests.atomistic.training import ranks
from tests.support import DATA, assert_equal, host_only, run_python, run_ranks

errors_of = atomistic.errors_of


def fit(*arguments, **options):
    return atomistic.fit(*arguments, **{"progress": False, "learning_rate": 0.02, **options})


@pytest.fixture
def data():
    return labelled(shaken(ThreeHops()))


def expect_same(first, second, tolerance=0):
    for name in first.params:
        ours, theirs = (dk.asnumpy(model.params[name]) for model in (first, second))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)
    np.testing.assert_allclose(first.reference_energies, second.reference_energies, 0, tolerance)


def lone_energies(model):
    found = atomistic.PotentialCalculator(model).evaluate(map(ase.Atoms, ("H", "O", "Si")))
    return np.array([each["energy"] for each in found])


def small(name, device):
    if name == "mace":
        return mace("mp", device)
    return atomistic.SevenNet.load(unpacked("sevennet-base.pth"), device)


@pytest.mark.parametrize("name", ["mace", "sevennet"])
def test_a_model_learns_its_teacher_and_leaves_its_original_alone(name, tmp_path):
    model = small(name, dk.default_device())
    data, before = (
        labelled(shaken(model), 20, {1: -13.6, 8: -400}),
        dk.tree_map(dk.asnumpy, model.params),
    )
    tuned = fit(model, data[:16], 80, data[16:], frozen="layer1", plot=tmp_path / "curves.png")
    start, end = errors_of(fit(model, data[:16], 0), data[16:]), errors_of(tuned, data[16:])
    assert end.forces < 0.7 * start.forces and end.loss < 0.5 * start.loss
    assert end.loss == pytest.approx(min(row["loss"] for row in tuned.history), 0.02)
    for key, value in before.items():
        assert_equal(model.params[key], value)
        is_frozen = key.startswith("layer1.") or key in ("frequencies", "scale")
        assert np.array_equal(dk.asnumpy(tuned.params[key]), value) == is_frozen, key
    assert (tmp_path / "curves.png").read_bytes()[1:4] == b"PNG"


def test_the_loss_and_its_gradient_are_those_of_the_plain_formula(device, monkeypatch):
    model, data = ThreeHops(device), list(labelled(shaken(ThreeHops(device)), 6))
    data[1], data[2] = data[1]._replace(weight=3, energy=None), data[2]._replace(forces=None)
    data[4] = data[4]._replace(label_weights=(2, 0.5, 7))

    def plain(params):
        total = 0
        for each in data:
            ours, (a, b, c), size = model.predict(params, each.atoms), each.weights, len(each.atoms)
            total += a and a * ((dk.sum(ours.energies) - each.energy) / size) ** 2 / 6
            total += b and 2 * b * dk.sum((ours.forces - dk.asarray(each.forces)) ** 2) / (3 * 36)
            total += (
                c
                and 5
                * c
                * dk.mean((ours.virial / each.atoms.cell.volume - dk.asarray(each.stress)) ** 2)
                / 6
            )
        return total

    wanted, counts = dk.value_and_grad(plain)(model.params), []
    for budget in (2**30, 2**18):
        monkeypatch.setitem(objective._PACK_BYTES, device.tuning, budget)
        ours = objective.Objective(model, data, (), {}, (1, 2, 5), 6, None)
        counts.append(len(packs := ours.packs_for(range(6))))
        for found, each in zip(
            *map(dk.tree_leaves, (ours.gradient(model.params, {}, packs), wanted))
        ):
            np.testing.assert_allclose(dk.asnumpy(found), dk.asnumpy(each), 1e-9, 1e-12)
        assert ours.errors(model.params, ours.training).loss == pytest.approx(float(wanted[0]))
        assert len(ours._gradient._traces.cache) == 1
    assert counts[0] == 1 < counts[1]


def test_what_has_no_weight_changes_nothing(data):
    junk = data[0]._replace(atoms=ase.Atoms("He4"), energy=1e9, config_type="junk")
    clean = fit(ThreeHops(), data, 6)
    expect_same(fit(ThreeHops(), [junk._replace(weight=0), *data], 6), clean)
    expect_same(fit(ThreeHops(), [*data, junk], 6, config_type_weights={"junk": 0}), clean)
    with pytest.raises(ValueError, match="structure 0: atom 0 is He"):
        fit(ThreeHops(), [*data, junk], 6)


@pytest.mark.parametrize("name", ["mace", "sevennet"])
def test_where_reference_energies_come_from(name):
    model, offsets = small(name, dk.default_device()), {1: -13.0, 8: -40.0, 14: 5.0}
    data, own = labelled(model, offsets=offsets), lone_energies(model)
    wanted = own + list(offsets.values())
    np.testing.assert_allclose(lone_energies(fit(model, data, 0)), wanted, atol=2e-3)
    one = [x for x in data if len(set(x.atoms.numbers)) == 3][:1]
    counts = np.bincount(one[0].atoms.numbers)[[1, 8, 14]]
    least = counts * (counts @ (wanted - own)) / (counts @ counts)
    np.testing.assert_allclose(lone_energies(fit(model, one, 0)), own + least, atol=2e-3)
    pinned = atomistic.Dataset(one, {1: wanted[0], 8: wanted[1], 92: 1.0})
    np.testing.assert_allclose(lone_energies(fit(model, pinned, 0)), wanted, atol=2e-3)
    given = fit(model, pinned, 5, reference_energies={"H": 1.5, 14: -2})
    np.testing.assert_allclose(lone_energies(given)[::2], [1.5, -2], atol=1e-5)


def test_the_average_and_the_best_are_kept(data):
    plain = [
        dk.asnumpy(fit(ThreeHops(), data, 2, ema_decay=0, stop_after=n).params["rates"])
        for n in (0, 1, 2)
    ]
    first = 0.1 * plain[0] + 0.9 * plain[1]
    wanted = 2 / 11 * first + 9 / 11 * plain[2]
    np.testing.assert_allclose(dk.asnumpy(fit(ThreeHops(), data, 2).params["rates"]), wanted)
    spoiled = fit(ThreeHops(), data, 10, labelled(ThreeHops()), report_every=2, energy_weight=0)
    assert_equal(spoiled.params["rates"], plain[0])
    assert [row["step"] for row in spoiled.history] == [0, 2, 4, 6, 8, 10]


def test_a_loss_that_is_not_finite_keeps_the_last_good_state(data, tmp_path):
    options = {"learning_rate": lambda step: 0.01 if step < 3 else 1e200, "batch_size": 2}
    for steps in (4, 9):
        with pytest.raises(
            atomistic.DivergenceError, match=r"not finite at step 5.*structure"
        ) as caught:
            fit(ThreeHops(), data, steps, checkpoint=tmp_path / str(steps), **options)
        expect_same(caught.value.model, fit(ThreeHops(), data, 3, **options))
        assert dk.load(tmp_path / str(steps))["done"] == 3


@host_only
def test_resuming_after_a_kill_and_sharing_among_ranks(tmp_path):
    whole, module = ranks.run(), "tests.atomistic.training.ranks"
    assert run_python("-m", module, tmp_path, 9, check=False).returncode == 9
    assert dk.load(tmp_path / "run")["done"] == 8
    resumed = ranks.run(tmp_path / "run")
    expect_same(resumed, whole)
    assert resumed.history == whole.history
    (tmp_path / "run").unlink()
    run_ranks(3, module, tmp_path)
    for rank in range(3):
        expect_same(ThreeHops.load(tmp_path / str(rank), dtype="float64"), whole, 1e-9)


def test_a_released_checkpoint_resumes(tmp_path):
    saved = dk.load(DATA / "checkpoints" / "fit-v1.safetensors")
    fresh = tmp_path / "run"
    ranks.run(fresh)
    dk.save(fresh, {**saved, "plan": dk.load(fresh)["plan"]})  # labels differ in their last bits
    assert saved["done"] == 8
    expect_same(ranks.run(fresh), ranks.run(), 1e-8)


def test_bad_arguments(data, tmp_path):
    fit(ThreeHops(), data, 1, checkpoint=tmp_path / "run")
    for changes, error, message in (
        ({"checkpoint": tmp_path / "run", "seed": 1}, ValueError, "another choice of seed"),
        ({"checkpoint": tmp_path / "run", "data": data[1:]}, ValueError, "another choice of data"),
        ({"checkpoint": tmp_path / "no" / "run"}, ValueError, "there is no folder"),
        ({"frozen": ["layer9"]}, ValueError, "matches none of the parameters"),
        ({"frozen": "*"}, ValueError, "all parameters are frozen"),
        ({"config_type_weights": {"bulk": 2}}, ValueError, "no example has the config_type"),
        ({"reference_energies": {"Fe": 1}}, ValueError, "for Fe"),
        ({"validation": 1.0}, ValueError, "cannot hold out"),
        ({"data": "file.xyz"}, TypeError, "read_dataset"),
        ({"data": [data[0].atoms]}, TypeError, "read_dataset"),
        ({"data": []}, ValueError, "no example has a label"),
        ({"batch_size": 0}, ValueError, "at least 1"),
    ):
        with pytest.raises(error, match=message):
            fit(**{"model": ThreeHops(), "data": data, "steps": 1, **changes})


def test_new_models_start_as_their_authors_do():
    data = labelled(mace("mp", dk.default_device()))
    data.isolated[8] = -7.0
    ours = atomistic.MACE.new(
        data, r_max=4, num_channels=4, num_radial_basis=6, radial_MLP=[8, 8], MLP_irreps="3x0e",
        interaction_first="RealAgnosticResidualInteractionBlock",
    )  # fmt: skip
    theirs = mace("mp", dk.default_device())
    assert {x: y.shape for x, y in ours.params.items()} == {
        x: y.shape for x, y in theirs.params.items()
    }
    for name in ("layer0.skip", "layer1.after", "layer1.radial2", "frequencies"):
        spreads = [dk.asnumpy(model.params[name]).std() for model in (ours, theirs)]
        assert spreads[0] == pytest.approx(spreads[1], 0.3)
    forces = np.concatenate([each.forces for each in data])
    assert float(ours.params["scale"][0]) == pytest.approx(np.sqrt(np.mean(forces**2)))
    assert ours.reference_energies[1] == -7 and ours.elements == [1, 8, 14]
    options = {"cutoff": 4, "channel": 4, "is_parity": False, "num_convolution_layer": 2}
    other = atomistic.SevenNet.new(data, weight_nn_hidden_neurons=[8, 8], **options)
    for model in (ours, other):
        before, after = (
            errors_of(fit(model, data[:], n, reference_energies={}), data) for n in (0, 60)
        )
        assert after.forces < 0.8 * before.forces
    with pytest.raises(TypeError, match="channels"):
        atomistic.MACE.new(data, channels=4)
