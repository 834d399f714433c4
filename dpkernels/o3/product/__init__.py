"""Tensor products and convolutions."""
