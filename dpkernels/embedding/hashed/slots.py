"""The hash table from ids to rows, with linear probing. A slot is a row and its id's two halves.

Each table has slots of its own. Row 0 of each is zeros, and stands for every id that has no row.
A *key* numbers a row among those of all tables.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.embedding.lookup import layout
from dpkernels.embedding.lookup.bags import Bags, conclude
from dpkernels.embedding.lookup.layout import BAGS, FIRST_BAG, FIRST_KEY, Table
from dpkernels.functions.indexing.alarm import Alarm
from dpkernels.kernels.kernel import serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.random.hashing import mixed
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import Number

_EMPTY, _VACATED = 0, -1
# The columns of `places`, which has a row for each table.
KEY, ELEMENT, WIDTH, STREAM, _FIRST_SLOT, _SLOTS = range(6)
_SHARE = {"cpu": 4096, "gpu": 1}  # of a work-item's positions
_AHEAD = 16


def slots_for(rows: int) -> int:
    return rows * 7 // 4 + 1


class Index(NamedTuple):
    slots: Array
    places: Array

    @staticmethod
    def blank(tables: Sequence[Table], streams: Sequence[int], device: Device) -> "Index":
        sizes = [slots_for(table.rows) for table in tables]
        firsts = np.cumsum([0, *sizes]).tolist()
        rows = [
            (table.first_key, table.start, table.width, stream, first, size)
            for table, stream, first, size in zip(tables, streams, firsts, sizes)
        ]
        return Index(
            arrays.zeros((firsts[-1], 3), np.int32, device),
            arrays.upload(np.array(rows, np.int64), device),
        )

    def add(self, keys: Array, ids: Array) -> None:
        """Of ids that are distinct within a table, and not in the slots yet."""
        launch(insert_ids, ids.size, keys, 0, ids, *self, True)

    def remove(self, keys: Array, ids: Array) -> None:
        launch(vacate_ids, ids.size, keys, ids, *self)

    def _own_slots(self, tables: Sequence[Table], number: int) -> Array:
        first = sum(slots_for(table.rows) for table in tables[:number])
        return self.slots[first : first + slots_for(tables[number].rows)]

    def fill(self, tables: Sequence[Table], number: int, ids: Array) -> None:
        """Make these the ids of a table's rows from 1 on, and its only ones."""
        arrays.fill(arrays.describe(self._own_slots(tables, number)))
        launch(insert_ids, ids.size, None, tables[number].first_key + 1, ids, *self, False)

    def ids_of(self, tables: Sequence[Table], number: int, count: int) -> Array:
        """Those of a table's `count` rows from 1 on, which the slots alone hold."""
        own = self._own_slots(tables, number)
        launch(list_ids, len(own), own, ids := arrays.empty(count, np.int64, arrays.device_of(own)))
        return ids


def table_of(places: Memory, key: int) -> int:
    low, high = 0, places.shape[0] - 1
    while low < high:
        middle = (low + high + 1) >> 1
        if places[middle, KEY] <= key:
            low = middle
        else:
            high = middle - 1
    return low


def _home(identity: int, stream: int, size: int) -> Lanes:
    """The first slot to try, among at most 2**32."""
    high = mixed(dl.uint64(identity ^ stream)) >> dl.uint64(32)
    return dl.int64(high * dl.uint64(size) >> dl.uint64(32))


def _slot_of(slots: Memory, identity: int, stream: int, first: int, size: int) -> int:
    return _searched(slots, identity, _home(identity, stream, size), first, size)


def _searched(slots: Memory, identity: int, home: int, first: int, size: int) -> int:
    """Where the id's slot starts, or else the empty one that ends the search."""
    low, high = dl.int32(identity), dl.int32(identity >> 32)
    at = 3 * (first + home)
    while True:
        row = dl.load(slots, at, 1)
        differs = dl.load(slots, at + 1, 1) ^ low | dl.load(slots, at + 2, 1) ^ high | row >> 31
        if min(dl.uint32(row), dl.uint32(differs)) == 0:
            return at
        at = at + 3 if at + 3 < 3 * (first + size) else 3 * first


