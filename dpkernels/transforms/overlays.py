"""What a traced array has become after a write to its memory.

The write itself is real, so every alias has the right values. What an alias lacks is the right
derivative. It gets that from ops that would compute its new values without a write.
"""

from typing import NamedTuple

import numpy as np

from dpkernels.core.tracer import Level, Tracer, first_example, innermost, levels_of
from dpkernels.errors import UntraceableError
from dpkernels.functions.elementwise.catalogue import astype, copy, where
from dpkernels.functions.shapes import Window, basic_index, unslice, with_slice
from dpkernels.functions.views import broadcast_to
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.strided import Strided


def batches_of(value: object) -> list[Level]:
    """In the order of their axes in memory."""
    return [level for level in levels_of(value) if not level.differentiates][::-1]


def on_memory(meaning: Array, memory: Array) -> Array:
    """The derivatives of `meaning`, around other memory that holds the same values."""
    if not isinstance(meaning, Tracer):
        return memory
    return meaning.around(on_memory(meaning.primal, memory))


def assigned(target: Array, value: Array) -> Array:
    """The target once it has been given the value. `target` is a constant."""
    value = astype(value, target.dtype)
    if batches_of(value) != batches_of(target):
        value = where(False, target, value)
    spread = value if value.shape == target.shape else broadcast_to(value, target.shape)
    return on_memory(spread, innermost(target))


def window(part: Strided, origin: int) -> Window:
    return Window(part.shape, part.strides, (part.pointer - origin) // part.dtype.itemsize)


def lies_within(part: Strided, whole: Strided) -> bool:
    """Whether a window on `whole` gives `part`."""
    (low, high), (first, end) = part.byte_range(), whole.byte_range()
    fits = whole.contiguous and part.dtype == whole.dtype and first <= low and high <= end
    return fits and not without_repeats(part).repeats_elements()


def without_repeats(array: Strided) -> Strided:
    """A broadcast view, before it was broadcast."""
    shape = tuple(size if step else min(size, 1) for size, step in zip(array.shape, array.strides))
    return Strided(
        array.pointer, shape, array.strides, array.dtype, False, False, array.device, None
    )


def viewed(whole: Array, part: Strided, origin: int) -> Array:
    """The part of an array in C order, which starts at the address `origin`."""
    found = basic_index(whole, window(without_repeats(part), origin))
    return found if found.shape == part.shape else broadcast_to(found, part.shape)


def _expect_alike(x: Array, value: Array) -> None:
    here, there = (arrays.describe(innermost(each)) for each in (x, value))
    count = len(batches := batches_of(x))
    if (
        batches != batches_of(value)
        or here.strides[:count] != there.strides[:count]
        or here.dtype != there.dtype
        or without_repeats(first_example(x)).repeats_elements()
    ):
        raise UntraceableError(
            "an array was written to, and then used through a view of another type, or one that "
            "mixes examples or overlaps itself, which differentiation cannot follow; use a copy"
        )


def overlaid(x: Array, value: Array) -> Array:
    """`x`, with the derivatives of `value` where they share memory."""
    _expect_alike(x, value)
    here, there = first_example(x), first_example(value)
    if here.same_elements(there):
        meaning = value
    elif lies_within(there, here):
        meaning = with_slice(x, window(there, here.pointer), value, False)
    elif lies_within(here, there):
        meaning = viewed(value, here, there.pointer)
    else:
        low = min(here.byte_range()[0], there.byte_range()[0])
        length = (max(here.byte_range()[1], there.byte_range()[1]) - low) // x.dtype.itemsize
        once = basic_index(x, tuple(map(slice, without_repeats(here).shape)))
        span = unslice(once, window(without_repeats(here), low), (length,))
        meaning = viewed(with_slice(span, window(there, low), value, False), here, low)
    return on_memory(meaning, innermost(x))


class Relocation(NamedTuple):
    """Memory that all examples of a `vmap` shared, once they have each got a copy of it."""

    original: Strided  # a vector
    copies: Strided  # a row for each example
    marker: Tracer  # False for each example, which gives what it meets the batch

    @staticmethod
    def of(original: Strided, marker: Tracer) -> "Relocation":
        shape = (len(marker.primal), *original.shape)
        copies = arrays.allocate(shape, original.dtype, original.device)
        copy(arrays.view(original, original.shape), copies)
        return Relocation(original, arrays.describe(copies), marker)

    def applied(self, x: Array) -> Array:
        array = arrays.describe(innermost(x))
        if self.marker.level in levels_of(x) or array.dtype != self.original.dtype:
            raise UntraceableError(
                "vmap: the function writes to an array, and then reads it through a view of "
                "another type; use a copy"
            )
        at = sum(batch.depth < self.marker.level.depth for batch in batches_of(x))
        shape, strides = (
            (*old[:at], new, *old[at:])
            for old, new in (
                (array.shape, self.copies.shape[0]),
                (array.strides, self.copies.shape[1]),
            )
        )
        offset = (array.pointer - self.original.pointer) // np.dtype(array.dtype).itemsize
        return on_memory(where(self.marker, x, x), arrays.view(self.copies, shape, strides, offset))
