"""Noticing that an array has changed, whoever has written to it.

Writes by dpnp, CuPy or a foreign kernel cannot all be seen. So an array is digested when it is
saved, and again when it has been used. No copy is kept, since that could double a model's memory.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.functions.elementwise.catalogue import contiguous, copy
from dpkernels.kernels.kernel import serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.kernels.submission import prepare
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays, modes, writes
from dpkernels.runtime.backend import Device, Run
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.recording import staged
from dpkernels.runtime.programs.virtual import real_view
from dpkernels.runtime.strided import Strided
from dpkernels.runtime.traced import Traced

_SHORT_BYTES = 1 << 16  # which a CPU copies sooner than it launches
_PAGE = 256  # digests
_LANE = np.arange(16, dtype=np.uint32)
_ODD = tuple(map(np.uint32, (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)))
_WORD, _BYTE = np.dtype(np.uint32), np.dtype(np.uint8)
_SHAPES = {"cpu": (16, 1, 4096), "gpu": (4, 256, 8)}  # lanes, team, vectors of a work-item


def _mixed(values: Lanes, at: int, lanes: dl.constexpr) -> Lanes:
    """One to one at each place, so that a change in a single word always shows in the sum."""
    places = dl.cast(dl.load(_LANE, 0, lanes) + dl.uint32(at), dl.uint32)
    bits = (dl.cast(values, dl.uint32) ^ places * _ODD[0]) * _ODD[1]
    bits = (bits ^ bits >> 15) * _ODD[2]
    return bits ^ bits >> 13


@serial_kernel
def digest(
    item: Item, words: Memory, rest: Memory, out: Memory,
    lanes: dl.constexpr, team: dl.constexpr, turns: dl.constexpr,
) -> None:  # fmt: skip
    unit, member, total = (
        item.get_id(0) // team,
        item.get_id(0) % team,
        dl.full(lanes, 0, dl.uint32),
    )
    first, end = (unit * turns * team + member) * lanes, (unit + 1) * turns * team * lanes
    for at in range(first, min(end, words.size), team * lanes):
        total += _mixed(dl.load(words, at, lanes, 1, words.size - at), at, lanes)
    for at in range(first, min(end, rest.size), team * lanes):
        total += _mixed(dl.load(rest, at, lanes, 1, rest.size - at), at, lanes)
    result = dl.uint32(dl.lane_sum(total))
    if team > 1:
        result = dl.group_sum(item, result)
    if member == 0:
        dl.atomic_add(out, 0, result)


@functools.lru_cache(maxsize=1024)
def _digester(device: Device, identity: int, tuning: str, words: int, rest: int) -> Run | None:
    def vector(length: int, dtype: np.dtype) -> Strided:
        return Strided(0, (length,), (1,), dtype, True, True, device, None)

    lanes, team, turns = _SHAPES[tuning]
    given = {"words": vector(words, _WORD), "rest": vector(rest, _BYTE), "out": vector(1, _WORD)}
    units = -(-max(words, rest) // (lanes * team * turns))
    with modes.changed(recording=None, checked=False), writes.followed_by(None):
        shape = {"lanes": lanes, "team": team, "turns": turns}
        launch = prepare(digest, units * team, given | shape, team if team > 1 else None).launch
    return launch.run if launch else None


@staged
def digests(watched: Sequence[Array]) -> Array:
    """One for each array. They are all on one device."""
    device = arrays.device_of(watched[0])
    found, (lanes, team, turns) = arrays.zeros(len(watched), _WORD, device), _SHAPES[device.tuning]
    for number, array in enumerate(map(contiguous, watched)):
        count = (size := array.size * array.dtype.itemsize) // _WORD.itemsize
        words = arrays.view(array, (count,), dtype=_WORD)
        rest = arrays.describe(arrays.view(array, (size,), dtype=_BYTE)).flat(4 * count, size)
        given = words, rest, arrays.describe(found).flat(number, number + 1), lanes, team, turns
        units = count // (lanes * team * turns) + 1
        launch(digest, units * team, *given, local_size=team if team > 1 else None)
    return found


class Seal(NamedTuple):
    array: Strided
    mark: bytes | tuple[Strided, int]  # the bytes themselves, or a place among the digests


class Seals:
    def __init__(self) -> None:
        self._pages: dict[int, tuple[Strided, int]] = {}  # by device, and how much of it is taken

    def _place(self, device: Device) -> tuple[Strided, int]:
        page, taken = self._pages.get(id(device), (None, _PAGE))
        if page is None or taken == _PAGE:
            page, taken = arrays.describe(device.allocator((_PAGE,), _WORD)()), 0
            device.fill(0, page.nbytes, page.pointer)
        self._pages[id(device)] = page, taken + 1
        return page, taken

    def of(self, array: Strided) -> Seal:
        device = array.device
        low, high = array.byte_range()
        if high - low > array.nbytes:  # what lies between its elements may change
            with modes.changed(recording=None, profiles=()), writes.followed_by(None):
                dense = copy(real_view(array))
            low, high = arrays.describe(dense).byte_range()
        on_host = device.kind == device.tuning == "cpu" and high - low <= _SHORT_BYTES
        words = 0 if low % _WORD.itemsize else (high - low) // _WORD.itemsize
        sizes = (0, 0) if on_host else (words, high - low - _WORD.itemsize * words)
        # The kernel is loaded in either case, so that a bundle from a small run has it.
        if (run := _digester(device, id(device), device.tuning, *sizes)) is None:
            device.read(low, host := np.empty(high - low, _BYTE))
            return Seal(array, host.tobytes())
        page, number = place = self._place(device)
        run(low, low + _WORD.itemsize * words, page.pointer + _WORD.itemsize * number)
        return Seal(array, place)

    def broken(self, seals: Iterable[Seal]) -> list[Seal]:
        """Those whose arrays have changed. It waits for the device."""
        now: dict[tuple, Seal] = {}
        pairs = []
        for seal in seals:
            array = seal.array
            key = (array.pointer, array.shape, array.strides, array.dtype)
            pairs.append((seal, now.get(key) or now.setdefault(key, self.of(array))))
        pages: dict[int, np.ndarray] = {}

        def value(seal: Seal) -> object:
            if isinstance(seal.mark, bytes):
                return seal.mark
            page, number = seal.mark
            if page.pointer not in pages:
                page.device.read(
                    page.pointer, pages.setdefault(page.pointer, np.empty(_PAGE, _WORD))
                )
            return pages[page.pointer][number]

        return [seal for seal, again in pairs if value(seal) != value(again)]


def is_real(value: Array) -> bool:
    return arrays.is_device_array(value) and not isinstance(value, Traced)
