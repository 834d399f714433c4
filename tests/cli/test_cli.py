import json
import sys

import dpkernels as dk
from dpkernels.cli import doctor, main
from tests.support import host_only, run_python, write_script


def test_devices(device, capsys):
    assert main(["devices", device.filter_string]) == 0
    printed = capsys.readouterr().out
    assert all(
        text in printed
        for text in ("Name", "Driver version", "Vendor", "Filter string", device.name)
    )
    assert main(["devices", "--json"]) == 0
    assert [each["filter_string"] for each in json.loads(capsys.readouterr().out)] == [
        each.filter_string for each in dk.devices()
    ]
    assert main(["devices", "nonsense"]) == 1
    assert device.filter_string in capsys.readouterr().err


def test_doctor_runs_a_kernel(device, capsys):
    assert main(["doctor"]) == 0
    assert f"{device.filter_string} ({device.name}): ran a kernel" in capsys.readouterr().out


@host_only
def test_doctor_names_a_missing_library(tmp_path):
    write_script(
        tmp_path,
        "raise ImportError('libmkl_core.so.2: cannot open shared object file')",
        "dpctl.py",
    )
    done = run_python("-m", "dpkernels", "doctor", check=False, cwd=tmp_path)
    assert done.returncode == 1
    assert "libmkl_core.so.2" in done.stdout
    assert "reinstall mkl" in done.stdout


@host_only
def test_doctor_tells_a_missing_device_from_a_broken_stack():
    done = run_python("-m", "dpkernels", "doctor", check=False, ONEAPI_DEVICE_SELECTOR="hip:*")
    assert "does not load" not in done.stdout
    assert "Check ONEAPI_DEVICE_SELECTOR" in done.stdout


def test_doctor_mends_a_stack_from_conda_with_conda(tmp_path, monkeypatch, capsys):
    (tmp_path / "conda-meta").mkdir()
    (tmp_path / "conda-meta" / "dpctl-0.22.1-py314_0.json").touch()
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(doctor.devices, "discover", lambda family: [])
    monkeypatch.setattr(doctor, "_is_administrator", lambda: False)
    doctor._sycl()
    assert "conda install -c conda-forge dpnp intel-opencl-rt" in capsys.readouterr().out


def test_cache_clear_removes_only_kernels(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DPKERNELS_CACHE", str(tmp_path))
    for name in ("a.kernel", "notes.txt"):
        (tmp_path / name).touch()
    assert main(["cache", "clear"]) == 0
    assert "removed 1 kernels" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
