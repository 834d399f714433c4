"""The compiler in a process of its own. Here this Python stands in for the private one."""

import re
import shutil
import sys
from pathlib import Path

import pytest

import dpkernels as dk
from dpkernels import compiler
from dpkernels.compiler.service import client, install
from tests.support import ROOT, assert_equal, host_only

pytestmark = host_only
SCALE = 3.0


def times(value):
    return value * SCALE


def scale(item, x):
    x[0] = times(x[0])


@pytest.fixture
def worker(monkeypatch, tmp_path):
    python = Path(sys.executable) if client.in_process() else install.installed_python()
    monkeypatch.setenv("DPKERNELS_CACHE", str(tmp_path))
    monkeypatch.setattr(client, "in_process", lambda: False)
    monkeypatch.setattr(install, "installed_python", lambda: python)


def test_helpers_constants_and_errors_travel(worker):
    @dk.kernel
    def broken(item, x):
        x[0] = x.nothing

    x = dk.asarray([2.0], "f4")
    dk.launch(dk.kernel(scale), 1, x)
    assert_equal(x, [6])
    with pytest.raises(dk.CompileError, match=r"(?s)nothing.*test_worker.py.*x\[0\] = x.nothing"):
        dk.launch(broken, 1, x)


NO_PYTHON = shutil.which("where" if sys.platform == "win32" else "false")


def test_a_crash_is_an_exception(worker, monkeypatch):
    monkeypatch.setattr(client, "_worker", None)
    monkeypatch.setattr(install, "installed_python", lambda: Path(NO_PYTHON))
    with pytest.raises(RuntimeError, match="compiler process crashed"):
        dk.launch(dk.kernel(scale), 1, dk.zeros(1))


def test_a_miss_without_the_compiler_names_the_command(monkeypatch, tmp_path):
    monkeypatch.setenv("DPKERNELS_CACHE", str(tmp_path))
    monkeypatch.setenv("DPKERNELS_COMPILER", str(tmp_path))
    monkeypatch.setattr(client, "in_process", lambda: False)
    (tmp_path / "environment" / "bin").mkdir(parents=True)
    (tmp_path / "environment" / "bin" / "python").touch()  # as an interrupted install leaves it
    with pytest.raises(dk.KernelUnavailableError, match="dpkernels compiler install"):
        dk.launch(dk.kernel(scale), 1, dk.zeros(1))
    with pytest.raises(ValueError, match=r"needs Python 3\.11"):
        install.install(NO_PYTHON, print)


def test_the_two_lists_of_pins_agree():
    declared = (ROOT / "pyproject.toml").read_text()
    pins = compiler.REQUIREMENTS.read_text().split()
    pinned = re.findall(r'"(\S+); python_version < .3.12."', declared)
    assert {pin.partition("==")[0] for pin in set(pinned) - set(pins)} == {
        "dpnp",
        "mkl",
        "mkl-dpcpp",
    }
