"""Putting a run's addresses into a table on the device."""

import struct
from collections.abc import Callable, Sequence

import numpy as np

from dpkernels.kernels.kernel import builtin_kernel
from dpkernels.kernels.submission import prepare
from dpkernels.language.types import Item, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.backend import Device
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.recording import Recording
from dpkernels.runtime.strided import Strided

_WORDS = 128  # that one launch takes as its arguments


@builtin_kernel
def put_words(item: Item, out: Memory, words: tuple) -> None:
    out[item.get_id(0)] = words[item.get_id(0)]


def address_writer(
    count: int, device: Device
) -> tuple[Strided, Callable[[int, Sequence[int]], None]]:
    """A table, and a function of its pointer and the addresses. A GPU gets them as the arguments
    of launches, which need no wait and which a graph can keep."""
    table = arrays.describe(arrays.empty(-(-count // _WORDS) * _WORDS, np.int64, device))
    if device.kind == "cpu" and device.tuning == "cpu":
        pack = struct.Struct(f"{count}q").pack
        return table, lambda at, words: device.write(at, np.frombuffer(pack(*words), np.int64))
    given = {"out": table.flat(0, _WORDS), "words": (Number(Recording(), np.int64(0)),) * _WORDS}
    step, padding = prepare(put_words, _WORDS, given, None).launch, (0,) * (-count % _WORDS)
    assert step is not None
    launch = step.run

    def write(at: int, words: Sequence[int]) -> None:
        words = (*words, *padding)
        for first in range(0, count, _WORDS):
            launch(at + 8 * first, *words[first : first + _WORDS])

    return table, write
