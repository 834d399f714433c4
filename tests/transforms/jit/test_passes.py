import numpy as np
import pytest

import dpkernels as dk
from dpkernels.transforms.fusion import groups
from tests.support import assert_equal
from tests.transforms.plainly import events


@pytest.fixture
def x(device, rng):
    return dk.asarray(rng.standard_normal((18, 18), "f4") / 4)


def test_a_chain_with_branches_is_one_launch(x):
    def chain(x, y):
        z = x * y + 0.5
        return dk.where(z > 0, z, z * 0.1) * dk.sigmoid(y) - x * x

    assert len(events(chain, x, x.T)) == 1


def test_dead_and_repeated_ops_are_dropped(x):
    def wasteful(x):
        dk.softmax(x @ x.T)
        return dk.sum(x @ x, 0) + dk.sum(x @ x, 0)

    assert events(wasteful, x) == ["matmul", "sum_add"]


def test_fusion_sees_through_views_and_constants(x):
    def viewed(x):
        y = dk.tanh(x).T + dk.multiply(x[0], 2.0)
        return dk.exp(dk.add(dk.sin(x).reshape(36, 9), np.ones(9, "f4"))), y

    assert len(events(viewed, x)) == 2


def test_costly_work_is_not_repeated_for_a_broadcast(x):
    assert events(lambda x: dk.exp(x[0]) * x, x) == ["exp", "multiply"]


def test_a_value_that_others_read_is_written_by_the_same_launch(x):
    def shared(x):
        y = dk.tanh(x)
        return dk.exp(y) @ y

    assert events(shared, x) == ["tanh_exp", "matmul"]


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "c8"])
def test_a_fused_reduction_reads_any_type_to_the_end_of_a_row(device, rng, dtype):
    total = dk.jit(lambda x, centre: dk.sum(dk.where(x != centre, 1.0, 0.0).astype("f4"), 1))
    for length in (2, 3, 4, 5, 38, 39):
        x, centre = (rng.integers(0, 3, (3, n)).astype(dtype) for n in (length, 1))
        operands = dk.asarray(x), dk.asarray(centre)
        assert_equal(total(*operands), np.sum(x != centre, 1))
    assert len(events(total, *operands)) == 1


def test_half_precision_is_rounded_between_fused_ops(device):
    x = dk.asarray(np.array([1, 2048, 3e-4], "f2"))
    assert_equal(dk.jit(lambda x: (x + 1) - x)(x), np.array([1, 0, 0.9995], "f2"))


def test_index_checks_share_one_read(x):
    ids = dk.asarray(np.array([1, 2]))
    names = events(lambda x, ids: dk.take(dk.take(x, ids, 0), ids, 1) + 1, x, ids)
    assert (names.count("read"), names[-1]) == (1, "read")


def test_long_chains_and_wide_sums_are_cut_into_bounded_kernels(x):
    def chain(x):
        for _ in range(1000):
            x = dk.muladd(x, 0.5, 0.25)
        return x

    assert len(events(chain, x)) == -(-2000 // groups.MOST_NUMBERS)
    assert len(events(sum, [dk.copy(x) for _ in range(300)])) == 300 // groups.MOST_LOADS + 1


def test_buffers_are_reused_once_dead(device, monkeypatch):
    def deep(x):
        for _ in range(20):
            x = dk.softmax(x)
        return x

    x, sizes, scratch = dk.zeros((100, 64)), [], type(device).scratch
    monkeypatch.setattr(
        type(device), "scratch", lambda *given: sizes.append(given[1]) or scratch(*given)
    )
    dk.jit(deep)(x)
    assert sizes == [2 * 100 * 64 * 4]


def test_the_graph_can_be_printed(x):
    graph = dk.jit(lambda x, k: dk.tanh(x.T @ x * k)).lower(x, 2.0)
    lines = str(graph).splitlines()
    assert "matmul(argument0: float32[18, 18] by [1, 18], argument0: float32[18, 18])" in lines[0]
    assert lines[1].endswith("= multiply_tanh(t0: float32[18, 18], Traced(float))")
    assert lines[2].startswith("return t")
