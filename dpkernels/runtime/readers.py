"""Looking at each library's arrays, without importing one that the user has not."""

import operator

from dpkernels.runtime.strided import Reader, Strided


class _Readers(dict[type, Reader | None]):
    def __missing__(self, kind: type) -> Reader | None:
        found = None
        for base in kind.__mro__:
            package, name = base.__module__.partition(".")[0], base.__name__
            if (package, name) == ("cupy", "ndarray"):
                from dpkernels.runtime.cuda import backend as cuda

                found = Reader(cuda.describe, cuda.locate, cuda.sign)
            elif package in ("dpnp", "dpctl") and name in ("dpnp_array", "usm_ndarray"):
                from dpkernels.runtime.sycl import arrays as sycl

                found = sycl.DPNP if name == "dpnp_array" else sycl.USM
        self[kind] = found
        return found


readers = _Readers()
readers[Strided] = Reader(lambda array: array, operator.attrgetter("device"))


def describe(x: object) -> Strided:
    reader = readers[type(x)]
    if reader is None:
        raise TypeError(f"expected a dpnp, usm_ndarray or CuPy array, got {type(x).__name__}")
    return reader.describe(x)
