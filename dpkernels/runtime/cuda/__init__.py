"""The CUDA backend. Importing any module here but `installation` loads CuPy."""
