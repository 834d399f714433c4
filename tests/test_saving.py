import collections
import dataclasses
import json
import pickle
import sys
import zipfile
from typing import NamedTuple

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import dpkernels as dk
from tests.support import DATA, assert_equal


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: object
    name: str = dataclasses.field(metadata={"static": True})


def a_tree():
    w = dk.asarray(np.arange(6, dtype="f4").reshape(2, 3))
    return {
        "arrays": [w.T, dk.asarray(np.array(3, "u1")), dk.zeros((0, 2)), dk.asarray([1 + 2j])],
        "a.b": dk.asarray([True]),
        "a": {"b": dk.asarray([0.5], "f2"), 3: None, (1, "x"): ()},
        "plain": (2**70, float("inf"), 1j, "é", True, np.float32(2)),
        "classes": Pair(Layer(w, "dense"), dk.optim.adam(0.1).init({"w": w})),
    }


def assert_same_tree(got, wanted):
    assert type(got) is type(wanted)
    if dataclasses.is_dataclass(got):
        got, wanted = vars(got), vars(wanted)
    if isinstance(got, dict):
        got, wanted = list(got.items()), list(wanted.items())
    if isinstance(got, (list, tuple)):
        for pair in zip(got, wanted, strict=True):
            assert_same_tree(*pair)
    elif hasattr(got, "dtype"):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert_equal(got, dk.asnumpy(wanted))
    else:
        assert got == wanted


def test_a_tree_comes_back_whole(tmp_path):
    for tree in (a_tree(), dk.ones(2), None):
        dk.save(tmp_path / "tree.safetensors", tree)
        assert_same_tree(dk.load(tmp_path / "tree.safetensors"), tree)


def test_version_1_opens():
    assert_same_tree(dk.load(DATA / "checkpoints" / "tree-v1.safetensors"), a_tree())


def tied_tree():
    w = dk.asarray(np.arange(6, dtype="f4").reshape(2, 3))
    layer = Layer(w, "dense")
    object.__setattr__(layer, "scale", dk.asarray([2.0]))
    counts = collections.defaultdict(list, a=[1])
    return {"in": w, "out": w.T, "row": w[1, ::-1], "layer": layer, "counts": counts}


@pytest.mark.parametrize("fixture", [None, "tree-v2.safetensors"])
def test_ties_and_further_attributes_come_back(tmp_path, fixture):
    dk.save(path := tmp_path / "tree", tied_tree())
    loaded = dk.load(DATA / "checkpoints" / fixture if fixture else path)
    assert_same_tree(loaded, tied_tree())
    assert loaded["in"] is loaded["layer"].weight and loaded["counts"]["new"] == []
    loaded["in"] += 10
    assert_equal(loaded["out"], [[10, 13], [11, 14], [12, 15]])
    assert_equal(loaded["row"], [15, 14, 13])


def test_what_a_file_could_not_keep_is_refused(tmp_path):
    class Noted(dict):
        pass

    noted, raw = Noted(), np.zeros(4, "f4")
    noted.note = 1
    for tree, cause in [
        (noted, "note would be lost"),
        (collections.defaultdict(lambda: 1), "default_factory"),
        ([raw, raw.view("i4")], "share memory as different types"),
        (np.ma.array([1.0, 2.0], mask=[0, 1]), "mask"),
    ]:
        with pytest.raises(TypeError, match=cause):
            dk.save(tmp_path / "tree", tree)


def test_a_named_tuple_with_renamed_fields_opens_without_its_class(tmp_path):
    kind = collections.namedtuple("Row", ["class", "x", "x"], rename=True)
    dk.save(tmp_path / "tree", kind(1, 2, 3))
    kind.__qualname__ = "Renamed"
    assert dk.load(tmp_path / "tree")._asdict() == {"_0": 1, "x": 2, "_2": 3}


@pytest.mark.parametrize(
    ("code", "raw"), [("F8_E4M3", b"\x3c\xc0"), ("F8_E5M2", b"\x3e\xc0"), ("BF16", b"\xc0?\0\xc0")]
)
def test_narrow_floats_load_as_float32(tmp_path, code, raw):
    header = json.dumps({"w": {"dtype": code, "shape": [2], "data_offsets": [0, len(raw)]}})
    (tmp_path / "model").write_bytes(len(header).to_bytes(8, "little") + header.encode() + raw)
    assert_same_tree(dk.load(tmp_path / "model"), {"w": dk.asarray([1.5, -2], "f4")})


