"""Stopping a leak of dpctl 0.17, the release that numba-dpex pins.

Its C function for an array's queue returns a copy, which the C++ modules of dpctl and dpnp never
free: 32 bytes for each operand of each call. A module looks that function up on its first use. So
those that we call are used once while a function that lends the queue stands in its place.
"""

import contextlib
import ctypes
import importlib

import dpctl

from dpkernels.runtime.sycl.commands import capsule

_NAME, _SIGNATURE = "UsmNDArray_GetQueueRef", b"DPCTLSyclQueueRef (struct PyUSMArrayObject *)"
_FIRST_USES = {  # a function of each module, and how many arguments it takes
    "dpctl.tensor._tensor_impl": ("_array_overlap", 2),
    "dpctl.tensor._tensor_elementwise_impl": ("_abs", 3),
    "dpctl.tensor._tensor_reductions_impl": ("_all", 4),
    "dpnp.backend.extensions.blas._blas_impl": ("_gemm", 4),
    "dpnp.backend.extensions.lapack._lapack_impl": ("_potrf", 3),
    "dpnp.backend.extensions.vm._vm_impl": ("_abs", 3),
}
_lend = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    lambda array: array.sycl_queue.addressof_ref()
)


def stop_leak() -> None:
    """Without a device there are no arrays, and a first use would fail."""
    if not dpctl.__version__.startswith("0.17.") or not dpctl.get_num_devices():
        return
    from dpctl.tensor import _usmarray

    original = _usmarray.__pyx_capi__[_NAME]
    _usmarray.__pyx_capi__[_NAME] = capsule(ctypes.cast(_lend, ctypes.c_void_p), _SIGNATURE, None)
    try:
        for module, (name, count) in _FIRST_USES.items():
            with contextlib.suppress(TypeError):  # reading the first argument is enough
                getattr(importlib.import_module(module), name)(*[None] * count)
    finally:
        _usmarray.__pyx_capi__[_NAME] = original
