"""Table-batched embeddings: lookups, fused optimizers, quantised rows and sharding."""

from dpkernels.embedding import fbgemm as _fbgemm  # noqa: F401
from dpkernels.embedding.optimizers import SGD, RowwiseAdagrad
from dpkernels.embedding.planner import ShardingPlan
from dpkernels.embedding.quantized import QuantizedEmbedding
from dpkernels.embedding.quantized_rows import dequantize_rows, quantize_rows
from dpkernels.embedding.sharded import ShardedEmbedding
from dpkernels.embedding.tables import TableBatchedEmbedding

__all__ = [
    "SGD",
    "QuantizedEmbedding",
    "RowwiseAdagrad",
    "ShardedEmbedding",
    "ShardingPlan",
    "TableBatchedEmbedding",
    "dequantize_rows",
    "quantize_rows",
]
