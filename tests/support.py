"""What several test modules share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import dpkernels as dk
from dpkernels.compiler.service import client, install
from dpkernels.kernels.store import bundle

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"

needs_sycl = pytest.mark.skipif(not dk.devices("opencl:cpu"), reason="needs the SYCL CPU device")
needs_compiler = pytest.mark.skipif(not client.available(), reason="needs the compiler")


def not_on_windows(lacking):
    return pytest.mark.skipif(sys.platform == "win32", reason=f"Windows has no {lacking}")


# Tests of processes and tools, which add nothing to a bundle of the suite's kernels.
host_only = pytest.mark.skipif(
    bundle.recording() is not None or not client.available() or not dk.devices("opencl:cpu"),
    reason="needs the compiler and the SYCL CPU device, outside a bundle run",
)


def has_eig():
    """CuPy 13, Intel's GPUs and Windows lack it."""
    try:
        dk.linalg.eig(dk.eye(2))
    except NotImplementedError:
        return False
    return True


def runs_here(op):
    return op.name != "dk::_eig" or has_eig()


def assert_close(got, wanted, tolerance=1e-5):
    """An error is measured against its own element, or ten times the median one, as sums cancel.
    So a few large elements hide nothing."""
    got, wanted = dk.asnumpy(got), np.asarray(wanted)
    assert got.shape == wanted.shape
    sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)]).astype(float)
    floor = min(sizes.max(), 10 * np.median(sizes)) if sizes.size else 0
    small = ~(np.abs(wanted.astype(complex)) > floor)
    np.testing.assert_allclose(got[small], wanted[small], rtol=0, atol=tolerance * floor + 1e-30)
    np.testing.assert_allclose(got[~small], wanted[~small], rtol=tolerance)


def assert_equal(got, wanted):
    np.testing.assert_array_equal(dk.asnumpy(got), wanted)


def environment(**variables):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {
        **os.environ,
        "PYTHONPATH": paths,
        "PYTHONIOENCODING": "utf-8",
        **{name: str(value) for name, value in variables.items()},
    }


def run_python(*arguments, check=True, cwd=None, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command,
        env=environment(**variables),
        cwd=cwd,
        capture_output=True,
        encoding="utf-8",
        timeout=800,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def write_script(folder, text, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


def sevennet_checkpoint(name):
    path = ROOT / "build" / "sevennet" / f"{name}.pth"
    if not path.exists():
        pytest.skip("needs SevenNet's checkpoints: run `make weights`")
    return path


def run_ranks(ranks, module, *arguments, check=True):
    """A failure on one rank aborts the others, and a deadlock meets the time-out."""
    pytest.importorskip("mpi4py")
    if (mpiexec := install.tool("mpiexec")) is None:
        pytest.skip("needs mpiexec")
    command = [
        mpiexec,
        "-n",
        str(ranks),
        sys.executable,
        "-m",
        "mpi4py",
        "-m",
        module,
        *map(str, arguments),
    ]
    done = subprocess.run(
        command, env=environment(MPIEXEC_TIMEOUT=500), capture_output=True, text=True, timeout=600
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
