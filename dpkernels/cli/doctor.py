"""`dpkernels doctor`: what is installed, what is missing, and the cure."""

import importlib.metadata
import importlib.util
import platform
import re
import sys

import numpy as np

import _dpkernels_loader
from dpkernels import settings
from dpkernels.compiler.service import client, install
from dpkernels.functions.elementwise.catalogue import muladd
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device
from dpkernels.version import __version__

# With dpkernels itself in place, pip fetches just the dependencies that conda or --no-deps left
# out.
STACK_COMMAND = "python -m pip install dpkernels"
_EXTRAS = {"atomistic": ("ase", "vesin"), "mpi": ("mpi4py",)}
_PROVIDERS = {"libmkl_sycl": "onemkl-sycl-*", "mkl": "mkl", "tbb": "tbb", "sycl": "intel-sycl-rt"}


def _say(status: str, message: str) -> None:
    print(f"{status:9}{message}", flush=True)


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return package


def _sycl() -> bool:
    """Returns False if the stack is installed and broken."""
    found = devices.discover("sycl")
    if isinstance(found, ModuleNotFoundError):
        _say(
            "missing",
            f"SYCL: {found.name} is not installed. For the CPU and Intel GPUs, "
            f"run `{STACK_COMMAND}`",
        )
        return True
    if isinstance(found, Exception):
        cause = str(_dpkernels_loader.failure or found)
        library = re.search(r"[\w.+-]+\.(so[.\d]*|dll)", cause)
        provider = next(
            (name for part, name in _PROVIDERS.items() if library and part in library[0]),
            "intel-cmplr-lib-rt",
        )
        _say(
            "FAILED",
            f"SYCL does not load: {cause}. Run `{STACK_COMMAND}`; "
            f"if that finds nothing to do, reinstall {provider}",
        )
        return False
    _say("ok", f"SYCL: {_version('dpctl')}, {_version('dpnp')}")
    names = [each.filter_string for each in found]
    if not any(":cpu:" in name for name in names):
        _say(
            "missing",
            f"no OpenCL CPU driver: `{STACK_COMMAND}` brings intel-opencl-rt. "
            "Check ONEAPI_DEVICE_SELECTOR too",
        )
    if not any(name.startswith("level_zero") for name in names):
        _say(
            "absent",
            "no Intel GPU; one needs Intel's compute runtime and the Level Zero loader "
            "(conda: level-zero)",
        )
    return True


def _cuda() -> None:
    found = devices.discover("cuda")
    if isinstance(found, ModuleNotFoundError):
        _say(
            "absent",
            "CUDA: CuPy is not installed. For NVIDIA GPUs, install the extra cuda11, "
            "cuda12 or cuda13",
        )
    elif isinstance(found, Exception) or not found:
        _say(
            "absent",
            f"CUDA: CuPy finds no GPU ({found or 'no device'}); "
            "install an NVIDIA driver of CuPy's CUDA version",
        )
    else:
        _say("ok", f"CUDA: CuPy {sys.modules['cupy'].__version__}")


def _compiler() -> None:
    if client.in_process():
        _say("ok", f"compiler: {_version('numba-dpex')}, in this process")
    elif python := install.installed_python():
        _say("ok", f"compiler: a process of its own, {python}")
    else:
        _say(
            "missing",
            f"compiler: run `{install.INSTALL_COMMAND}` ({install.APPROXIMATE_SIZE}), "
            "or set DPKERNELS_BUNDLE",
        )


def _runs_a_kernel(device: Device) -> bool:
    host = np.arange(1000, dtype=np.float32)
    try:
        x = arrays.asarray(host, device=device)
        right = np.array_equal(arrays.asnumpy(muladd(x, x, 1.0)), host * host + 1)
        outcome = "ran a kernel" if right else "a kernel gave wrong values"
    except Exception as error:
        right, outcome = False, f"{type(error).__name__}: {error}"
    _say("ok" if right else "FAILED", f"{device.filter_string} ({device.name}): {outcome}")
    return right


def examine() -> int:
    """Returns 0 if there is a device, and a kernel runs on each."""
    print(
        f"dpkernels {__version__}, Python {platform.python_version()}, "
        f"NumPy {np.__version__}, {platform.platform()}"
    )
    healthy = _sycl()
    _cuda()
    _compiler()
    for extra, modules in _EXTRAS.items():
        lacking = [name for name in modules if importlib.util.find_spec(name) is None]
        _say(
            "absent" if lacking else "ok",
            f"extra {extra}"
            + (f": run `python -m pip install {' '.join(lacking)}`" if lacking else ""),
        )
    _say(
        "",
        f"cache: {settings.cache_folder()}"
        + (f"; bundle: {folder}" if (folder := settings.bundle_folder()) else ""),
    )
    outcomes = [_runs_a_kernel(device) for device in devices.devices()]
    if not outcomes:
        _say("FAILED", "there is no device")
    return 0 if healthy and outcomes and all(outcomes) else 1
