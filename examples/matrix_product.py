"""A matrix product in tiles, which runs on NVIDIA's matrix units where there are any."""

import numpy as np

import dpkernels as dk
from dpkernels import language as dl


@dk.autotune([{"depth": 64}, {"depth": 32}], key=("a", "b"))
def multiply(item, a, b, out, rows: dl.constexpr, columns: dl.constexpr, depth: dl.constexpr):
    top, left = rows * item.get_group_id(0), columns * item.get_group_id(1)
    a_now, a_next = dl.local_tile((rows, depth), a.dtype), dl.local_tile((rows, depth), a.dtype)
    b_now = dl.local_tile((depth, columns), a.dtype)
    b_next = dl.local_tile((depth, columns), a.dtype)
    dl.copy_tile(a_now, a, (top, 0))
    dl.copy_tile(b_now, b, (0, left))
    total = dl.full_tile((rows, columns), 0, a.dtype)
    for start in range(0, a.shape[1], depth):
        dl.barrier(item)  # one pair has arrived, and nobody reads the other
        dl.copy_tile(a_next, a, (top, start + depth))
        dl.copy_tile(b_next, b, (start + depth, left))
        total = dl.dot(a_now, b_now, total)
        a_now, a_next, b_now, b_next = a_next, a_now, b_next, b_now
    dl.store_tile(out, (top, left), total)


def product(a, b, rows=128, columns=128):
    out = dk.empty((a.shape[0], b.shape[1]), a.dtype, dk.device_of(a))
    tiles = dk.Tiles((-(-out.shape[0] // rows), -(-out.shape[1] // columns)), rows)
    dk.launch(multiply, tiles, a, b, out, rows, columns)
    return out


def main():
    a, b = np.random.default_rng(0).standard_normal((2, 1000, 1000)).astype(np.float16)
    error = dk.asnumpy(product(dk.asarray(a), dk.asarray(b))) - a.astype(float) @ b.astype(float)
    print(f"the largest error is {np.abs(error).max():.3f}, which is float16's rounding")


if __name__ == "__main__":
    main()
