"""FBGEMM's `bounds_check_indices`, which checks a batch or repairs it in place."""

import functools
import warnings

import numpy as np
from numpy.typing import ArrayLike

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.embedding.fbgemm.arguments import integers
from dpkernels.embedding.jagged.offsets import Bounds, checked_offsets, expect_vector
from dpkernels.embedding.lookup.bags import user_level
from dpkernels.embedding.lookup.layout import batch_of
from dpkernels.functions.elementwise.catalogue import astype, contiguous, copy, written_densely
from dpkernels.functions.indexing.alarm import Alarm
from dpkernels.kernels.kernel import builtin_kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.strided import Strided

_NAME = "bounds_check_indices"
FATAL, WARNING, IGNORE, NONE = range(4)
_SHARES = {"cpu": (1 << 15, 16), "gpu": (8, 1)}  # a work-item's indices, and a vector's lanes


@builtin_kernel
def find_disorder(item: Item, offsets: Memory, count: int, found: Memory) -> None:
    at = item.get_id(0)
    following = offsets[at + 1] if at + 1 < offsets.size else count
    if not 0 <= offsets[at] <= following or offsets[offsets.size - 1] != count:
        found[0] = 1


@serial_kernel
def put_in_order(item: Item, offsets: Memory, count: int, found: Memory, repairs: Memory) -> None:
    """A wrong end is one repair, and so is each bag that had to be moved."""
    if found[0]:
        total, offsets[offsets.size - 1] = dl.int64(offsets[offsets.size - 1] != count), count
        for bag in range(offsets.size - 1):
            first = min(max(offsets[bag], 0), count)
            end = min(max(offsets[bag + 1], first), count)
            total += first != offsets[bag] or end != offsets[bag + 1]
            offsets[bag], offsets[bag + 1] = first, end
        repairs[0] = total


