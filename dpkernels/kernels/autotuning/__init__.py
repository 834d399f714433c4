"""Choosing a kernel's constants and work-group shape by timing them."""
