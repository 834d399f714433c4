"""One pass of a reduction, from chunks of an axis to partial results, in a fixed order.

Sums are taken sixteen terms at a time, which keeps rounding errors close to those of pairwise
summation.
"""

import functools
from collections.abc import Callable

import numpy as np

from dpkernels import language as dl
from dpkernels.functions import teams
from dpkernels.kernels.kernel import Kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime.strided import Strided

_BLOCK = 16
_CPU_STREAMS = 4  # a core reads memory sooner in several places at once; prefetching slows it
ROW_CHUNK = 16384
COLUMN_CHUNK = _BLOCK * _BLOCK
_COLUMN_LANES = 64  # on a CPU
_COLUMN_GROUP = 16  # on a GPU


def plus(a: Lanes, b: Lanes) -> Lanes:
    return a + b


_STEPS: dict[str, tuple[Callable[..., Lanes], ...]] = {
    "sum": (plus, dl.lane_sum, dl.group_sum),
    "max": (max, dl.lane_max, dl.group_max),
    "min": (min, dl.lane_min, dl.group_min),
}


def neutral(operation: str, dtype: np.dtype) -> np.generic:
    if operation == "sum" or dtype.kind == "b":
        return dtype.type(operation == "min")
    low, high = (
        (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return dtype.type(low if operation == "max" else high)


@functools.cache
def _row_kernel(operation: str, source: np.dtype, tuning: str) -> Kernel:
    lanes, cooperates, fill = teams.LANES[tuning], tuning == "gpu", neutral(operation, source)
    combine, across_lanes, across_team = _STEPS[operation]
    streams = 1 if cooperates else _CPU_STREAMS
    span, turns = ROW_CHUNK // streams, _BLOCK // streams

    def reduce_rows(
        item: Item, units: int, team: int, x: Memory, length: int, parts: int, out: Memory
    ) -> None:
        unit, member = item.get_id(0) // team, item.get_id(0) % team
        row, first = unit // parts, unit % parts * ROW_CHUNK
        end = min(first + ROW_CHUNK, length) if unit < units else first
        total = start = dl.full(lanes, fill, out.dtype)
        stride, last = team * lanes, min(end, first + span)
        for block in range(first + member * lanes, last, stride * turns):
            part = start
            for along in range(block, min(last, block + stride * turns), stride):
                for stream in range(streams):
                    at = along + stream * span
                    if streams == 1 or at < end:
                        values = dl.load(x, row * length + at, lanes, 1, end - at, fill)
                        part = combine(part, dl.cast(values, out.dtype))
            total = combine(total, part)
        result = across_lanes(total)
        if cooperates and team > 1:
            result = across_team(item, result)
        if member == 0 and unit < units:
            out[unit] = result

    return serial_kernel(reduce_rows, f"{operation}_of_rows")


def reduce_rows(operation: str, x: Strided, length: int, out: Strided) -> None:
    tuning, parts = out.device.tuning, max(-(-length // ROW_CHUNK), 1)
    kernel, team = _row_kernel(operation, x.dtype, tuning), teams.team_size(length, tuning)
    teams.launch_teams(kernel, out.shape[0], team, tuning, x, length, parts, out)


@functools.cache
def _column_kernel(operation: str, source: np.dtype, tuning: str) -> Kernel:
    combine, cooperates = _STEPS[operation][0], tuning == "gpu"
    lanes, fill = 1 if cooperates else _COLUMN_LANES, neutral(operation, source)

    def reduce_columns(
        item: Item,
        x: Memory,
        units: int,
        team: int,
        length: int,
        width: int,
        parts: int,
        out: Memory,
    ) -> None:
        """In a team, each member takes one block of a chunk's rows."""
        unit, member, column = item.get_id(0) // team, item.get_id(0) % team, item.get_id(1) * lanes
        first = unit // parts * length + unit % parts * COLUMN_CHUNK
        live = (unit < units) & (column < width)
        end = first + min(COLUMN_CHUNK, length - unit % parts * COLUMN_CHUNK) * live
        total = start = dl.full(lanes, fill, out.dtype)
        for block in range(first + member * _BLOCK, end, team * _BLOCK):
            part = start
            for row in range(block, min(end, block + _BLOCK)):
                values = dl.load(x, row * width + column, lanes, 1, width - column)
                part = combine(part, dl.cast(values, out.dtype))
            total = combine(total, part)
        if cooperates and team > 1:
            shared = dl.local_array((_BLOCK, _COLUMN_GROUP), out.dtype)
            shared[member, item.get_local_id(1)] = total
            dl.barrier(item)
            for other in range(1, _BLOCK if member == 0 else 1):
                total = combine(total, shared[other, item.get_local_id(1)])
        if live and member == 0:
            dl.store(out, unit * width + column, total, 1, width - column)

    return serial_kernel(reduce_columns, f"{operation}_of_columns")


def reduce_columns(operation: str, x: Strided, length: int, width: int, out: Strided) -> None:
    tuning, parts = x.device.tuning, max(-(-length // COLUMN_CHUNK), 1)
    kernel, units = _column_kernel(operation, x.dtype, tuning), out.shape[0] // max(width, 1)
    if tuning == "cpu":
        launch(kernel, (units, -(-width // _COLUMN_LANES)), x, units, 1, length, width, parts, out)
        return
    team = _BLOCK if length > 4 * _BLOCK else 1
    group = (_BLOCK, min(1 << max(width - 1, 1).bit_length(), _COLUMN_GROUP))
    extent = [-(-size // side) * side for size, side in zip((units * team, width), group)]
    launch(kernel, extent, x, units, team, length, width, parts, out, local_size=group)
