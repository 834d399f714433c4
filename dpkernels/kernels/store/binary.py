"""A compiled kernel, and the checksum that guards it on disk."""

import hashlib
import json
from typing import Any, NamedTuple


class Binary(NamedTuple):
    code: bytes
    facts: dict[str, Any]

    def checksum(self, key: str) -> str:
        described = json.dumps([key, self.facts], sort_keys=True).encode()
        return hashlib.sha256(described + self.code).hexdigest()
