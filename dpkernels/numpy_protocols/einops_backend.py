"""einops finds a backend among the subclasses of its own."""

import sys

from einops._backends import NumpyBackend

from dpkernels.runtime import arrays
from dpkernels.runtime.traced import Traced


class Backend(NumpyBackend):
    framework_name = "dpkernels"

    def __init__(self) -> None:
        self.np = sys.modules["dpkernels"]

    def is_appropriate_type(self, tensor: object) -> bool:
        return issubclass(type(tensor), Traced) or type(tensor).__module__.startswith("dpnp.dpnp_")

    def is_float_type(self, x: Traced) -> bool:
        return x.dtype.kind in "fc"

    from_numpy, to_numpy = staticmethod(arrays.asarray), staticmethod(arrays.asnumpy)
