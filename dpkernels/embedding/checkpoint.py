"""Checkpoints in safetensors. The formats are set out in docs/embeddings.md.

One process writes one file. Ranks write a folder: a part each, then a manifest that names them.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dpkernels.embedding import optimizers
from dpkernels.embedding.optimizers import Optimizer
from dpkernels.embedding.spec import Spec
from dpkernels.embedding.storage import Shard, Storage
from dpkernels.runtime import arrays
from dpkernels.tensor_files import open_tensors, save_tensors

VERSION = 1
KIND = "dpkernels.embedding"
MANIFEST = "manifest.json"
_BYTES_PER_READ = 64 << 20


def description(spec: Spec, optimizer: Optimizer) -> dict[str, Any]:
    optimizer._update()
    settings = {
        name: np.asarray(value).item() for name, value in dataclasses.asdict(optimizer).items()
    }
    return {
        "spec": dataclasses.asdict(spec),
        "optimizer": {"name": type(optimizer).__name__, **settings},
    }


def write_part(path: Path, storage: Storage, optimizer: Optimizer) -> None:
    tensors = {}
    for name, views in (("weights", storage.weights), ("momentum", storage.momenta(optimizer))):
        for shard, view in zip(storage.shards, views or ()):
            tensors[f"table.{shard.table}.{name}"] = arrays.asnumpy(view)
    save_tensors(
        path,
        KIND,
        VERSION,
        tensors,
        {**description(storage.spec, optimizer), "shards": storage.shards},
    )


@contextlib.contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is a damaged embedding checkpoint: {error!r}") from None


def spec_of(path: Path, described: dict[str, Any]) -> Spec:
    return Spec.checked(str(path), **described["spec"])


class Checkpoint(NamedTuple):
    spec: Spec
    optimizer: Optimizer
    parts: Sequence[Path]

    @staticmethod
    def open(path: Path) -> "Checkpoint":
        with refusing_damage(path):
            parts = _listed_parts(path) if path.is_dir() else [path]
            with open_tensors(parts[0], KIND, VERSION) as (_, described):
                settings = dict(described["optimizer"])
                optimizer = optimizers.BY_NAME[settings.pop("name")](**settings)
                return Checkpoint(spec_of(path, described), optimizer, parts)

    def fill(self, storage: Storage) -> None:
        """Read the rows that `storage` holds, a slice at a time, from whichever parts have them."""
        targets = {"weights": storage.weights, "momentum": storage.momenta(self.optimizer)}
        missing = [shard.rows for shard in storage.shards]
        for path in self.parts:
            with refusing_damage(path), open_tensors(path, KIND, VERSION) as (file, described):
                for stored in (Shard(*each) for each in described["shards"]):
                    for number, shard in enumerate(storage.shards):
                        first = max(shard.first_row, stored.first_row)
                        end = min(shard.first_row + shard.rows, stored.first_row + stored.rows)
                        if shard.table != stored.table or first >= end:
                            continue
                        missing[number] -= end - first
                        for name, views in targets.items():
                            if views is not None:
                                target = views[number][
                                    first - shard.first_row : end - shard.first_row
                                ]
                                read_rows(
                                    path,
                                    file,
                                    f"table.{shard.table}.{name}",
                                    first - stored.first_row,
                                    target,
                                )
        if any(missing):
            raise ValueError(
                f"{self.parts[0]} lacks rows of its tables; open a sharded checkpoint by its folder"
            )


def read_rows(path: Path, file: Any, name: str, first: int, target: Any) -> None:
    source, count = file.get_slice(name), target.shape[0]
    shape = tuple(source.get_shape())
    if (
        shape[1:] != target.shape[1:]
        or shape[0] < first + count
        or source[:1].dtype != target.dtype
    ):
        raise ValueError(
            f"{path} is damaged: {name} has another shape or type than its description"
        )
    step = max(_BYTES_PER_READ * count // (target.size * target.dtype.itemsize), 1)
    for start in range(0, count, step):
        end = min(start + step, count)
        part = arrays.describe(target[start:end])
        part.device._write(part, np.ascontiguousarray(source[first + start : first + end]))


def _listed_parts(folder: Path) -> list[Path]:
    if not (folder / MANIFEST).exists():
        raise ValueError(f"{folder} holds no complete embedding checkpoint: {MANIFEST} is missing")
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format"] != KIND or manifest["format_version"] > VERSION or not manifest["parts"]:
        raise ValueError(
            f"{folder / MANIFEST} is not a {KIND} manifest of version {VERSION} or earlier"
        )
    return [folder / Path(name).name for name in manifest["parts"]]
