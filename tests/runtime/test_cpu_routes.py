"""The ways to a CPU: in the calling thread, on all cores, and through SYCL's queue."""

import gc
import mmap
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import dpkernels as dk
from dpkernels.kernels import submission
from tests.support import assert_equal, host_only, run_python, write_script

pytestmark = host_only
dpnp = pytest.importorskip("dpnp")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the direct route needs Linux")

WITHOUT_THE_ROUTE = """
import dpkernels as dk
from dpkernels.runtime.sycl import commands, opencl
opencl.driver_of = lambda hardware: opencl.UnavailableError("this test took it away")
"""


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("DPKERNELS_DEVICE", "opencl:cpu")


def varied(x):
    tiny = x * np.float32(1e-39)
    return dk.sum(x), dk.softmax(x), dk.cumsum(x, 1), dk.sort(x), dk.tanh(x) / x, tiny + tiny


@on_linux
@pytest.mark.parametrize("shape", [(1, 1), (3, 37), (40, 1000)])
def test_the_choice_of_threads_changes_no_bit(shape, monkeypatch):
    x, results = dk.asarray(np.random.default_rng(0).normal(size=shape).astype("f4")), []
    for is_small in (True, False):
        asked = []
        monkeypatch.setattr(
            submission, "is_small", lambda *_, a=asked, s=is_small: a.append(s) or s
        )
        results.append([dk.asnumpy(each) for each in dk.jit(lambda x: varied(x))(x)])
        assert asked
    assert [each.tobytes() for each in results[0]] == [each.tobytes() for each in results[1]]
    assert results[0][-1].any()


@pytest.mark.parametrize("size", [16, 200_000])
def test_threads_share_a_program_but_not_its_arguments(size):
    step = dk.jit(lambda x, by: dk.cumsum(x * by)[-1] + by)

    def work(number):
        x = dk.full(size, number, "int64")
        return [int(step(x, by)) for by in range(40)]

    work(0)
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            got = list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(before)
    assert got == [[(size * number + 1) * by for by in range(40)] for number in range(8)]


@pytest.mark.skipif(not dpnp.__version__.startswith("0.15"), reason="dpnp 0.20 can crash alone")
def test_large_launches_do_not_hang_beside_dpnps_work_in_other_threads():
    step, totals = dk.jit(lambda x, by: dk.cumsum(x * by)[-1] + by), {}

    def work(number):
        x = dk.full(200_000, number, "int64")
        totals[number] = [int(step(x, by)) + int(dpnp.sum(x)) for by in range(30)]

    work(0)
    threads = [threading.Thread(target=work, args=(n,), daemon=True) for n in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert totals == {n: [200_000 * n * (by + 1) + by for by in range(30)] for n in range(6)}


def test_a_kernel_that_is_handed_on_forgets_its_last_launch():
    rng = np.random.default_rng(1)
    kept = [dk.asarray(rng.integers(99, size=40)) for _ in range(6)]
    for _ in range(300):
        x, y = (kept[n] for n in rng.integers(6, size=2))
        length, start, number = (int(rng.integers(1, end)) for end in (6, 4, 4))
        x, y = x[start : start + length], y[: 2 * length : 2]
        assert_equal(dk.muladd(x, y, number), dk.asnumpy(x) * dk.asnumpy(y) + number)


def test_a_program_that_the_collector_frees_hands_on_live_kernels():
    for size in range(1, 30):
        cycle = [dk.jit(lambda x: dk.cumsum(x + 1))]
        cycle.append(cycle)
        assert_equal(cycle[0](dk.zeros(size)), np.arange(size) + 1)
        del cycle
        gc.collect(1)


@dk.kernel
def wait_for(item, flags):
    flags[1] = 1
    while dk.language.atomic_add(flags, 0, 0) == 0:
        pass


def test_a_users_loop_lets_other_threads_run():
    flags = dk.asarray([1, 0], "int32")
    dk.launch(wait_for, 1, flags)
    flags[:] = 0
    waiting = threading.Thread(target=dk.launch, args=(wait_for, 1, flags), daemon=True)
    waiting.start()
    while not dk.asnumpy(flags)[1]:
        pass
    dk.device().write(flags.get_array()._pointer, np.ones(1, "int32"))
    waiting.join(30)
    assert not waiting.is_alive()


@dk.kernel
def unbuildable(item, out):
    out[0] = 16081


@on_linux
def test_a_failed_build_and_a_refused_launch_are_reported(monkeypatch):
    from dpkernels.runtime.sycl import opencl

    monkeypatch.setattr("dpkernels.kernels.store.cache.MachineCode.get", lambda *given: None)
    out = dk.zeros(1)
    with monkeypatch.context() as patch:
        patch.setattr(opencl.library(), "clBuildProgram", lambda *given: -11)
        with pytest.raises(dk.CompileError, match=r"opencl:cpu:0 .* cannot build unbuildable"):
            dk.launch(unbuildable, 1, out)
    with monkeypatch.context() as patch:
        patch.setattr(opencl.library(True), "clEnqueueNDRangeKernel", lambda *given: -5)
        with pytest.raises(RuntimeError, match=r"opencl:cpu:0 refused a launch.* -5"):
            dk.launch(unbuildable, 1, out)
    dk.launch(unbuildable, 1, out)
    assert_equal(out, [16081])


def test_sycls_queue_gives_the_same_results_and_reports_its_failures(tmp_path):
    script = """
import pytest
from dpkernels.cli import doctor
doctor._sycl()
x = dk.arange(5.0)
swing = dk.jit(lambda x: dk.fori_loop(0, 3, lambda n, x: dk.cumsum(x) + 1, x))
print(dk.asnumpy(swing(x)).tolist())
build, commands._build = commands._build, lambda *given: None
with pytest.raises(dk.CompileError, match="cannot build"):
    dk.tanh(x)
commands._build, commands._status = build, lambda event: 0
with pytest.raises(RuntimeError, match="did not finish"):
    dk.tanh(x)
"""
    printed = run_python(write_script(tmp_path, WITHOUT_THE_ROUTE + script)).stdout
    wanted = np.cumsum(np.cumsum(np.cumsum(np.arange(5.0)) + 1) + 1) + 1
    assert str(wanted.tolist()) in printed
    assert "go through SYCL" in printed and "this test took it away" in printed


@on_linux
def test_later_mappings_lie_above_the_driver_which_then_need_not_read_them():
    lines = Path("/proc/self/maps").read_text().splitlines()
    driver = int(next(line for line in lines if "libintelocl" in line).partition("-")[0], 16)
    assert np.frombuffer(mmap.mmap(-1, 1 << 30), "u1").ctypes.data > driver


@on_linux
@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_dpnps_factorisations_agree_with_the_hosts(dtype, rng, monkeypatch):
    """Intel's GPUs and Windows use dpnp's."""
    parts = rng.standard_normal((2, 3, 5, 4))
    x = (parts[0] + 1j * parts[1] if dtype == "c16" else parts[0]).astype(dtype)

    def factors():
        return *dk.linalg.qr(x, "complete"), *dk.linalg.svd(x, False), *dk.linalg.eigh(x[:, :4])

    direct = factors()
    monkeypatch.setattr("dpkernels.runtime.sycl.host_lapack.OF_STACKS", {})
    for got, wanted in zip(factors(), direct, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)
