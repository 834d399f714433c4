"""Bundles: a folder with the kernels that a program used, for machines without the compiler."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from dpkernels import compiler
from dpkernels.compiler.request import Facts
from dpkernels.errors import KernelUnavailableError
from dpkernels.kernels.store.binary import Binary
from dpkernels.plumbing.files import replacing

FORMAT = 1
INDEX = "index.json"
# "target:folder", set by `dpkernels bundle` for the script and its child processes.
RECORDING_VARIABLE = "_DPKERNELS_RECORDING"


def cure(target: str, folder: Path | str) -> str:
    command = f"dpkernels bundle --target {target.partition('-')[0]} --output {folder} SCRIPT"
    return f"Where the compiler is installed, run `{command}` with the same release"


def _load_index(folder: Path) -> dict[str, Any]:
    """The kernels by key. Raises ValueError with the reason if this release cannot use them."""
    try:
        index = json.loads((folder / INDEX).read_bytes())
        version, release, kernels = index["format"], index["compiler"], dict(index["kernels"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"has no readable {INDEX} ({error})") from None
    if (version, release) != (FORMAT, compiler.fingerprint()):
        raise ValueError(
            f"was built by another version: dpkernels {release} (format {version}), and this is "
            f"{compiler.fingerprint()} (format {FORMAT})"
        )
    return kernels


_index = functools.cache(_load_index)


def _binary(folder: Path, key: str, entry: dict[str, Any]) -> Binary:
    try:
        binary = Binary((folder / entry["file"]).read_bytes(), Facts(**entry["facts"]))
        if binary.checksum(key) == entry["checksum"]:
            return binary
    except (OSError, KeyError) as error:
        raise ValueError(f"is damaged: {error}") from None
    raise ValueError(f"is damaged: {entry['file']} does not match its checksum")


def read(folder: Path, key: str, target: str) -> Binary | None:
    try:
        entry = _index(folder).get(key)
        return None if entry is None else _binary(folder, key, entry)
    except ValueError as error:
        raise KernelUnavailableError(
            f"the bundle {folder} {error}. {cure(target, folder)}"
        ) from None


def recording() -> tuple[str, Path] | None:
    target, _, folder = os.environ.get(RECORDING_VARIABLE, "").partition(":")
    return (target, Path(folder)) if target else None


def record(staging: Path, key: str, name: str, target: str, binary: Binary) -> None:
    file = f"{name}-{key[:16]}.{'ptx' if target == 'ptx' else 'spv'}"
    entry = {"file": file, "facts": binary.facts._asdict(), "checksum": binary.checksum(key)}
    for path, content in ((file, binary.code), (f"{key}.json", json.dumps(entry).encode())):
        with replacing(staging / path) as scratch:
            scratch.write_bytes(content)


def assemble(staging: Path, folder: Path) -> int:
    """Add the recorded kernels to those of this release in `folder`. Returns how many it holds."""
    try:
        kernels = _load_index(folder)
    except ValueError:
        kernels = {}
    for path in staging.glob("*.json"):
        kernels[path.stem] = entry = json.loads(path.read_bytes())
        (staging / entry["file"]).replace(folder / entry["file"])
    index = {"format": FORMAT, "compiler": compiler.fingerprint(), "kernels": kernels}
    with replacing(folder / INDEX) as scratch:
        scratch.write_text(json.dumps(index, indent=1, sort_keys=True))
    return len(kernels)
