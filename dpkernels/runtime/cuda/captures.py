"""Work inside a capture that the user has begun."""

import ctypes
import threading
from ctypes import byref, c_int, c_void_p

from cupy.cuda import get_current_stream, runtime

from dpkernels.runtime.cuda import driver

_ONE = (
    1  # as a count of references, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC and CU_GRAPH_USER_OBJECT_MOVE
)
_new_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_kept: dict[int, object] = {}  # by a lock, which the driver releases when the graph has gone
_keeping = threading.Lock()


def is_capturing(stream: int) -> bool:
    return stream > runtime.streamLegacy and runtime.streamIsCapturing(stream)


def keep_with_graph(value: object) -> None:
    """If the stream is captured, each launch of that graph will need the value."""
    if not is_capturing(stream := get_current_stream().ptr):
        return
    driver.call(
        "cuStreamGetCaptureInfo_v2", stream, byref(c_int()), 0, byref(graph := c_void_p()), 0, 0
    )
    with _keeping:
        for gone in [lock for lock in _kept if _acquire(lock, False)]:
            del _kept[gone]
            _free_lock(gone)
        _acquire(lock := _new_lock(), False)
        _kept[lock] = value
    # The driver's thread must not wait for the GIL, and this function does not.
    release = ctypes.pythonapi.PyThread_release_lock
    token = driver.created("cuUserObjectCreate", lock, release, _ONE, _ONE)
    driver.call("cuGraphRetainUserObject", graph, token, _ONE, _ONE)