@serial_kernel
def find_strays(
    item: Item, indices: Memory, offsets: Memory, features: Memory, parts: int, found: Memory,
    lanes: dl.constexpr, mends: dl.constexpr,
) -> None:  # fmt: skip
    """A row of `features` has the first bag and the table's rows. -1 marks a pruned row."""
    feature, part = item.get_id(0), item.get_id(1)
    start, end = offsets[features[feature, 0]], offsets[features[feature + 1, 0]]
    span, rows = -((start - end) // parts), features[feature, 1]
    first, last, step = start + part * span, min(start + (part + 1) * span, end), 1
    if lanes == 1:
        first, last, step = start + part, end, parts
    else:
        low = high = dl.full(lanes, -1, indices.dtype)
        for at in range(first, last - lanes + 1, lanes):
            values = dl.load(indices, at, lanes)
            low, high = min(low, values), max(high, values)
        if dl.lane_min(low) >= -1 and dl.lane_max(high) < rows:
            first = max(first, last - lanes)
    for at in range(first, last, step):
        if not -1 <= indices[at] < rows:
            if mends:
                indices[at] = 0
                dl.atomic_add(found, 0, 1)
            else:
                found[0] = 1


def _look_for_strays(
    indices: Array, offsets: Array, features: tuple, found: Array | Strided, mends: bool
) -> None:
    device, count = arrays.device_of(indices), len(features) - 1
    share, lanes = _SHARES[device.tuning]
    parts, placed = (
        -(-indices.size // (share * count)),
        arrays.upload(np.array(features, np.int64), device),
    )
    launch(find_strays, (count, parts), indices, offsets, placed, parts, found, lanes, mends)


def _explain(features: tuple, *batch: Array) -> None:
    (indices, offsets), (first_bags, rows) = map(arrays.asnumpy, batch), np.array(features).T
    for feature, (start, end) in enumerate(zip(offsets[first_bags], offsets[first_bags[1:]])):
        own = indices[start:end]
        for at in start + np.flatnonzero((own < -1) | (own >= rows[feature]))[:1]:
            raise IndexError(
                f"{_NAME}: indices[{at}] is {indices[at]}, out of range for feature {feature}'s "
                f"table of {rows[feature]} rows"
            )


@custom_op("dk::_expect_in_bounds", prepared=True)
def _expect_in_bounds(indices: Array, offsets: Array, features: tuple) -> None:
    ordered = checked_offsets(offsets, Bounds(_NAME, "offsets", len(indices), "len(indices)", True))
    alarm = Alarm(arrays.device_of(indices))
    _look_for_strays(contiguous(indices), ordered, features, alarm.flag, mends=False)
    alarm.check(functools.partial(_explain, features), indices, ordered)


@custom_op("dk::_put_in_bounds", mutates=("indices", "offsets"), prepared=True)
def _put_in_bounds(indices: Array, offsets: Array, features: tuple) -> Array:
    """Returns how many repairs that took."""
    found, repairs = (arrays.zeros(1, np.int64, arrays.device_of(indices)) for _ in range(2))
    with written_densely(offsets) as ordered, written_densely(indices) as mended:
        launch(find_disorder, offsets.size, ordered, indices.size, found)
        launch(put_in_order, 1, ordered, indices.size, found, repairs)
        _look_for_strays(mended, ordered, features, repairs, mends=True)
    return repairs


@custom_op("dk::_warn_of_repairs")
def _warn_of(repairs: Array) -> None:
    if count := arrays.asnumpy(repairs)[0]:
        message = f"{_NAME}: repaired {count} indices and offsets"
        warnings.warn(message, RuntimeWarning, stacklevel=user_level())


_warn_of.rules.blank = lambda repairs: None


def _features(rows_per_table: ArrayLike, offsets: Array, B_offsets: ArrayLike | None) -> tuple:
    """Each feature's first bag and its table's rows, and last the number of bags."""
    rows = integers(_NAME, "rows_per_table", rows_per_table)
    if rows.ndim != 1 or not rows.size or rows.min() < 0:
        raise ValueError(f"{_NAME}: rows_per_table needs a count for each feature, got {rows}")
    if B_offsets is None:
        first_bags = np.arange(rows.size + 1) * batch_of(_NAME, offsets, rows.size)
    else:
        first_bags = integers(_NAME, "B_offsets", B_offsets, (rows.size + 1,))
    if first_bags[0] or (np.diff(first_bags) < 0).any() or first_bags[-1] != offsets.size - 1:
        raise ValueError(
            f"{_NAME}: B_offsets must rise from 0 to the {offsets.size - 1} bags, got {first_bags}"
        )
    return tuple(zip(first_bags.tolist(), [*rows.tolist(), 0]))


@custom_op(f"fbgemm::{_NAME}", mutates=("indices", "offsets", "warning"), composite=True)
def bounds_check_indices(
    rows_per_table: ArrayLike,
    indices: Array,
    offsets: Array,
    bounds_check_mode: int,
    warning: Array,
    weights: Array | None = None,
    B_offsets: ArrayLike | None = None,
    max_B: int = -1,
    b_t_map: object = None,
    info_B_num_bits: int = -1,
    info_B_mask: int = -1,
    bounds_check_version: int = 1,
    prefetch_pipeline: bool = False,
) -> None:
    """Mode 0 raises for a bad index or offset. Mode 2 repairs them in place, and so does mode 1,
    which also warns and sets `warning[0]` to their number. Mode 3 does nothing."""
    if bounds_check_mode not in range(4):
        raise ValueError(
            f"{_NAME}: bounds_check_mode must be 0 (FATAL), 1 (WARNING), 2 (IGNORE) or 3 (NONE), "
            f"got {bounds_check_mode}"
        )
    for name, array in (("indices", indices), ("offsets", offsets), ("warning", warning)):
        expect_vector(_NAME, name, array)
        if array.dtype not in (np.int32, np.int64):
            raise TypeError(f"{_NAME}: {name} must be int32 or int64, got {array.dtype}")
    if indices.size > np.iinfo(offsets.dtype).max:
        raise ValueError(
            f"{_NAME}: offsets of {offsets.dtype} cannot count {indices.size:,} indices"
        )
    if warning.size != 1:
        raise ValueError(f"{_NAME}: warning must hold one count, got shape {warning.shape}")
    if weights is not None and weights.size and weights.shape != indices.shape:
        raise ValueError(f"{_NAME}: weights has shape {weights.shape}, and indices {indices.shape}")
    features = _features(rows_per_table, offsets, B_offsets)
    if bounds_check_mode == FATAL:
        _expect_in_bounds(indices, offsets, features)
    elif bounds_check_mode != NONE:
        repairs = _put_in_bounds(indices, offsets, features)
        if bounds_check_mode == WARNING:
            copy(astype(repairs, warning.dtype), warning)
            _warn_of(repairs)


_FEATURES = ((0, 5), (2, 3), (4, 0))
_expect_in_bounds.register_samples(
    lambda: [(np.array([4, -1, 2]), np.array([0, 1, 1, 2, 3]), _FEATURES)]
)
_put_in_bounds.register_samples(
    lambda: [(np.array([4, -2, 3]), np.array([0, 2, 1, 9, 3]), _FEATURES)]
)
_warn_of.register_samples(lambda: [(np.zeros(1, np.int64),)])
bounds_check_indices.register_samples(
    lambda: [
        ([5, 3], np.array([4, -2, 3]), np.array([0, 2, 1, 9, 3]), IGNORE, np.zeros(1, np.int64))
    ]
)


@custom_op("fbgemm::get_infos_metadata", composite=True)
def get_infos_metadata(unused: object, B: int, T: int) -> tuple[int, int]:
    """How many of 32 bits are left for a sample's number beside one of T features, and their mask.
    FBGEMM's lookups take both as arguments, which ours do not need."""
    bits = 32 - T.bit_length()
    if min(B, T, bits) < 1 or B >> bits:
        raise ValueError(
            f"get_infos_metadata: B and T must be positive, and fit 32 bits together; "
            f"got {B} and {T}"
        )
    return bits, (1 << bits) - 1


get_infos_metadata.register_samples(lambda: [(None, 2048, 26)])
