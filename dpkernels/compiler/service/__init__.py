"""Reaching the compiler, and installing it. Nothing here decides what code is emitted."""
