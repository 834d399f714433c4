import copy
import errno
import os
import re
import shutil

import numpy as np
import pytest
import safetensors.numpy

import dpkernels as dk
from dpkernels.embedding import (
    Adagrad,
    Adam,
    QuantizedEmbedding,
    RowwiseAdagrad,
    TableBatchedEmbedding,
)
from tests.embedding.models import host_weights, random_batch
from tests.support import DATA, assert_close, assert_equal, host_only, not_on_windows, run_python

FIXTURES = DATA / "checkpoints"


@pytest.mark.parametrize(
    ("dtype", "optimizer", "stochastic"),
    [
        ("float32", RowwiseAdagrad(0.1, weight_decay=0.1, weight_decay_mode="l2"), False),
        ("float16", RowwiseAdagrad(0.1, weight_decay=0.1, weight_decay_mode="l2"), False),
        ("float32", Adagrad(0.1), False),
        ("float16", Adam(0.1, weight_decay=0.1), True),
    ],
)
def test_resumed_training_is_bit_identical(device, rng, tmp_path, dtype, optimizer, stochastic):
    tables = TableBatchedEmbedding(
        [(30, 8), (5, 8)],
        feature_table_map=[1, 0, 1],
        pooling="mean",
        dtype=dtype,
        optimizer=copy.copy(optimizer),
        stochastic_rounding=stochastic,
    )
    first, second = (
        (rng.standard_normal((9, 24), "f4"), *random_batch(rng, [5, 30, 5], [9] * 3)[:2])
        for _ in range(2)
    )
    tables.step(*first)
    tables.optimizer.lr = np.float32(0.03)
    tables.save(tmp_path / "tables")
    resumed = TableBatchedEmbedding.load(str(tmp_path / "tables"))
    for each in (tables, resumed):
        each.step(*second)
    for ours, theirs in zip(
        tables.weights + tables.optimizer_state,
        resumed.weights + resumed.optimizer_state,
        strict=True,
    ):
        assert dk.asnumpy(ours).tobytes() == dk.asnumpy(theirs).tobytes()


@pytest.mark.parametrize(
    "name", ["tables-v1.safetensors", "tables-v1-checksums.safetensors", "sharded-v1"]
)
def test_version_1_opens_whole(device, name):
    tables = TableBatchedEmbedding.load(FIXTURES / name)
    assert tables.optimizer == RowwiseAdagrad(0.5, 1e-6, 0.25, "decoupled")
    assert_equal(np.concatenate(host_weights(tables)), np.r_[0:24, 100:140].reshape(8, 8))
    assert_equal(
        np.concatenate([dk.asnumpy(each) for each in tables.optimizer_state]),
        [0, 4, 0, 0, 0, 0, 0, 4],
    )
    assert_equal(tables([0, 2, 4, 1], [0, 2, 3, 4])[0, ::8], [8, 132, 8])


@pytest.mark.parametrize("name", ["tables-v2.safetensors", "sharded-v2"])
def test_version_2_opens_whole(device, name):
    """Saved after one step, with a gradient of 2 on rows 1 and 4."""
    tables = TableBatchedEmbedding.load(FIXTURES / name)
    assert tables.optimizer == Adam(0.5, 0.5, 0.75, 0, 0)
    assert tables._storage.rounds_at_random
    read, weights = np.isin(range(8), [1, 7])[:, None], np.arange(64).reshape(8, 8)
    assert_equal(np.concatenate(host_weights(tables)), weights - 0.5 * read)
    state = np.concatenate([dk.asnumpy(each) for each in tables.optimizer_state])
    assert_equal(state, np.tile(read, (2, 8)))
    tables.step(np.full((1, 16), 2, "f4"), [1, 4], [0, 1, 2])
    assert_close(np.concatenate(host_weights(tables)), weights - 1.0 * read)


def test_quantised_checkpoints(device, tmp_path):
    stored = QuantizedEmbedding.load(FIXTURES / "quantized-v1.safetensors")
    assert_close(stored.dequantize()[1], np.arange(100, 140).reshape(5, 8), 1e-3)
    stored.save(tmp_path / "again")
    assert_equal(
        QuantizedEmbedding.load(tmp_path / "again").weights[1], dk.asnumpy(stored.weights[1])
    )


