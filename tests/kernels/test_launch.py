from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import language as dl
from tests.samples import increment
from tests.support import assert_equal, needs_sycl


@dk.kernel
def copy(item, x, out):
    i, j = item.get_id(0), item.get_id(1)
    out[i, j] = x[i, j]


def test_views_of_a_thousand_items_and_more(device, rng):
    host = rng.standard_normal((12, 4099), "f4")
    for view in (np.s_[::2, ::2], np.s_[:0:-1, 3::3], np.s_[1:, ::-1], np.s_[2:3, 1:]):
        source, target, wanted = dk.asarray(host)[view], dk.zeros(host.shape), np.zeros_like(host)
        dk.launch(copy, source.shape, source, target[view])
        wanted[view] = host[view]
        assert_equal(target, wanted)
    out = dk.empty(host.T.shape)
    dk.launch(copy, out.shape, dk.asarray(host).T, out)
    assert_equal(out, host.T)


def test_zero_dimensional_and_empty_arrays(device):
    single, nothing = dk.zeros(()), dk.zeros(0)
    dk.launch(increment, 1, single)
    dk.launch(increment, 0, nothing)
    assert dk.asnumpy(single) == 1


@pytest.mark.parametrize(
    ("shape", "local_size", "error", "message"),
    [
        (2**31, None, ValueError, "work-items"),
        ((2**16, 2**16), None, ValueError, "work-items"),
        (-1, None, ValueError, "none negative"),
        ((1, 1, 1, 1), None, ValueError, "1 to 3 sizes"),
        (2.5, None, TypeError, "integer"),
        (10, 4, ValueError, "must divide"),
        (8, (2, 2), ValueError, "must divide"),
        (2**15, 2**15, ValueError, "too large"),
    ],
)
def test_impossible_launches_raise(device, shape, local_size, error, message):
    with pytest.raises(error, match=message):
        dk.launch(increment, shape, dk.zeros(2**15), local_size=local_size)


def test_wrong_arguments(device):
    with pytest.raises(TypeError, match=r"argument x.*dk.asarray"):
        dk.launch(increment, 1, np.zeros(1))
    with pytest.raises(TypeError, match=r"takes \(x\), got 2"):
        dk.launch(increment, 1, dk.zeros(1), 1)
    with pytest.raises(TypeError, match=r"dk\.kernel"):
        dk.launch(print, 1, dk.zeros(1))


def test_too_much_local_memory(device):
    @dk.kernel
    def greedy(item, x):
        tile = dl.local_array(2**18, dl.float32)
        tile[item.get_local_id(0)] = x[0]
        dl.barrier(item)
        x[0] = tile[1]

    with pytest.raises(ValueError, match="bytes of local memory"):
        dk.launch(greedy, 2, dk.zeros(1), local_size=2)


@needs_sycl
def test_read_only_arrays_can_be_read_but_not_written():
    @dk.kernel
    def count(item, x):
        dl.atomic_add(x, (0, 0), 1)

    x, out = dk.zeros((2, 2), device="opencl:cpu"), dk.empty((2, 2), device="opencl:cpu")
    x.flags.writable = False
    dk.launch(copy, x.shape, x, out)
    for kernel, arguments in ((copy, (out, x)), (count, (x,))):
        with pytest.raises(ValueError, match="read-only"):
            dk.launch(kernel, x.shape, *arguments)


def test_debug_mode_checks_bounds(device, monkeypatch):
    monkeypatch.setenv("DPKERNELS_DEBUG", "1")
    x = dk.zeros(9)
    with pytest.raises(IndexError, match=r"(?s)index 8 .* size 8.*x\[item.get_id\(0\)\] \+= 1"):
        dk.launch(increment, 9, x[:8])
    assert_equal(x, [1] * 8 + [0])


@dk.kernel
def add_up_in_local_memory(item, x, out):
    lane, shared = item.get_local_id(0), dl.local_array(64, x.dtype)
    shared[lane] = x[lane]
    dl.barrier(item)
    if lane == 0:
        for other in range(64):
            out[0] += shared[other]


def test_debug_mode_keeps_the_values_in_local_memory(device, monkeypatch):
    monkeypatch.setenv("DPKERNELS_DEBUG", "1")
    x, out = dk.asarray(np.arange(64, dtype="f4")), dk.zeros(1)
    dk.launch(add_up_in_local_memory, 64, x, out, local_size=64)
    assert_equal(out, [2016])


def test_threads(device):
    def work(start):
        x = dk.asarray(np.full(20_000, start, "f4"))
        for _ in range(50):
            dk.launch(increment, x.shape, x)
            x = dk.muladd(x, 1.0, 1.0)
        return set(dk.asnumpy(x))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [{100 + start} for start in range(8)]


STEP, TABLE = 1.0, np.array([1.0], "f4")


def stepped(value):
    return value + STEP * TABLE[0]


def test_a_changed_constant_or_helper_takes_effect(device, monkeypatch):
    def doubled(value):
        return 2 * value

    @dk.kernel
    def advance(item, x):
        x[0] = stepped(x[0])

    x, table = dk.zeros(1), TABLE.copy()
    monkeypatch.setitem(globals(), "TABLE", table)
    changes = [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "STEP", 10.0),
        lambda: table.fill(2),
    ]
    for change, wanted in zip(
        [*changes, lambda: monkeypatch.setitem(globals(), "stepped", doubled)], (1, 11, 31, 62)
    ):
        change()
        dk.launch(advance, 1, x)
        assert_equal(x, [wanted])


def test_equal_binaries_keep_their_own_arguments_signs(device):
    for number in (np.int64(-2), np.uint64(2**64 - 2)):
        assert (
            dk.asnumpy(dk.add(dk.ones(3, number.dtype), number)).tolist() == [int(number) + 1] * 3
        )
