"""FBGEMM's operators on jagged arrays: rows of several lengths, end to end."""

from dpkernels.embedding.jagged import bucketing, offsets, padding, selecting  # noqa: F401
