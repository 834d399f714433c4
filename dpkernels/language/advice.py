"""What to write in a kernel, in place of a function that works on whole arrays."""

import difflib
import math
from collections.abc import Iterable

from dpkernels import language

_MEMORY = "use dl.private_array or dl.local_array, or pass the array in"
_LOOP = "write a loop over the elements"
_INSTEAD = {
    **dict.fromkeys(("zeros", "ones", "empty", "full", "array", "asarray", "arange"), _MEMORY),
    **dict.fromkeys(("zeros_like", "ones_like", "empty_like", "full_like"), _MEMORY),
    **{name: f"{_LOOP}, or dl.lane_{name} or dl.group_{name}" for name in ("sum", "max", "min")},
    **{name: f"use {name[:3]}(a, b)" for name in ("maximum", "minimum")},
    **dict.fromkeys(("abs", "absolute"), "use abs(x)"),
    **dict.fromkeys(("power", "pow", "square"), "use the operator **"),
    **dict.fromkeys(("add", "subtract", "multiply", "divide", "negative"), "use its operator"),
    **dict.fromkeys(("reshape", "ravel", "flatten"), "do that before the launch"),
    "astype": "use dl.cast(x, dtype)",
    "clip": "use min(max(x, low), high)",
    "relu": "use max(x, 0)",
    "sigmoid": "use 1 / (1 + math.exp(-x))",
    "rsqrt": "use 1 / math.sqrt(x)",
    "launch": "launch each kernel from Python",
}
_FROM_OTHER_LANGUAGES = {
    **dict.fromkeys(("syncthreads", "debug_barrier"), "dl.barrier(item)"),
    **dict.fromkeys(("program_id", "blockIdx"), "item.get_group_id(axis)"),
    **dict.fromkeys(("tid", "grid", "id", "get_global_id"), "item.get_id(axis)"),
    "threadIdx": "item.get_local_id(axis)",
    "blockDim": "item.get_local_range(axis)",
    "get_global_size": "item.get_range(axis)",
    "get_local_size": "item.get_local_range(axis)",
    "num_programs": "item.get_group_range(axis)",
    **dict.fromkeys(("shared", "shared_array"), "dl.local_array(shape, dtype)"),
    **dict.fromkeys(("device_print", "printf"), "print"),
}


def spelling(name: str, known: Iterable[str]) -> str:
    """The end of a sentence about an unknown name, with what may have been meant."""
    if name in _FROM_OTHER_LANGUAGES:
        return f"; use {_FROM_OTHER_LANGUAGES[name]}"
    if name in language.__all__ or name in _INSTEAD or (len(name) > 1 and hasattr(math, name)):
        return f"; {instead_of(name)}"
    return "".join(
        f"; did you mean {x}?" for x in difflib.get_close_matches(name, sorted(known), 1)
    )


def instead_of(name: str) -> str:
    short = name.replace("arc", "a", 1) if name.startswith("arc") else name
    if name in _INSTEAD:
        return f"in a kernel, {_INSTEAD[name]}"
    if name in language.__all__:
        return f"in a kernel, use dl.{name}, from dpkernels.language"
    if hasattr(math, short) and short != "prod":
        return f"in a kernel, use math.{short}"
    return f"call it before the launch, or {_LOOP}"
