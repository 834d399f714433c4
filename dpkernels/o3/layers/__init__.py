"""Equivariant layers, other than tensor products."""
