import dataclasses
import json
import sys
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
    newer = whole.replace(b'"format_version":"1"', b'"format_version":"9"')
    for content, cause in [(whole[:-1] + b"\0", "checksum"), (whole[:-3], ""), (newer, "version")]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"tree.*{cause}"):
            dk.load(path)
