"""The elementwise engine: the ops, `fuse`, and the kernels that serve both."""
