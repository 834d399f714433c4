"""What Intel's GPU compiler must be told about a kernel."""

import struct

ARGUMENT_BYTES = 2048
EXCHANGE_SLOTS = 1024  # values of local memory that it takes for a sum over a work-group

# By default it divides with a reciprocal, and takes the offsets within an array for 32 bits.
_ALWAYS = {
    "level_zero": "-cl-fp32-correctly-rounded-divide-sqrt -ze-opt-greater-than-4GB-buffer-required",
    "opencl": "-cl-fp32-correctly-rounded-divide-sqrt -cl-intel-greater-than-4GB-buffer-required",
}
_TWICE_THE_REGISTERS = {
    "level_zero": "-ze-opt-large-register-file",
    "opencl": "-cl-intel-256-GRF-per-thread",
}
# A thread's 128 registers are shared by its sub-group, and addresses take about half of them.
_SUMS_IN_ANY_SUB_GROUP, _SUMS_IN_THE_NARROWEST = 16, 48

_HEADER_WORDS = 5
_ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY = 15, 16, 17
_SUB_GROUP_SIZE, _SUB_GROUP_DISPATCH = 35, 58


def _in_sub_groups_of(size: int, code: bytes) -> bytes:
    words, at = list(struct.unpack(f"<{len(code) // 4}I", code)), _HEADER_WORDS
    while words[at] & 0xFFFF != _ENTRY_POINT:
        at += words[at] >> 16
    end = at + (words[at] >> 16)
    words[end:end] = 4 << 16 | _EXECUTION_MODE, words[at + 2], _SUB_GROUP_SIZE, size
    words[_HEADER_WORDS:_HEADER_WORDS] = 2 << 16 | _CAPABILITY, _SUB_GROUP_DISPATCH
    return struct.pack(f"<{len(words)}I", *words)


def prepared(code: bytes, sums: int, backend: str, narrowest: int) -> tuple[bytes, str]:
    """The SPIR-V and the options, for a kernel whose work-items each keep `sums` words at hand."""
    options = [_ALWAYS[backend]]
    if sums > _SUMS_IN_ANY_SUB_GROUP:
        code = _in_sub_groups_of(narrowest, code)
    if sums > _SUMS_IN_THE_NARROWEST:
        options.append(_TWICE_THE_REGISTERS[backend])
    return code, " ".join(options)
