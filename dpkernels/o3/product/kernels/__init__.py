"""The generators of the products' kernels."""
