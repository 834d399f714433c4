"""Placement and errors on Intel's drivers over a simulated GPU, which `make platforms` sets up."""

import dpnp
import numpy as np
import pytest

import dpkernels as dk
from dpkernels import language as dl
from dpkernels.runtime.sycl import commands

pytestmark = pytest.mark.parametrize("gpu", ["level_zero:gpu:0", "opencl:gpu:0"])


def test_the_default_device_is_dpnps(gpu):
    assert dk.default_device().filter_string == "level_zero:gpu:0"
    assert dk.add(dpnp.empty(3, dtype="f4"), dk.empty(3)).sycl_queue == dpnp.empty(1).sycl_queue
    assert dk.device(gpu) in dk.devices("gpu")


def test_results_stay_where_their_inputs_are(gpu):
    x = dk.zeros((300, 300), device=gpu)
    step = dk.jit(dk.grad(lambda x: dk.sum(dk.softmax(x @ x % 2))))
    assert dk.device_of(step(x)).filter_string == gpu
    with pytest.raises(ValueError, match="move one"):
        dk.add(x, dk.zeros(1, device="cpu"))


def test_kernels_are_built_for_exact_division_and_large_arrays(gpu, monkeypatch):
    asked, built = [], commands.built
    monkeypatch.setattr(commands, "built", lambda *a: asked.append(a[-1]) or built(*a))
    dk.fuse(lambda x: x / 1234.5)(dk.zeros(3, device=gpu))
    assert "correctly-rounded-divide" in asked[0] and "greater-than-4GB" in asked[0]


def test_tables_past_one_allocation_are_refused(gpu):
    with pytest.raises(MemoryError, match="one set of tables, holds at most"):
        dk.embedding.TableBatchedEmbedding([(2**23, 128)] * 2, device=gpu)


def test_a_fused_function_of_too_many_arrays(gpu):
    x = dk.zeros(3, device=gpu)
    with pytest.raises(ValueError, match=r"total has 2,\d+ bytes of arguments.* takes 2,048"):
        dk.fuse(total)(*[x] * 50)
    assert dk.fuse(total)(*[x] * 40).shape == dk.jit(total)(*[x] * 50).shape == (3,)


def total(*terms):
    return sum(terms)


def hoarding(count):
    @dk.kernel(checked=False)  # a simulated GPU writes no report
    def hoard(item, out):
        shared = dl.local_array(count, dl.float32)
        shared[item.get_local_id(0)] = out[0]
        out[1] = dl.group_sum(item, shared[count - 1 - item.get_local_id(0)])

    return hoard


def test_a_group_sums_local_memory_counts(gpu):
    out, room = dk.zeros(2, device=gpu), dk.device(gpu).limits.local_bytes
    dk.launch(hoarding(room // 4 - 1024), 32, out, local_size=32)
    with pytest.raises(ValueError, match=r"hoard needs .* \(4,096 for its group operations\)"):
        dk.launch(hoarding(room // 4 - 1023), 32, out, local_size=32)


def test_a_convolution_with_many_sums_is_accepted(gpu):
    irreps = "32x0e+32x1o+32x2e"
    product = dk.o3.ChannelwiseTensorProduct(irreps, "0e+1o+2e", irreps, shared_weights=False)
    x, y, w = (dk.zeros((4, n), device=gpu) for n in (288, 9, product.weight_numel))
    # Compiled, since an eager gradient reads digests back, which a simulated GPU does not compute.
    slope = dk.jit(dk.grad(lambda x, y, w: dk.sum(product(x, y, w))))
    assert slope(x, y, w).dtype == np.float32
