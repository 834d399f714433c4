"""Tiles, against NumPy. Both tunings' layouts run on the CPU."""

import json
import math
import runpy

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import language as dl
from examples import matrix_product
from tests.support import ROOT, assert_close, assert_equal, host_only, run_python, write_script


@dk.kernel
def moved(item, source, target, start, rows: dl.constexpr):
    top, left = rows * item.get_group_id(0), 32 * item.get_group_id(1)
    tile = dl.load_tile(source, (start[0] + top, start[1] + left), (rows, 32), 1)
    dl.store_tile(target, (top - 3, left - 2), tile)


@dk.kernel
def copied(item, source, target, start):
    local = dl.local_tile((16, 48), source.dtype)
    dl.copy_tile(local, source, start)
    dl.barrier(item)
    dl.store_tile(target, (0, 0), dl.load_tile(local.T, (0, 0), (48, 16)))


def window(x, start, shape, fill):
    return np.pad(x, 200, constant_values=fill)[200 + start[0] :, 200 + start[1] :][
        : shape[0], : shape[1]
    ]


def layouts(host):
    """Strided views of the same values: with aligned rows, with odd ones, and by columns."""
    columns = host.shape[1]
    yield dk.asarray(np.pad(host, [(0, 0), (0, 8 + -columns % 8)]))[:, :columns]
    yield dk.asarray(np.pad(host, [(0, 0), (1, 2)]))[:, 1:-2]
    yield dk.asarray(host.T.copy()).T


