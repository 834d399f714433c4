"""Python kernels to SPIR-V or PTX. The only package that imports numba, numba_dpex or llvmlite.

Importing this module or those of `service` loads none of them.
"""

import enum
import functools
import hashlib
from pathlib import Path

from dpkernels.version import __version__

REQUIREMENTS = Path(__file__).with_name("requirements.txt")


class Fault(enum.IntEnum):
    INDEX, WRAPPED_INDEX, UNSIGNED_INDEX, TUPLE_INDEX, UNASSIGNED, ZERO_STEP, NONE, OTHER = range(8)


# A site is SITES_PER_FUNCTION * function number + line within it.
SITES_PER_FUNCTION = 1_000_000
# A fault record is (tripped, len(Fault) * site + fault, index, extent, claims), then room for
# diverted accesses.
FAULT_RECORD_LENGTH = 8 + 16
# A kernel that prints gets a count of the words claimed, and then this many. Each call writes its
# number from 1, its work-item's linear id, and a word for each number.
PRINTED_WORDS = 1 << 16
TILE_SIDES = range(16, 257, 16)


@functools.cache
def fingerprint() -> str:
    """Names this compiler: the release, the pins and the source of whatever emits code."""
    root, digest = REQUIREMENTS.parent, hashlib.sha256()
    names = sorted(
        path.relative_to(root).as_posix() for path in [REQUIREMENTS, *root.rglob("*.py")]
    )
    for name in names:
        if not name.startswith("service/"):
            digest.update(f"{name}\n{(root / name).read_text(encoding='utf-8')}".encode())
    return f"{__version__}+{digest.hexdigest()[:16]}"
