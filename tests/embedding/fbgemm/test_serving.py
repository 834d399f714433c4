import contextlib

import numpy as np
import pytest

import dpkernels as dk
from dpkernels.embedding import QuantizedEmbedding, dequantize_rows, quantize_rows
from tests.embedding.fbgemm import cases
from tests.embedding.models import plain_pass, random_batch
from tests.support import assert_close, assert_equal

FBGEMM = dk.ops.fbgemm
CODES = {32: 0, 16: 1, 8: 2, 4: 3, 2: 4}


def look_up(stored, starts, types, widths, *batch, **options):
    columns = np.cumsum([0, *widths])
    tables = (stored, np.zeros(0, "u1"), np.full(len(starts), 3), starts, types, columns)
    return FBGEMM.int_nbit_split_embedding_codegen_lookup_function(
        *tables, int(columns[-1]), *[max(widths)] * 5, *batch, **options
    )


@pytest.mark.parametrize("alignment", [1, 16])
def test_mixed_tables_give_fbgemms_results(device, alignment):
    stored, starts, types, *wanted = cases.fbgemms(f"served{alignment}")
    indices, offsets, factors = cases.served_batch()
    for (mode, weighted), theirs in zip(cases.SERVED_CALLS, wanted, strict=True):

        def call(*batch, mode=mode, **options):
            given = (*batch[:2], mode, batch[2])
            return look_up(
                stored, starts, types, [16] * 5, *given, row_alignment=alignment, **options
            )

        batch = (indices, offsets, factors if weighted else None)
        assert_close(dk.jit(lambda *x: call(*x, output_dtype=0))(*batch), theirs)
        if (mode, weighted, alignment) == (0, False, 1):
            assert call(*batch).dtype == np.float16
            assert_close(call(*batch).astype("f4"), theirs, 1e-3)
            assert_close(call(*batch, output_dtype=5).astype("f4"), theirs, 1e-2)


def test_any_widths_at_any_address(device, rng):
    widths, parts, values = {2: 7, 32: 3, 4: 261, 16: 133, 8: 1}, [np.zeros(1, "u1")], []
    for bits, width in widths.items():
        matrix = rng.standard_normal((3, width)).astype(f"f{max(bits // 8, 2)}")
        rows = matrix.view("u1") if bits > 8 else quantize_rows(matrix, bits, layout="serving")
        parts.append(rows.ravel())
        values.append(
            matrix.astype("f8")
            if bits > 8
            else dequantize_rows(rows, bits, width, layout="serving")
        )
        assert_close(values[-1], matrix, 1.1 / (2**bits - 1) + 1e-3)
    stored, starts = dk.asarray(np.concatenate(parts))[1:], np.cumsum([0, *map(len, parts[1:-1])])
    tables = (stored, starts, [CODES[bits] for bits in widths], list(widths.values()))
    indices, offsets, factors = random_batch(rng, [3] * 5, [6] * 5)
    wanted = plain_pass(values, range(5), indices, offsets, factors, np.zeros((6, 405)), True)[0]
    options = {"output_dtype": 0, "row_alignment": 1}
    assert_close(look_up(*tables, indices, offsets, 1, factors, **options), wanted)
    for bad in (3, -2, 2**40):
        with pytest.raises(IndexError, match=rf"indices\[1\] is {bad}"):
            look_up(*tables, np.array([-1, bad]), np.array([0, 0, 2, 2, 2, 2]), 0, None, **options)


@pytest.mark.parametrize(
    ("types", "options", "message"),
    [
        ([6], {}, "FP8"),
        ([2], {"output_dtype": 2}, "INT8"),
        ([2], {"lxu_cache_weights": np.ones((1, 8), "u1")}, "lxu_cache_weights"),
    ],
)
def test_lacking_options_are_refused_by_name(device, types, options, message):
    with pytest.raises(NotImplementedError, match=message):
        look_up(np.zeros(16, "u1"), [0], types, [4], [0], [0, 1], 0, None, **options)


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_serving_rows_are_fbgemms_both_ways(device, bits):
    matrix, theirs = cases.served_matrices()[bits], cases.fbgemms("rows")[(8, 4, 2).index(bits)]
    tables = dk.embedding.TableBatchedEmbedding.from_pretrained([matrix]).quantize(bits)
    assert_equal(tables.to_rows("serving")[0], theirs)
    padded = np.pad(theirs, [(0, 0), (0, -theirs.shape[1] % 16)])
    assert_equal(quantize_rows(matrix, bits, layout="serving", row_alignment=16), padded)
    values = dequantize_rows(theirs, bits, layout="serving")
    assert_close(values, dk.asnumpy(tables.dequantize()[0]), 2e-3 * (bits == 8))
    for rows, options in [
        (theirs, {"layout": "serving"}),
        (padded, {"layout": "Serving", "row_alignment": 16, "widths": [16]}),
    ]:
        built = QuantizedEmbedding.from_rows([rows], bits, pooling="none", **options)
        assert_equal(built(np.arange(7), [0, 7]), values)
        assert_equal(built.to_rows("serving")[0], theirs)
    again = QuantizedEmbedding.from_rows(tables.to_rows("fused"), bits, layout="fused")
    assert_equal(again.weights[0], dk.asnumpy(tables.weights[0]))


def test_rows_in_another_layout_are_noticed(device):
    rows = cases.fbgemms("rows")[0]
    with pytest.raises(ValueError, match="is it layout='serving'"):
        dequantize_rows(rows)
    with pytest.raises(ValueError, match="need their width"):
        QuantizedEmbedding.from_rows([rows], layout="serving", row_alignment=4)
    with pytest.raises(ValueError, match="overflows the serving layout's float16"):
        quantize_rows(np.array([[1e5, 2e5]], "f4"), layout="serving")


@pytest.mark.parametrize("seed", range(8))
def test_bounds_are_checked_and_repaired_as_fbgemm_does(device, seed):
    rows, *batch, first_bags = cases.stray_batch(seed)
    *wanted, count = cases.fbgemms(f"repaired{seed}")

    def check(mode, indices, offsets, warning):
        FBGEMM.bounds_check_indices(rows, indices, offsets, mode, warning, None, first_bags)

    for mode in range(4):
        given = [np.array(x) if seed % 2 else dk.asarray(x) for x in (*batch, np.array([7]))]
        outcomes = {
            0: pytest.raises((ValueError, IndexError)),
            1: pytest.warns(match=f"repaired {count[0]} "),
        }
        with outcomes.get(mode if count[0] else None, contextlib.nullcontext()):
            (dk.jit(check, static_argnums=0) if seed > 3 else check)(mode, *given)
        expected = [*(wanted if mode in (1, 2) else batch), count if mode == 1 else [7]]
        for got, each in zip(given, expected):
            assert_equal(got, each)


def test_infos_are_fbgemms():
    for pair, wanted in zip(cases.INFOS, cases.fbgemms("infos"), strict=True):
        assert FBGEMM.get_infos_metadata(np.zeros(1), *pair) == tuple(wanted)
    for pair in [(2**26, 63), (0, 1)]:
        with pytest.raises(ValueError, match="fit 32 bits"):
            FBGEMM.get_infos_metadata(np.zeros(1), *pair)
