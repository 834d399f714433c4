import math
import shutil
import subprocess

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import language as dl
from dpkernels.compiler.service import client
from tests.support import assert_equal, host_only, run_python

pytestmark = host_only
LOOKUP = {"a": 1}


def faulty_helper(x):
    return x.missing  # here


def endless(n):
    return endless(n - 1)


def unknown_name(item, x):
    x[0] = undefined  # noqa: F821  # here


def through_a_helper(item, x):
    x[0] = faulty_helper(x)


def raises(item, x):
    raise ValueError("no")  # here


def reads_a_dict(item, x):
    x[0] = LOOKUP["a"]  # here


def run_time_size(item, x):
    x[0] = dl.local_array(x.size, dl.float32)[0]  # here


def missing_axis(item, x):
    x[item.get_id(1)] = 0  # here


def unknown_math(item, x):
    x[0] = math.factorial(3)  # here


def too_many_indices(item, x):
    x[0] = x[0, 0]  # here


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (unknown_name, "undefined"),
        (through_a_helper, "missing"),
        (raises, "cannot raise"),
        (reads_a_dict, "LOOKUP"),
        (run_time_size, "compile-time constant"),
        (missing_axis, "axis from 0 to 0"),
        (unknown_math, "math.factorial"),
        (too_many_indices, "getitem|index"),
    ],
)
def test_an_error_gives_the_cause_then_the_line(function, cause):
    with pytest.raises(dk.CompileError, match=f"^.*({cause})") as caught:
        dk.launch(dk.kernel(function), 1, dk.zeros(1))
    _, place, line = str(caught.value).splitlines()
    assert __file__ in place
    assert line.endswith("# here")


def test_recursion_and_results_are_refused():
    @dk.kernel
    def recursive(item, x):
        x[0] = endless(1)

    @dk.kernel
    def returns(item, x):
        return x[0]

    for kernel, message in ((recursive, "no recursion"), (returns, "cannot return a value")):
        with pytest.raises(dk.CompileError, match=message):
            dk.launch(kernel, 1, dk.zeros(1))


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
def test_the_language_and_the_ops_assemble_as_ptx(tmp_path):
    selection = (
        "test_language or (test_references and nequip and float32) or (test_fbgemm and 05_mean)"
    )
    run_python(
        "-m",
        "dpkernels",
        "bundle",
        "--target",
        "ptx",
        "--output",
        tmp_path,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-k",
        selection,
        cwd=dk.__path__[0] + "/..",
    )
    files = list(tmp_path.glob("*.ptx"))
    assert len(files) > 30
    for path in files:
        subprocess.run(["ptxas", "-O0", "-arch", "sm_90", "-o", tmp_path / "out", path], check=True)
        if path.name.startswith(("channelwise", "pool_bags", "update_rows")):
            assert ".f64" not in path.read_text()


@pytest.mark.skipif(not client.in_process(), reason="needs numba-dpex")
def test_numba_dpex_kernels_run_on_both_targets(tmp_path, monkeypatch):
    from tests.compiler.stock_kernels import count_and_reverse, local_tile

    monkeypatch.setenv("_DPKERNELS_RECORDING", f"ptx:{tmp_path}")
    x, total = dk.asarray(range(8), "f4"), dk.zeros(1)
    dk.launch(count_and_reverse, 8, x, total, local_tile, local_size=4)
    assert_equal(x, [3, 2, 1, 0, 7, 6, 5, 4])
    assert_equal(total, [28])
    assert "atom.global.add.f32" in next(tmp_path.glob("*.ptx")).read_text()


@pytest.mark.skipif(not client.in_process(), reason="needs numba-dpex")
def test_numba_dpex_kernels_give_its_numbers_and_are_checked(tmp_path, monkeypatch, rng):
    import numba_dpex

    from tests.compiler.stock_kernels import arithmetic, count_at

    monkeypatch.setenv("_DPKERNELS_RECORDING", f"ptx:{tmp_path}")
    hosts = rng.uniform(0.09, 0.11, 1000).astype("f4"), rng.integers(20, size=1000)
    given = (*map(dk.asarray, hosts), dk.arange(1000, dtype="u8"), 1e-10)
    ours, theirs = dk.zeros((1000, 23)), dk.zeros((1000, 23))
    dk.launch(arithmetic, 1000, *given, ours)
    numba_dpex.call_kernel(arithmetic, numba_dpex.Range(1000), *given, theirs)
    np.testing.assert_allclose(dk.asnumpy(ours), dk.asnumpy(theirs), 2e-7)
    with pytest.raises(IndexError, match=r"(?s)index 3 .*AtomicRef\(total, index=at\)"):
        dk.launch(count_at, 1, dk.zeros(3), 3)
