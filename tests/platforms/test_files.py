"""Paths as people have them, and files that another program holds open, which Windows keeps."""

import sys
import threading
from pathlib import Path

import pytest

from dpkernels.compiler.request import Facts
from dpkernels.embedding import TableBatchedEmbedding
from dpkernels.kernels.store import cache
from dpkernels.kernels.store.binary import Binary
from tests.embedding.models import host_weights
from tests.support import assert_equal, host_only, run_python, write_script


@host_only
def test_spaces_and_other_letters_in_every_path(tmp_path):
    (folder := tmp_path / "Zoë Ångström 模型").mkdir()
    text = """
        import dpkernels as dk

        @dk.kernel
        def größe(item, out):
            σ = 2.5  # Ångström
            out[0] = σ

        with dk.profile() as profile:
            dk.launch(größe, 1, out := dk.zeros(1))
        profile.save("spür.json")
        dk.embedding.TableBatchedEmbedding([(3, 8)]).save("模 型")
        print(float(out[0]), dk.embedding.TableBatchedEmbedding.load("模 型").weights[0].shape)
    """  # noqa: RUF001
    script = write_script(folder, text, "größe 1.py")
    bundling = ("-m", "dpkernels", "bundle", "--target", "spirv", "--output", folder / "büdel")
    first = run_python(*bundling, script, cwd=folder, DPKERNELS_CACHE=folder / "é 1")
    places = {"DPKERNELS_CACHE": folder / "é 2", "DPKERNELS_BUNDLE": folder / "büdel"}
    assert first.stdout == run_python(script, cwd=folder, **places).stdout == "2.5 (3, 8)\n"
    assert list((folder / "é 1").glob("*.kernel")) and not list(folder.glob("é 2/*.kernel"))


def test_replacing_a_checkpoint_that_is_open(tmp_path):
    old, new = (TableBatchedEmbedding([(3, 8)], seed=seed) for seed in (1, 2))
    old.save(path := tmp_path / "tables")
    with path.open("rb") as reader:
        if sys.platform == "win32":
            with pytest.raises(PermissionError, match="open in another program") as caught:
                new.save(path)
            assert caught.value.filename == str(path)
            assert_equal(host_weights(TableBatchedEmbedding.load(path)), host_weights(old))
        (brief := threading.Timer(0.2, reader.close)).start()
        new.save(path)
        brief.join()
    assert_equal(host_weights(TableBatchedEmbedding.load(path)), host_weights(new))
    assert list(tmp_path.iterdir()) == [path]


def test_replacing_a_damaged_checkpoint_while_its_error_is_kept(tmp_path):
    (tables := TableBatchedEmbedding([(3, 8)])).save(path := tmp_path / "tables")
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(ValueError, match="checksum") as caught:
        TableBatchedEmbedding.load(path)
    if sys.platform == "linux":
        assert str(path) not in Path("/proc/self/maps").read_text()
    tables.save(path)
    assert str(path) in str(caught.value)
    assert_equal(host_weights(TableBatchedEmbedding.load(path)), host_weights(tables))


def test_replacing_a_cache_entry_that_is_open(tmp_path, monkeypatch):
    monkeypatch.setenv("DPKERNELS_CACHE", str(tmp_path))
    cache.write(
        "key", "name", "spirv", binary := Binary(b"code", Facts(*range(len(Facts._fields))))
    )
    with (tmp_path / "key.kernel").open("rb"):
        cache.write("key", "name", "spirv", binary)
    assert cache.read("key") == binary
    assert [path.name for path in tmp_path.iterdir()] == ["key.kernel"]
