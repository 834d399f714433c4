"""The NumPy-style layer: elementwise ops and `fuse`, shapes, indexing, reductions,
normalisation."""
