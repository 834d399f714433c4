"""Compiled kernels on disk: the cache and bundles."""
