"""The compiler's private environment, for Pythons that numba-dpex does not support."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from dpkernels import settings
from dpkernels.compiler import REQUIREMENTS

INSTALL_COMMAND = "dpkernels compiler install"
APPROXIMATE_SIZE = "1.1 GB"
_UNUSED = ("lib/icx-lto.so", "**/cuda_nvcc/bin/ptxas*", "**/cuda_nvcc/nvvm/lib64/*")
_SUPPORTED = ("3.11",) if sys.platform == "win32" else ("3.11", "3.10")


def _python_in(environment: Path) -> Path:
    if sys.platform != "win32":
        return environment / "bin" / "python"
    from_conda = environment / "python.exe"
    return from_conda if from_conda.exists() else environment / "Scripts" / "python.exe"


def _receipt() -> Path:
    """Written last, so an interrupted install counts as none."""
    return settings.compiler_folder() / "installed.txt"


def installed_python() -> Path | None:
    python = _python_in(settings.compiler_folder() / "environment")
    current = _receipt().exists() and _receipt().read_text() == REQUIREMENTS.read_text()
    return python if current and python.exists() else None


def tool(name: str) -> str | None:
    beside_python = os.path.dirname(sys.executable)
    return shutil.which(name, path=os.pathsep.join([beside_python, os.environ.get("PATH", "")]))


def _version_of(python: str) -> str | None:
    probe = [python, "-c", "import sys; print(*sys.version_info[:2], sep='.')"]
    if shutil.which(python) is None:
        return None
    return subprocess.run(probe, capture_output=True, text=True, check=False).stdout.strip()


def _creation_commands(environment: Path, python: str | None) -> list[list[str]]:
    """The ways to make the environment here, most direct first."""
    if python is not None:
        if (version := _version_of(python)) not in _SUPPORTED:
            found = f"Python {version}" if version else "not a Python that runs"
            raise ValueError(f"the compiler needs Python 3.11, and {python} is {found}")
        return [[python, "-m", "venv", str(environment)]]
    commands = []
    if uv := tool("uv"):
        commands.append([uv, "venv", "--no-project", "--python", "3.11", str(environment)])
    for manager in filter(None, map(tool, ("micromamba", "mamba", "conda"))):
        channel = ["--override-channels", "--channel", "conda-forge"]
        commands.append(
            [manager, "create", "-y", "-p", str(environment), *channel, "python=3.11", "pip"]
        )
    if _version_of("python3.11"):
        commands.append(["python3.11", "-m", "venv", str(environment)])
    return commands


def _prune(environment: Path) -> None:
    """The wheels hold tools that we never call, and whole copies where Intel's layout has links."""
    for name in _UNUSED:
        for path in environment.glob(name):
            path.unlink()
    for versioned in environment.glob("lib/*.so.2024.*"):
        (plain := versioned.with_name(versioned.name.partition(".2024.")[0])).unlink(
            missing_ok=True
        )
        plain.symlink_to(versioned.name)


def install(python: str | None, report: Callable[[str], None]) -> None:
    """Build the environment unless it is there. The tools show their own progress."""
    environment = settings.compiler_folder() / "environment"
    if installed_python() is not None:
        report(f"The compiler is already installed in {environment}")
        return
    commands = _creation_commands(environment, python)
    report(f"Installing the compiler in {environment}: about {APPROXIMATE_SIZE}")
    environment.parent.mkdir(parents=True, exist_ok=True)
    _receipt().unlink(missing_ok=True)
    report("[1/3] Creating a Python 3.11 environment")
    for command in commands:
        shutil.rmtree(environment, ignore_errors=True)
        if subprocess.run(command, check=False).returncode == 0:
            break
    else:
        raise RuntimeError(
            "cannot create a Python 3.11 environment. Install uv, conda or micromamba, "
            f"or name an interpreter: {INSTALL_COMMAND} --python /path/to/python3.11"
        )
    private, uv = str(_python_in(environment)), tool("uv")
    report("[2/3] Installing numba-dpex and its runtime")
    pip = [uv, "pip", "install", "--python", private] if uv else [private, "-m", "pip", "install"]
    subprocess.run([*pip, "--no-deps", "-r", str(REQUIREMENTS)], check=True)
    _prune(environment)
    report("[3/3] Compiling bytecode, so that the compiler starts quickly")
    packages = next(environment.glob("**/site-packages"))
    heavy = [str(packages / name) for name in ("numba", "numba_dpex", "llvmlite", "dpctl", "numpy")]
    subprocess.run([private, "-m", "compileall", "-qq", "-x", "tests", *heavy], check=False)
    _receipt().write_text(REQUIREMENTS.read_text())
    size = sum(path.lstat().st_size for path in environment.rglob("*"))
    report(f"Installed {size / 1e9:.1f} GB")
