"""Table-batched embeddings: lookups, fused optimizers, quantised rows and sharding."""

from dpkernels.embedding import fbgemm as _fbgemm  # noqa: F401
from dpkernels.embedding import jagged as _jagged  # noqa: F401
from dpkernels.embedding.hashed.quantized import QuantizedHashedEmbedding
from dpkernels.embedding.hashed.tables import HashedEmbedding
from dpkernels.embedding.optimizers import SGD, Adagrad, Adam, RowwiseAdagrad
from dpkernels.embedding.quantized.rows import dequantize_rows, quantize_rows
from dpkernels.embedding.quantized.tables import QuantizedEmbedding
from dpkernels.embedding.sharding.planner import ShardingPlan
from dpkernels.embedding.sharding.sharded import ShardedEmbedding
from dpkernels.embedding.tables import TableBatchedEmbedding

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "HashedEmbedding",
    "QuantizedEmbedding",
    "QuantizedHashedEmbedding",
    "RowwiseAdagrad",
    "ShardedEmbedding",
    "ShardingPlan",
    "TableBatchedEmbedding",
    "dequantize_rows",
    "quantize_rows",
]
