"""Getting a kernel's binary: from the bundle, else the cache, else the compiler."""

import contextlib
import hashlib
import json
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from dpkernels import compiler, settings
from dpkernels.errors import CompileError, KernelUnavailableError
from dpkernels.kernels.store import bundle, cache
from dpkernels.kernels.store.binary import Binary

_QUIET_SECONDS = 1.0


def _key(described: str, target: str) -> str:
    return hashlib.sha256(f"{compiler.fingerprint()} {target} {described}".encode()).hexdigest()


@contextlib.contextmanager
def _announcing(name: str) -> Iterator[None]:
    message = f"dpkernels: compiling {name}; later runs load it from the cache\n"
    timer = threading.Timer(_QUIET_SECONDS, sys.stderr.write, [message])
    if sys.stderr.isatty():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _stored(name: str, key: str, target: str) -> Binary | None:
    folder = settings.bundle_folder()
    if folder is not None and (binary := bundle.read(folder, key, target)):
        settings.log(f"bundle hit: {name} for {target}")
        return binary
    if binary := cache.read(key):
        settings.log(f"cache hit: {name} for {target}")
    return binary


def _compile(name: str, request: dict[str, Any]) -> list[Binary]:
    from dpkernels.compiler.service import client, install

    if not client.available():
        folder = settings.bundle_folder()
        where = f"the bundle {folder} or the cache" if folder else "the cache"
        raise KernelUnavailableError(
            f"the kernel {name} for {request['arguments']} is not in {where}, and the compiler is "
            f"not installed. Run `{install.INSTALL_COMMAND}` here, or set DPKERNELS_BUNDLE to a "
            f"bundle that has it. {bundle.cure(request['targets'][0], folder or 'FOLDER')}"
        )
    start = time.perf_counter()
    try:
        with _announcing(name):
            results = client.compile_kernel(request)
    except CompileError as error:
        raise CompileError(f"cannot compile {name}: {error}") from None
    targets = " and ".join(request["targets"])
    settings.log(f"compiled {name} for {targets} in {time.perf_counter() - start:.2f} s")
    return [Binary(*result) for result in results]


def obtain(name: str, request: dict[str, Any], places: list, target: str) -> Binary:
    """`request` is all that decides the binary; `places` only serves error messages."""
    described = json.dumps(request, sort_keys=True)
    recording = bundle.recording()
    targets = [target, "ptx"] if recording and recording[0] == "ptx" != target else [target]
    keys = {each: _key(described, each) for each in targets}
    found = {each: binary for each in targets if (binary := _stored(name, keys[each], each))}
    if missing := [each for each in targets if each not in found]:
        for each, binary in zip(
            missing, _compile(name, {**request, "places": places, "targets": missing})
        ):
            cache.write(keys[each], name, each, binary)
            found[each] = binary
    if recording:
        bundle.record(recording[1], keys[targets[-1]], name, targets[-1], found[targets[-1]])
    return found[target]
