"""safetensors files that say what they hold, in which version of its format, and with checksums.

The metadata's `checksums` lists, for each tensor, the CRC-32 of each block of its rows, and
`header_checksum` covers the rest of the metadata. A file with neither is read unchecked.
"""

import contextlib
import copy
import ctypes
import json
import math
import operator
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dpkernels.plumbing.files import saving

if TYPE_CHECKING:
    from safetensors import safe_open

_BLOCK_ELEMENTS = 1 << 22
_NARROW_FLOATS = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CHECKED_FIELDS = ("format", "format_version", "description", "checksums")


def _block_rows(shape: tuple[int, ...]) -> int:
    return max(_BLOCK_ELEMENTS // max(math.prod(shape[1:]), 1), 1)


def _checksum(block: np.ndarray) -> int:
    return zlib.crc32(block.data, zlib.crc32(f"{block.dtype.name} {block.shape}".encode()))


def _header_checksum(metadata: Mapping[str, str]) -> str:
    return str(zlib.crc32("\n".join(metadata.get(name, "") for name in _CHECKED_FIELDS).encode()))


def _has_header_checksum(metadata: Mapping[str, str]) -> bool:
    """Even under a damaged name, or such damage would turn the checks off."""
    name = "header_checksum"
    return any(len(key) == len(name) and sum(map(operator.ne, key, name)) <= 2 for key in metadata)


def _block_checksums(tensor: np.ndarray) -> list[int]:
    step, tensor = _block_rows(tensor.shape), np.atleast_1d(tensor)
    return [_checksum(tensor[start : start + step]) for start in range(0, len(tensor), step)]


def save_tensors(
    path: Path,
    kind: str,
    version: int,
    tensors: dict[str, np.ndarray],
    description: Mapping[str, object],
    permissions_of: Path | None = None,
) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    metadata = {
        "format": kind,
        "format_version": str(version),
        "description": json.dumps(description),
        "checksums": json.dumps({name: _block_checksums(each) for name, each in tensors.items()}),
    }
    metadata["header_checksum"] = _header_checksum(metadata)
    with saving(path, permissions_of) as scratch:
        try:
            save_file(tensors, scratch, metadata)
        except SafetensorError as error:
            if (code := re.search(r"(?:os error|code:) (\d+)", str(error))) is None:
                raise
            if sys.platform == "win32":
                raise ctypes.WinError(int(code[1])) from None
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from None


class Format(NamedTuple):
    kind: str
    version: int  # which is written, and the newest that is read


class Contents(NamedTuple):
    format: Format
    tensors: dict[str, np.ndarray]
    description: Mapping[str, object]

    def save(self, path: Path, permissions_of: Path | None = None) -> None:
        save_tensors(path, *self.format, self.tensors, self.description, permissions_of)


class TensorFile:
    """An open file, whose tensors are checked as they are read."""

    def __init__(self, path: Path, file: "safe_open", metadata: Mapping[str, str]) -> None:
        self.path, self._file = path, file
        self.kind = metadata.get("format")
        self.description: Any = json.loads(metadata.get("description", "{}"))
        self._checksums = json.loads(metadata.get("checksums", "null"))
        self.names: list[str] = file.keys()
        self._prefix = ""

    def inner(self, prefix: str, description: object) -> "TensorFile":
        """The tensors whose names have a prefix, as a file of their own."""
        part = copy.copy(self)
        part._prefix, part.description = prefix, description
        return part

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._file.get_slice(self._prefix + name).get_shape())

    def blocks(self, name: str, first: int, end: int) -> Iterator[tuple[int, np.ndarray]]:
        """Rows first..end of a tensor, a block at a time, each with its number among them."""
        step = _block_rows(shape := self.shape(name))
        for start in range(first - first % step, end, step):
            # No variable holds the slice: a traceback would keep the file mapped, and so locked
            # on Windows.
            rows = slice(start, min(start + step, shape[0]))
            block = np.ascontiguousarray(self._file.get_slice(self._prefix + name)[rows])
            self._expect_intact(name, start // step, block)
            yield max(start - first, 0), block[max(first - start, 0) : end - start]

    def _expect_intact(self, name: str, number: int, block: np.ndarray) -> None:
        if self._checksums and _checksum(block) != self._checksums[self._prefix + name][number]:
            raise ValueError(f"{name} does not match its checksum")

    def _read_narrow_floats(self, name: str, code: str) -> np.ndarray:
        """safetensors cannot give NumPy these, or only in its later releases."""
        import ml_dtypes

        with self.path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            start, end = json.loads(file.read(length))[self._prefix + name]["data_offsets"]
            file.seek(start, os.SEEK_CUR)
            dtype = getattr(ml_dtypes, _NARROW_FLOATS[code])
            return np.frombuffer(file.read(end - start), dtype).reshape(self.shape(name))

    def read(self, name: str) -> np.ndarray:
        shape, code = self.shape(name), self._file.get_slice(self._prefix + name).get_dtype()
        if code in _NARROW_FLOATS and not self._checksums:
            return self._read_narrow_floats(name, code)
        if code.startswith(("F4", "F6_", "F8")):
            raise ValueError(f"{self.path}: {name} holds {code}, which dpkernels cannot read")
        if 0 in shape or not shape or not self._checksums:
            whole = self._file.get_tensor(self._prefix + name)
            if not shape:
                self._expect_intact(name, 0, whole.reshape(1))
            return whole
        return np.concatenate([block for _, block in self.blocks(name, 0, shape[0])])


@contextlib.contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    """What goes wrong in making sense of a file is a ValueError that names it."""
    try:
        yield
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        if isinstance(error, ValueError) and str(path) in str(error):
            raise
        cause = error if type(error) is ValueError else repr(error)
        raise ValueError(f"{path} is damaged: {cause}") from None


@contextlib.contextmanager
def open_tensors(
    path: Path, kind: str, newest: int, any_kind: bool = False
) -> Iterator[TensorFile]:
    from safetensors import SafetensorError, safe_open

    path.open("rb").close()  # for an OSError that names it
    try:
        with refusing_damage(path), safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if any_kind and not _has_header_checksum(metadata) and metadata.get("format") != kind:
                yield TensorFile(path, file, {})
                return
            if metadata.get("format") != kind and not any_kind:
                found = metadata.get("format", "tensors of another program")
                raise ValueError(f"{path} is not a {kind} checkpoint: it holds {found}")
            version = metadata.get("format_version", "")
            if version not in map(str, range(1, newest + 1)):
                raise ValueError(
                    f"{path} has format version {version}, and this release reads up to {newest}; "
                    "upgrade dpkernels"
                )
            checked = "checksums" in metadata or _has_header_checksum(metadata)
            if checked and metadata.get("header_checksum") != _header_checksum(metadata):
                raise ValueError("its header does not match its checksum")
            yield TensorFile(path, file, metadata)
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a safetensors checkpoint: {error}"
        ) from None
