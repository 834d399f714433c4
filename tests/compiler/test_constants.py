"""`dl.constexpr`, `dl.static_range`, and arguments by name."""

from __future__ import annotations

import math
import pickle
from typing import NamedTuple

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import language as dl
from tests.support import assert_equal


@dk.kernel
def fill(item, out, size: dl.constexpr, scale=2.0):
    kept = dl.private_array(size, out.dtype)
    for n in range(size):
        kept[n] = scale * n
    out[item.get_id(0)] = kept[size - 1]


def test_constants_keywords_and_defaults(device):
    out = dk.empty(3)
    for given, keywords, wanted in [
        ((out,), {"size": 8}, 14),
        ((out, 4), {}, 6),
        ((out, 4, 3.0), {}, 9),
        ((), {"scale": 0.5, "size": 8, "out": out}, 3.5),
    ]:
        dk.launch(fill, 3, *given, **keywords)
        assert_equal(out, [wanted] * 3)
    assert pickle.loads(pickle.dumps(fill)) is fill


def halved(x):
    return x / 2


class Tile(NamedTuple):
    rows: int
    columns: int


@dk.kernel
def varied(item, out, *, mode: dl.constexpr, value: dl.constexpr = None):
    if mode == "function":
        out[0] = value(out[0])
    elif mode == "dtype":
        out[0] = dl.cast(out[0], value)
    elif mode == "tuple":
        out[0] = dl.private_array(value, dl.float32).size
    elif mode == "fields":
        out[0] = 10 * value.rows + value.columns
    elif mode == "table":
        out[0] = value[1]
    elif value is None:
        out[0] = float("-inf")
    elif mode == "flag":
        out[0] = value is True
    else:
        out[0] = math.copysign(1, value)


def test_each_kind_of_constant_is_a_kernel_of_its_own(device):
    table = np.array([1, 2], np.float32)
    for mode, value, wanted in [
        ("function", halved, 3.25),
        ("function", math.floor, 6),
        ("dtype", np.int32, 6),
        ("tuple", (2, 3), 6),
        ("fields", Tile(2, 3), 23),
        ("table", table, 2),
        ("table", table + 1, 3),
        ("none", None, -np.inf),
        ("sign", 0.0, 1),
        ("sign", -0.0, -1),
        ("flag", 1, 0),
        ("flag", True, 1),
    ]:
        dk.launch(varied, 1, out := dk.asarray([6.5], "f4"), mode=mode, value=value)
        assert_equal(out, [wanted])


def folded(x, start, lanes: dl.constexpr, step: dl.constexpr = 1):
    half = lanes // 2
    return dl.load(x, start, half) + dl.load(x, start + half * step, half)


@dk.kernel
def unrolled(item, x, out, size: dl.constexpr):
    sizes = (2 * size, 1)
    twice, _ = sizes
    shared = dl.local_array((max(twice, 4) // 2, 1), x.dtype)
    values = folded(x, 0, twice)
    weight = 1
    for lane in dl.static_range(size - 1, -1, -1):
        mirrored = size - 1 - lane
        shared[lane, 0] = weight * values[mirrored]
        weight *= 2
    for lane in range(size):
        out[lane] = shared[lane, 0] + weight
        weight = lane


@pytest.mark.parametrize("size", [2, 5])
def test_derived_sizes_helpers_and_unrolled_loops(device, size):
    x, out = np.arange(2 * size, dtype="f4"), dk.empty(size)
    dk.launch(unrolled, 1, dk.asarray(x), out, size, local_size=1)
    scaled = (x[:size] + x[size:]) * 2 ** np.arange(size)
    assert_equal(out, np.add(scaled[::-1], [2**size, *range(size - 1)]))


@dk.kernel
def changing(item, out, flag):
    n, zero, wide = 1, 0, 70
    if flag:
        n = 2
    out[0] = n * 3
    a, b = 4, 5
    a, b = b, a
    out[1] = 10 * a + b
    out[2] = 7 // zero + (1 << wide)
    count = 0
    while count < 3:
        count += 1
    out[3] = count


@pytest.mark.parametrize("flag", [False, True])
def test_a_variable_is_a_constant_only_while_it_is_one(device, flag):
    dk.launch(changing, 1, out := dk.empty(4, "i8"), flag)
    assert_equal(out, [6 if flag else 3, 54, 0, 3])


def test_a_traced_number_cannot_be_a_constant(device):
    def filled(x, size):
        dk.launch(fill, lambda given: given["out"].size, out := dk.empty_like(x), size)
        return out

    with pytest.raises(TypeError, match=r"(?s)fill: argument size.*static_argnums"):
        dk.jit(filled)(dk.zeros(3), 4)
    compiled = dk.jit(filled, static_argnums=1)
    assert_equal([dk.asnumpy(compiled(dk.zeros(3), size))[0] for size in (4, 8)], [6, 14])


def test_a_value_that_decides_a_branch_keeps_its_value(device):
    @dk.kernel
    def scaled(item, out, gain: dl.constexpr, extra=None):
        start = gain
        product = start * 3
        if product:
            out[0] = product
        rest = (7 or item.get_id(0)) % 4  # noqa: SIM222
        out[1] = rest or 9
        if extra is not None:
            out[2] = extra[0]

    out = dk.zeros(3)
    dk.launch(scaled, 1, out, 2.5)
    assert_equal(out, np.float32([7.5, 3, 0]))


def test_a_tuple_of_constants_takes_a_run_time_index(device):
    """LLVM would make a table of it, which is not valid SPIR-V. CI validates this kernel."""

    @dk.kernel
    def choose(item, out, table: dl.constexpr):
        out[item.get_id(0)] = table[item.get_id(0) % 6]

    out, table = dk.zeros(12, "int64"), (70000, -3, 9, 1 << 40, 12, 12)
    dk.launch(choose, 12, out, table)
    assert_equal(out, np.array(table * 2))
