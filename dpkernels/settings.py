"""The DPKERNELS_* environment variables, read when they are needed."""

import os
import sys
from pathlib import Path

from dpkernels.plumbing.choices import choice

TUNINGS = ("cpu", "gpu")
_OFF = ("", "0", "false", "f", "no", "n", "off", "none")


# A prepared call reads these each time, so without `os.environ`'s microsecond of decoding.
raw = os.environ._data.get  # type: ignore[attr-defined]
RAW_TUNING, RAW_DEBUG, RAW_DEVICE = (
    os.environ.encodekey(f"DPKERNELS_{name}") for name in ("TUNING", "DEBUG", "DEVICE")
)


def debug() -> bool:
    return bool(raw(RAW_DEBUG)) and os.environ["DPKERNELS_DEBUG"].strip().lower() not in _OFF


def log(message: str) -> None:
    if debug():
        print(f"dpkernels: {message}", file=sys.stderr)


def device_filter() -> str | None:
    return os.environ.get("DPKERNELS_DEVICE", "").strip() or None


def tuning() -> str | None:
    name = raw(RAW_TUNING) and os.environ["DPKERNELS_TUNING"].strip()
    return choice("dpkernels", "DPKERNELS_TUNING", name, TUNINGS) if name else None


def bundle_folder() -> Path | None:
    return _folder("DPKERNELS_BUNDLE")


def cache_folder() -> Path:
    return _folder("DPKERNELS_CACHE") or _user_folder("user_cache_path")


def compiler_folder() -> Path:
    return _folder("DPKERNELS_COMPILER") or _user_folder("user_data_path") / "compiler"


def _folder(variable: str) -> Path | None:
    name = os.environ.get(variable)
    return Path(name).expanduser() if name else None


def _user_folder(kind: str) -> Path:
    try:
        import platformdirs
    except ImportError:  # installed with --no-deps beside CuPy; these are its answers on Linux
        return Path.home() / (".cache" if "cache" in kind else ".local/share") / "dpkernels"
    return getattr(platformdirs, kind)("dpkernels", appauthor=False)
