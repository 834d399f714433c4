"""Checkpoints of hashed tables. The format is set out in docs/embeddings.md."""

from typing import NamedTuple

import numpy as np

from dpkernels.embedding import checkpoint, optimizers
from dpkernels.embedding.checkpoint import Part
from dpkernels.embedding.hashed.owners import owners_of
from dpkernels.embedding.hashed.settings import Settings
from dpkernels.embedding.hashed.store import Store
from dpkernels.embedding.optimizers import Optimizer
from dpkernels.plumbing.tensor_files import Contents, Format, TensorFile
from dpkernels.runtime import arrays
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array

FORMAT = Format("dpkernels.embedding.hashed", 1)


def _named_views(store: Store, optimizer: Optimizer) -> dict[str, list[Array]]:
    named = checkpoint.named_views(store.storage, optimizer)
    found = {name: store.held_rows(views) for name, views in named.items()}
    stamps = {} if store.stamps is None else {"last_used": store.held(store.stamps)}
    return found | stamps


def contents(store: Store, optimizer: Optimizer, rank: int = 0, ranks: int = 1) -> Contents:
    tensors = {
        f"table.{number}.{name}": arrays.asnumpy(view)
        for name, views in _named_views(store, optimizer).items()
        for number, view in enumerate(views)
    }
    tensors |= {f"table.{n}.ids": arrays.asnumpy(store.ids_of(n)) for n in range(len(store.counts))}
    described = {
        "settings": store.settings.described(),
        "optimizer": optimizers.described(optimizer),
        "stochastic_rounding": store.storage.rounds_at_random,
        "counters": arrays.asnumpy(store.storage.counters).tolist(),
        "clock": store.clock,
        "ranks": ranks,
        "part": {"rank": rank, "rooms": store.rooms},
    }
    return Contents(FORMAT, tensors, described)


def settings_of(file: TensorFile) -> Settings:
    return Settings.checked(str(file.path), **file.description["settings"])


def ids_of(file: TensorFile, table: int) -> np.ndarray:
    ids = file.read(f"table.{table}.ids")
    if ids.ndim != 1 or ids.dtype != np.int64:
        raise ValueError(f"table.{table}.ids holds {ids.dtype} of shape {ids.shape}")
    return ids


class Checkpoint(NamedTuple):
    settings: Settings
    optimizer: Optimizer
    stochastic_rounding: bool
    counters: np.ndarray
    clock: int
    parts: list[Part]  # by rank

    @staticmethod
    def open(source: Part) -> "Checkpoint":
        """Read the headers alone, and see that each rank's part is there."""
        parts, agreed = [], None
        for part in checkpoint.parts_of(source, FORMAT):
            with checkpoint.opened(part, FORMAT) as file:
                described: dict = {**file.description, "part": None}
                if agreed is None:
                    agreed, settings = described, settings_of(file)
                    optimizer = optimizers.from_description(described["optimizer"])
                    name, rounding = str(file.path), described["stochastic_rounding"]
                    rounding = settings.spec.checked_rounding(name, rounding)
                    counters = np.array(described["counters"], np.int64).reshape(2)
                    clock, ranks = int(described["clock"]), int(described["ranks"])
                elif described != agreed:
                    raise ValueError("it describes other tables than the first part does")
                parts.append((int(file.description["part"]["rank"]), part))
        parts.sort(key=lambda pair: pair[0])
        if len(parts) != ranks or [rank for rank, _ in parts] != list(range(len(parts))):
            raise ValueError(
                f"{source} lacks ids of its tables; open a sharded checkpoint by its folder"
            )
        return Checkpoint(settings, optimizer, rounding, counters, clock, [x for _, x in parts])

    def restored(self, device: Device, rank: int = 0, ranks: int = 1) -> Store:
        """The ids of one rank. With as many ranks as saved them, their rows lie where they lay,
        which stochastic rounding depends on."""
        store, tables = (
            Store(self.settings, device, self.stochastic_rounding, ranks),
            range(len(self.settings.capacity)),
        )
        parts = [self.parts[rank]] if len(self.parts) == ranks else self.parts
        kept, listed, rooms = [], [], [0] * len(tables)
        for part in parts:
            with checkpoint.opened(part, FORMAT) as file:
                ids = [ids_of(file, number) for number in tables]
                kept.append([owners_of(each, ranks) == rank for each in ids])
                listed.append([each[mask] for each, mask in zip(ids, kept[-1])])
                if len(self.parts) == ranks:
                    rooms = [int(file.description["part"]["rooms"][n]) for n in tables]
        store.start_with([np.concatenate(each) for each in zip(*listed)], rooms)
        store.clock = self.clock
        store.storage.counters = arrays.upload(self.counters, device)
        targets, filled = _named_views(store, self.optimizer), [0] * len(tables)
        for part, masks in zip(parts, kept):
            with checkpoint.opened(part, FORMAT) as file:
                for number, mask in enumerate(masks):
                    for kind, views in targets.items():
                        _read(file, f"table.{number}.{kind}", mask, views[number][filled[number] :])
                    filled[number] += int(mask.sum())
        return store


def _read(file: TensorFile, name: str, mask: np.ndarray, target: Array) -> None:
    checkpoint.expect_shape(file, name, (len(mask), *target.shape[1:]))
    for start, block in file.blocks(name, 0, len(mask)):
        chosen = block[mask[start : start + len(block)]]
        checkpoint.write_rows(name, chosen, target[: len(chosen)])
        target = target[len(chosen) :]
