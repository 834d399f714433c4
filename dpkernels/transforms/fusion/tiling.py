"""Spreading a fused kernel over a device: the size of its teams, and the tiles of its loops.

All of it follows from the sizes and the device, so results repeat bit for bit.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence

from dpkernels.functions.elementwise.evaluation import STREAM_BYTES
from dpkernels.transforms.fusion.accesses import Known
from dpkernels.transforms.fusion.accumulators import GROUP
from dpkernels.transforms.fusion.nests import Loop
from dpkernels.transforms.fusion.values import BLOCK
from dpkernels.transforms.fusion.writing import Body

_MOST_BLOCKS = 128  # that one work-item sums in a row
_MOST_TILES = 4096
_CPU_TILE, _CPU_STORED_TILE, _CPU_REPEATED_TILE = 16384, 4096, 256  # elements
_ONE_CORE = 160_000  # accesses and operations, that take about as long as waking the others
_UNITS_PER_CORE, _ITEMS_PER_GPU_UNIT = 8, 1024
_GPU_TURNS, _GPU_STORED_TURNS = 8, 4
_FEWEST_PREFETCHED = 1 << 20
_LEAST_TEAM = 8  # whose vectors fill a cache line


def _ceil(total: int, share: int) -> int:
    return -(-total // share)


def _power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()


class Tiling:
    """`neighbours` counts the kernels that share its launch. Without `may_split` it is one stage,
    and if it `repeats`, tiles are small."""

    def __init__(
        self, body: Body, neighbours: int = 1, may_split: bool = True, repeats: bool = False
    ) -> None:
        self._repeats = repeats
        self._body, self._neighbours, nest = body, neighbours, body.nest
        self._on_gpu = nest.device.tuning == "gpu"
        self.rows = math.prod(nest.sizes[axis] for axis in nest.outer)
        width = nest.sizes[nest.lane] if nest.lane else 1
        self._vectors = _ceil(width, nest.lanes) if nest.lane else 1
        self._units = self.rows // width * self._vectors
        elements = sum(math.prod(nest.sizes[x] for x in loop.axes) for loop in nest.loops) or 1
        self._elements = self.rows * elements // (len(nest.loops) or 1)
        effort = len(nest.loads) + len(nest.stores) + nest.price / 3
        self.effort = self._elements * nest.nested_turns * effort
        self.stages = sum(bool(loop.reductions) for loop in nest.loops)
        self.team = max(map(self._team, nest.loops)) if body.has_team else 1
        self._tiles = [self._split(loop, may_split) for loop in nest.loops]
        self._counts = [
            [_ceil(nest.sizes[axis], length) for axis, length in zip(loop.axes, lengths)]
            for loop, lengths in zip(nest.loops, self._tiles)
        ]
        self.is_staged = bool(self.stages) and any(max(each) > 1 for each in self._counts)

    def _vectors_of(self, loop: Loop) -> int:
        nest = self._body.nest
        return _ceil(nest.sizes[loop.axes[-1]], nest.lanes if loop.is_vector else 1)

    def _turns(self) -> int:
        """That a GPU's work-item should take. Where they are few, each takes less."""
        nest = self._body.nest
        turns = _GPU_TURNS if self.stages else _GPU_STORED_TURNS
        vectors = self._elements * self._neighbours // nest.lanes
        plenty = vectors // (nest.device.limits.compute_units * _ITEMS_PER_GPU_UNIT)
        return 1 if nest.nested_turns > 1 or self._repeats else min(max(plenty, 1), turns)

    def _team(self, loop: Loop) -> int:
        rows = math.prod(self._body.nest.sizes[axis] for axis in loop.axes[-2:-1])
        vectors = rows * self._vectors_of(loop)
        members = max(min(vectors, _LEAST_TEAM), _ceil(vectors, self._turns()))
        return min(_power_of_two(members), GROUP)

    def _teams(self, loop: Loop) -> list[int]:
        """The members along each axis."""
        if len(loop.axes) == 1:
            return [self.team]
        last = min(self.team, _power_of_two(self._vectors_of(loop)))
        return [*[1] * (len(loop.axes) - 2), self.team // last, last]

    def _steps(self, loop: Loop) -> list[int]:
        """What a team takes of each axis in one turn."""
        *others, last = self._teams(loop)
        return [*others, last * (self._body.nest.lanes if loop.is_vector else 1)]

    def _share(self, loop: Loop, turns: int) -> int:
        """The turns of one work-item."""
        nest, limits = self._body.nest, self._body.nest.device.limits
        units = self._units * self._neighbours
        if self._on_gpu:
            wanted = _ceil(limits.compute_units * _ITEMS_PER_GPU_UNIT, units * self.team)
            if not self.stages:
                return self._turns()
            is_worth_it = turns * nest.nested_turns > 4 * BLOCK
            return max(_ceil(turns, wanted), _GPU_TURNS) if is_worth_it else turns
        per_turn = (nest.lanes if loop.is_vector or nest.lane else 1) * nest.nested_turns
        if not self.stages:
            return _ceil(_CPU_REPEATED_TILE if self._repeats else _CPU_STORED_TILE, per_turn)
        is_busy = units >= _UNITS_PER_CORE * limits.compute_units and not nest.walks_columns
        return turns if is_busy or is_short([self]) else _ceil(_CPU_TILE, per_turn)

    def _split(self, loop: Loop, may_split: bool) -> list[int]:
        nest = self._body.nest
        steps = self._steps(loop)
        counts = [_ceil(nest.sizes[axis], step) for axis, step in zip(loop.axes, steps)]
        share = turns = math.prod(counts)
        if may_split or not self.stages:
            share = self._share(loop, turns)
        if may_split and loop.reductions:
            share = max(
                min(share, _MOST_BLOCKS * min(counts[-1], BLOCK)), _ceil(turns, _MOST_TILES)
            )
        lengths = []
        for count in reversed(counts):
            lengths.append(min(count, max(share, 1)))
            share //= lengths[-1]
        return [length * step for length, step in zip(lengths[::-1], steps)]

    @property
    def is_accurate(self) -> bool:
        """Whether no work-item sums too many blocks in a row."""
        for loop, lengths in zip(self._body.nest.loops, self._tiles):
            *others, last = (length // step for length, step in zip(lengths, self._steps(loop)))
            if loop.reductions and math.prod(others) * _ceil(last, BLOCK) > _MOST_BLOCKS:
                return False
        return True

    def parts(self, stage: int) -> int:
        """The loops that only store come last, as one stage."""
        counts = (
            self._counts[stage : stage + 1]
            if 0 <= stage < self.stages
            else self._counts[self.stages :]
        )
        return max(map(math.prod, counts), default=1)

    def items(self, stage: int) -> int:
        items = self._units * self.parts(stage) * self.team
        return _ceil(items, GROUP) * GROUP if self._body.cooperates else items

    def _hint(self) -> bool:
        body = self._body
        if self._on_gpu:
            return not any(each % body.nest.lanes for each in body.accesses.multiples)
        stores = body.nest.stores
        is_large = not self._repeats and any(x.view.nbytes >= STREAM_BYTES for x in stores)
        return is_large and not any(
            load.views[0].owner is store.view.owner for load in body.nest.loads for store in stores
        )

    def sizes(self, stage: int, places: Mapping[Hashable, int]) -> list[int]:
        """The body's last argument. `places` says where its saved results lie."""
        chosen: dict[Hashable, int] = {
            "stage": stage,
            "team": self.team,
            "prefetches": int(stage <= 0 and self._elements >= _FEWEST_PREFETCHED),
            "team_bits": self.team.bit_length() - 1,
            "parts": self.parts(stage),
            "units": self._units * self.parts(stage),
            "vectors": self._vectors,
            **places,
        }
        for number, loop in enumerate(self._body.nest.loops):
            chosen["row_bits", number] = self._teams(loop)[-1].bit_length() - 1
            for axis, length, count in zip(loop.axes, self._tiles[number], self._counts[number]):
                chosen["tile", number, axis], chosen["tiles", number, axis] = length, count
        found = [x.value if type(x) is Known else chosen[x] for x in self._body.meanings]
        return [int(self._hint()), *found]


def is_short(tilings: Sequence[Tiling]) -> bool:
    """Whether one core of a CPU should do it all."""
    return sum(each.effort for each in tilings) <= _ONE_CORE
