"""How NumPy and the libraries built on it reach our functions, for traced and for plain arrays."""

import importlib.util

from dpkernels.numpy_protocols import plain_arrays, traced_arrays


def install() -> None:
    traced_arrays.install()
    plain_arrays.install()
    if importlib.util.find_spec("einops"):
        importlib.import_module("dpkernels.numpy_protocols.einops_backend")
