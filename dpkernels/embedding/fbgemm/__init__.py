"""FBGEMM's lookup operators, with their own arguments."""

from dpkernels.embedding.fbgemm import bounds, dense, serving, training  # noqa: F401
