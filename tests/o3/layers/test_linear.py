import numpy as np
import pytest

import dpkernels as dk
from dpkernels import o3
from tests.support import assert_close


def random_irreps(rng):
    return o3.Irreps(
        [
            (int(rng.choice([0, 1, 7, 20, 70])), rng.choice(["0e", "0e", "1o", "2e"]))
            for _ in range(3)
        ]
    )


def by_hand(layer, x, w, b, layout):
    def cut(values, irreps):
        parts = [values[..., part] for part in irreps.slices()]
        if layout == "ir_mul":
            return [
                p.reshape(*p.shape[:-1], ir.dim, mul).swapaxes(-1, -2)
                for p, (mul, ir) in zip(parts, irreps)
            ]
        return [p.reshape(*p.shape[:-1], mul, ir.dim) for p, (mul, ir) in zip(parts, irreps)]

    out, used = np.zeros((*x.shape[:-1], layer.irreps_out.dim)), 0
    for given, (mul, ir) in zip(cut(x, layer.irreps_in), layer.irreps_in):
        for made, (wide, other) in zip(cut(out, layer.irreps_out), layer.irreps_out):
            if ir == other and mul:
                matrix = w[..., used : (used := used + mul * wide)].reshape(
                    *w.shape[:-1], mul, wide
                )
                fan_in = sum(count for count, each in layer.irreps_in if each == ir)
                made += matrix.swapaxes(-1, -2) @ given / np.sqrt(fan_in)
    scalars = np.repeat(
        [ir.l == 0 for _, ir in layer.irreps_out], [s.dim for s in layer.irreps_out]
    )
    out[..., scalars] += b
    return out


@pytest.mark.parametrize("seed", range(8))
def test_random_layers_and_their_gradients(device, seed):
    rng, layout, shared = np.random.default_rng(seed), ["mul_ir", "ir_mul"][seed % 2], seed % 4 < 3
    layer = o3.Linear(
        random_irreps(rng), random_irreps(rng), biases=True, shared_weights=shared, layout=layout
    )
    leading = [(1100,), (2, 75), (), (3, 2), (0,), (1,), (150,), (0,)][seed]
    shapes = [
        (*leading, layer.irreps_in.dim),
        (*leading * (not shared), layer.weight_numel),
        (layer.bias_numel,),
    ]
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    z, pullback = dk.vjp(layer, *inputs)
    assert_close(z, by_hand(layer, *inputs, layout))
    grad = rng.standard_normal(z.shape, np.float32)
    for slot, gradient in enumerate(pullback(grad)):
        along = rng.standard_normal(shapes[slot])
        moved = [each + along if n == slot else each for n, each in enumerate(inputs)]
        change = grad * (by_hand(layer, *moved, layout) - by_hand(layer, *inputs, layout))
        assert abs(np.sum(gradient * along) - change.sum()) <= 1e-5 * np.abs(change).sum()
