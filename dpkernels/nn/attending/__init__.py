"""Attention: its kernels, the same in other ops, and the ops that join the two."""
