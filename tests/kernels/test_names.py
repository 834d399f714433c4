"""What a vendor's profiler sees of a kernel."""

import re

import pytest

import dpkernels as dk
from tests.support import assert_equal, host_only


def exp(item, out):
    out[0] = 1


def größe(item, out):
    out[0] = 2


def test_any_name_will_do(device):
    for value, function in enumerate((exp, größe), 1):
        dk.launch(dk.kernel(function), 1, out := dk.zeros(1))
        assert_equal(out, [value])


@host_only
@pytest.mark.parametrize(("target", "suffix"), [("spirv", "spv"), ("ptx", "ptx")])
def test_binaries_bear_the_kernels_name(target, suffix, tmp_path, monkeypatch):
    def rescaled(x):
        return 3 * x + 1 / 7 if target == "ptx" else 3 * x - 1 / 7

    out = dk.zeros(1)
    monkeypatch.setenv("_DPKERNELS_RECORDING", f"{target}:{tmp_path}")
    dk.launch(dk.kernel(exp), 1, out)
    dk.fuse(rescaled)(out)
    codes = [path.read_bytes() for path in tmp_path.glob(f"*.{suffix}")]
    names = {re.search(rb"(dk_\w+)[(\0]", code)[1] for code in codes}
    assert names == {b"dk_exp", b"dk_rescaled"}
