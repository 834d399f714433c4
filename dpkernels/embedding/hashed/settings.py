"""What describes hashed tables, besides the ids that they hold."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.core.placement import Placement
from dpkernels.embedding.hashed.starts import Starts, streams_of
from dpkernels.embedding.lookup.layout import ANY_ID, Lookup, Table
from dpkernels.embedding.spec import Spec
from dpkernels.functions.elementwise.catalogue import astype
from dpkernels.functions.indexing.alarm import expect_integers
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array

MOST_IDS = 10**9  # in one table on one device, so that one launch covers its slots


def per_table(caller: str, name: str, given: object, tables: int, least: int) -> tuple:
    """A count or None for each table, of which one may stand for all."""
    listed: list = list(given) if np.iterable(given) else [given] * tables
    try:
        counts = tuple(None if each is None else operator.index(each) for each in listed)
    except TypeError:
        raise TypeError(
            f"{caller}: {name} must be an integer or a list of them, got {given!r}"
        ) from None
    if len(counts) != tables or any(x is not None and x < least for x in counts):
        raise ValueError(
            f"{caller}: {name} needs a count of at least {least} for each of {tables} tables, "
            f"got {given}"
        )
    return counts


@dataclass(frozen=True)
class Settings:
    spec: Spec  # with one row for each table
    seed: int
    initial_bound: float
    capacity: tuple[int | None, ...]

    @staticmethod
    def checked(
        caller: str, widths: Sequence[int], feature_table_map: Sequence[int] | None, pooling: str,
        dtype: DTypeLike, bad_indices: str, seed: int, initial_bound: float, capacity: object,
    ) -> "Settings":  # fmt: skip
        try:
            shapes = [(1, operator.index(width)) for width in widths]
        except TypeError:
            raise TypeError(
                f"{caller}: expected a list of widths, one a table, got {widths!r}"
            ) from None
        if not shapes or min(shapes)[1] < 1:
            raise ValueError(f"{caller}: expected one or more positive widths, got {widths}")
        spec = Spec.checked(caller, shapes, feature_table_map, pooling, dtype, bad_indices)
        if not 0 <= initial_bound <= np.finfo(spec.dtype).max or operator.index(seed) < 0:
            raise ValueError(
                f"{caller}: initial_bound and seed must be finite and not negative, got "
                f"{initial_bound} and {seed}"
            )
        limits = per_table(caller, "capacity", capacity, len(shapes), 1)
        return Settings(spec, int(seed), float(initial_bound), limits)

    def described(self) -> dict[str, object]:
        """As the keywords of `checked`."""
        found = dataclasses.asdict(self)
        found |= found.pop("spec")
        return {"widths": [width for _, width in found.pop("shapes")], **found}

    @functools.cached_property
    def unplaced(self) -> tuple[Table, ...]:
        """Tables whose `start` is their number, for bags that outlast a growth."""
        return tuple(Table(n, ANY_ID, width, 0) for n, (_, width) in enumerate(self.spec.shapes))

    @functools.cached_property
    def streams(self) -> list[int]:
        return streams_of(self.seed, len(self.spec.shapes))

    @property
    def starts(self) -> Starts:
        return Starts(self.initial_bound, self.spec.dtype == "float16")

    def place(
        self, caller: str, device: Device, *batch: Array | None
    ) -> tuple[Placement, Array | None]:
        """As `Spec.place`, with the ids as int64. A uint64 keeps its bits."""
        call, factors = self.spec.place(caller, device, *batch)
        expect_integers(caller, "indices", call.arrays[0])
        call.arrays[0] = astype(call.arrays[0], np.int64)
        return call, factors


@functools.lru_cache(maxsize=256)
def placed(lookup: Lookup, tables: tuple[Table, ...]) -> Lookup:
    """A lookup in unplaced tables, as one in these."""
    blocks = tuple(block._replace(table=tables[block.table.start]) for block in lookup.blocks)
    return dataclasses.replace(lookup, blocks=blocks)
