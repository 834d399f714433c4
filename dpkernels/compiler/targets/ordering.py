"""Putting off each step of a tile's arithmetic until it is needed.

A tile's operations come one after another, each for all its pieces. The CPU's driver keeps that
order, and so would store every intermediate tile. Reordered, a chain runs piece by piece.
"""

import re

_PURE = re.compile(
    r"  (%\S+) = (?:f(?:add|sub|mul|div|neg|cmp|pext|ptrunc)|add|sub|mul|and|x?or|icmp|select"
    r"|shufflevector|insertelement|bitcast|(?:tail )?call [^@]*<16 x \w+> @(?:_Z|llvm\.))"
)
_NAME = re.compile(r"%[^\s,()\]]+")


def in_order_of_need(text: str) -> str:
    lines: list[str] = []
    waiting: dict[str, str] = {}

    def emit(line: str) -> None:
        open_lines = [line]
        while open_lines:
            needed = next((x for x in _NAME.findall(open_lines[-1]) if x in waiting), None)
            if needed is None:
                lines.append(open_lines.pop())
            else:
                open_lines.append(waiting.pop(needed))

    named = re.sub(r"(%|^)(\d+\b)", r"\1unnamed.\2", text, flags=re.M)  # numbers must be in order
    for line in named.splitlines():
        if "<16 x " in line and (pure := _PURE.match(line)):
            waiting[pure[1]] = line
            continue
        if re.match(r"  (br|ret|switch|unreachable)\b", line) or "ControlBarrier" in line:
            while waiting:
                emit(waiting.pop(next(reversed(waiting))))
        emit(line)
    return "\n".join(lines)
