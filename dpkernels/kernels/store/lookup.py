"""Getting a kernel's binary: from the bundle, else the cache, else the compiler."""

import contextlib
import functools
import hashlib
import json
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from dpkernels import compiler, settings
from dpkernels.compiler.request import Facts, Job, Request, SourceLine
from dpkernels.errors import CompileError, KernelUnavailableError
from dpkernels.kernels.store import bundle, cache
from dpkernels.kernels.store.binary import Binary
from dpkernels.runtime import modes

Compiler = Callable[[Job], list[tuple[bytes, Facts]]]

_QUIET_SECONDS = 1.0
_SECONDS_BETWEEN_NOTICES = 15.0  # in a log or a notebook
_last_notice = -math.inf


def _key(described: str, target: str) -> str:
    return hashlib.sha256(f"{compiler.fingerprint()} {target} {described}".encode()).hexdigest()


def _notice(what: str) -> None:
    global _last_notice
    if sys.stderr.isatty() or time.monotonic() - _last_notice > _SECONDS_BETWEEN_NOTICES:
        _last_notice = time.monotonic()
        message = f"dpkernels: compiling {what}; later runs load the result from the cache"
        print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _announcing(name: str) -> Iterator[None]:
    timer = threading.Timer(_QUIET_SECONDS, _notice, [name])
    with contextlib.suppress(RuntimeError):  # an interpreter that is exiting starts no thread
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


def _compile(name: str, job: Job, helper: Compiler | None) -> list[Binary]:
    from dpkernels.compiler.service import client, install

    if not client.available():
        folder = settings.bundle_folder()
        where = f"the bundle {folder} or the cache" if folder else "the cache"
        arguments = ", ".join(map(str, job.request.arguments))
        raise KernelUnavailableError(
            f"the kernel {name} for ({arguments}) is not in {where}, and the compiler is "
            f"not installed. Run `{install.INSTALL_COMMAND}` here, or set DPKERNELS_BUNDLE to a "
            f"bundle that has it. {bundle.cure(job.targets[0], folder or 'FOLDER')}"
        )
    start = time.perf_counter()
    try:
        with _announcing(name):
            results = (helper or client.compile_kernel)(job)
    except CompileError as error:
        raise CompileError(f"cannot compile {name}: {error}") from None
    targets = " and ".join(job.targets)
    settings.log(f"compiled {name} for {targets} in {time.perf_counter() - start:.2f} s")
    return [Binary(*result) for result in results]


def can_compile() -> bool:
    from dpkernels.compiler.service import client

    return client.available()


def compile_together(jobs: Sequence[Callable[..., object]], processes: int) -> None:
    """Run what `obtain` left, with the usual compiler and `processes - 1` more."""
    from dpkernels.compiler.service import client

    idle: queue.SimpleQueue[Compiler | None] = queue.SimpleQueue()

    def run(job: Callable[..., object]) -> None:
        helper = idle.get()
        try:
            job(helper)
        finally:
            idle.put(helper)

    if processes > 1:
        _notice(f"{len(jobs)} kernels, {processes} at a time")
    executor = ThreadPoolExecutor(processes, "dpkernels-compiler")
    with client.helpers(processes - 1) as helpers:
        for helper in (None, *helpers):
            idle.put(helper)
        try:
            list(executor.map(run, jobs))
        finally:
            executor.shutdown(wait=False, cancel_futures=True)


def _for_other_hardware(request: Request, target: str) -> Request | None:
    """A bundle has each tiled kernel with the hardware's units, and without."""
    if not request.tiling or (request.tiling.in_warps and target != "ptx"):
        return None
    return request._replace(tiling=request.tiling._replace(units=not request.tiling.units))


def obtain(name: str, request: Request, places: Sequence[SourceLine], target: str) -> Binary | None:
    """There is no binary if the mode has taken the job for later."""
    recording = bundle.recording()
    targets = [target, "ptx"] if recording and recording[0] == "ptx" != target else [target]
    if recording and (twin := _for_other_hardware(request, targets[-1])):
        _obtained(name, twin, places, targets[-1:])
    return _obtained(name, request, places, targets)


def _obtained(
    name: str,
    request: Request,
    places: Sequence[SourceLine],
    targets: Sequence[str],
    helper: Compiler | None = None,
) -> Binary | None:
    """For the first target. A bundle gets that for the last."""
    described = json.dumps(request, sort_keys=True)
    recording, target = bundle.recording(), targets[0]
    keys = {each: _key(described, each) for each in targets}
    found = {each: binary for each in targets if (binary := _stored(name, keys[each], each))}
    if missing := [each for each in targets if each not in found]:
        if (mode := modes.current()).recording and mode.missing is not None:
            mode.missing[keys[target]] = functools.partial(
                _obtained, name, request, places, targets
            )
            return None
        for each, binary in zip(missing, _compile(name, Job(request, places, missing), helper)):
            cache.write(keys[each], name, each, binary)
            found[each] = binary
    if recording:
        bundle.record(recording[1], keys[targets[-1]], name, targets[-1], found[targets[-1]])
    return found[target]