@serial_kernel
def insert_ids(
    item: Item, keys: Memory, first_key: int, ids: Memory, slots: Memory, places: Memory,
    listed: dl.constexpr,
) -> None:  # fmt: skip
    """Which slot a row gets depends on timing, and nothing else does."""
    key = keys[item.get_id(0)] if listed else first_key + item.get_id(0)
    table, identity = table_of(places, key), ids[item.get_id(0)]
    first, size, row = places[table, _FIRST_SLOT], places[table, _SLOTS], key - places[table, KEY]
    slot = _home(identity, places[table, STREAM], size)
    while True:
        seen = slots[first + slot, 0]
        if seen <= _EMPTY and (
            dl.atomic_compare_exchange(slots, (first + slot, 0), seen, dl.int32(row)) == seen
        ):
            break
        slot = slot + 1 if slot + 1 < size else 0
    slots[first + slot, 1], slots[first + slot, 2] = dl.int32(identity), dl.int32(identity >> 32)


@serial_kernel
def vacate_ids(item: Item, keys: Memory, ids: Memory, slots: Memory, places: Memory) -> None:
    table, identity = table_of(places, keys[item.get_id(0)]), ids[item.get_id(0)]
    stream, first, size = places[table, STREAM], places[table, _FIRST_SLOT], places[table, _SLOTS]
    dl.store(slots, _slot_of(slots, identity, stream, first, size), dl.int32(_VACATED))


@serial_kernel
def list_ids(item: Item, slots: Memory, ids: Memory) -> None:
    slot = item.get_id(0)
    if 0 < slots[slot, 0] <= ids.size:
        ids[slots[slot, 0] - 1] = dl.int64(slots[slot, 2]) << 32 | dl.int64(
            dl.uint32(slots[slot, 1])
        )


def _share(item: Item, blocks: Memory, offsets: Memory, count: int, in_turn: bool) -> tuple:
    """This work-item's range among its block's positions, whatever the offsets say."""
    block, part, parts = item.get_id(0), item.get_id(1), item.get_range(1)
    start = min(max(offsets[blocks[block, FIRST_BAG]], 0), count)
    end = min(max(offsets[blocks[block, FIRST_BAG] + blocks[block, BAGS]], start), count)
    if in_turn:
        return start + part, end, parts
    span = (end - start + parts - 1) // parts
    return start + part * span, min(start + (part + 1) * span, end), 1


@serial_kernel
def find_ids(
    item: Item, ids: Memory, offsets: Memory, blocks: Memory, slots: Memory, places: Memory,
    rows: Memory, missing: Memory, on_gpu: dl.constexpr,
) -> None:  # fmt: skip
    table, absent = table_of(places, blocks[item.get_id(0), FIRST_KEY]), 0
    stream, first, size = places[table, STREAM], places[table, _FIRST_SLOT], places[table, _SLOTS]
    start, end, step = _share(item, blocks, offsets, ids.size, on_gpu)
    if not on_gpu:  # each row is its home slot for now, which the loop looks ahead to
        for at in range(start, end, _AHEAD):
            homes = _home(dl.load(ids, at, _AHEAD, 1, end - at), stream, size)
            dl.store(rows, at, dl.int32(homes), 1, end - at)
    for at in range(start, end, step):
        identity = dl.load(ids, at, 1)
        if not on_gpu:
            coming = 3 * (first + dl.load(rows, min(at + _AHEAD, end - 1), 1))
            dl.prefetch(slots, coming, 1, True)
            dl.prefetch(slots, coming + 8, 1, True)
        home = _home(identity, stream, size) if on_gpu else dl.load(rows, at, 1)
        row = dl.load(slots, _searched(slots, identity, home, first, size), 1)
        dl.store(rows, at, row)
        absent += row == _EMPTY
    if absent:
        dl.atomic_add(missing, 0, absent)


