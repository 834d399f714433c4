"""The kernels of sums and extremes."""
