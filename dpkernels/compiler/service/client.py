"""Reaching the compiler: in this process if numba-dpex is installed, else in a worker."""

import atexit
import base64
import contextlib
import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import _dpkernels_loader
from dpkernels.compiler.request import Facts, Job
from dpkernels.compiler.service import install
from dpkernels.errors import CompileError

Binaries = list[tuple[bytes, Facts]]
Compiler = Callable[[Job], Binaries]

_lock, _numba_lock = threading.RLock(), threading.Lock()
# The worker needs a CPU device of its own stack, whatever this process was told to use.
_DEVICE_SELECTORS = ("ONEAPI_DEVICE_SELECTOR", "SYCL_DEVICE_FILTER", "LD_LIBRARY_PATH")


@functools.cache
def in_process() -> bool:
    return importlib.util.find_spec("numba_dpex") is not None


def available() -> bool:
    return in_process() or install.installed_python() is not None


@functools.cache
def _started() -> Compiler:
    _dpkernels_loader.prepare()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from numba.core import compiler_machinery, ssa

        from dpkernels.compiler import build
        from dpkernels.compiler.lowering import emitter
    # numba formats its tables for a log that is off, in a twentieth of the time of a compile.
    compiler_machinery.pformat = ssa.pformat = lambda _: ""
    # numba-dpex adds all its implementations again for each function, and every look-up scans them
    # all: after a thousand kernels, compiling would take ten times as long.
    context = build.dpex_kernel_target.target_context
    with build._own_settings():  # which adds them once, under the right target
        context.install_registry(emitter.CASTS)
        context.load_additional_registries = lambda: [
            context.install_registry(registry) for registry in list(context._registries)
        ]
    return build.compile_job


def answer(job: Job) -> str:
    """JSON: the error's text, or the code and the facts for each target."""
    try:
        results = _started()(job)
    except CompileError as error:
        return json.dumps(str(error))
    return json.dumps([(base64.b64encode(code).decode(), facts) for code, facts in results])


def _answer_in_a_thread(job: Job) -> str:
    """Ctrl-C reaches the main thread alone, so it cannot leave numba half imported or half set
    up. An abandoned compile finishes in the background, before the next one starts."""

    def compile_alone() -> str:
        with _numba_lock:
            return answer(Job.from_json(json.dumps(job)))

    executor = ThreadPoolExecutor(1, "dpkernels-compiler")
    try:
        reply = executor.submit(compile_alone)
    except RuntimeError:  # the interpreter is exiting, and starts no more threads
        return compile_alone()
    finally:
        executor.shutdown(wait=False)
    return reply.result()


class _Worker:
    def __init__(self) -> None:
        self._parent = os.getpid()
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        script = Path(__file__).with_name("worker.py")
        python = [sys.executable] if in_process() else [str(install.installed_python()), "-I"]
        self._process = subprocess.Popen(
            [*python, str(script), _dpkernels_loader.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env={
                name: value for name, value in os.environ.items() if name not in _DEVICE_SELECTORS
            },
        )
        atexit.register(self.stop)

    def usable(self) -> bool:
        return self._parent == os.getpid() and self._process.poll() is None

    def stop(self) -> None:
        if self._parent == os.getpid():
            self._process.kill()
            self._process.wait()

    def ask(self, job: Job) -> str:
        assert self._process.stdin is not None and self._process.stdout is not None
        reply = ""
        try:
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps(job), file=self._process.stdin, flush=True)
                reply = self._process.stdout.readline()
        finally:
            if not reply.endswith("\n"):  # after Ctrl-C, a late reply would answer the next request
                self.stop()
        if reply.endswith("\n"):
            return reply
        self._log.seek(0)
        raise RuntimeError(
            f"the compiler process crashed (status {self._process.returncode}); the next call "
            f"starts a new one. Its last output:\n{self._log.read()[-2000:]}"
        )


_worker: _Worker | None = None


def _binaries(reply: str) -> Binaries:
    if isinstance(found := json.loads(reply), str):
        raise CompileError(found)
    return [(base64.b64decode(code), Facts(*facts)) for code, facts in found]


@contextlib.contextmanager
def helpers(count: int) -> Iterator[list[Compiler]]:
    """More compilers, each a process of its own."""
    with contextlib.ExitStack() as stack:
        workers = [_Worker() for _ in range(count)]
        for worker in workers:
            stack.callback(worker.stop)
        yield [functools.partial(lambda w, job: _binaries(w.ask(job)), w) for w in workers]


def compile_kernel(job: Job) -> Binaries:
    """A binary and its facts for each of the job's targets."""
    global _worker
    with _lock:
        if in_process():
            reply = _answer_in_a_thread(job)
        else:
            if _worker is None or not _worker.usable():
                _worker = _Worker()
            reply = _worker.ask(job)
    return _binaries(reply)
