"""Irreps and their coefficients, on the host."""
