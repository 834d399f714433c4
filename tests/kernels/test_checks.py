"""What a kernel checks by default. On CUDA its error comes with the next read or wait."""

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import language as dl
from tests.support import assert_equal


def finished(kernel, *arguments, **options):
    dk.launch(kernel, *arguments, **options)
    dk.synchronize()


@dk.kernel
def ones(item, x):
    x[item.get_id(0)] = 1


@dk.custom_op("test_checks::overrun", mutates="x", prepared=True)
def overrun(x: dk.Array) -> None:
    dk.launch(ones, 8, x)


@pytest.mark.parametrize("run", [overrun, dk.jit(overrun), lambda x: dk.launch(ones, 8, x)])
def test_a_bad_index_touches_nothing_and_raises_with_its_line(device, run):
    for _ in range(4):
        buffer = dk.zeros(12)
        with pytest.raises(IndexError, match=r"(?s)ones: index [4-7] .* size 4.*get_id\(0\)\] = 1"):
            run(buffer[:4])
            dk.asnumpy(buffer)
        assert_equal(buffer, [1] * 4 + [0] * 8)
    run(buffer[:8])
    assert_equal(buffer, [1] * 8 + [0] * 4)


def test_each_launch_of_a_compiled_function_is_checked(device):
    @dk.kernel
    def pick(item, x, at, out):
        out[0] = x[at[0]]

    @dk.jit
    def both(x, first, second):
        dk.launch(pick, 1, x + 1, first, a := dk.empty(1))
        dk.launch(pick, 1, x * 2, second, b := dk.empty(1))
        return a + b

    x, good, bad = dk.arange(4.0), dk.asarray([-1]), dk.asarray([-9])
    for first, second in [(good, bad), (bad, good)] * 2:
        assert_equal(both(x, good, good), [10])
        with pytest.raises(IndexError, match="index -9 is out of bounds"):
            dk.asnumpy(both(x, first, second))


def test_an_unsigned_index_is_reported_as_it_is(device):
    @dk.kernel
    def pick(item, x, at):
        x[at[0]] = 1

    with pytest.raises(IndexError, match=f"index {2**63 + 5} "):
        finished(pick, 1, dk.zeros(3), dk.asarray(np.array([2**63 + 5], "u8")))


@dk.kernel
def sums_of_runs(item, x, offsets, rows, out):
    i = item.get_id(0)
    for value in x[offsets[i] : offsets[i + 1]]:
        out[i] += value
    out[i] += len(rows[i]) + len(x[100:])


def test_slices_are_clipped_and_rows_may_be_empty(device):
    out = dk.zeros(3)
    finished(sums_of_runs, 3, dk.ones(4), dk.asarray([0, 4, 4, 9]), dk.zeros((3, 0)), out)
    assert_equal(out, [4, 0, 0])


@dk.kernel
def in_a_group(item, matrix, mistake, out):
    lane = item.get_local_id(0)
    tile, counts = dl.local_array(4, dl.float32), dl.local_array(4, dl.int32)
    own = dl.private_array(2, dl.float32)
    tile[lane], counts[lane], own[0] = 1, 0, 0
    dl.barrier(item)
    if lane == 3 and mistake == 0:
        tile[lane + 1] = 7
    if lane == 3 and mistake == 1:
        dl.store(tile, lane, dl.full(4, 7.0))
    if lane == 3 and mistake == 2:
        dl.atomic_add(counts, lane + 1, 7)
    if lane == 3 and mistake == 3:
        own[lane] = 7
    if lane == 3 and mistake == 4:
        row = matrix[lane]
        for column in range(matrix.shape[1]):
            row[column] = 7
    dl.barrier(item)
    dl.atomic_max(out, 0, tile[lane] + counts[lane] + own[0])


@pytest.mark.parametrize("mistake", range(5))
def test_a_work_group_goes_on_past_a_fault_that_changes_no_memory(device, mistake):
    memory, out = dk.zeros((5, 5000)), dk.zeros(1)
    with pytest.raises(IndexError, match=r"in_a_group: index [346] "):
        finished(in_a_group, 4, memory[:2], mistake, out, local_size=4)
    assert not dk.asnumpy(memory).any() and dk.asnumpy(out) == 1


def sign_of(value):
    if value > 0:
        return 1
    if value < 0:
        return -1


def python_errors(item, x, n, out):
    if n > 0:
        assigned = x[0]
    if n > 1:
        total = 0
    for j in range(0, 3, n - 5):
        last = j
    if n == 0:
        out[0] = assigned
    if n == 1:
        total += 1
    if n == 2:
        out[0] = last
    if n == 3:
        out[0] = 2 * sign_of(x[1])
    if n == 4:
        out[0] = (1, 2)[n]
    found = sign_of(x[1])
    if n == 6 and found is None:
        out[0] = assigned + last + sign_of(x[0]) + total + (found is None)


@pytest.mark.parametrize("checked", [True, False])
def test_what_python_raises_a_kernel_does(device, checked):
    kernel, x, out = (
        dk.kernel(checked=checked)(python_errors),
        dk.asarray([4.0, 0], "f4"),
        dk.zeros(1),
    )
    errors = [
        (UnboundLocalError, r"assigned is read before.*out\[0\] = assigned"),
        (UnboundLocalError, r"total is read before.*total \+= 1"),
        (UnboundLocalError, r"last is read before.*= last"),
        (TypeError, r"helper lack a return.*2 \* sign_of"),
        (IndexError, r"outside its tuple.*\(1, 2\)\[n\]"),
        (ValueError, r"step must not be 0.*in range"),
    ]
    for n, (error, message) in enumerate(errors):
        with pytest.raises(error, match=f"(?s){message}"):
            finished(kernel, 1, x, n, out)
    finished(kernel, 1, x, 6, out)
    assert_equal(out, [8])


def test_the_check_of_indices_can_be_given_up(device):
    def past_the_view(item, x, value):
        x[item.get_id(0)] = value

    buffer = dk.zeros(8)
    finished(dk.kernel(checked=False)(past_the_view), 6, buffer[:4], 1)
    assert_equal(buffer, [1] * 6 + [0] * 2)
    finished(dk.autotune([{"value": 2}], checked=False)(past_the_view), 5, buffer[:4])
    assert_equal(buffer, [2] * 5 + [1, 0, 0])
    with pytest.raises(IndexError):
        finished(dk.autotune([{"value": 2}])(past_the_view), 5, buffer[:4])
