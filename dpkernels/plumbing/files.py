"""Writing a file so that readers see the old one or the new one, never a part."""

import errno
import glob
import os
import shutil
import stat
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

PathLike = str | os.PathLike[str]
_LOCK = "lock"
_SECONDS_TO_LOCK = 60
_PAUSES = (0.02, 0.1, 0.3, 0.6, 1.0)


def user_path(path: PathLike) -> Path:
    return Path(path).expanduser()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def saving(path: Path, model: Path | None = None) -> Iterator[Path]:
    """`replacing` for a user's file. It is durable, follows links, keeps the permissions of the
    file (or of `model`), clears what killed saves left, and names `path` in its errors."""
    target = Path(os.path.realpath(path))
    stem = f".{target.name[:48]}."
    # A folder, since a writer may put temporary files of its own beside the one that it is given.
    folder = target.with_name(f"{stem}{uuid.uuid4().hex}.partial")
    try:
        if target.exists() and not target.is_file():
            raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "Not a regular file")
        for leftover in target.parent.glob(f"{glob.escape(stem)}{'[0-9a-f]' * 32}.partial"):
            with suppress(OSError):
                _remove_if_abandoned(leftover)
        folder.mkdir()
        with (folder / _LOCK).open("w") as lock:
            with suppress(OSError):  # without locks on this file system, nothing is cleared either
                _take(lock)
            scratch, model = folder / "file", model or target
            scratch.touch()
            kept = (model if model.exists() else scratch).stat()
            scratch.chmod(0o600)
            yield scratch
            _make_durable(scratch, kept)
            _replace_patiently(scratch, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _replace_patiently(scratch: Path, target: Path) -> None:
    """Windows keeps a file that is open, which a virus scanner's or a reader's is for a moment."""
    for pause in _PAUSES if sys.platform == "win32" else ():
        with suppress(PermissionError):
            scratch.replace(target)
            return
        time.sleep(pause)
    try:
        scratch.replace(target)
    except PermissionError as error:
        hint = "; the file is unchanged, and may be open in another program"
        raise PermissionError(error.errno, f"{error.strerror}{hint}") from None


def _make_durable(scratch: Path, kept: os.stat_result) -> None:
    with scratch.open("rb+") as written:
        os.fsync(written.fileno())
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(scratch, -1, kept.st_gid)
            os.chown(scratch, kept.st_uid, -1)
    scratch.chmod(stat.S_IMODE(kept.st_mode))


def _take(lock: IO[str]) -> None:
    """Raises OSError while another save holds the lock. The system frees it when that one dies."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(lock.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_if_abandoned(leftover: Path) -> None:
    old = time.time() - leftover.stat().st_mtime > _SECONDS_TO_LOCK
    if leftover.is_file():  # from a release that took no lock
        if old:
            leftover.unlink()
    elif old or (leftover / "file").exists():
        with (leftover / _LOCK).open("a") as lock:
            _take(lock)
        shutil.rmtree(leftover)
