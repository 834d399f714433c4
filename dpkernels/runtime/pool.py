"""Reuse of allocations: fresh pages cost more than most kernels do, and so does asking for any."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

CAP_BYTES = 1 << 30
SMALLEST_BYTES = 1 << 16
_STALE_AFTER_REQUESTS = 1024
_RING_BYTES, _RING_LENGTH = 1 << 21, 1024
_RING_TRIES = 4


@dataclass(slots=True, eq=False)
class _Block:
    memory: Any
    size: int
    last_used: int
    borrower: Callable[[], object] = lambda: None

    def lent(self) -> object:
        """A new handle of the memory, which every array on it holds. It is busy while that lives.

        What is watched is the handle's token. The collector does not see NumPy's arrays, so that
        outlives the finalisers of a cycle, which may still read.
        """
        handle = type(self.memory)(self.memory)
        handle.token = token = np.empty(0)
        self.borrower = weakref.ref(token)
        return handle


def size_class(nbytes: int) -> int:
    """Round up by at most an eighth: dpnp copies a whole buffer to read any view of it."""
    step = 1 << max(nbytes.bit_length() - 4, 0)
    return -(-nbytes // step) * step


@functools.lru_cache(maxsize=1024)
def _fitting_classes(nbytes: int) -> tuple[int, int, int]:
    larger = size_class((size := size_class(nbytes)) + 1)
    return size, larger, size_class(larger + 1)


def _idle(blocks: collections.deque[_Block], tries: int) -> _Block | None:
    """Busy blocks go to the back, so that many live arrays are not searched again and again."""
    for _ in range(min(tries, len(blocks))):
        if blocks[0].borrower() is None:
            return blocks[0]
        blocks.rotate(-1)
    return None


class Ring:
    """Small allocations of one size. It tries only a few, and forgets busy ones when it is full."""

    def __init__(self) -> None:
        self._blocks: collections.deque[_Block] = collections.deque()
        self._lock = threading.RLock()

    def take(self, size: int, allocate: Callable[[int], object]) -> object:
        with self._lock:
            if self._blocks and (first := self._blocks[0]).borrower() is None:
                return first.lent()
            if not (block := _idle(self._blocks, _RING_TRIES)):
                if len(self._blocks) >= min(_RING_BYTES // size, _RING_LENGTH):
                    self._blocks.pop()
                self._blocks.appendleft(block := _Block(allocate(size), size, 0))
            return block.lent()


class Pool:
    """Keeps up to `cap` bytes of allocations, and lends one again once no array is on it."""

    def __init__(self, cap: int = CAP_BYTES) -> None:
        self.cap = cap
        self.held = 0
        self._requests = 0
        self._blocks: dict[tuple[Hashable, int], collections.deque[_Block]] = {}
        self._lock = threading.RLock()

    def take(self, owner: Hashable, nbytes: int, allocate: Callable[[int], object]) -> object:
        size, *_ = classes = _fitting_classes(nbytes)
        if size > self.cap:
            return allocate(nbytes)
        with self._lock:
            self._requests += 1
            for fitting in classes:
                blocks = self._blocks.get((owner, fitting))
                if blocks and (block := _idle(blocks, len(blocks))):
                    block.last_used = self._requests
                    return block.lent()
            self._make_room(size)
            block = _Block(allocate(size), size, self._requests)
            blocks = self._blocks.setdefault((owner, size), collections.deque())
            blocks.appendleft(block)
            self.held += size
            return block.lent()

    def clear(self) -> None:
        with self._lock:
            self._blocks.clear()
            self.held = 0

    def _make_room(self, size: int) -> None:
        """Forget the least recently used blocks, and free ones that a size which creeps up has
        outgrown. One that is in use is freed by its last array."""
        listed = [(key, block) for key, blocks in self._blocks.items() for block in blocks]
        for key, block in sorted(listed, key=lambda entry: entry[1].last_used):
            stale = self._requests - block.last_used > _STALE_AFTER_REQUESTS
            outgrown = 0.85 * size < block.size < size and block.borrower() is None
            if not stale and not outgrown and self.held + size <= self.cap:
                continue
            self._blocks[key].remove(block)
            self.held -= block.size
            if not self._blocks[key]:
                del self._blocks[key]
