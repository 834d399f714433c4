"""FBGEMM's operators on jagged arrays: rows of several lengths, end to end."""

from dpkernels.embedding.jagged import (  # noqa: F401
    ads,
    bucketing,
    offsets,
    padding,
    permutations,
    selecting,
)
