"""The CUDA backend. Importing any module here loads CuPy."""
