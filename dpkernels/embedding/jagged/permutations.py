"""Permutations: undoing one, and spreading one of jagged rows over their positions."""

import numpy as np

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.embedding.jagged.offsets import (
    NO_LIMIT,
    Bounds,
    checked_offsets,
    expect_vector,
    size_of,
)
from dpkernels.embedding.jagged.runs import chosen_starts, number_runs
from dpkernels.functions.indexing.alarm import Alarm, expect_in_range
from dpkernels.functions.ordering.keys import flat
from dpkernels.kernels.kernel import serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_TILES = {"cpu": (32, 1 << 16), "gpu": (1, 1)}  # a vector's lanes, and a work-item's entries


@serial_kernel
def scatter_places(item: Item, permute: Memory, span: int, out: Memory) -> None:
    first = item.get_id(0) * span
    for at in range(first, min(first + span, out.size)):
        target = dl.load(permute, at, 1)
        if dl.uint64(dl.int64(target)) < dl.uint64(out.size):
            dl.store(out, target, dl.cast(at, out.dtype))


@serial_kernel
def find_gaps(item: Item, out: Memory, span: int, alarm: Memory, lanes: dl.constexpr) -> None:
    first, signs = item.get_id(0) * span, dl.full(lanes, 0, out.dtype)
    for at in range(first, min(first + span, out.size), lanes):
        signs = min(signs, dl.load(out, at, lanes, 1, out.size - at))
    if dl.lane_min(signs) < 0:
        alarm[0] = 1


def _expect_permutation(permute: Array) -> None:
    expect_in_range("invert_permute", "permute", 0, permute.size, permute)
    host = arrays.asnumpy(permute)
    for value in np.flatnonzero(np.bincount(host) > 1)[:1]:
        first, second = np.flatnonzero(host == value)[:2]
        raise ValueError(
            f"invert_permute: permute is not a permutation, as entries {first} and {second} are "
            f"both {value}"
        )


@custom_op("fbgemm::invert_permute", prepared=True)
def invert_permute(permute: Array) -> Array:
    """The place of each number in a permutation of 0, 1, 2, ..."""
    expect_vector("invert_permute", "permute", permute)
    if permute.dtype not in (np.int32, np.int64):
        raise TypeError(f"invert_permute: permute must be int32 or int64, got {permute.dtype}")
    device = arrays.device_of(permute)
    out, alarm = arrays.empty(permute.size, permute.dtype, device), Alarm(device)
    arrays.fill(arrays.describe(out), 0xFF)  # only a permutation leaves no -1
    lanes, span = _TILES[device.tuning]
    launch(scatter_places, -(-out.size // span), flat(permute), span, out)
    launch(find_gaps, -(-out.size // span), out, span, alarm.flag, lanes)
    alarm.check(_expect_permutation, permute)
    return out


invert_permute.register_reference(lambda permute: np.argsort(permute).astype(permute.dtype))
invert_permute.register_samples(lambda rng: [(rng.permutation(9).astype(np.int32),)])


@custom_op("fbgemm::expand_into_jagged_permute", composite=True, prepared=True)
def expand_into_jagged_permute(
    permute: Array, input_offset: Array, output_offset: Array, output_size: int
) -> Array:
    """For each position of the rows at `permute`, its position among the given rows."""
    caller, dtype = "expand_into_jagged_permute", input_offset.dtype
    expect_vector(caller, "permute", permute)
    count = size_of(caller, "output_size", output_size, output_offset)
    given = checked_offsets(input_offset, Bounds(caller, "input_offset", NO_LIMIT, "the limit"))
    bounds = Bounds(caller, "output_offset", count, "output_size", exact=True, from_zero=True)
    wanted, names = checked_offsets(output_offset, bounds), (caller, "permute", "output_offset")
    return number_runs(chosen_starts(given, permute, wanted, names), wanted, count, dtype)


expand_into_jagged_permute.register_samples(
    lambda: [(np.array([2, 0, 1]), np.array([0, 2, 2, 7]), np.array([0, 5, 7, 7]), 7)]
)
