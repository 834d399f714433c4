"""Pieces of neural networks that are no plain NumPy."""

from dpkernels.nn.attending.ops import attention
from dpkernels.nn.classes import cross_entropy, one_hot
from dpkernels.nn.convolution import conv
from dpkernels.nn.dropping import dropout
from dpkernels.nn.pooling import avg_pool, max_pool

__all__ = ["attention", "avg_pool", "conv", "cross_entropy", "dropout", "max_pool", "one_hot"]
