"""Devices, arrays, memory and submission: SYCL and CUDA behind one small interface."""
