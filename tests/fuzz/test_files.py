"""Truncated and bit-flipped files either open with the right contents, or are refused by name.

They are opened in a process of their own, with a cap on each file's time and, on Linux, on memory.
"""

import faulthandler
import shutil
import sys
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import dpkernels as dk
from dpkernels.embedding import QuantizedEmbedding, RowwiseAdagrad, TableBatchedEmbedding
from tests.atomistic.sevennet.archives import write_torch_archive
from tests.fuzz.budget import seeds
from tests.support import DATA, host_only, run_python

SevenNet = pytest.importorskip("dpkernels.atomistic").SevenNet
FIXTURES, TRIES = DATA / "checkpoints", 120


def tables_of(path):
    tables = TableBatchedEmbedding.load(path)
    return repr(tables), *tables.weights, *tables.optimizer_state


def quantised_of(path):
    return QuantizedEmbedding.load(path).weights


def model_of(path):
    model = SevenNet.load(path)
    return repr(model._settings), *(model.params[name] for name in sorted(model.params))


def contents(read, path):
    return [each if isinstance(each, str) else dk.asnumpy(each).tobytes() for each in read(path)]


def damaged(rng, whole):
    if rng.random() < 0.2:
        return whole[: rng.integers(len(whole))]
    changed = bytearray(whole)
    for _ in range(1 if rng.random() < 0.8 else 4):
        changed[rng.integers(len(whole))] ^= 1 << rng.integers(8)
    return bytes(changed)


def in_its_pickle(rng, path):
    """Damage from before the archive was made, which its CRC cannot reveal."""
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, damaged(rng, content) if name.endswith(".pkl") else content)


def cases(folder):
    """A reader, the path that it opens, the file to damage, and whether damage must show."""
    tables = TableBatchedEmbedding([(9, 8), (5, 8)], optimizer=RowwiseAdagrad())
    tables.save(folder / "tables")
    tables.quantize(4).save(folder / "quantised")
    model = SevenNet.load(FIXTURES / "sevennet-v1.safetensors")
    model.save(folder / "model")
    write_torch_archive(folder / "model.pth", model)
    shutil.copytree(FIXTURES, folder / "old")
    sharded = folder / "old" / "sharded-v1"
    for read, name, guarded in [
        (tables_of, "tables", True),
        (quantised_of, "quantised", True),
        (model_of, "model", True),
        (model_of, "model.pth", True),
        (model_of, "model.pth", False),
        (tables_of, "old/tables-v1.safetensors", False),
        (quantised_of, "old/quantized-v1.safetensors", False),
        (model_of, "old/sevennet-v1.safetensors", False),
    ]:
        yield read, folder / name, folder / name, guarded
    yield tables_of, sharded, sharded / "manifest.json", True
    yield tables_of, sharded, min(sharded.glob("part*")), False


def cap_memory():
    import resource

    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30,) * 2)


def main(seed, folder):
    rng, listed, outcomes = np.random.default_rng(seed), list(cases(folder)), Counter()
    if sys.platform == "linux":
        cap_memory()
    for read, path, victim, guarded in listed:
        whole, wanted = victim.read_bytes(), contents(read, path)
        for _ in range(TRIES):
            if victim.suffix == ".pth" and not guarded:
                in_its_pickle(rng, victim)
            else:
                victim.write_bytes(damaged(rng, whole))
            faulthandler.dump_traceback_later(10, exit=True)
            try:
                assert contents(read, path) == wanted or not guarded, victim
                outcomes["opened"] += 1
            except ValueError as error:
                assert str(path) in str(error), error
                outcomes["refused"] += 1
            faulthandler.cancel_dump_traceback_later()
            victim.write_bytes(whole)
    print(outcomes["opened"], outcomes["refused"])


@host_only
@seeds(1)
def test_damage_is_refused_or_harmless(seed, tmp_path):
    done = run_python("-m", "tests.fuzz.test_files", seed, tmp_path)
    opened, refused = map(int, done.stdout.split())
    assert opened + refused == 10 * TRIES
    assert refused > 6 * TRIES


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
