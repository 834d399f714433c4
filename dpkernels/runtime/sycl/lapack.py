"""dpnp's factorisations, on a queue of their own.

oneMKL reports a bad matrix asynchronously. On a queue with no handler, as dpnp's are, that ends the
process at some later call.
"""

import ctypes
import functools
from ctypes import c_int, c_void_p

import dpctl
import dpnp
import numpy as np

from dpkernels.runtime.sycl.commands import c_function, capsule

_IN_NUMPYS_WORDS = {
    **dict.fromkeys(("solve", "inv"), "Singular matrix"),
    "cholesky": "Matrix is not positive definite",
}
_create = c_function("DPCTLQueue_Create", c_void_p, c_void_p, c_void_p, c_void_p, c_int)
_hand_over_errors = c_function("DPCTLEvent_WaitAndThrow", None, c_void_p)
_CAPSULE_NAME = b"SyclQueueRef"
_ignore = ctypes.CFUNCTYPE(None, c_int)(lambda code: None)  # the caller reads the results instead


@functools.cache
def _forgiving_queue(context: dpctl.SyclContext, device: dpctl.SyclDevice) -> dpctl.SyclQueue:
    handle = _create(context.addressof_ref(), device.addressof_ref(), _ignore, 0)
    return dpctl.SyclQueue(capsule(handle, _CAPSULE_NAME, None))


def call(
    name: str, queue: dpctl.SyclQueue, *matrices: dpnp.ndarray, **options: object
) -> dpnp.ndarray:
    """Or a tuple of arrays, where dpnp gives one."""
    apart = _forgiving_queue(queue.sycl_context, queue.sycl_device)
    queue.wait()
    given = [dpnp.asarray(each, sycl_queue=apart) for each in matrices]
    try:
        found = getattr(dpnp.linalg, name)(*given, **options)
    except dpnp.linalg.LinAlgError as error:
        raise np.linalg.LinAlgError(_IN_NUMPYS_WORDS.get(name, str(error))) from None
    except RuntimeError as error:
        if "singular" not in str(error):  # which is how current dpnp reports one of a stack
            raise
        raise np.linalg.LinAlgError(_IN_NUMPYS_WORDS[name]) from None
    finally:
        apart.wait()
        done = apart.submit_barrier()
        _hand_over_errors(done.addressof_ref())
    back = functools.partial(dpnp.asarray, sycl_queue=queue)
    return tuple(map(back, found)) if isinstance(found, tuple) else back(found)
