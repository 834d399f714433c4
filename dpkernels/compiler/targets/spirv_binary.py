"""Mending what the translator emits that SPIR-V forbids."""

import struct

_HEADER_WORDS = 5
_LOAD, _STORE, _COPY_MEMORY_SIZED, _DECORATE = 61, 62, 64, 71
_ACCESS_AT = {_LOAD: 4, _STORE: 3, _COPY_MEMORY_SIZED: 4}  # the mask, which the alignment follows
_ALIGNED = 2


def valid(code: bytes) -> bytes:
    """Without repeated decorations, and with an alignment of 1 where it says 0."""
    words = struct.unpack(f"<{len(code) // 4}I", code)
    kept, at, decorations = list(words[:_HEADER_WORDS]), _HEADER_WORDS, set()
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        instruction, at = words[at : at + length], at + length
        if instruction in decorations:
            continue
        if opcode == _DECORATE:
            decorations.add(instruction)
        kept += instruction
        if (mask := _ACCESS_AT.get(opcode, length)) < length and instruction[mask] & _ALIGNED:
            kept[mask + 1 - length] = max(instruction[mask + 1], 1)
    return struct.pack(f"<{len(kept)}I", *kept)
