"""The rows of hashed tables on one device: giving ids rows, growing, and evicting."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from dpkernels import language as dl
from dpkernels.embedding.hashed import slots, starts
from dpkernels.embedding.hashed.eviction import Oldest
from dpkernels.embedding.hashed.settings import MOST_IDS, Settings, placed
from dpkernels.embedding.hashed.slots import Index
from dpkernels.embedding.lookup.bags import Bags
from dpkernels.embedding.lookup.updates import MOMENTS, Update
from dpkernels.embedding.storage import Shard, Storage, checked_gradient
from dpkernels.functions.elementwise.catalogue import copy, maximum, subtract
from dpkernels.functions.indexing.segments import take
from dpkernels.functions.indexing.sorting import MAX_KEYS, POSITION_MASK
from dpkernels.kernels.kernel import builtin_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.plumbing.interrupts import uninterrupted
from dpkernels.runtime import arrays
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array

NAME = "HashedEmbedding"
_LEAST_GROWTH = 1024
_SPARE = {"cpu": 8, "gpu": 64}  # one row in so many. Untouched pages cost a CPU nothing
_LARGE = 1 << 24  # weights
_FULLEST = 0.85  # of a table's slots, counting those that evicted ids have left
LAST_TICK = 2**31 - 1


@builtin_kernel
def clear_keys(item: Item, keys: Memory, out: Memory) -> None:
    out[keys[item.get_id(0)]] = dl.float32(0)


class Store:
    """Table t holds `counts[t]` ids, in its rows from 1 on, and has room for `rooms[t]`."""

    def __init__(
        self, settings: Settings, device: Device, rounds_at_random: bool, ranks: int = 1
    ) -> None:
        self.settings, self.device, tables = settings, device, len(settings.capacity)
        self.limits = [each and -(-each // ranks) for each in settings.capacity]
        self.counts, self.rooms, self._taken_slots = ([0] * tables for _ in range(3))
        self._oldest = [Oldest() for _ in range(tables)]
        self.clock = self.version = 0  # the stamp of the last step, and a count of all changes
        self.token = arrays.zeros(1, np.int64, device)  # the version, where `jit` can see it
        self.storage = Storage(settings.spec, self._shards(self.rooms), device, rounds_at_random)
        self.storage.seed_rounding(settings.seed)
        self.index = Index.blank(self.storage.tables, settings.streams, device)
        self.stamps: Array | None = None
        self.make_room(self.rooms)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        here = functools.partial(arrays.asarray, device=self.device)
        self.token, self.index = here(self.token), Index(*map(here, self.index))
        self.stamps = None if self.stamps is None else here(self.stamps)

    @staticmethod
    def _shards(rooms: Sequence[int]) -> list[Shard]:
        return [Shard(number, 0, room + 1) for number, room in enumerate(rooms)]

    def held(self, by_key: Array) -> list[Array]:
        """Each table's part of an array with an entry for each key."""
        tables = zip(self.storage.tables, self.counts)
        return [
            by_key[table.first_key + 1 : table.first_key + 1 + count] for table, count in tables
        ]

    def ids_of(self, number: int) -> Array:
        return self.index.ids_of(self.storage.tables, number, self.counts[number])

    def set_ids(self, number: int, ids: Array) -> None:
        self.index.fill(self.storage.tables, number, ids)
        self.counts[number] = self._taken_slots[number] = len(ids)

    def held_rows(self, views: Sequence[Array]) -> list[Array]:
        return [view[1 : 1 + count] for view, count in zip(views, self.counts)]

    def make_room(self, rooms: Sequence[int]) -> None:
        """Move to new memory, of which the rows that no id has yet stay untouched."""
        if max(rooms) > MOST_IDS or sum(rooms) + len(rooms) >= MAX_KEYS:
            raise ValueError(
                f"{NAME}: a table holds at most {MOST_IDS:,} ids on a device, and all together "
                f"fewer than {MAX_KEYS:,}; got {list(rooms)}"
            )
        self._move(rooms)
        if self.storage.flat.size >= _LARGE:  # no later array has the old ones' sizes
            self.device.free_idle_memory()

    def _move(self, rooms: Sequence[int]) -> None:
        kept = [count + 1 for count in self.counts]
        storage = self.storage.moved(self.settings.spec, self._shards(rooms), kept, arrays.empty)
        index = Index.blank(storage.tables, self.settings.streams, self.device)
        keys = sum(rooms) + len(rooms)
        stamps = arrays.empty(keys, np.int32, self.device) if any(self.limits) else None
        for number, (old, new) in enumerate(zip(self.storage.tables, storage.tables)):
            arrays.fill(arrays.describe(storage.weights[number][:1]))
            if self.stamps is not None and stamps is not None:
                rows = kept[number]
                copy(self.stamps[old.first_key :][:rows], stamps[new.first_key :][:rows])
            index.fill(storage.tables, number, self.ids_of(number))
        with uninterrupted():
            self.storage, self.index, self.stamps, self.rooms = storage, index, stamps, list(rooms)
            self._taken_slots = list(self.counts)

    def start_with(self, ids: Sequence[np.ndarray], rooms: Sequence[int]) -> None:
        """Give these ids rows, whose values the caller writes. A rank keeps all that fall to it,
        even past its share of the capacity."""
        self.make_room([max(len(own), room) for own, room in zip(ids, rooms)])
        self.limits = [limit and max(limit, len(own)) for limit, own in zip(self.limits, ids)]
        for number, own in enumerate(ids):
            self.set_ids(number, arrays.upload(own, self.device))
        for stamps in () if self.stamps is None else self.held(self.stamps):
            arrays.fill(arrays.describe(stamps))

    def _grow_to(self, counts: Sequence[int]) -> None:
        """Any growth moves all tables, so all get room to spare, and small ones more than their
        own size asks for."""
        if all(count <= room for count, room in zip(counts, self.rooms)):
            return
        widths = [width for _, width in self.settings.spec.shapes]
        spare, rooms = _SPARE[self.device.kind], []
        share = int(np.dot(counts, widths)) // (8 * spare * len(widths))
        for count, room, width, limit in zip(counts, self.rooms, widths, self.limits):
            wanted = count + max(count // spare, share // width, _LEAST_GROWTH)
            rooms.append(max(min(wanted, limit or MOST_IDS, MOST_IDS), room, count))
        self.make_room(rooms)

    def _in_place(self, bags: Bags) -> Bags:
        return bags._replace(lookup=placed(bags.lookup, tuple(self.storage.tables)))

    def _reading(self, bags: Bags) -> tuple:
        return self.storage.flat, None, self.index, self.settings.starts, self._in_place(bags)

    def pool(self, factors: Array | None, bags: Bags) -> Array:
        return starts.pool_by_id(factors, *self._reading(bags))

    def factor_gradient(self, grad: Array, bags: Bags) -> Array:
        return starts.factor_gradient_by_id(grad, *self._reading(bags))

    def _expect_capacity(self, arriving: Sequence[int], bags: Bags, rows: Array) -> None:
        """All of a batch's ids need a row at once."""
        totals = zip(self.counts, arriving, self.limits)
        full = {
            n: limit
            for n, (a, b, limit) in enumerate(totals)
            if limit and limit < min(a + b, rows.size)
        }
        offsets = arrays.asnumpy(bags.offsets) if full else None
        for number, limit in full.items():
            blocks = (block for block in bags.lookup.blocks if block.table.start == number)
            spans = [offsets[[x.first_bag, x.first_bag + x.bags]].tolist() for x in blocks]  # type: ignore[index]
            if sum(end - first for first, end in spans) <= limit:
                continue
            known = np.unique(np.concatenate([arrays.asnumpy(rows[slice(*x)]) for x in spans]))
            if (distinct := arriving[number] + np.count_nonzero(known)) > limit:
                raise ValueError(
                    f"{NAME}: the batch has {distinct:,} distinct ids for table {number}, whose "
                    f"capacity on this device is {limit:,}; use smaller batches or more capacity"
                )

    def _tick(self) -> None:
        """When the stamps run out, the older half of their range becomes one age."""
        if self.stamps is not None and self.clock == LAST_TICK:
            for stamps in self.held(self.stamps):
                maximum(subtract(stamps, 2**30), 0, stamps)
            self.clock, self._oldest = self.clock - 2**30, [Oldest() for _ in self._oldest]
        self.clock += 1

    def _vacate(self, number: int, count: int) -> np.ndarray:
        """Evict that many of a table's ids, and return their keys."""
        if self.stamps is None or not count:
            return np.zeros(0, np.int64)
        first = self.storage.tables[number].first_key + 1
        stamps, all_ids = (
            self.stamps[first : first + self.counts[number]],
            functools.partial(self.ids_of, number),
        )
        rows, ids = self._oldest[number].take(count, stamps, all_ids, self.clock)
        self.index.remove(*(arrays.upload(each, self.device) for each in (first + rows, ids)))
        return first + rows

    def _admit(self, given: Array, positions: np.ndarray, arriving: list, counts: list) -> None:
        """Give the ids at these positions fresh rows."""
        storage, index = self.storage, self.index
        chosen = []
        for number, (table, before) in enumerate(zip(storage.tables, self.counts)):
            chosen.append(table.first_key + 1 + np.arange(before, counts[number], dtype=np.int64))
            chosen.append(self._vacate(number, before + arriving[number] - counts[number]))
        keys, ids = arrays.upload(np.concatenate(chosen), self.device), take(given, positions)
        starts.start_rows(storage.flat, keys, ids, index, self.settings.initial_bound)
        for rule, moments in storage.moments_so_far.items():
            if rule == "rowwise":
                launch(clear_keys, keys.size, keys, moments)
            for number in range(MOMENTS.get(rule, 0)):
                starts.start_rows(moments, keys, ids, index, 0.0, number * storage.flat.size)
        index.add(keys, ids)
        self.counts = counts
        for number, table in enumerate(storage.tables):
            self._taken_slots[number] += arriving[number]
            if self._taken_slots[number] > _FULLEST * slots.slots_for(table.rows):
                self.set_ids(number, self.ids_of(number))

    def begin_step(
        self, update: Update, grad: Array, bags: Bags, factors: Array | None
    ) -> Callable[[], Array | None]:
        """Do all that may fail, and return the rest of the step."""
        grad = checked_gradient(grad, bags)
        if bags.indices.size > POSITION_MASK:
            raise ValueError(f"{NAME}: a step takes at most {POSITION_MASK:,} ids")
        rows, found = slots.checked_rows_of(self.index, self._in_place(bags))
        if missing := int(arrays.asnumpy(found)[0]):
            tables, positions = slots.newcomers(self.index, self._in_place(bags), rows, missing)
            arriving = np.bincount(tables, minlength=len(self.counts)).tolist()
            self._expect_capacity(arriving, bags, rows)
            totals = zip(self.counts, arriving, self.limits)
            counts = [min(a + b, limit or a + b) for a, b, limit in totals]
            self._grow_to(counts)
        bags = self._in_place(bags)
        self.storage.flat_moments(update.rule)

        def finish() -> Array | None:
            with uninterrupted():
                self._tick()
                self.version += 1
                if self.stamps is not None:
                    slots.revisit(rows, self.stamps, self.clock, self.index, bags, False)
                if missing:
                    self._admit(bags.indices, positions, arriving, counts)
                    slots.revisit(rows, self.stamps, self.clock, self.index, bags, True)
                return self.storage.step(update, grad, bags._replace(indices=rows), factors)

        return finish
