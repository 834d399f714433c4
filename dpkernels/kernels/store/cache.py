"""The disk cache. A file is one line of JSON, then the binary; anything amiss is a miss."""

import hashlib
import json
from pathlib import Path

from dpkernels import compiler, settings
from dpkernels.compiler.request import Facts
from dpkernels.kernels.store.binary import Binary
from dpkernels.plumbing.files import replacing


def _path(key: str) -> Path:
    return settings.cache_folder() / f"{key}.kernel"


def read(key: str) -> Binary | None:
    try:
        header, _, code = _path(key).read_bytes().partition(b"\n")
        described = json.loads(header)
        binary = Binary(code, Facts(**described["facts"]))
        return binary if binary.checksum(key) == described["checksum"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write(key: str, name: str, target: str, binary: Binary) -> None:
    origin = {"kernel": name, "target": target, "compiler": compiler.fingerprint()}
    header = {**origin, "facts": binary.facts._asdict(), "checksum": binary.checksum(key)}
    _try_to_write(_path(key), json.dumps(header).encode() + b"\n" + binary.code)


class MachineCode:
    """Drivers' machine code. A file is a SHA-256 of the key and the code, then the code."""

    def _path(self, key: str) -> Path:
        return settings.cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.kernel-build"

    def get(self, key: str) -> bytes | None:
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        digest, built = content[:32], content[32:]
        return built if digest == hashlib.sha256(key.encode() + built).digest() else None

    def put(self, key: str, built: bytes) -> None:
        _try_to_write(self._path(key), hashlib.sha256(key.encode() + built).digest() + built)


def _ranking_path(key: str) -> Path:
    return settings.cache_folder() / f"{key}.kernel-ranking"


def read_ranking(key: str, count: int) -> list[int] | None:
    """An autotuned kernel's configs by number, the fastest first."""
    try:
        ranking = json.loads(_ranking_path(key).read_bytes())
        return list(map(int, ranking)) if sorted(ranking) == list(range(count)) else None
    except (OSError, ValueError, TypeError):
        return None


def write_ranking(key: str, ranking: list[int]) -> None:
    _try_to_write(_ranking_path(key), json.dumps(ranking).encode())


def keep_source(name: str, source: str) -> None:
    _try_to_write(settings.cache_folder() / f"{name}.source.py", source.encode())


def _try_to_write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_bytes(content)
    except OSError as error:
        settings.log(f"cannot write to the cache: {error}")


def files() -> list[Path]:
    """Only what we wrote: the folder may hold other things."""
    patterns = (
        "*.kernel",
        "*.kernel-build",
        "*.kernel-ranking",
        "*.source.py",
        ".*.kernel*.partial",
    )
    return [path for pattern in patterns for path in settings.cache_folder().glob(pattern)]
