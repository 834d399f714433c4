"""`dpkernels doctor`: what is installed, what is missing, and the cure."""

import ctypes
import importlib.metadata
import importlib.util
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import _dpkernels_loader
from dpkernels import settings
from dpkernels.compiler.service import client, install
from dpkernels.functions.elementwise.catalogue import muladd
from dpkernels.functions.products.matmul import matmul
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array
from dpkernels.version import __version__

# With dpkernels itself in place, pip fetches just the dependencies that conda or --no-deps left
# out.
STACK_COMMAND = "python -m pip install dpkernels"
_CONDA_COMMAND = "conda install -c conda-forge dpnp intel-opencl-rt"
_SAMPLE = np.arange(256 * 256, dtype=np.float32).reshape(256, 256) % 7
_EXTRAS = {"atomistic": ("ase", "vesin"), "mpi": ("mpi4py",)}
_PROVIDERS = {"libmkl_sycl": "onemkl-sycl-*", "mkl": "mkl", "tbb": "tbb", "sycl": "intel-sycl-rt"}


def _say(status: str, message: str) -> None:
    print(f"{status:9}{message}", flush=True)


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return package


def _stack_command() -> str:
    """A stack is mended by whatever installed it: pip's libraries would overwrite conda's."""
    from_conda = any(Path(sys.prefix, "conda-meta").glob("dpctl-*.json"))
    return _CONDA_COMMAND if from_conda else STACK_COMMAND


def _is_administrator() -> bool:
    return sys.platform == "win32" and bool(ctypes.windll.shell32.IsUserAnAdmin())


def _cure_for_the_cpu() -> str:
    if _is_administrator() and (driver := _dpkernels_loader.cpu_driver()):
        return (
            "in an administrator's shell, OpenCL takes drivers from the registry alone. Use an "
            r"ordinary shell, or run once `reg add HKLM\SOFTWARE\Khronos\OpenCL\Vendors /v "
            f'"{driver}" /t REG_DWORD /d 0 /f`'
        )
    return f"`{_stack_command()}` brings intel-opencl-rt"


def _sycl() -> bool:
    """Returns False if the stack is installed and broken."""
    found = devices.discover("sycl")
    if isinstance(found, ModuleNotFoundError):
        _say(
            "missing",
            f"SYCL: {found.name} is not installed. For the CPU and Intel GPUs, "
            f"run `{_stack_command()}`",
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
            f"SYCL does not load: {cause}. Run `{_stack_command()}`; "
            f"if that finds nothing to do, reinstall {provider}",
        )
        return False
    _say("ok", f"SYCL: {_version('dpctl')}, {_version('dpnp')}")
    names = [each.filter_string for each in found]
    if not any(":cpu:" in name for name in names):
        cure = _cure_for_the_cpu()
        _say("missing", f"no OpenCL CPU driver: {cure}. Check ONEAPI_DEVICE_SELECTOR too")
    for each in (each for each in found if each.slow_launches):
        route = f"launches on {each.filter_string} go through SYCL, at 20 microseconds or more"
        _say("slow", f"{route}: {each.slow_launches}")
    if not any(name.startswith("level_zero") for name in names):
        _say(
            "absent",
            "no Intel GPU; one needs Intel's compute runtime and the Level Zero loader "
            "(conda: level-zero)",
        )
    return True


def _cuda() -> None:
    found = devices.discover("cuda")
    if idle := devices.cards_without_cupy():
        for card in idle:
            _say("missing", f"CUDA: {card.name} is not in use ({found}): {card.cure}")
    elif isinstance(found, ModuleNotFoundError):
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


def _passes(device: Device, what: str, call: Callable[[Array], Array], wanted: np.ndarray) -> bool:
    try:
        x = arrays.asarray(_SAMPLE, device=device)
        right = np.array_equal(arrays.asnumpy(call(x)), wanted)
        outcome = f"ran {what}" if right else f"{what} gave wrong values"
    except Exception as error:
        right, outcome = False, f"{what}: {type(error).__name__}: {error}"
        if device.target == "ptx" and what != "a kernel":
            outcome += (
                ". It needs CUDA's libraries, which the extra cuda11, cuda12 or cuda13 brings"
            )
    _say("ok" if right else "FAILED", f"{device.filter_string} ({device.name}): {outcome}")
    return right


def _works(device: Device) -> bool:
    outcomes = [_passes(device, "a kernel", lambda x: muladd(x, x, 1.0), _SAMPLE**2 + 1)]
    if device.kind == "gpu":  # these are the vendor's: on CUDA, cuBLAS's and NVRTC's
        outcomes += [
            _passes(device, "a matrix product", lambda x: matmul(x, x), _SAMPLE @ _SAMPLE),
            _passes(device, "a cast", lambda x: arrays.asarray(x, np.int32), _SAMPLE),
        ]
    return all(outcomes)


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
    outcomes = [_works(device) for device in devices.devices()]
    if not outcomes:
        _say("FAILED", "there is no device")
    return 0 if healthy and outcomes and all(outcomes) else 1
