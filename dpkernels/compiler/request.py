"""What the compiler is asked, and what it answers. Both travel as JSON, and need no numba."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Literal, NamedTuple

Encoded = list  # a constant: its kind, such as "float" or "function", and then its details


class Argument(NamedTuple):
    """The type of one of a kernel's run-time arguments."""

    kind: Literal["array", "scalar", "tuple", "local", "none"]
    dtype: str = ""  # NumPy's name, "bfloat16", or "float" for Python's
    rank: int = 0
    contiguous: bool = True
    shape: Sequence[int] = ()  # of local memory
    members: Sequence[Argument] = ()

    def __str__(self) -> str:
        if self.kind in ("array", "local"):
            return f"{self.dtype}[{', '.join(':' * self.rank)}]" + " strided" * (
                not self.contiguous
            )
        return f"({', '.join(map(str, self.members))})" if self.members else self.dtype or "None"

    @staticmethod
    def parsed(fields: list) -> Argument:
        found = Argument(*fields)
        return found._replace(members=[Argument.parsed(each) for each in fields[-1]])


class CapturedFunction(NamedTuple):
    """A kernel or a helper, with the value of each outside name that it reads."""

    source: str
    names: dict[str, Encoded]
    defaults: dict[str, Encoded]
    constants: Sequence[str]  # its constexpr parameters


class Tiling(NamedTuple):
    """How a work-group holds its tiles: in bands of rows, each a work-item's or else a warp's."""

    rows: int
    in_warps: bool
    units: bool  # the matrix units for warps; for a work-item, 32 registers of 16 lanes

    @property
    def band(self) -> int:
        is_roomy = self.rows > 64 if self.in_warps else self.units
        return 32 if is_roomy and self.rows % 32 == 0 else 16

    @property
    def members(self) -> int:
        return self.rows // self.band * (32 if self.in_warps else 1)

    @property
    def uses_mma(self) -> bool:
        return self.in_warps and self.units


class Request(NamedTuple):
    """All that decides a binary, besides the target and the compiler itself."""

    symbol: str
    program: Sequence[CapturedFunction]  # the kernel first
    rank: int
    arguments: Sequence[Argument]
    floats: str  # what Python's floats are
    checks_indices: bool
    checks_errors: bool
    vectorise: bool
    tiling: Tiling | None = None


class SourceLine(NamedTuple):
    filename: str
    line: int


class Job(NamedTuple):
    request: Request
    places: Sequence[SourceLine]  # of the program's functions, for error messages
    targets: Sequence[str]

    @staticmethod
    def from_json(text: str) -> Job:
        (symbol, program, rank, arguments, *options, tiling), places, targets = json.loads(text)
        functions, types = (
            [CapturedFunction(*each) for each in program],
            map(Argument.parsed, arguments),
        )
        request = Request(symbol, functions, rank, list(types), *options)
        request = request._replace(tiling=tiling and Tiling(*tiling))
        return Job(request, [SourceLine(*each) for each in places], targets)


class Facts(NamedTuple):
    """What a launch must know of a binary."""

    symbol: str
    formats: str  # the `struct` code of each value that follows the pointers
    written: list[int]  # the positions of the arrays that it may write
    local_bytes: int
    exchanged_bytes: int  # the widest value that its work-groups sum
    uses_float64: bool
    names_float64: bool
    needs_groups: bool
    may_fail: bool  # whether it takes a fault record
    variables: list[str]  # which a fault names by their number
    prints: list[list]  # for each `print`, a template and the layout of its values
