"""Kernels, their launch, and the disk cache and bundles that spare the compiler."""
