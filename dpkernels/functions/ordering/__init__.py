"""Sorting, selecting and searching. NaN is the largest value, and -0.0 equals 0.0."""
