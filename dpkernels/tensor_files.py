"""safetensors files that say what they hold, and in which version of its format."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dpkernels.files import replacing


def save_tensors(
    path: Path, kind: str, version: int, tensors: dict[str, np.ndarray], description: Any
) -> None:
    from safetensors.numpy import save_file

    metadata = {
        "format": kind,
        "format_version": str(version),
        "description": json.dumps(description),
    }
    with replacing(path, durable=True) as scratch:
        scratch.touch()  # so that a missing folder is an OSError that names it
        mode = scratch.stat().st_mode
        save_file(tensors, scratch, metadata)
        scratch.chmod(mode)


@contextlib.contextmanager
def open_tensors(path: Path, kind: str, newest: int) -> Iterator[tuple[Any, Any]]:
    """Yield the open file and its description."""
    from safetensors import SafetensorError, safe_open

    path.stat()
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != kind:
                found = metadata.get("format", "tensors of another program")
                raise ValueError(f"{path} is not a {kind} checkpoint: it holds {found}")
            version = metadata.get("format_version", "")
            if version not in map(str, range(1, newest + 1)):
                raise ValueError(
                    f"{path} has format version {version}, and this release reads up to {newest}; "
                    "upgrade dpkernels"
                )
            yield file, json.loads(metadata.get("description", "{}"))
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a safetensors checkpoint: {error}"
        ) from None
