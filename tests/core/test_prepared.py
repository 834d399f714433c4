import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import o3
from dpkernels.core import prepared, schema
from tests.samples import counted_op, unique
from tests.support import assert_close, assert_equal, needs_sycl


@pytest.mark.parametrize(("options", "runs"), [({"prepared": True}, 3), ({}, 9)])
def test_only_an_op_that_opts_in_runs_once_for_each_signature(device, options, runs):
    scaled, bodies = counted_op(**options)
    for factor in (2.0, 3.0, -0.5):
        x = np.arange(6, dtype="f4") * factor
        assert_equal(scaled(dk.asarray(x), factor), x * factor + 1)
        assert_equal(scaled(dk.asarray(x)[::2], factor), x[::2] * factor + 1)
        assert_equal(scaled(x, factor, times=2), (x * factor + 1) * factor + 1)
    assert len(bodies) == runs


def test_a_prepared_op_follows_its_kernels_constants(device, monkeypatch):
    (scaled, _), x = counted_op(prepared=True), dk.zeros(2)
    assert_equal(scaled(x, 1.0), [1, 1])
    monkeypatch.setattr("tests.samples.OFFSET", 5.0)
    assert_equal(scaled(x, 1.0), [5, 5])


def test_a_prepared_op_cannot_read_its_arrays(device):
    @dk.custom_op(unique(), prepared=True)
    def longest(x: dk.Array) -> dk.Array:
        return dk.zeros(int(dk.asnumpy(x).max()))

    with pytest.raises(TypeError, match="not prepared may read"):
        longest(dk.zeros(2))


def test_a_repeated_call_validates_nothing(device, rng, monkeypatch):
    x, ids = dk.asarray(rng.standard_normal((4, 8), "f4")), dk.asarray(np.array([1, 3, 0, 0]))
    tables, fused = dk.embedding.TableBatchedEmbedding([(5, 8)]), dk.fuse(lambda x, k: x * k + x)
    offsets, grad = dk.asarray(np.array([0, 1, 4])), dk.zeros((2, 8))
    product, graph = o3.ChannelwiseTensorProduct("8x0e", "0e"), o3.Graph(ids, ids, 4)
    y, w = dk.copy(x[:, :1]), dk.copy(x[0])
    calls = [
        lambda: dk.add(x, 2.0, out=x),
        lambda: fused(x, k=3),
        lambda: dk.sum(x, axis=0),
        lambda: dk.layer_norm(x, w),
        lambda: dk.take(x, ids, 0),
        lambda: tables(ids, offsets),
        lambda: tables.step(grad, ids, offsets),
        lambda: o3.TensorProductConv(product)(x, y, w, graph),
    ]
    for call in calls * 2:
        call()
    monkeypatch.setattr(schema.Schema, "bind", lambda op, *given: pytest.fail(f"{op} was a miss"))
    for call in calls:
        call()


def test_while_shapes_keep_changing_only_one_that_comes_again_is_prepared(device, monkeypatch):
    recorded, record = [], prepared.Programs.record
    for size in range(1000, 1020):
        dk.negative(dk.zeros((size, 1, 1)))
    monkeypatch.setattr(
        prepared.Programs, "record", lambda *given: recorded.append(size) or record(*given)
    )
    for size in (1020, 1021, 1022, 1021, 1021):
        x = np.arange(size, dtype="f4").reshape(-1, 1, 1)
        assert_equal(dk.negative(dk.asarray(x)), -x)
    assert recorded == [1021]


def test_equal_statics_of_different_types_stay_apart(device):
    x = dk.asarray(np.array([-0.0, 1], "f4"))
    assert_equal(dk.sum(x, 0), 1)
    with pytest.raises(TypeError):
        dk.sum(x, 0.0)
    small = dk.asarray(np.array([1], "i1"))
    assert [dk.add(small, n).dtype for n in (1, 1.0, True, np.int32(1))] == ["i1", "f8", "i1", "i4"]
    with pytest.raises(OverflowError):
        dk.add(small, 300)
    powers = dk.fuse(lambda x, k: x * 2**k)
    assert [dk.asnumpy(powers(small, k)).tolist() for k in (1, -1, 2)] == [[2], [0.5], [4]]


def test_one_signature_with_every_overlap(device):
    for first in (4, 0, 1, 2, 3, 4, 0, 5):
        host = np.arange(12, dtype="f4")
        x = dk.asarray(host)
        dk.add(x[:4], 1.0, out=x[first : first + 4])
        np.add(host[:4], 1, out=host[first : first + 4])
        assert_equal(x, host)


@needs_sycl
def test_a_program_refuses_a_read_only_output():
    x = dk.zeros(3, device="opencl:cpu")
    dk.add(x, 1.0, out=x)
    x.flags.writable = False
    with pytest.raises(ValueError, match="read-only"):
        dk.add(x, 1.0, out=x)
    assert not dk.reshape(x, (1, 3)).flags.writable


def test_programs_keep_no_arguments_and_are_bounded(device, monkeypatch):
    x = dk.zeros((7, 11))
    holders = sys.getrefcount(x)
    gc.disable()
    try:
        dk.add(x, 1.0, out=x), dk.softmax(x), dk.matmul(x, x.T), dk.transpose(x)
        assert sys.getrefcount(x) == holders
    finally:
        gc.enable()
    scaled, _ = counted_op(prepared=True)
    monkeypatch.setattr(scaled._programs, "capacity", prepared.Capacity(5))
    for size in range(1, 20):
        scaled(dk.zeros(size), 1.0)
    assert len(scaled._programs.cache) == 5


def test_threads_share_programs(device):
    def work(start):
        x = dk.asarray(np.full((3, 40), start, "f4"))
        for _ in range(100):
            x = dk.muladd(dk.broadcast_to(dk.mean(x, 0), x.shape), 1.0, float(start))
        return x

    with ThreadPoolExecutor(4) as threads:
        for start, result in enumerate(threads.map(work, range(8))):
            assert_close(result, np.full((3, 40), 101 * start))


def test_a_list_is_an_operand_with_its_values_of_each_call(device):
    x = dk.asarray([1.0, 2.0], "f4")
    for values in ([3, 4], (5, 6), [7, 8]):
        assert dk.asnumpy(dk.multiply(x, values)).tolist() == [values[0], 2 * values[1]]
