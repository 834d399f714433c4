"""Many calls of one program, as a CUDA graph needs before it is captured."""

import sys

import pytest

import dpkernels as dk
from tests.support import assert_close


def deep(x, w):
    """Its temporaries are wide, so that the pool does not hand their memory to a kept result."""
    for _ in range(4):
        wide = dk.tanh(dk.broadcast_to(x, (4096, *x.shape)))
        x = dk.softmax(dk.mean(dk.matmul(wide, w), 0))
    return x


@pytest.mark.parametrize("keeps_results", [False, True])
def test_addresses_that_repeat_and_that_never_do(device, rng, monkeypatch, keeps_results):
    captures = []
    if nodes := sys.modules.get("dpkernels.runtime.cuda.nodes"):
        build = nodes.built
        monkeypatch.setattr(nodes, "built", lambda *a: captures.append(1) or build(*a))
    step, w, kept = dk.jit(deep), dk.asarray(rng.standard_normal((24, 24), "f4")), []
    for _ in range(60):
        x = dk.asarray(rng.standard_normal((4, 24), "f4"))
        kept = [*kept * keeps_results, (x, step(x, w))]
        assert_close(kept[-1][1], dk.asnumpy(deep(x, w)))
    for x, result in kept:
        assert_close(result, dk.asnumpy(deep(x, w)))
    assert (0 < len(captures) < 10) == device.filter_string.startswith("cuda")


def test_a_program_follows_the_current_stream(device, rng):
    if not device.filter_string.startswith("cuda"):
        pytest.skip("needs CUDA")
    step, host = dk.jit(deep), rng.standard_normal((8, 8), "f4")
    wanted = deep(host, host)
    for _ in range(3):
        with sys.modules["cupy"].cuda.Stream(non_blocking=True):
            x = dk.asarray(host)
            for _ in range(8):
                assert_close(step(x, x), wanted)
