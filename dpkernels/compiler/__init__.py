"""Python kernels to SPIR-V or PTX. The only package that imports numba, numba_dpex or llvmlite.

Importing this module, `service` or `install` loads none of them.
"""

import functools
import hashlib
from pathlib import Path

from dpkernels.version import __version__

REQUIREMENTS = Path(__file__).with_name("requirements.txt")

# A checked build reports an access as SITES_PER_FUNCTION * function number + line within it.
SITES_PER_FUNCTION = 1_000_000
# Its fault record is (claims, site, index, extent, tripped), then room for diverted accesses.
FAULT_RECORD_LENGTH = 8 + 16


@functools.cache
def fingerprint() -> str:
    """Names this compiler: the release, the pins and the source of whatever emits code."""
    plumbing = ("service.py", "install.py", "worker.py")
    sources = [path for path in REQUIREMENTS.parent.glob("*.py") if path.name not in plumbing]
    digest = hashlib.sha256()
    for path in sorted([REQUIREMENTS, *sources], key=lambda path: path.name):
        digest.update(path.read_text(encoding="utf-8").encode())
    return f"{__version__}+{digest.hexdigest()[:16]}"
