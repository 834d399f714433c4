import math
import sys

import numpy as np
import pytest

import dpkernels as dk
from dpkernels.compiler.service import client
from tests.samples import increment, library_of
from tests.support import assert_equal


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if dk.sum(x) > 0 else -x,
        lambda x: dk.zeros(dk.sum(x > 0)),
        lambda x: math.exp(x[0]),
        lambda x: dk.asnumpy(x),
        lambda x: dk.segment_sum(x, dk.astype(x, "i4")),
        lambda x: dk.grad(lambda x: dk.sum(x) if x[0] else 0.0)(x),
    ],
)
def test_python_cannot_have_a_traced_arrays_values(device, function):
    with pytest.raises(TypeError, match=r"values of a traced array.*dk\.where"):
        dk.jit(function)(dk.zeros(2))


def test_a_selection_has_no_length(device):
    with pytest.raises(TypeError, match=r"length of x\[mask\] is not known.*dk\.where"):
        dk.jit(lambda x: x[x > 0])(dk.zeros(2))


@pytest.mark.parametrize("name", ["exp", "sum", "asarray", "cumsum", "mean"])
def test_the_array_library_cannot_take_a_traced_array(device, name):
    with pytest.raises(TypeError, match="dk's function"):
        dk.jit(getattr(library_of(device), name))(dk.zeros(2))


def test_the_librarys_sort_is_refused_or_follows_its_argument(device):
    """CuPy 13's sort only calls the array's own methods."""
    compiled = dk.jit(library_of(device).sort)
    try:
        compiled(dk.zeros(2))
    except TypeError as error:
        assert "dk's function" in str(error)
    else:
        assert library_of(device).__name__ == "cupy"
        assert_equal(compiled(dk.asarray([2, 1], "f4")), [1, 2])


def test_a_closed_over_array_is_not_read_once_and_frozen(device):
    scale = dk.zeros(2)
    for read in (float, bool, lambda x: x.item(), dk.asnumpy):
        with pytest.raises(TypeError, match="values of a traced array"):
            dk.jit(lambda read=read: read(scale[0]))()
    total = dk.jit(lambda ids: scale[ids] + scale.sum())
    for scale[1] in (1, 2):
        assert_equal(total(dk.asarray([1])), [2 * float(scale[1])])


def test_a_leaked_value_is_refused(device):
    leaked, x = [], dk.zeros(2)
    dk.jit(lambda x, k: leaked.extend([x + 1, x, k]))(x, 2.0)
    uses = [
        dk.exp,
        lambda each: each * 2,
        float,
        lambda each: dk.add(x, each),
        dk.jit(lambda each: each),
    ]
    for each in leaked:
        for use in [
            *uses,
            lambda each: dk.jit(lambda x: x + each)(x),
            lambda each: dk.jit(lambda: each)(),
        ]:
            with pytest.raises(TypeError, match=r"after its dk\.jit function returned"):
                use(each)


def test_arrays_that_the_library_makes_while_tracing(device):
    x = dk.zeros(2)
    library = library_of(device)

    def counting(x):
        dk.launch(increment, 2, counts := library.zeros(2, dtype="f4"))
        return x + counts

    with pytest.raises(TypeError, match=r"writes to an array that dpnp or CuPy made.*dk\.zeros"):
        dk.jit(counting)(x)
    constants = dk.jit(lambda y: y + library.linspace(0, 1, 2, dtype="f4") + library.ones_like(x))
    for _ in range(3):
        assert_equal(constants(x), [1, 2])


FOREIGN_WORK = {
    "a function": lambda library, w: library.exp(w),
    "out=": lambda library, w: library.multiply(w, 2, out=w),
    "a method": lambda library, w: w.partition(1),
    "a read": lambda library, w: library.asnumpy(w),
    "a copy in another shape": lambda library, w: library.reshape(w.T, -1),
    "a draw": lambda library, w: library.random.rand(2),
}


@pytest.mark.parametrize("name", FOREIGN_WORK)
def test_the_librarys_work_on_a_closed_over_array_is_refused(device, name):
    w, library, work = dk.zeros((2, 2)), library_of(device), FOREIGN_WORK[name]
    tracing = sys.gettrace()
    with pytest.raises(TypeError, match=r"only while dk\.jit traces|values of a traced array"):
        dk.jit(lambda x: (work(library, w), x + 1)[1])(dk.zeros(2))
    assert_equal(w, 0)
    assert sys.gettrace() is tracing
    assert_equal(library.add(w, 1), 1)


def test_the_librarys_views_and_operators_follow_a_closed_over_array(device):
    w, library = dk.zeros((2, 2)), library_of(device)

    @dk.jit
    def step(x):
        nonlocal w
        w += 1
        return x + library.transpose(w)[0] + w.reshape(-1)[: w.shape[0]] + w.T.ravel()[0] + w.std()

    assert [dk.asnumpy(step(dk.zeros(2))).tolist() for _ in range(3)] == [[3, 3], [6, 6], [9, 9]]


@pytest.mark.skipif(not client.in_process(), reason="needs numba-dpex")
@pytest.mark.parametrize("bare", [False, True])
def test_call_kernel_is_refused(bare):
    import numba_dpex

    from tests.compiler.stock_kernels import count_at

    w = dk.zeros(2).get_array() if bare else dk.zeros(2)

    def step(x):
        numba_dpex.call_kernel(count_at, numba_dpex.Range(1), w, 0)
        return x + 1

    step(dk.zeros(2))
    with pytest.raises(TypeError, match=r"only while dk\.jit traces.*dk\.launch"):
        dk.jit(step)(dk.zeros(2))
    assert_equal(w, [1, 0])


def test_a_bad_index_raises_the_eager_error_and_changes_nothing_after_it(device):
    tables, total = dk.embedding.TableBatchedEmbedding([(5, 8)]), dk.zeros(8)

    def train(x, picks, indices, offsets):
        unused = dk.take(x, picks, 0)  # noqa: F841
        pooled = tables(indices, offsets)
        dk.add(total, pooled[0], out=total)
        tables.step(pooled, indices, offsets)

    step, good = dk.jit(train), [np.ones((3, 8), "f4"), [0, 2], [1, 4], [0, 2]]
    step(*map(dk.asarray, good))
    before = [dk.asnumpy(each) for each in (tables.weights[0], total)]
    for place, bad in ((1, [0, 3]), (2, [1, 5]), (3, [1, 2])):
        arguments = [dk.asarray(bad if n == place else each) for n, each in enumerate(good)]
        with pytest.raises((IndexError, ValueError)) as eager:
            train(*arguments)
        with pytest.raises(eager.type) as compiled:
            step(*arguments)
        assert str(compiled.value) == str(eager.value)
        dk.tree_map(assert_equal, [tables.weights[0], total], before)
    step(*map(dk.asarray, good))
    assert_equal(total, before[1] + before[0][[1, 4]].sum(0))


def test_debug_mode_checks_a_programs_kernels(device, monkeypatch):
    run, x = dk.jit(lambda x: dk.launch(increment, 9, x[:8])), dk.zeros(9)
    monkeypatch.setenv("DPKERNELS_DEBUG", "1")
    for _ in range(2):
        with pytest.raises(IndexError, match="index 8"):
            run(x)
