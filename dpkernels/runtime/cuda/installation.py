"""NVIDIA's driver and libraries, as they are found without CuPy."""

import contextlib
import ctypes
import importlib.metadata
import re
import sys
from typing import NamedTuple

OLDEST_CAPABILITY = 7
_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
# Each library after those that it needs.
_LIBRARIES = {
    "nvidia-cuda-runtime": ["cudart"],
    "nvidia-cuda-nvrtc": ["nvrtc-builtins", "nvrtc"],
    "nvidia-cublas": ["cublasLt", "cublas"],
    "nvidia-nvjitlink": ["nvJitLink"],
    "nvidia-cufft": ["cufft"],
    "nvidia-cusparse": ["cusparse"],
    "nvidia-cusolver": ["cusolver"],
}


class Card(NamedTuple):
    name: str
    version: int  # the newest CUDA that its driver runs, as in 12040
    capability: tuple[int, int]

    @property
    def driver_version(self) -> str:
        return described_version(self.version)

    @property
    def cure(self) -> str:
        if self.capability[0] < OLDEST_CAPABILITY:
            return "it is older than sm_70, the oldest that dpkernels runs"
        if self.version < 11040:
            return "it needs a driver for CUDA 11.4 or later"
        major = min(self.version // 1000, 13 if self.capability >= (7, 5) else 12)
        return f'to enable it, run `python -m pip install "dpkernels[cuda{major}]"`'


def described_version(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def cards() -> list[Card]:
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return []

    def asked(function: str, *arguments: int) -> int:
        getattr(driver, function)(ctypes.byref(answer := ctypes.c_int()), *arguments)
        return answer.value

    def card(handle: int) -> Card:
        driver.cuDeviceGetName(name := ctypes.create_string_buffer(256), len(name), handle)
        major, minor = (asked("cuDeviceGetAttribute", part, handle) for part in (_MAJOR, _MINOR))
        return Card(name.value.decode(), asked("cuDriverGetVersion"), (major, minor))

    count = 0 if driver.cuInit(0) else asked("cuDeviceGetCount")
    return [card(asked("cuDeviceGet", number)) for number in range(count)]


def load_wheels(major: int) -> None:
    """Load the libraries of our extras, which CuPy finds by itself only from version 14."""
    for package, libraries in _LIBRARIES.items():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            files = importlib.metadata.files(package + f"-cu{major}" * (major < 13)) or []
            for library in libraries:
                pattern = re.compile(rf"lib{library}\.so[.\d]+|{library}(64)?_[\d_]+\.dll")
                for file in files:
                    if pattern.fullmatch(file.name):
                        ctypes.CDLL(str(file.locate()))
