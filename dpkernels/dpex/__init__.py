"""numba-dpex 0.23's kernel interface, on any Python and any device.

Write `import dpkernels.dpex as dpex` in place of `import numba_dpex as dpex`.
"""

from numpy import bool_, float32, float64, int32, int64, uint32, uint64

from dpkernels.dpex import kernel_api
from dpkernels.dpex.calls import call_kernel, call_kernel_async, device_func, kernel
from dpkernels.kernels.ranges import NdRange, Range

boolean = b1 = bool_
i4, i8, u4, u8, f4, f8 = int32, int64, uint32, uint64, float32, float64
float_, double = float32, float64

__all__ = [
    "kernel", "device_func", "call_kernel", "call_kernel_async", "Range", "NdRange", "kernel_api",
    "bool_", "float32", "float64", "int32", "int64", "uint32", "uint64",
]  # fmt: skip

_LOOPS = "write the loop's body as a dpex.kernel, or the work as dk's functions under dk.jit"
_SIGNATURES = "a kernel compiles for the types that it gets, so leave the signature out"
_LACKING = {
    **dict.fromkeys(("dpjit", "prange"), _LOOPS),
    **dict.fromkeys(("usm_ndarray", "USMNdArray", "DpnpNdArray", "void", "types"), _SIGNATURES),
}


def __getattr__(name: str) -> object:
    cure = f"; {_LACKING[name]}" if name in _LACKING else ""
    raise AttributeError(f"dpkernels.dpex has no {name}{cure}")
