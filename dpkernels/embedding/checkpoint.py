"""Checkpoints in safetensors. The formats are set out in docs/embeddings.md.

One process writes one file. Ranks write a folder: a part each, then a manifest that names them.
"""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpkernels.embedding import optimizers
from dpkernels.embedding.optimizers import Optimizer
from dpkernels.embedding.spec import Spec
from dpkernels.embedding.storage import Shard, Storage
from dpkernels.plumbing.tensor_files import (
    Contents,
    Format,
    TensorFile,
    open_tensors,
    refusing_damage,
)
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

Part = Path | TensorFile  # a file, or its place inside an open tree
FORMAT = Format("dpkernels.embedding", 2)
MANIFEST = "manifest.json"
_MOMENTS = ("momentum", "momentum2")
_VERSION_1_LACKS = {"stochastic_rounding": False, "counters": [0, 0]}


def description(spec: Spec, optimizer: Optimizer) -> dict[str, object]:
    return {"spec": dataclasses.asdict(spec), "optimizer": optimizers.described(optimizer)}


def named_views(storage: Storage, optimizer: Optimizer) -> dict[str, list[Array]]:
    return {"weights": storage.weights, **dict(zip(_MOMENTS, storage.moments(optimizer._rule)))}


def contents(storage: Storage, optimizer: Optimizer) -> Contents:
    tensors = {}
    for name, views in named_views(storage, optimizer).items():
        for shard, view in zip(storage.shards, views):
            tensors[f"table.{shard.table}.{name}"] = arrays.asnumpy(view)
    described = {
        **description(storage.spec, optimizer),
        "stochastic_rounding": storage.rounds_at_random,
        "counters": arrays.asnumpy(storage.counters).tolist(),
        "shards": storage.shards,
    }
    return Contents(FORMAT, tensors, described)


def opened(part: Part, form: Format) -> contextlib.AbstractContextManager[TensorFile]:
    return open_tensors(part, *form) if isinstance(part, Path) else contextlib.nullcontext(part)


def spec_of(file: TensorFile) -> Spec:
    return Spec.checked(str(file.path), **file.description["spec"])


def expect_shape(file: TensorFile, name: str, shape: tuple[int, ...]) -> None:
    if file.shape(name) != shape:
        raise ValueError(f"{name} has shape {file.shape(name)}, but its header says {shape}")


class Checkpoint(NamedTuple):
    spec: Spec
    optimizer: Optimizer
    stochastic_rounding: bool
    counters: np.ndarray
    parts: dict[Part, list[Shard]]

    @staticmethod
    def open(source: Part) -> "Checkpoint":
        """Read the headers alone, and see that the parts hold each row once."""
        parts, agreed = {}, None
        path = source if isinstance(source, Path) else source.path
        for part in parts_of(source, FORMAT):
            with opened(part, FORMAT) as file:
                described = {**_VERSION_1_LACKS, **file.description, "shards": None}
                if agreed is None:
                    agreed, spec = described, spec_of(file)
                    optimizer = optimizers.from_description(described["optimizer"])
                    rounding = spec.checked_rounding(
                        str(file.path), described["stochastic_rounding"]
                    )
                    counters = np.array(described["counters"], np.int64).reshape(2)
                elif described != agreed:
                    raise ValueError("it describes other tables than the first part does")
                parts[part] = [Shard(*each) for each in file.description["shards"]]
                for table, _, rows in parts[part]:
                    expect_shape(file, f"table.{table}.weights", (rows, spec.shapes[table][1]))
        with refusing_damage(path):
            held = [0] * len(spec.shapes)
            for table, first_row, rows in sorted(s for shards in parts.values() for s in shards):
                held[table] += rows if held[table] == first_row else -(2**62)
        if held != [rows for rows, _ in spec.shapes]:
            raise ValueError(
                f"{path} lacks rows of its tables; open a sharded checkpoint by its folder"
            )
        return Checkpoint(spec, optimizer, rounding, counters, parts)

    def fill(self, storage: Storage) -> None:
        """Read the rows that `storage` holds, from whichever parts have them."""
        targets = named_views(storage, self.optimizer)
        storage.counters = arrays.upload(self.counters, storage.device)
        numbers = {shard.table: number for number, shard in enumerate(storage.shards)}
        for part, shards in self.parts.items():
            with opened(part, FORMAT) as file:
                for stored in (each for each in shards if each.table in numbers):
                    number = numbers[stored.table]
                    own = storage.shards[number]
                    first = max(own.first_row, stored.first_row)
                    end = min(own.first_row + own.rows, stored.first_row + stored.rows)
                    for kind, views in targets.items():
                        if first < end:
                            name = f"table.{stored.table}.{kind}"
                            expect_shape(file, name, (stored.rows, *views[number].shape[1:]))
                            target = views[number][first - own.first_row : end - own.first_row]
                            read_rows(file, name, first - stored.first_row, target)


def read_rows(file: TensorFile, name: str, first: int, target: Array) -> None:
    for start, block in file.blocks(name, first, first + target.shape[0]):
        write_rows(name, block, target[start : start + len(block)])


def write_rows(name: str, block: np.ndarray, target: Array) -> None:
    if block.dtype != target.dtype:
        raise ValueError(f"{name} holds {block.dtype}, but its header says {target.dtype}")
    arrays.write(arrays.describe(target), block)


def parts_of(folder: Part, form: Format) -> Sequence[Part]:
    """Those that a folder's manifest lists. Anything else is its own only part."""
    if not isinstance(folder, Path) or not folder.is_dir():
        return [folder]
    path = folder / MANIFEST
    if not path.exists():
        raise ValueError(f"{folder} holds no complete embedding checkpoint: {MANIFEST} is missing")
    with refusing_damage(path):
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != form.kind or manifest["format_version"] > form.version:
            raise ValueError(
                f"{path} is not a {form.kind} manifest of version {form.version} or earlier"
            )
        parts = [folder / Path(name).name for name in manifest["parts"]]
        if absent := [part.name for part in parts if not part.is_file()] or not parts:
            raise ValueError(f"{path} is damaged, or these of its parts are missing: {absent}")
    return parts
