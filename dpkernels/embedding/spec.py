"""The description of a set of tables, and how it turns a call's arguments into bags."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.core.placement import Placement
from dpkernels.embedding.lookup import bags
from dpkernels.embedding.lookup.bags import BadOffsetsError, Bags
from dpkernels.embedding.lookup.layout import Table, open_ended
from dpkernels.functions.indexing.sorting import MAX_KEYS
from dpkernels.plumbing.choices import choice
from dpkernels.runtime import arrays, modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array

_CHOICES = {
    "pooling": ("sum", "mean", "none"),
    "dtype": ("float32", "float16"),
    "bad_indices": ("raise", "warn", "ignore"),
}


@dataclass(frozen=True)
class Spec:
    shapes: tuple[tuple[int, int], ...]
    feature_table_map: tuple[int, ...]
    pooling: str
    dtype: str
    bad_indices: str

    @staticmethod
    def checked(
        caller: str,
        shapes: Any,
        feature_table_map: Sequence[int] | None,
        pooling: str,
        dtype: DTypeLike,
        bad_indices: str,
    ) -> "Spec":
        try:
            sizes = tuple((operator.index(rows), operator.index(width)) for rows, width in shapes)
        except (TypeError, ValueError):
            raise TypeError(
                f"{caller}: expected a list of (rows, width) integers, got {shapes!r}"
            ) from None
        if not sizes or min(map(min, sizes)) < 1 or sum(rows for rows, _ in sizes) >= MAX_KEYS:
            raise ValueError(
                f"{caller}: expected one or more tables of positive size, with fewer than "
                f"{MAX_KEYS:,} rows in all; got {list(sizes)}"
            )
        tables = range(len(sizes))
        mapping = tuple(
            tables if feature_table_map is None else map(operator.index, feature_table_map)
        )
        if not mapping or not set(mapping) <= set(tables):
            raise ValueError(
                f"{caller}: feature_table_map must name tables 0 to {tables[-1]}, "
                f"got {list(mapping)}"
            )
        typed = dtype.strip().lower() if isinstance(dtype, str) else dtype
        options = zip(_CHOICES, (pooling, np.dtype(typed).name, bad_indices))
        spec = Spec(sizes, mapping, *(choice(caller, n, each, _CHOICES[n]) for n, each in options))
        if spec.pooling == "none" and len({sizes[table][1] for table in mapping}) > 1:
            raise ValueError(
                f"{caller}: without pooling all widths must be equal, got {list(sizes)}"
            )
        return spec

    def checked_rounding(self, caller: str, stochastic: object) -> bool:
        if stochastic is None:
            return self.dtype == "float16"
        if not isinstance(stochastic, bool | np.bool_):
            raise TypeError(f"{caller}: stochastic_rounding is True or False, got {stochastic!r}")
        if stochastic and self.dtype != "float16":
            raise ValueError(f"{caller}: stochastic_rounding is for tables of float16")
        return bool(stochastic)

    def place(
        self,
        caller: str,
        device: Device,
        indices: Array | None,
        offsets: Array | None,
        weights: Array | None,
        grad: Array | None = None,
    ) -> tuple[Placement, Any]:
        """A call's arrays on the tables' device, and its checked sample weights."""
        if weights is not None and self.pooling == "none":
            raise ValueError(f"{caller}: per_sample_weights needs sum or mean pooling")
        if indices is None or offsets is None:
            raise TypeError(f"{caller}: indices and offsets must be arrays, got None")
        named = {
            "indices": indices,
            "offsets": offsets,
            "per_sample_weights": weights,
            "grad_output": grad,
        }
        call = Placement(caller, ("the table", device), **named)
        return call, bags.sample_weights(
            caller, "per_sample_weights", call.arrays[2], call.arrays[0]
        )

    def batch_sizes(self, caller: str, given: Any) -> np.ndarray | None:
        """A size per feature, or per feature and rank, as a matrix."""
        if given is None:
            return None
        rows = arrays.description(given) if arrays.is_array(given) else given
        sizes = np.array([arrays.description(row) for row in rows])
        if (
            sizes.dtype.kind not in "iu"
            or sizes.ndim > 2
            or len(sizes) != len(self.feature_table_map)
            or not sizes.size
            or sizes.min() < 0
        ):
            raise ValueError(
                f"{caller}: batch_sizes needs a count, or a row of counts, for each of "
                f"{len(self.feature_table_map)} features; got {given}"
            )
        return sizes.astype(np.int64).reshape(len(sizes), -1)

    def with_bags(
        self,
        caller: str,
        tables: Sequence[Table],
        call: Placement,
        batch_sizes: Array | Sequence | None,
        use: Callable[[Bags], Any],
        padded: bool = False,
    ) -> Any:
        """`use(bags)`, which checks them before it changes anything; again if they get repaired."""
        indices, offsets = call.arrays[:2]
        features = tuple([tables[number] for number in self.feature_table_map])
        sizes = self.batch_sizes(caller, batch_sizes)
        given = bags.arrange(caller, features, self.pooling, indices, offsets, sizes)
        given = given._replace(lookup=open_ended(given.lookup)) if padded else given
        if self.bad_indices == "raise" or offsets.size == 1:
            return use(given)
        if modes.current().recording is None:  # a compiled function has no second try
            with contextlib.suppress(IndexError, BadOffsetsError):
                return use(given)
        mended = bags.repaired(
            given.indices, given.offsets, given.lookup, self.bad_indices == "warn"
        )
        return use(Bags(given.lookup, *mended))


def packed(
    shapes: Sequence[tuple[int, int]], row_length: Callable[[int], int] = int
) -> tuple[list[Table], int]:
    """Tables end to end, each starting on a multiple of 64 elements, and their total length."""
    tables, start, key = [], 0, 0
    for rows, width in shapes:
        tables.append(Table(start, rows, width, key))
        start, key = start + -(-rows * row_length(width) // 64) * 64, key + rows
    return tables, start
