import numpy as np
import pytest

import dpkernels as dk
from tests.support import assert_close


def test_matmul_without_direct_access_to_blas(device, rng, monkeypatch):
    monkeypatch.setattr(type(device), "multiplier", lambda device, product: None)
    a, b = rng.standard_normal((11, 13), "f4"), rng.standard_normal((17, 11), "f4")
    for _ in range(2):
        assert_close(dk.matmul(dk.asarray(a).T, dk.asarray(b).T), a.T @ b.T)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_random_views_and_stacks(device, rng, dtype):
    def operand(stack, rows, columns):
        shape = [size if rng.random() < 0.8 else 1 for size in stack] + [rows, columns]
        order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 2, -1], len(shape))
        host = rng.standard_normal([2 * shape[n] + 1 for n in order]).astype(dtype)
        host *= 1 + 1j if host.dtype.kind == "c" else 1
        cut = [slice(None, None, int(step)) for step in steps], [slice(size) for size in shape]
        return [
            x.transpose(np.argsort(order).tolist())[tuple(cut[0])][tuple(cut[1])]
            for x in (host, dk.asarray(host))
        ]

    for _ in range(60):
        stack, (m, k, n) = (
            rng.integers(1, 4, rng.integers(3)).tolist(),
            rng.integers(1, 5, 3).tolist(),
        )
        (a, left), (b, right) = operand(stack, m, k), operand(stack, k, n)
        assert_close(dk.matmul(left, right), a @ b)
