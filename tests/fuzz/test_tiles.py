"""A kernel with every operation on tiles, for random sizes, types, strides and ragged edges."""

import numpy as np

import dpkernels as dk
from dpkernels import language as dl
from tests.fuzz.budget import seeds
from tests.support import assert_equal


@dk.kernel
def everything(item, a, b, out, start, sizes: dl.constexpr, ways: dl.constexpr):
    rows, depth, columns = sizes
    left_way, is_turned, tf32 = ways
    top, first = rows * item.get_group_id(0), columns * item.get_group_id(1)
    left = dl.local_tile((rows, depth), a.dtype)
    if is_turned:
        stored = dl.local_tile((columns, depth), a.dtype)
        dl.copy_tile(stored, b, (first, start[1]))
        right = stored.T
    else:
        right = dl.local_tile((depth, columns), a.dtype)
        dl.copy_tile(right, b, (start[1], first))
    tile = dl.load_tile(a, (top + start[0], start[1]), (rows, depth))
    if left_way == "copied":
        dl.copy_tile(left, a, (top + start[0], start[1]))
    elif left_way == "stored":
        dl.store_tile(left, (0, 0), tile)
    dl.barrier(item)
    total = dl.dot(tile if left_way == "held" else left, right, tf32=tf32)
    total = dl.where(
        (dl.column_numbers(columns) - 9) // 2 % 3 == 0, -total, total + dl.row_sum(tile)
    )
    dl.store_tile(out, (top, first), max(total, dl.row_min(tile)) - dl.row_max(abs(tile)))


def matrix(rng, shape, dtype):
    """Small integers, in a view whose rows are aligned, or are not, or that lies by columns."""
    host, way = rng.integers(-9, 9, shape), rng.integers(4)
    stored = host.T if way == 3 else host
    before = int(way == 2)
    wide = np.pad(stored, [(0, 0), (before, 8 + -stored.shape[1] % 8)], constant_values=99)
    view = dk.asarray(wide, dtype)[:, before : before + stored.shape[1]]
    return host, view.T if way == 3 else view


@seeds(3)
def test_random_tiles(device, seed):
    rng, dtype = np.random.default_rng(seed), ["float16", "float32", "float16", "float64"][seed % 4]
    sizes = rows, depth, columns = tuple(
        rng.choice(x).item() for x in ([16, 48, 96], [16, 48, 64], [16, 32, 64])
    )
    ways = ["held", "copied", "stored"][seed % 3], bool(rng.integers(2)), bool(rng.integers(2))
    for _ in range(12):
        m, k, n = rng.choice([2, 15, 16, 33, 64, 97, 130], 3).tolist()
        start = tuple(rng.choice([0, 0, 8, 3, -8, -1], 2).tolist())
        (a, left), (b, right) = (
            matrix(rng, x, dtype) for x in ((m, k), (n, k) if ways[1] else (k, n))
        )
        whole = dk.zeros((m + 2, n + 2 + n % 2), dtype)
        out = whole[1:-1, 2 * rng.integers(2) :][:, :n]
        tiles = dk.Tiles((-(-m // rows), -(-n // columns)), rows)
        dk.launch(everything, tiles, left, right, out, start, sizes, ways)
        tile = np.pad(a, 99)[99 + start[0] :, 99 + start[1] :][:m, :depth]
        total = tile @ np.pad(b.T if ways[1] else b, [(99, 99), (0, 0)])[99 + start[1] :][:depth]
        total = np.where(
            (np.arange(n) % columns - 9) // 2 % 3 == 0, -total, total + tile.sum(1)[:, None]
        )
        wanted = np.maximum(total, tile.min(1)[:, None]) - abs(tile).max(1)[:, None]
        assert_equal(out, wanted.astype(dtype))
        assert np.count_nonzero(dk.asnumpy(whole)) == np.count_nonzero(wanted)