def test_resumed_training_has_the_same_bits(tmp_path):
    optimizer = dk.optim.chain(
        dk.optim.clip_by_global_norm(1.0), dk.optim.adamw(dk.optim.cosine_decay_schedule(0.1, 6))
    )

    @dk.jit
    def step(w, state, key):
        key, now = dk.random.split(key)
        gradient = dk.grad(lambda w: dk.sum(dk.nn.dropout(now, w, 0.5) ** 2))(w)
        updates, state = optimizer.update(gradient, state, w)
        return dk.optim.apply_updates(w, updates), state, key

    run = (dk.ones(9), optimizer.init(dk.ones(9)), dk.random.key(0))
    dk.save(tmp_path / "run", run := step(*step(*run)))
    assert_same_tree(step(*step(*dk.load(tmp_path / "run"))), step(*step(*run)))


def test_a_class_that_the_program_lacks_is_not_imported(tmp_path):
    kind = dataclasses.make_dataclass("Gone", ["size"])
    kind.__module__ = "this"
    dk.save(tmp_path / "tree", kind(3))
    kind.__qualname__ = "Renamed"
    loaded = dk.load(tmp_path / "tree")
    assert (type(loaded).__name__, loaded.size) == ("Gone", 3) and "this" not in sys.modules


def test_other_programs_files_load_as_dicts(tmp_path):
    import ml_dtypes

    tensors = {"h.0.w": np.eye(2), "half": np.array([1.5], ml_dtypes.bfloat16), "n": np.array(3)}
    save_file(tensors, tmp_path / "model", {"format": "pt"})
    loaded = dk.load(tmp_path / "model")
    assert loaded.keys() == tensors.keys() and loaded["half"].dtype == np.float32
    for name, wanted in tensors.items():
        assert_equal(loaded[name], wanted.astype("f8"))
    assert len(dk.load(DATA / "checkpoints" / "tables-v1-checksums.safetensors")) > 1


def test_a_failed_save_keeps_the_old_file_and_damage_is_named(tmp_path):
    dk.save(path := tmp_path / "tree", {"w": dk.ones(4)})
    with pytest.raises(TypeError, match=r"w\.1 is a set"):
        dk.save(path, {"w": [dk.ones(4), set()]})
    assert_equal(dk.load(path)["w"], 1)
    whole = path.read_bytes()
    with safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["description"]) and file.keys() == ["w"]
    newer = whole.replace(b'"format_version":"2"', b'"format_version":"9"')
    for content, cause in [(whole[:-1] + b"\0", "checksum"), (whole[:-3], ""), (newer, "version")]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"tree.*{cause}"):
            dk.load(path)


def test_one_file_holds_tables_beside_arrays(device, tmp_path):
    tables = dk.embedding.TableBatchedEmbedding([(5, 8)], optimizer=dk.embedding.Adam(0.1))
    batch = (np.ones((1, 8), "f4"), [3], [0, 1])
    tables.step(*batch)
    tree = {"a.table.0.weights": dk.ones(2), "a": tables, "tied": [tables, tables.quantize(4)]}
    dk.save(tmp_path / "model", tree)
    loaded = dk.load(tmp_path / "model")
    assert loaded["a"] is loaded["tied"][0] and loaded["a.table.0.weights"].shape == (2,)
    assert_equal(loaded["tied"][1].weights[0], dk.asnumpy(tree["tied"][1].weights[0]))
    for each in (tables, loaded["a"]):
        each.step(*batch)
    assert_equal(loaded["a"].weights[0], dk.asnumpy(tables.weights[0]))


def test_a_torch_file_gives_its_tensors(device):
    loaded, counting = dk.load(DATA / "state_dict.pt"), np.arange(6).reshape(2, 3)
    users, items = (loaded["model"][f"embedding_bags.{x}.weight"] for x in ("users", "films"))
    assert users is items and dk.device_of(users) == device
    assert_equal(users, np.arange(12).reshape(4, 3))
    for name, array in loaded["types"].items():
        dtype = "float32" if name.startswith(("bfloat", "float8")) else name
        assert array.dtype == dtype
        assert_equal(array, counting.astype(dtype))
    wanted = [counting.T, [4, 5], [[0, 1, 2]] * 4, counting * -1j]
    for array, each in zip(loaded["views"], wanted, strict=True):
        assert_equal(array, each)
    assert (
        loaded["others"][:-1] == (3, 0.5, "name", None, (2, 3), 1.5) and loaded["others"][-1] == 7
    )


def test_a_torch_file_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (circle := []).append(circle)
    for held, message in [
        (Trap(), r"refers to _?io\.open"),
        (circle, "contains itself"),
        ({1}, "is a set"),
    ]:
        with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
            archive.writestr("model/data.pkl", pickle.dumps({"weight": held}, 2))
        with pytest.raises(ValueError, match=f"model.pt.*{message}"):
            dk.load(tmp_path / "model.pt")
    assert not (tmp_path / "touched").exists()
    (tmp_path / "cut.pt").write_bytes((DATA / "state_dict.pt").read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"cut\.pt is truncated"):
        dk.load(tmp_path / "cut.pt")
