import importlib
import inspect

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import dpex
from dpkernels.dpex import kernel_api
from tests.dpex import kernels
from tests.support import assert_close, assert_equal, host_only, needs_compiler


def results():
    return list(kernels.run_all(dk.asarray, dk.default_device().limits.float64))


@pytest.mark.parametrize("compile", [lambda function: function, dk.jit], ids=["plain", "jit"])
def test_the_whole_kernel_interface(device, compile):
    for got, wanted in compile(results)():
        assert_close(got, wanted)


@host_only
@pytest.mark.filterwarnings("ignore")
def test_numba_dpex_gives_the_same_bits(tmp_path, monkeypatch):
    theirs = pytest.importorskip("numba_dpex")
    text = inspect.getsource(kernels).replace("dpkernels.dpex", "numba_dpex")
    text = text.replace("group.leader", "item.get_local_linear_id() == 0")  # simulated only, there
    (tmp_path / "their_kernels.py").write_text(text, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    stock = importlib.import_module("their_kernels").run_all(dk.asarray, True)
    for (got, _), (wanted, _) in zip(results(), stock, strict=True):
        assert_equal(got, dk.asnumpy(wanted))
    assert set(theirs.kernel_api.__all__) == set(kernel_api.__all__)
    for name in ("MemoryOrder", "MemoryScope", "AddressSpace"):
        ours, wanted = (getattr(api, name).__members__ for api in (kernel_api, theirs.kernel_api))
        assert dict(ours) == dict(wanted)


def doubled(item, x):
    x[item.get_global_id(0)] *= 2


def test_other_ways_to_launch(device):
    x, kernel, groups = (
        dk.ones(8),
        dpex.kernel(debug=True)(doubled),
        dpex.NdRange([8], dpex.Range(4)),
    )
    dk.launch(dk.kernel(doubled), groups, x)
    first = dpex.call_kernel_async(kernel, groups, (), x)
    for event in dpex.call_kernel_async(kernel, dpex.Range(8), first, x):
        event.wait()
    assert_equal(x, 8)
    kernel_api.call_kernel(doubled, groups, host := np.ones(16, "f4")[::2])
    assert_equal(host, 2)
    assert (groups.global_range.size(), groups.local_range.dim0, dpex.Range(2, 3).dim2) == (
        8,
        4,
        -1,
    )


@dpex.kernel
def counts_in_the_wrong_type(item, x):
    kernel_api.AtomicRef(x, 0).fetch_add(1)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: dpex.NdRange((8,), (3,)), ValueError, "must divide"),
        (lambda x: dpex.NdRange(8, 4), TypeError, "two ranges or tuples"),
        (lambda x: dpex.Range((2, 3)), TypeError, "1 to 3 integers"),
        (lambda x: dpex.dpjit, AttributeError, "under dk.jit"),
        (lambda x: dpex.kernel("void(int32[:])"), TypeError, "leave a signature out"),
        (lambda x: dpex.kernel(fastmath=True), TypeError, "no option fastmath"),
        (lambda x: kernel_api.LocalAccessor(0, "f4"), TypeError, "positive sizes"),
        (lambda x: dk.launch(doubled, dpex.NdRange([8], [4]), x, local_size=2), TypeError, "leave"),
        (lambda x: dpex.call_kernel(dpex.kernel(doubled), dpex.Range(9), x), IndexError, "8"),
        pytest.param(
            lambda x: dpex.call_kernel(counts_in_the_wrong_type, dpex.Range(1), x),
            TypeError,
            "array's type",
            marks=needs_compiler,
        ),
    ],
)
def test_mistakes(call, error, words):
    with pytest.raises(error, match=words):
        call(dk.ones(8))
        dk.synchronize()
