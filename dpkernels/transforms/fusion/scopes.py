"""A kernel's text, in which each statement stands once, as far out of its loops as it can."""

import contextlib
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from dpkernels.kernels.source import Source

_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # by the text of their values


class Scopes:
    def __init__(self, *taken: str) -> None:
        self.source = Source(*taken)
        self.integers: dict[Hashable, str] = {}  # the run-time sizes, by their meaning
        self._open = [_Scope()]
        self._depths: dict[str, int] = {}
        self._vectors: set[str] = set()

    @property
    def lines(self) -> list[str]:
        return self._open[0].lines

    def integer(self, wish: str, meaning: Hashable) -> str:
        if meaning not in self.integers:
            self.integers[meaning] = self.source.name(wish)
        return self.integers[meaning]

    def depth_of(self, text: str) -> int:
        return max((self._depths.get(name, 0) for name in _NAME.findall(text)), default=0)

    def is_vector(self, text: str) -> bool:
        return not self._vectors.isdisjoint(_NAME.findall(text))

    def line(self, text: str) -> None:
        self._open[-1].lines.append(text)

    def declare(self, name: str, is_vector: bool = False) -> str:
        """What is computed from it stays inside the present block."""
        self._depths[name] = len(self._open) - 1
        self._vectors.update([name] * is_vector)
        return name

    def variable(self, wish: str, text: str, is_vector: bool = False) -> str:
        self.line(f"{(name := self.source.name(wish))} = {text}")
        return self.declare(name, is_vector)

    def assign(self, wish: str, text: str, is_vector: bool = False) -> str:
        """For a value that never changes."""
        if text.isidentifier():
            return text
        scope = self._open[depth := self.depth_of(text)]
        if text not in scope.names:
            name = scope.names[text] = self.source.name(wish)
            scope.lines.append(f"{name} = {text}")
            self._depths[name] = depth
            self._vectors.update([name] * (is_vector or self.is_vector(text)))
        return scope.names[text]

    @contextlib.contextmanager
    def block(self, header: str | None) -> Iterator[None]:
        """With no header, its lines simply go on."""
        if header is None:
            yield
            return
        self._open.append(scope := _Scope())
        yield
        self._open.pop()
        self._open[-1].lines += [f"{header}:", *(f"    {line}" for line in scope.lines)]

    @contextlib.contextmanager
    def at(self, depth: int) -> Iterator[None]:
        """Write ahead of the blocks that are open below that depth."""
        deeper, self._open = self._open[depth + 1 :], self._open[: depth + 1]
        yield
        self._open += deeper
