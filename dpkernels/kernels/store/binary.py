"""A compiled kernel, and the checksum that guards it on disk."""

import hashlib
import json
from typing import NamedTuple

from dpkernels.compiler.request import Facts


class Binary(NamedTuple):
    code: bytes
    facts: Facts

    def checksum(self, key: str) -> str:
        described = json.dumps([key, self.facts], sort_keys=True).encode()
        return hashlib.sha256(described + self.code).hexdigest()
