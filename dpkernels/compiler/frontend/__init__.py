"""From a captured kernel to typed numba IR."""
