import json

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import o3
from tests.samples import increment


def names(function):
    function()
    with dk.profile() as profile:
        function()
    return [event.name for event in profile.events]


def test_every_kind_of_work_is_an_event(device, tmp_path):
    with dk.profile() as profile:
        x = dk.asarray(np.ones((8, 8), "f4"))
        with dk.profile() as inner:
            y = dk.matmul(dk.tanh(dk.tanh(x)), dk.transpose(x))
        dk.launch(increment, 4, dk.zeros(4))
        dk.asnumpy(y)
    dk.tanh(x)
    dk.synchronize()
    expected = ["write", "tanh", "tanh", "matmul", "fill", "increment", "read"]
    assert [event.name for event in profile.events] == expected
    assert [event.name for event in inner.events] == expected[1:4]
    assert all(0 <= event.seconds < 5 for event in profile.events)
    assert sorted(starts := [event.start for event in profile.events]) == starts
    assert [line.split()[1] for line in str(profile).splitlines() if "tanh" in line] == ["2"]
    profile.save(tmp_path / "trace.json")
    spans = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(span["name"], span["ph"]) for span in spans] == [(name, "X") for name in expected]


def test_an_exception_closes_the_profile(device):
    with pytest.raises(ValueError, match="broadcast"), dk.profile() as profile:
        dk.add(dk.zeros(2), dk.zeros(3))
    dk.zeros(2)
    assert len(profile.events) == 2


def test_a_generated_kernel_has_the_functions_names(device):
    @dk.fuse
    def damped(position, rate):
        return position * dk.exp(-0.5 * rate * position)

    with dk.profile() as profile:
        damped(dk.zeros(3), 2.0)
        o3.spherical_harmonics(2, dk.zeros((1, 3)), False)
    sources = {event.name: event.source for event in profile.events}
    assert sources["fill"] is None
    assert "position = dl.load(position_array" in sources["damped"]
    assert "exp = math.exp(product)" in sources["damped"]
    assert "def polynomial(x_lanes):" in sources["spherical_harmonics"]
    compile(sources["spherical_harmonics"], "listing", "exec")


@pytest.mark.parametrize("layout", ["mul_ir", "ir_mul"])
def test_linear_and_gate_are_one_launch_each_way(device, layout):
    gate = o3.Gate("8x0e", [dk.silu], "6x0e", [dk.sigmoid], "4x1o+2x2e", layout=layout)
    linear = o3.Linear("40x0e+33x1o+5x3o", gate.irreps_in, layout=layout)
    x, w = dk.zeros((9, linear.irreps_in.dim)), dk.zeros(linear.weight_numel)
    z, pullback = dk.vjp(lambda x: gate(linear(x, w)), x)
    assert names(lambda: gate(linear(x, w))) == ["linear", "gate"]
    assert names(lambda: pullback(z)) == ["gate_gradient", "linear_input_gradient"]
