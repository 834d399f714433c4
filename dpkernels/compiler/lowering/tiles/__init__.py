"""Tiles: small matrices that a work-group holds together. `layout.py` says who holds what."""

from dpkernels.compiler.lowering.tiles import copies, products, rows, transfers  # noqa: F401
