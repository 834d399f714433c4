"""The checkpoints in the wheel of SevenNet's authors, by the names that they give them."""

import importlib.util
import os
import re
from pathlib import Path

from dpkernels.plumbing.files import user_path

_JULY = "SevenNet_0__11Jul2024/checkpoint_sevennet_0.pth"
_FILES = {
    "0": _JULY,
    "0_11jul2024": _JULY,
    "0_11july2024": _JULY,
    "0_22may2024": "SevenNet_0__22May2024/checkpoint_sevennet_0.pth",
    "l3i5": "SevenNet_l3i5/checkpoint_l3i5.pth",
    "mf-0": "SevenNet_MF_0/checkpoint_sevennet_mf_0.pth",
}


def checkpoint_path(given: str | os.PathLike) -> Path:
    """A file of that name comes first. The wheel is found, and never imported."""
    path = user_path(given)
    named = isinstance(given, str) and re.fullmatch(r"(?:7net|sevennet)-([\w-]+)", given.lower())
    if not named or path.is_file():
        return path
    if named[1] not in _FILES:
        raise FileNotFoundError(
            f"{given!r} is neither a file nor one of the checkpoints that SevenNet's wheel holds: "
            "7net-0, 7net-0_22May2024, 7net-l3i5 and 7net-mf-0. Download it, and give its path"
        )
    if (package := importlib.util.find_spec("sevenn")) is None or package.origin is None:
        raise FileNotFoundError(
            f"{given!r} is in the wheel of SevenNet's authors: run `pip install --no-deps sevenn`"
        )
    return Path(package.origin).with_name("pretrained_potentials") / _FILES[named[1]]
