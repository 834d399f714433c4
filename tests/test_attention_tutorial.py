"""The second tutorial's op."""

import re

import numpy as np
import pytest

import dpkernels as dk
from examples import attention as example
from examples.attention import attention, plain_attention
from tests.support import ROOT, assert_close, host_only, not_on_windows, run_python


def inputs(device, heads, length, width=12):
    return [
        dk.asarray(x, device=device)
        for x in np.random.default_rng(length).standard_normal((3, heads, length, width), "f4")
    ]


@pytest.mark.parametrize("config", example.CONFIGS, ids=lambda config: config["rows"])
def test_each_config_attends_at_any_length(config, device, monkeypatch):
    alone = dk.autotune([config])(example.attention_kernel.py_func)
    monkeypatch.setattr(example, "attention_kernel", alone)
    for length in (1, 15, 64, 65, 200):
        q, k, v = inputs(device, 3, length)
        q = dk.multiply(q, 40)  # scores whose exp overflows
        assert_close(attention(q, k, v), dk.asnumpy(plain_attention(q, k, v)), 1e-4)


def test_the_gradient_joins_its_blocks(device):
    arrays = inputs(device, 2, 2 * example.BLOCK + 9)
    grad = dk.cos(arrays[0])
    got, wanted = (dk.vjp(f, *arrays)[1](grad) for f in (attention, plain_attention))
    for ours, plain in zip(got, wanted, strict=True):
        assert_close(ours, dk.asnumpy(plain))


@host_only
@not_on_windows("resource module")
def test_a_long_sequences_gradient_needs_less_memory_than_its_scores():
    script = """
import resource
import dpkernels as dk
from examples.attention import attention

for length in (512, 8192):
    x = dk.ones((1, length, 16), "float32")
    dk.grad(lambda *x: dk.sum(attention(*x)), (0, 1, 2))(x, x, x)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""
    short, long = map(int, run_python("-c", script).stdout.split())
    assert long - short < 4 * 8192**2


def test_bad_shapes_and_types_are_named(device):
    q, k, v = inputs(device, 1, 4)
    with pytest.raises(ValueError, match=r"\(1, 3, 12\)"):
        attention(q, k[:, :3], v)
    with pytest.raises(TypeError, match="int32"):
        attention(q, k, dk.astype(v, "int32"))


def test_the_page_shows_the_examples_code():
    page = re.findall(r"```python\n(.*?)```", (ROOT / "docs/attention.md").read_text(), re.DOTALL)
    source = (ROOT / "examples/attention.py").read_text()
    assert source[source.index("import") : source.index("def main")].split() == (
        " ".join(page[:-2]).split()
    )
