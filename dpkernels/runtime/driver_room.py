"""Free addresses above the CPU's driver, for the kernels that it will load.

At each build the driver reads the process's mappings, from the lowest up to its own. Linux puts a
new mapping at the highest free address. So without this room, each kernel takes longer to load
than the last: 16 ms in place of 2, after 7,000 of them.
"""

import contextlib
import mmap
import sys

_ADDRESSES = 1 << 36  # which take no memory


def held() -> contextlib.AbstractContextManager:
    """For while the driver is loaded. A process whose addresses are limited does without."""
    if sys.platform == "linux":
        import resource

        if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
            return mmap.mmap(-1, _ADDRESSES, mmap.MAP_PRIVATE, prot=0)
    return contextlib.nullcontext()