def _over_positions(bags: Bags) -> tuple[tuple[int, int], Array, Array, Array]:
    """The range of a kernel that takes a `_share`, and its first three arguments."""
    device, blocks = arrays.device_of(bags.indices), bags.lookup.blocks
    parts = -(-bags.indices.size // (_SHARE[device.tuning] * max(len(blocks), 1)))
    return (len(blocks), parts), bags.indices, bags.offsets, layout.matrix_of(blocks, device)


def rows_of(index: Index, bags: Bags) -> tuple[Array, Array]:
    """Each position's row, and how many are row 0. The bags' indices are ids."""
    device = arrays.device_of(bags.indices)
    make = arrays.zeros if bags.lookup.open_ended else arrays.empty
    rows, missing = make(bags.indices.size, np.int32, device), arrays.zeros(1, np.int64, device)
    if bags.lookup.blocks:
        launch(find_ids, *_over_positions(bags), *index, rows, missing, device.tuning == "gpu")
    return rows, missing


@custom_op("dk::_rows_of_ids", prepared=True)
def checked_rows_of(index: Index, bags: Bags) -> tuple[Array, Array]:
    found = rows_of(index, bags)
    conclude(bags, Alarm(arrays.device_of(bags.indices)), relied_on=True)
    return found


@serial_kernel
def elect_firsts(
    item: Item, ids: Memory, offsets: Memory, blocks: Memory, places: Memory, rows: Memory,
    firsts: Memory, on_gpu: dl.constexpr,
) -> None:  # fmt: skip
    """A hash set of `table << 32 | position`, in which the least of an id's positions stays."""
    table = table_of(places, blocks[item.get_id(0), FIRST_KEY])
    start, end, step = _share(item, blocks, offsets, ids.size, on_gpu)
    for at in range(start, end, step):
        if dl.load(rows, at, 1) != _EMPTY:
            continue
        slot, entry = _home(ids[at], ~places[table, STREAM], firsts.size), table << 32 | at
        while True:
            seen = dl.atomic_compare_exchange(firsts, slot, -1, entry)
            if seen < 0:
                break
            if seen >> 32 == table and ids[seen & 0xFFFFFFFF] == ids[at]:
                if entry < seen:
                    dl.atomic_min(firsts, slot, entry)
                break
            slot = slot + 1 if slot + 1 < firsts.size else 0


def newcomers(index: Index, bags: Bags, rows: Array, missing: int) -> tuple[np.ndarray, np.ndarray]:
    """The table and the first position of each id that has no row, in that order."""
    device = arrays.device_of(rows)
    firsts = arrays.empty(2 * missing, np.int64, device)
    arrays.fill(arrays.describe(firsts), 0xFF)
    launch(elect_firsts, *_over_positions(bags), index.places, rows, firsts, device.tuning == "gpu")
    entries = arrays.asnumpy(firsts)
    entries = np.sort(entries[entries >= 0])
    return entries >> 32, entries & 0xFFFFFFFF


@serial_kernel
def revisit_ids(
    item: Item, ids: Memory, offsets: Memory, blocks: Memory, slots: Memory, places: Memory,
    rows: Memory, stamps: Memory, clock: int, again: dl.constexpr, stamping: dl.constexpr,
    on_gpu: dl.constexpr,
) -> None:  # fmt: skip
    table = table_of(places, blocks[item.get_id(0), FIRST_KEY])
    stream, first, size = places[table, STREAM], places[table, _FIRST_SLOT], places[table, _SLOTS]
    start, end, step = _share(item, blocks, offsets, ids.size, on_gpu)
    key = places[table, KEY]
    for at in range(start, end, step):
        row = dl.load(rows, at, 1)
        if again:
            if row != _EMPTY:
                continue
            row = dl.load(slots, _slot_of(slots, ids[at], stream, first, size), 1)
            dl.store(rows, at, row)
        if stamping:
            dl.prefetch(stamps, key + dl.load(rows, min(at + 2 * _AHEAD, end - 1), 1))
            dl.store(stamps, key + row, dl.int32(clock))


@custom_op("dk::_revisit_ids", mutates=("rows", "stamps"), prepared=True)
def revisit(
    rows: Array, stamps: Array | None, clock: int | Number, index: Index, bags: Bags, again: bool
) -> None:
    """Stamp the rows with the clock. With `again`, find and stamp only those of the new ids."""
    if rows.shape != bags.indices.shape or (stamps is not None and stamps.size < bags.lookup.keys):
        raise ValueError(f"{bags.lookup.caller}: expected a row for each id, and their stamps")
    options = (again, stamps is not None, arrays.device_of(rows).tuning == "gpu")
    if bags.lookup.blocks:
        launch(revisit_ids, *_over_positions(bags), *index, rows, stamps, clock, *options)


@functools.cache
def _sample_lookup() -> layout.Lookup:
    return layout.fixed_batch("sample", (Table(0, 5, 8, 0),), 3, layout.MEAN)


def sample_index() -> tuple[Index, Bags]:
    """A table of 5 x 8 with three ids, and a batch in which another id occurs."""
    tables = [_sample_lookup().blocks[0].table]
    index = Index.blank(tables, [7], devices.default_device())
    index.fill(tables, 0, arrays.asarray(np.array([-1, 2**40, 0])))
    batch = map(arrays.asarray, (np.array([0, 5, -1, 5, 2**40]), np.array([0, 2, 2, 5])))
    return index, Bags(_sample_lookup(), *batch)


checked_rows_of.register_samples(lambda: [sample_index()])
revisit.register_samples(
    lambda: [(np.zeros(5, np.int32), np.zeros(5, np.int32), 3, *sample_index(), True)]
)
