"""Streams, graphs, threads and contexts."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dpkernels as dk
from tests.support import assert_close, assert_equal, run_python

cupy = dk.devices("cuda") and pytest.importorskip("cupy")
needs_cuda = pytest.mark.skipif(not cupy, reason="needs an NVIDIA GPU")


@dk.kernel
def add_one(item, x):
    x[item.get_id(0)] += 1


def network(x, w):
    hidden = dk.add(dk.zeros_like(x), np.arange(x.shape[1], dtype="f4"))
    for _ in range(3):
        hidden = dk.tanh(dk.concatenate([hidden[:1], dk.matmul(x + hidden, w)[1:]]))
    dk.launch(add_one, 2, counts := dk.zeros(2))
    return hidden + dk.sum(counts)


def inputs(rng):
    return (dk.asarray(rng.standard_normal(shape, "f4") / 8) for shape in [(32, 64), (64, 64)])


def test_a_compiled_network_follows_its_input(device, rng):
    """This also brings the kernels of the tests below into a bundle."""
    (x, w), compiled = inputs(rng), dk.jit(network)
    for _ in range(6):
        dk.multiply(x, -1.5, out=x)
        assert_close(compiled(x, w), dk.asnumpy(network(x, w)))


@needs_cuda
def test_a_compiled_function_leaves_the_stream_current(rng):
    (x, w), compiled, stream = inputs(rng), dk.jit(network), cupy.cuda.Stream(non_blocking=True)
    busy = cupy.ones((4096, 4096), "f4")
    cupy.cuda.Device().synchronize()
    stream.use()
    try:
        for _ in range(8):
            dk.matmul(busy, busy)
            x *= -1.5
            assert_close(compiled(x, w), dk.asnumpy(network(x, w)))
            assert cupy.cuda.get_current_stream() is stream
    finally:
        cupy.cuda.Stream.null.use()


@needs_cuda
def test_other_threads_may_end_or_wait_for_the_device(rng):
    (x, w), done = inputs(rng), threading.Event()
    wanted = dk.asnumpy(network(x, w))

    def waiting():
        while not done.is_set():
            cupy.cuda.Device().synchronize()

    def ending():
        while not done.is_set():
            with ThreadPoolExecutor(1) as brief:
                brief.submit(dk.matmul, x, w).result()

    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(waiting), pool.submit(ending)]
        try:
            for _ in range(20):
                compiled = dk.jit(network)
                for _ in range(5):
                    assert_close(compiled(x, w), wanted)
        finally:
            done.set()
    assert [each.result() for each in others] == [None, None]


@needs_cuda
@pytest.mark.parametrize("earlier_calls", [0, 4])
def test_a_compiled_function_inside_the_users_capture(rng, earlier_calls):
    (x, w), compiled = inputs(rng), dk.jit(network)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for _ in range(earlier_calls):
            compiled(x, w)
        stream.begin_capture()
        result = compiled(x, w)
        with pytest.raises(RuntimeError, match="while the current stream is captured"):
            dk.asnumpy(x)
        graph = stream.end_capture()
        gc.collect()
        bystanders = [cupy.full(1 << bits, 7, "u1") for bits in range(9, 18) for _ in range(4)]
        for _ in range(3):
            x *= -1.5
            graph.launch()
            assert_close(result, dk.asnumpy(network(x, w)))
        assert all((each == 7).all() for each in bystanders)


@needs_cuda
def test_pinned_memory_has_been_read_when_asarray_returns():
    host, busy = np.ones(1 << 22, "f4"), cupy.ones((8192, 8192), "f4")
    cupy.cuda.runtime.hostRegister(host.ctypes.data, host.nbytes, 0)
    try:
        dk.matmul(busy, busy)
        x = dk.asarray(host)
        host[:] = 2
        assert_equal(x, 1)
    finally:
        cupy.cuda.runtime.hostUnregister(host.ctypes.data)


@needs_cuda
def test_cupys_own_read_raises_a_kernels_fault():
    dk.launch(add_one, 3, x := dk.zeros(2))
    with pytest.raises(IndexError, match="index 2"):
        float(x[0])
    assert float(x[0]) == 1


@needs_cuda
def test_beside_other_cards_the_threads_context_is_put_back():
    """Where none was current, none is opened."""
    script = """if True:
        import cupy, numpy as np
        cupy.cuda.runtime.getDeviceCount = iter([1, 2]).__next__
        import dpkernels as dk
        from tests.runtime.test_cuda import inputs, network
        (x, w), compiled = inputs(np.random.default_rng(0)), dk.jit(network)
        found = [dk.asnumpy(compiled(x, w)) for _ in range(5)] + [dk.asnumpy(dk.matmul(x, w))]
        print(cupy.cuda.driver.ctxGetCurrent())  # before CuPy's own operators open one
        assert np.allclose(found[:5], dk.asnumpy(network(x, w)), atol=1e-5)
    """
    assert run_python("-c", script).stdout.split() == ["0"]
