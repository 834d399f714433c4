"""Queues, kinds of memory, dpnp's own work, and loading the stack."""

import os
import sys

import numpy as np
import pytest

import _dpkernels_loader
import dpkernels as dk
from dpkernels.kernels.store import lookup
from tests.support import assert_equal, host_only, not_on_windows, run_python, write_script

pytestmark = host_only
dpctl, dpnp = pytest.importorskip("dpctl"), pytest.importorskip("dpnp")


@pytest.mark.parametrize("usm_type", ["device", "shared", "host"])
def test_results_keep_the_queue_and_kind_without_a_recompile(usm_type, monkeypatch):
    dk.muladd(*[dk.zeros(3, device="opencl:cpu")] * 2, 1.0)
    monkeypatch.setattr(lookup, "obtain", lambda *given: pytest.fail("a new key"))
    queue = dpctl.SyclQueue(
        dk.device("opencl:cpu").queue.sycl_context, dpctl.SyclDevice("opencl:cpu")
    )
    x = dpnp.asarray(np.arange(3, dtype="f4"), sycl_queue=queue, usm_type=usm_type)
    for given in (x, x.get_array()):
        out = dk.muladd(given, np.full(3, 2, "f4"), 1.0)
        assert (type(out), out.sycl_queue, out.usm_type) == (type(given), queue, usm_type)
        assert_equal(out, [1, 3, 5])
    assert dk.asarray([1], device=queue).sycl_queue == queue


def test_arrays_that_cannot_meet_are_both_named():
    hardware = dpctl.SyclDevice("opencl:cpu")
    apart = dk.zeros(2, device=dpctl.SyclQueue(dpctl.SyclContext([hardware]), hardware))
    with pytest.raises(
        ValueError, match=r"a is on opencl:cpu:0 but b is on opencl:cpu:0 in another"
    ):
        dk.muladd(dk.zeros(2, device=hardware), apart, 1.0)
    assert_equal(dk.muladd(dk.asarray(apart, device=hardware), 1.0, 1.0), [1, 1])


def test_chains_that_mix_dpnp_and_our_kernels():
    x = dpnp.zeros(2**21, dtype="f4", device="opencl:cpu")
    for _ in range(10):
        x = dk.muladd(x + 1, 1.0, 1.0)
        x += 1
        kept = x * 1  # still being read, perhaps, when its memory is next handed out
        x = dk.muladd(kept, 1.0, 0.0)
    assert_equal(x, np.full(2**21, 30))


@pytest.mark.parametrize("first", ["dpctl", "dpnp", "dpkernels"])
def test_any_import_order_finds_the_cpu_and_spares_scipy(first, monkeypatch):
    for name in ("OCL_ICD_FILENAMES", "CL_CONFIG_CPU_TARGET_ARCH"):
        monkeypatch.delenv(name, raising=False)
    program = (
        f"import {first}, dpctl, scipy.linalg as s; print(dpctl.has_cpu_devices(), s.inv([[2., "
        "1], [1, 1]])[1, 1].round(9))"
    )
    assert run_python("-c", program).stdout == "True 2.0\n"


def test_the_users_own_drivers_stay_visible(monkeypatch):
    variables = {
        "OCL_ICD_FILENAMES": "theirs.so",
        "OCL_ICD_VENDORS": "placeholder",
        "OCL_ICD_VENDORS_RESET": "1",
    }
    monkeypatch.setattr(os, "environ", variables)
    _dpkernels_loader._restore_system_drivers()
    _dpkernels_loader._add_driver(sys.executable)
    assert variables["OCL_ICD_FILENAMES"] == f"theirs.so{os.pathsep}{sys.executable}"
    assert "OCL_ICD_VENDORS" not in variables


@not_on_windows("fork")
def test_use_after_fork_raises(tmp_path):
    script = """
        import os
        import dpkernels as dk
        x = dk.zeros(3, device="opencl:cpu")
        large = dk.zeros(2**20, device="opencl:cpu")
        calls = [lambda: dk.muladd(x, x, 1.0), lambda: dk.exp(x, out=x)]
        calls += [lambda: dk.exp(large, out=large)]
        for call in calls[1:] * 2:
            call()
        if os.fork() == 0:
            for call in calls:
                try:
                    call()
                except RuntimeError as error:
                    print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(write_script(tmp_path, script)).stdout.count("spawn") == 3


def test_importing_loads_nothing_heavy():
    program = (
        "import sys, dpkernels; print({'dpctl', 'numba', 'cupy', 'safetensors', "
        "'ml_dtypes'} & set(sys.modules))"
    )
    assert run_python("-c", program).stdout == "set()\n"


@not_on_windows("mallinfo2")
def test_calls_of_dpnp_do_not_leak(tmp_path):
    script = """
        import ctypes
        import dpkernels as dk
        from dpkernels.runtime.sycl import mkl

        class Info(ctypes.Structure):
            _fields_ = [("unused", ctypes.c_size_t * 7), ("taken", ctypes.c_size_t * 3)]

        info = ctypes.CDLL(None).mallinfo2
        info.restype = Info
        mkl.library = lambda: None  # as on Windows and on Intel's GPUs
        wide, small, growth = dk.ones((40, 9000), "f4"), dk.eye(8, dtype="f4"), []
        for _ in range(5):
            before = info().taken[0]
            for _ in range(400):
                dk.asnumpy(wide[:, 3]), dk.matmul(small, small)
            growth.append(info().taken[0] - before)
        assert min(growth) < 400 * 16, growth
    """
    run_python(write_script(tmp_path, script))
