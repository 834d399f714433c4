"""Mending what the translator emits that SPIR-V forbids."""

import struct

_HEADER_WORDS = 5
_FUNCTION, _VARIABLE, _LABEL = 54, 59, 248
_LOAD, _STORE, _COPY_MEMORY_SIZED, _DECORATE = 61, 62, 64, 71
_ACCESS_AT = {_LOAD: 4, _STORE: 3, _COPY_MEMORY_SIZED: 4}  # the mask, which the alignment follows
_ALIGNED = 2


def valid(code: bytes) -> bytes:
    """Without repeated decorations, with an alignment of 1 where it says 0, and with each
    function's variables at its start."""
    words = struct.unpack(f"<{len(code) // 4}I", code)
    kept, at, decorations = list(words[:_HEADER_WORDS]), _HEADER_WORDS, set()
    variables_end = 0
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        instruction, at = words[at : at + length], at + length
        if instruction in decorations:
            continue
        if opcode == _DECORATE:
            decorations.add(instruction)
        if opcode == _VARIABLE and variables_end:
            kept[variables_end:variables_end] = instruction
            variables_end += length
            continue
        kept += instruction
        if opcode == _FUNCTION or (opcode == _LABEL and not variables_end):
            variables_end = len(kept) if opcode == _LABEL else 0
        if (mask := _ACCESS_AT.get(opcode, length)) < length and instruction[mask] & _ALIGNED:
            kept[mask + 1 - length] = max(instruction[mask + 1], 1)
    return struct.pack(f"<{len(kept)}I", *kept)
