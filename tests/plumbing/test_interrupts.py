"""Ctrl-C, at moments drawn at random."""

import contextlib
import signal
import threading
import timeit

import numpy as np

import dpkernels as dk
from tests.support import host_only, not_on_windows, run_python, write_script


def interrupt(work, seconds):
    """Repeat `work` until a real SIGINT ends it."""
    if hasattr(signal, "pthread_kill"):
        send = [signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]]
    else:  # Windows, too, delivers Ctrl-C on another thread
        send = [signal.raise_signal, [signal.SIGINT]]
    timer = threading.Timer(seconds, *send)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        timer.start()
        while timer.is_alive():  # Python swallows a signal that lands in a finaliser
            work()
    timer.join()
    signal.signal(signal.SIGINT, previous)


def test_no_kernel_outlives_its_call(device, rng):
    x = dk.asarray(np.ones(2**20, "f4"))
    dk.tanh(x)
    for _ in range(100):
        interrupt(lambda: dk.tanh(x), rng.uniform(0, 3e-3))
        assert not dk.asnumpy(dk.zeros(x.shape)).any()


def test_a_step_is_whole_or_absent(device, rng):
    tables = dk.embedding.TableBatchedEmbedding([(4, 8), (4, 16)], optimizer=dk.embedding.SGD(1))
    for weights in tables.weights:
        dk.multiply(weights, 0.0, out=weights)
    batch = [dk.asarray(each) for each in (np.ones((1, 24), "f4"), [0, 0], [0, 1, 2])]
    seconds = min(timeit.repeat(lambda: tables.step(*batch), number=1, repeat=3))
    for _ in range(100):
        interrupt(lambda: tables.step(*batch), rng.uniform(0, 3 * seconds))
        assert len({float(weights[0, 0]) for weights in tables.weights}) == 1


def test_a_replay_is_whole_or_absent_and_leaves_nothing_running(device, rng):
    x, first, second = dk.asarray(np.ones(2**18, "f4")), dk.zeros(1), dk.zeros(1)

    @dk.jit
    def step(x):
        dk.add(first, dk.max(dk.sign(x)), out=first)
        y = dk.softmax(x)
        dk.add(second, 1.0, out=second)
        return dk.tanh(y)

    step(x)
    for _ in range(60):
        interrupt(lambda: step(x), rng.uniform(0, 3e-3))
        assert not dk.asnumpy(dk.zeros(x.shape)).any()
        assert float(first[0]) == float(second[0])


@host_only
@not_on_windows("timer signal")
def test_compiling_works_after_an_interrupted_first_compile(tmp_path):
    script = """
        import signal
        import dpkernels as dk

        x, interrupted = dk.zeros(3), 0
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for seconds in (0.05, 0.1, 0.15, 0.2, 0):
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds)
                y = dk.add(x, 1.0)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
        print(interrupted > 0, dk.asnumpy(y).sum())
    """
    done = run_python(write_script(tmp_path, script), DPKERNELS_CACHE=tmp_path / "cache")
    assert done.stdout == "True 3.0\n"
