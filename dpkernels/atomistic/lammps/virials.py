"""Giving LAMMPS each atom's virial, as `compute stress/atom` asks.

ML-IAP's Python interface takes virials only by way of its own pairs, which we leave empty. So this
calls the method behind that, which the library exports. Its object is found by its table of virtual
functions, in memory that is read through the kernel so that a wrong guess cannot crash.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator

import numpy as np

_METHOD, _TABLE = "_ZN9LAMMPS_NS9PairMLIAP7v_tallyEiiPdS1_", "_ZTVN9LAMMPS_NS9PairMLIAPE"
_WORD, _TABLE_HEADER, _DATA_BYTES = 8, 16, 512
_ROWS = ((0, 5, 4), (6, 1, 3), (6, 6, 2))  # the upper triangle in Voigt's order, where 6 is a zero


def _words(memory: int, address: int, count: int) -> list[int]:
    with contextlib.suppress(OSError, OverflowError):
        read = os.pread(memory, count, address)
        return np.frombuffer(read, np.uintp, len(read) // _WORD).tolist()
    return []


def _pair_styles(library: ctypes.CDLL, data: object) -> Iterator[int]:
    """`data` points at a structure, which points at the atoms' list and at the pair style."""
    table = ctypes.addressof(ctypes.c_char.in_dll(library, _TABLE)) + _TABLE_HEADER
    with open("/proc/self/mem", "rb", buffering=0) as file:
        for structure in _words(file.fileno(), id(data), type(data).__basicsize__):
            fields = _words(file.fileno(), structure, _DATA_BYTES)
            if data.iatoms.ctypes.data in fields:  # type: ignore[attr-defined]
                yield from (x for x in fields if _words(file.fileno(), x, _WORD) == [table])


def tally_virials(library: ctypes.CDLL, data: object, virials: np.ndarray) -> None:
    """For each atom and ghost, as the energy's gradient in the strain."""
    try:
        tally, pair = library[_METHOD], next(_pair_styles(library, data))
    except (AttributeError, ValueError, OSError, StopIteration):
        raise RuntimeError(
            "this LAMMPS cannot be given the atoms' virials, which `compute stress/atom` and some "
            "hybrid pair styles need; conda-forge's build for Linux can"
        ) from None
    tally.restype = None
    tally.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p]
    rows, axes = np.ascontiguousarray(np.pad(virials, ((0, 0), (0, 1)))[:, _ROWS]), np.eye(3)
    first_row, first_axis = rows.ctypes.data, axes.ctypes.data
    for at in range(3 * len(virials)):
        tally(pair, at // 3, at // 3, first_row + at * 3 * _WORD, first_axis + at % 3 * 3 * _WORD)
