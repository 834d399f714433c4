"""What other devices need, as far as a CPU can stand in for them."""

import dataclasses
import math
import re
from types import SimpleNamespace

import pytest

import _dpkernels_loader
import dpkernels as dk
from dpkernels.cli import doctor, main
from dpkernels.runtime import devices
from dpkernels.runtime.cuda import installation
from tests.support import ROOT, has_eig, host_only, run_python


@host_only
def test_everything_runs_without_float64():
    tests = ("-m", "pytest", "-q", "tests/platforms/without_float64.py")
    printed = run_python(*tests, cwd=ROOT, TESTS_HIDE_FLOAT64=1).stdout
    assert re.findall(r"(\d+) skipped", printed) == ["1"] * (not has_eig())


def test_gpus_rank_cuda_then_level_zero_then_opencl(monkeypatch):
    scores = {"opencl:gpu:0": 1500, "level_zero:gpu:0": 1550, "cuda:gpu:0": math.inf}
    *intel, nvidia = (
        SimpleNamespace(filter_string=name, kind="gpu", preference=n) for name, n in scores.items()
    )
    monkeypatch.setattr(devices, "discover", {"sycl": intel, "cuda": [nvidia]}.get)
    assert devices._matching.__wrapped__("gpu") == (nvidia, intel[1], intel[0])
    assert devices._matching.__wrapped__("gpu:0") == (intel[0],)


@pytest.mark.parametrize(
    ("version", "capability", "cure"),
    [
        (13000, (8, 6), 'pip install "dpkernels[cuda13]"'),
        (13000, (7, 0), "[cuda12]"),
        (11080, (7, 5), "[cuda11]"),
        (12040, (6, 1), "older than sm_70"),
    ],
)
def test_a_card_without_cupy_is_listed_with_its_cure(
    monkeypatch, capsys, version, capability, cure
):
    discover = devices.discover
    absent = ModuleNotFoundError("No module named 'cupy'")
    monkeypatch.setattr(devices, "discover", lambda x: absent if x == "cuda" else discover(x))
    monkeypatch.setattr(
        installation, "cards", lambda: [installation.Card("RTX", version, capability)]
    )
    main(["devices"])
    doctor._cuda()
    assert "".join(capsys.readouterr()).count(cure) == 2
    with pytest.raises(dk.DeviceNotFoundError, match="RTX is not in use"):
        dk.device("cuda:gpu:99")


def test_the_driver_names_the_cards_that_cupy_does():
    found = [(each.name, each.driver_version) for each in dk.devices("cuda")]
    if not found:
        pytest.skip("needs CUDA")
    assert [(card.name, card.driver_version) for card in installation.cards()] == found


@host_only
def test_an_administrator_is_told_of_the_registry(monkeypatch):
    monkeypatch.setattr(doctor, "_is_administrator", lambda: True)
    assert f'Vendors /v "{_dpkernels_loader.cpu_driver()}"' in doctor._cure_for_the_cpu()


@host_only
def test_the_cpus_vector_unit_is_named():
    assert _dpkernels_loader.vector_unit() in ("skx", "core-avx2", "corei7")


def test_python_integers_are_int64_everywhere(device):
    x = dk.asarray([100_000])
    assert int(dk.sum(dk.multiply(x, [100_000]))) == 10**10
    made = [dk.asarray(each) for each in (1, range(3), [[1], [2]])]
    assert {each.dtype.name for each in (*made, dk.zeros(1, int))} == {"int64"}
    assert dk.asarray([dk.asnumpy(x, "i4")]).dtype == "int32"


def test_too_many_arguments_are_refused_before_compiling(device, monkeypatch):
    monkeypatch.setattr(device, "limits", dataclasses.replace(device.limits, argument_bytes=2048))
    with pytest.raises(ValueError, match="2,488 bytes of arguments"):
        dk.fuse(lambda *terms: sum(terms))(*[dk.zeros(3)] * 50)
