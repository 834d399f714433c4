"""The tests under Wine, with a Windows Python and the Windows wheels."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from platforms import debian

# Both have spaces and letters outside ASCII, as a user's folders may.
_PYTHON, _CHECKOUT = (debian.FOLDER / "Zoë's files" / name for name in ("python", "dpkernels"))
_PACKAGES = _PYTHON / "Lib" / "site-packages"
_WINE = {
    "WINEPREFIX": debian.FOLDER / "wine",
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "opencl=n;ucrtbase=n,b;winedbg.exe=d",  # the wheels' own, and no debugger
    "XDG_RUNTIME_DIR": "/tmp",
    "LC_ALL": "C.UTF-8",
    "PYTHONIOENCODING": "utf-8",
}
_VENDORS = r"HKLM\SOFTWARE\Khronos\OpenCL\Vendors"
_PEAK_BYTES = 10 << 30  # of one file of tests


def wine(*command: str | Path) -> tuple[int, str]:
    line = debian.inside("env", "-C", _CHECKOUT, "wine", *command, variables=_WINE)
    # Wine's server outlives the program that starts it, and would hold a pipe open.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        status = subprocess.call(line, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        output.seek(0)
        return status, output.read()


def _install() -> None:
    shutil.rmtree(_PYTHON, ignore_errors=True)
    create = ["micromamba", "create", "-qy", "--platform", "win-64", "-c", "conda-forge"]
    windows = {**os.environ, "CONDA_OVERRIDE_WIN": "10"}
    subprocess.run([*create, "-p", _PYTHON, "python=3.11"], env=windows, check=True)
    for folder in ("bin", "lib"):  # micromamba's, for Linux. Wine would take `lib` for `Lib`
        shutil.rmtree(_PYTHON / folder, ignore_errors=True)
    wheels = ["--python-platform", "windows", "--python-version", "3.11", "--only-binary", ":all:"]
    wanted = ["-r", "pyproject.toml", "--extra", "examples", "--extra", "test"]
    uv = Path(sys.executable).with_name("uv")
    subprocess.run(
        [uv, "pip", "install", "-q", *wheels, *wanted, "--target", _PACKAGES], check=True
    )
    # pip would put the wheels' libraries beside Python's own.
    shutil.copytree(
        _PACKAGES / "Library", _PYTHON / "Library", copy_function=os.replace, dirs_exist_ok=True
    )
    (_PYTHON / "ready").touch()


def prepare() -> None:
    if not (_PYTHON / "ready").exists():
        _install()
    shutil.rmtree(_CHECKOUT, ignore_errors=True)
    shutil.copytree(".", _CHECKOUT, ignore=shutil.ignore_patterns(".*", "build", "dist", "__py*"))
    for data in ("build/sevennet", "build/movielens"):
        shutil.copytree(data, _CHECKOUT / data)
    for name in ("_dpkernels_loader.py", "_dpkernels_loader.pth"):
        shutil.copy(name, _PACKAGES)


def _doctor_names_a_cure_that_works() -> bool:
    """Wine's processes count as an administrator's."""
    doctor = (_PYTHON / "python.exe", "-m", "dpkernels", "doctor")
    wine("reg", "delete", _VENDORS, "/f")
    status, printed = wine(*doctor)
    print(printed, flush=True)
    if not status or not (cure := re.search("`(reg add .*)`", printed)):
        return False
    wine(*(word.strip('"') for word in shlex.split(cure[1], posix=False)))
    status, printed = wine(*doctor)
    print(printed, flush=True)
    return not status


def _passes(file: Path) -> bool:
    status, printed = wine(_PYTHON / "python.exe", "-m", "pytest", "-q", "-rfEs", file)
    print(f"{file}\n{printed}", flush=True)
    return not status


def test() -> bool:
    prepare()
    if not _doctor_names_a_cure_that_works():
        return False
    # A process for each file, since the driver never frees a kernel.
    at_once = max(min(os.cpu_count() or 1, psutil.virtual_memory().total // _PEAK_BYTES), 1)
    with ThreadPoolExecutor(at_once) as pool:
        return all(list(pool.map(_passes, sorted(Path("tests").rglob("test_*.py")))))
