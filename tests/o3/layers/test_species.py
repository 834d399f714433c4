import numpy as np
import pytest

import dpkernels as dk
from dpkernels import o3
from tests.support import assert_close


@pytest.mark.parametrize("layout", ["mul_ir", "ir_mul"])
def test_each_node_gets_its_species_linear(device, rng, layout):
    irreps = "3x0e+2x1o+4x0e+1x2e", "32x0e+6x1o+2x1e"
    ours = o3.SpeciesLinear(*irreps, 4, layout=layout)
    plain = o3.Linear(*irreps, shared_weights=False, layout=layout)
    species = np.array([3, 0, 3, 1, 0])
    shapes = (5, ours.irreps_in.dim), ours.weight_shape, (5, ours.irreps_out.dim)
    x, w, cotangent = (rng.standard_normal(shape, np.float32) for shape in shapes)
    found, pull = dk.vjp(lambda x, w: ours(x, w, species), x, w)
    wanted, pull_plain = dk.vjp(lambda x, w: plain(x, dk.take(w, species, 0)), x, w)
    for each, other in zip((found, *pull(cotangent)), (wanted, *pull_plain(cotangent))):
        assert_close(each, dk.asnumpy(other))


def test_bad_species_and_shapes():
    layer, x, w = o3.SpeciesLinear("2x0e", "2x0e", 2), np.ones((3, 2), "f4"), np.ones((2, 4), "f4")
    with pytest.raises(IndexError, match=r"species\[1\] is 2"):
        layer(x, w, [0, 2, 1])
    with pytest.raises(ValueError, match=r"w must have shape \(2, 4\)"):
        layer(x, w[:1], [0, 0, 0])
    with pytest.raises(ValueError, match="for each node"):
        layer(x, w, [0])
