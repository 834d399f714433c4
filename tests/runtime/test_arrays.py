import gc

import ml_dtypes
import numpy as np
import pytest

import dpkernels as dk
from dpkernels.runtime.pool import Pool, Ring
from tests.support import assert_equal


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", ">i4", "u8", "f2", "f4", "f8", "c8"])
def test_round_trip(device, rng, dtype):
    host = rng.integers(0, 100, (4, 5)).astype(dtype)
    for given in (host, host.T, host[::-1, ::2], host[:0], host[0, 0]):
        placed = dk.asarray(given)
        assert dk.device_of(placed) == device
        assert dk.asarray(placed) is placed
        assert_equal(placed, given)
    assert dk.asnumpy(host) is host


def test_unsupported_input(device):
    for given in (
        np.zeros(2, ml_dtypes.bfloat16),
        np.array(["a"]),
        np.ma.array([1.0], mask=[True]),
    ):
        with pytest.raises(TypeError):
            dk.asarray(given)
    with pytest.raises(ValueError, match="negative"):
        dk.empty((2, -1))


def test_running_out_of_memory_leaves_the_device_usable(device):
    with pytest.raises(MemoryError):
        dk.empty(2**42)
    assert_equal(dk.muladd(np.ones(2, "f4"), 2.0, 1.0), [3, 3])


def test_a_view_keeps_its_memory_from_being_reused(device):
    view = dk.zeros(2**18)[5:9]
    for _ in range(3):
        dk.muladd(dk.zeros(2**18), 1.0, 7.0)
    assert_equal(view, np.zeros(4))


class Memory:
    """As dpctl's: made of a size, or as another handle of the same memory."""

    def __init__(self, origin):
        self.origin = origin


def test_memory_stays_busy_for_the_finalisers_of_a_cycle():
    read = []

    class Holder:
        def __del__(self):
            others = [dk.zeros(5) for _ in range(20)]
            read.append((dk.asnumpy(self.array).tolist(), len(others)))

    holder = Holder()
    holder.array, holder.itself = dk.ones(5), holder
    del holder
    gc.collect()
    assert read == [([1] * 5, 20)]


@pytest.mark.parametrize("kind", [Pool, Ring])
def test_a_loop_over_many_live_arrays_stops_allocating(kind):
    pool, made, live = kind(), [], []
    owner = ["queue"] * (kind is Pool)
    for _ in range(20):
        before = len(made)
        live = [pool.take(*owner, 64, lambda n: made.append(n) or Memory(n)) for _ in range(200)]
    assert len(made) == before and len({each.origin for each in live}) == 200


def test_the_pool_reuses_idle_memory_and_keeps_to_its_cap():
    pool = Pool(cap=10_000)
    first, second = (pool.take("queue", 1000, Memory) for _ in range(2))
    assert second.origin is not (memory := first.origin)
    del first
    assert pool.take("queue", 990, Memory).origin is memory
    for size in range(1000, 20_000, 700):
        found = pool.take("queue", size, Memory).origin
        assert getattr(found, "origin", found) >= size
        assert pool.held <= 10_000


def test_filter_strings(device):
    backend, kind, _ = device.filter_string.split(":")
    assert all(
        device in dk.devices(each) for each in (None, backend, kind, f"{backend}:{kind}", "gpu,cpu")
    )
    assert dk.device(device.filter_string) == device
    assert dk.device(f" {backend.title()}: {kind.upper()} :0") == dk.device(f"{backend}:{kind}:0")
    assert dk.device("0") == dk.devices()[0]
    assert dk.devices("accelerator") == []
    for wrong in ("foo", "", "c pu", "cpu:99", "opencl::0", "hip"):
        with pytest.raises(dk.DeviceNotFoundError, match=device.filter_string):
            dk.device(wrong)


def test_a_cuda_launch_follows_the_current_stream(device):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        assert device.queue.ptr == stream.ptr
        x = cupy.zeros(2**24, "f4")
        for _ in range(50):
            x = dk.muladd(x + 1, 1.0, 1.0)
        assert float(x.min()) == 100


def test_settings_as_people_type_them(device, monkeypatch):
    for typed, meant in {
        "false": False,
        " Off ": False,
        "0": False,
        "True": True,
        "1": True,
    }.items():
        monkeypatch.setenv("DPKERNELS_DEBUG", typed)
        assert dk.settings.debug() is meant
    monkeypatch.setenv("DPKERNELS_TUNING", " GPU")
    assert device.tuning == "gpu"
    assert dk.empty(1, "Float64").dtype == "f8"