@pytest.mark.parametrize(("dtype", "rows"), [("float16", 96), ("int32", 16), ("bool", 32)])
def test_loads_fill_and_stores_skip_what_is_outside(device, rng, dtype, rows):
    host = rng.integers(0, 3, (101, 70)).astype(dtype)
    for source in layouts(host):
        for start in [(0, 0), (-5, -8), (90, 33), (150, 0)]:
            whole = dk.zeros((110, 80), dtype)
            tiles = dk.Tiles((-(-120 // rows), 3), rows)
            dk.launch(moved, tiles, source, whole[2:-2, 2:-2], start, rows)
            assert_equal(whole, np.pad(window(host, np.add(start, (3, 2)), (106, 76), 1), 2))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_copy_has_zeros_outside_and_can_be_read_transposed(device, rng, dtype):
    host, target = rng.standard_normal((40, 75)).astype(dtype), dk.empty((48, 16), dtype)
    for source in layouts(host):
        for start in [(0, 0), (3, 8), (1, 3), (-5, -8), (30, 40), (50, 0)]:
            dk.launch(copied, dk.Tiles(1, 48), source, target, start)
            assert_equal(target, window(host, start, (16, 48), 0).T)


@dk.kernel
def by_rows(item, x, row, out, totals, rows: dl.constexpr):
    tile = dl.load_tile(x, (0, 0), (rows, 48)) + dl.load_tile(row, (0, 0), (1, 48))
    kept = dl.where(dl.column_numbers(48) <= dl.row_numbers(), tile, -math.inf)
    weights = math.exp(kept - dl.row_max(kept))
    dl.store_tile(out, (0, 0), weights / dl.row_sum(weights))
    dl.store_tile(totals, (0, 0), dl.row_min(tile))
    dl.store_tile(totals, (0, 1), dl.row_sum(tile > 0))


@pytest.mark.parametrize(("dtype", "rows"), [("float32", 96), ("float64", 16)])
def test_rows_are_reduced_and_broadcast(device, rng, dtype, rows):
    x, row = (rng.standard_normal((n, 48)).astype(dtype) for n in (rows, 1))
    x[5, 2] = np.nan
    out, totals = dk.empty((rows, 48), dtype), dk.empty((rows, 2), dtype)
    dk.launch(by_rows, dk.Tiles(1, rows), dk.asarray(x), dk.asarray(row), out, totals, rows)
    weights = np.exp(np.where(np.tri(rows, 48), x + row, -np.inf))
    assert_close(out, weights / weights.sum(1, keepdims=True))
    assert_equal(totals, np.stack([(x + row).min(1), (x + row > 0).sum(1)], 1))


@dk.kernel
def products(item, a, b, out, rows: dl.constexpr, tf32: dl.constexpr):
    """a @ b three times: with each factor transposed in local memory, and from registers."""
    left, right = dl.local_tile((32, rows), a.dtype), dl.local_tile((32, 48), a.dtype)
    turned = dl.local_tile((48, 32), a.dtype)
    dl.copy_tile(left, a[1], (0, 0))
    dl.copy_tile(right, b[0], (0, 0))
    dl.copy_tile(turned, b[1], (0, 0))
    dl.barrier(item)
    total = dl.dot(left.T, right, tf32=tf32)
    total = dl.dot(dl.load_tile(a[0], (0, 0), (rows, 32)) * 2, turned.T, total, tf32=tf32)
    dl.store_tile(out, (0, 0), total)


@pytest.mark.parametrize(
    ("dtype", "rows", "tf32"),
    [("e", 64, False), ("f", 32, False), ("f", 96, True), ("d", 16, True)],
)
def test_products_of_small_integers_are_exact(device, rng, dtype, rows, tf32):
    a, b = (
        np.pad(rng.integers(-9, 9, x), [(0, 96 - n) for n in x]) for x in ((rows, 32), (32, 48))
    )
    given, out = (dk.asarray(np.stack([x, x.T]), dtype) for x in (a, b)), dk.empty((rows, 48))
    dk.launch(products, dk.Tiles(1, rows), *given, out, rows, tf32)
    assert_equal(out, 3 * (a @ b)[:rows, :48])


@dk.kernel
def narrowed(item, a, out):
    local = dl.local_tile((16, 16), np.float16)
    dl.copy_tile(local, a, (0, 0))
    dl.barrier(item)
    dl.store_tile(out, (0, 0), dl.dot(dl.load_tile(a, (0, 0), (16, 16)), local))


def test_both_factors_are_rounded_to_the_local_tiles_type(device):
    a, out = dk.asarray(np.eye(16, dtype="f4") * np.float32(1 + 2**-12)), dk.empty((16, 16))
    dk.launch(narrowed, dk.Tiles(1, 16), a, out)
    assert_equal(out, np.eye(16))


@pytest.mark.parametrize("tile", [(32, 32), (96, 128)], ids=["small", "past 48 KB"])
def test_the_example_multiplies_any_sizes_in_float32_sums(device, rng, tile):
    for m, k, n in [(1, 1, 1), (70, 300, 33), (128, 256, 64), (5, 0, 3)]:
        a, b = (rng.standard_normal(shape).astype("f2") for shape in ((m, k), (k, n)))
        for function in (matrix_product.product, dk.jit(matrix_product.product, (2, 3))):
            found = function(dk.asarray(a), dk.asarray(b), *tile)
            assert_close(found, a.astype(float) @ b.astype(float), 6e-4)


def test_the_manual_shows_the_examples_kernel():
    source = (ROOT / "examples/matrix_product.py").read_text()
    kernel = source[source.index("@dk.autotune") : source.index("def main")].strip()
    assert kernel in (ROOT / "docs/tiles.md").read_text() and kernel.count("\n") < 40


MISTAKES = {
    "dl.full_tile((32, 16), 0.0)": "the 16 rows that dk.Tiles names, or one, got 32",
    "dl.load_tile(x, (0, 0), (16, 24))": "a multiple of 16 up to 256, got 24",
    "dl.local_tile((16, 8), x.dtype)": "multiples of 16 up to 256, got .16, 8.",
    "dl.local_tile((16, 16), dl.int32)": "float16, float32 or float64, got int32",
    "dl.load_tile(x[0], (0, 0), (16, 16))": "an array with two axes",
    "dl.load_tile(x, 0, (16, 16))": r"starts at .row, column.",
    "dl.dot(tile, tile)": "right factor is a dl.local_tile",
    "dl.dot(tile, local.T)": "needs 16 rows and 32 columns",
    "dl.dot(tile, local, tile)": "adds to a float32 tile of 16 x 32",
    "dl.copy_tile(local.T, x, (0, 0))": "what dl.local_tile gave",
    "tile + dl.column_numbers(32)": "cannot broadcast",
    "tile @ local": "multiply tiles with dl.dot",
    "tile.T": "only a local tile has .T",
    "dl.row_sum(local)": "read it with dl.load_tile",
    "dl.lane_sum(tile)": "does not work element by element",
    "1 if tile > 0 else 2": "use dl.where",
}


@host_only
def test_mistakes_are_named_with_their_line(tmp_path):
    for number, (line, message) in enumerate(MISTAKES.items()):
        source = f"""
            from dpkernels import language as dl
            def wrong(item, x):
                tile, local = dl.load_tile(x, (0, 0), (16, 16)), dl.local_tile((16, 32), x.dtype)
                found = {line}
            """
        kernel = dk.kernel(runpy.run_path(write_script(tmp_path, source, f"{number}.py"))["wrong"])
        with pytest.raises(dk.CompileError, match=rf"(?s){message}.*line 5"):
            dk.launch(kernel, dk.Tiles(1, 16), dk.zeros((4, 4), "float32"))


@host_only
def test_launches_that_cannot_be_are_refused():
    x = dk.zeros((4, 4), "float32")
    with pytest.raises(ValueError, match="multiple of 16 up to 256, got 24"):
        dk.Tiles(1, 24)
    with pytest.raises(dk.CompileError, match=r"launch the kernel over dk\.Tiles"):
        dk.launch(copied, 1, x, x, (0, 0))
    with pytest.raises(TypeError, match="leave local_size= out"):
        dk.launch(copied, dk.Tiles(1, 48), x, x, (0, 0), local_size=32)
    with pytest.raises(ValueError, match="bytes of local memory"):
        dk.launch(
            dk.kernel(matrix_product.multiply.py_func), dk.Tiles((1, 1), 16), x, x, x, 16, 256, 256
        )


@host_only
def test_a_bundle_has_each_tiled_kernel_for_old_cards_and_for_new(tmp_path):
    script = """
        import dpkernels as dk
        from examples.matrix_product import multiply
        given = [dk.ones((4, 4), "float16") for _ in range(3)]
        dk.launch(dk.kernel(multiply.py_func), dk.Tiles((1, 1), 64), *given, 64, 64, 128)
        """
    script = write_script(tmp_path, script)
    run_python("-m", "dpkernels", "bundle", "--target", "ptx", "--output", tmp_path / "b", script)
    old, new = sorted(
        (x.read_text() for x in tmp_path.glob("b/*multiply*.ptx")), key=lambda x: "sm_80" in x
    )
    assert "sm_70" in old and "mma" not in old and "cp.async" not in old
    listed = json.loads((tmp_path / "b/index.json").read_text())["kernels"].values()
    assert [x["facts"]["written"] for x in listed if "multiply" in x["file"]] == [[2], [2]]
    assert "mma.sync" in new and ".extern .shared" in new