def test_truncated_foreign_and_newer_files(device, tmp_path):
    whole, path = (FIXTURES / "tables-v1.safetensors").read_bytes(), tmp_path / "file"
    for content, message in [
        (whole[:-1], "truncated"),
        (b"", "truncated"),
        (safetensors.numpy.save({"x": np.ones(2)}), "not a dpkernels.embedding checkpoint"),
        (whole.replace(b'"format_version":"1"', b'"format_version":"7"'), "format version 7"),
        (whole.replace(b"table.1.weights", b"table.1.wrights"), "damaged"),
        (next((FIXTURES / "sharded-v1").glob("part*")).read_bytes(), "lacks rows"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            TableBatchedEmbedding.load(path)
    with pytest.raises(FileNotFoundError):
        TableBatchedEmbedding.load(tmp_path / "absent")


def test_a_failed_save_leaves_the_last_file(device, tmp_path, monkeypatch):
    def fail_half_way(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("the disk is full")

    tables = TableBatchedEmbedding([(3, 8)])
    tables.save(tmp_path / "tables")
    monkeypatch.setattr(safetensors.numpy, "save_file", fail_half_way)
    with pytest.raises(OSError, match="full"):
        tables.save(tmp_path / "tables")
    assert [path.name for path in tmp_path.iterdir()] == ["tables"]
    assert_equal(
        host_weights(TableBatchedEmbedding.load(tmp_path / "tables")), host_weights(tables)
    )


def test_a_flipped_bit_in_any_block_is_refused(device, tmp_path, monkeypatch):
    monkeypatch.setattr(dk.plumbing.tensor_files, "_BLOCK_ELEMENTS", 32)
    tables, path = TableBatchedEmbedding([(30, 8)]), tmp_path / "tables"
    tables.save(path)
    assert_equal(host_weights(TableBatchedEmbedding.load(path)), host_weights(tables))
    whole = path.read_bytes()
    for place in (-1, -500):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place:][1:])
        with pytest.raises(ValueError, match=f"{re.escape(str(path))} is damaged.*checksum"):
            TableBatchedEmbedding.load(path)


@pytest.mark.parametrize("other", [b'"checksums"', b'"format"'])
@pytest.mark.parametrize("load", [TableBatchedEmbedding.load, dk.load])
def test_damaged_names_do_not_turn_the_checksums_off(tmp_path, load, other):
    TableBatchedEmbedding([(30, 8)]).save(path := tmp_path / "tables")
    content = path.read_bytes().replace(b"header_checksum", b"header_chdcksum")
    content = content.replace(other, other[:1] + b"g" + other[2:])
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(ValueError, match=re.escape(str(path))):
        load(path)


def test_a_manifest_that_names_one_part_twice_is_refused(device, tmp_path):
    manifest = shutil.copytree(FIXTURES / "sharded-v1", tmp_path / "tables") / "manifest.json"
    manifest.write_text(manifest.read_text().replace("-0.safetensors", "-1.safetensors"))
    with pytest.raises(ValueError, match="lacks rows"):
        TableBatchedEmbedding.load(manifest.parent)


@not_on_windows("permission bits")
def test_saving_keeps_links_and_permissions(device, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    tables = TableBatchedEmbedding([(3, 8)], pooling="Mean ")
    tables.optimizer.lr = dk.asarray(0.25, "f4")
    tables.save("~/link")
    assert link.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o600
    assert TableBatchedEmbedding.load("~/real").optimizer.lr == 0.25


def test_errors_in_saving_name_the_users_path(device, tmp_path):
    cases = [(tmp_path / "absent" / "tables", errno.ENOENT), (tmp_path, errno.EISDIR)]
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        cases.append((tmp_path / "pipe", errno.EINVAL))
    for path, code in cases:
        with pytest.raises(OSError) as caught:
            TableBatchedEmbedding([(3, 8)]).save(path)
        assert (caught.value.errno, caught.value.filename) == (code, str(path))


@host_only
@not_on_windows("limit on a file's size")
def test_a_save_that_runs_out_of_room_or_is_killed(tmp_path):
    program = """
import resource, signal, sys, dpkernels as dk
tables = dk.embedding.TableBatchedEmbedding([(10_000, 8)])
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
try:
    tables.save("tables")
except OSError as error:
    print(error, flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
tables.save("tables")
"""
    done = run_python("-c", program, cwd=tmp_path, check=False)
    assert done.stdout == f"[Errno {errno.EFBIG}] File too large: 'tables'\n"
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    with dk.plumbing.files.saving(tmp_path / "tables") as running:
        TableBatchedEmbedding([(3, 8)]).save(tmp_path / "tables")
        assert running.exists()
    assert [path.name for path in tmp_path.iterdir()] == ["tables"]
