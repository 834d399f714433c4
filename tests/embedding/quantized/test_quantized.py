import numpy as np
import pytest

import dpkernels as dk
from dpkernels.embedding import TableBatchedEmbedding, dequantize_rows, quantize_rows
from tests.embedding.models import host_weights, plain_pass, random_batch
from tests.support import DATA, assert_close, assert_equal

pytestmark = pytest.mark.parametrize("bits", [8, 4])


def test_rows_match_fbgemm_byte_for_byte(device, bits):
    file = np.load(DATA / "quantized_rows.npz")
    assert_equal(quantize_rows(file["x"], bits), file[f"rows{bits}"])
    for got, wanted in zip(dequantize_rows(file[f"rows{bits}"], bits), file[f"values{bits}"]):
        assert_close(got, wanted, 3e-7)
    with pytest.raises(ValueError, match="finite"):
        quantize_rows(np.array([[1, np.nan]], "f4"), bits)


def test_lookup_pools_the_dequantised_rows(device, rng, bits):
    tables = TableBatchedEmbedding([(9, 3), (20, 262)], pooling="mean")
    quantized = tables.quantize(bits)
    weights = [dk.asnumpy(each, "f8") for each in quantized.dequantize()]
    for rough, exact in zip(weights, host_weights(tables)):
        assert_close(rough, exact, 1.1 / (2**bits - 1))
    indices, offsets, factors = random_batch(rng, [9, 20], [30, 30])
    assert_close(
        quantized(indices, offsets, factors),
        plain_pass(weights, [0, 1], indices, offsets, factors, np.zeros((30, 265)), True)[0],
    )
    for bad_index in (9, -1):
        with pytest.raises(IndexError):
            dk.asnumpy(quantized([bad_index], [0, 1, 1], np.ones(1, "f4")))
