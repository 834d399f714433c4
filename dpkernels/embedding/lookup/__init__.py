"""Pooled lookups and their gradients, for every kind of table."""
