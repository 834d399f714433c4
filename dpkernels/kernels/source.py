"""Assembling the source text of a generated kernel, with the tables that it refers to."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from dpkernels import language as dl
from dpkernels.kernels.kernel import Kernel, generated_kernel
from dpkernels.language.formula import Formula


class Source:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, Any] = {"dl": dl}
        self._depth = 0

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def block(self, header: str | None) -> Iterator[None]:
        """An indented block; with no header, its lines simply go on."""
        if header:
            self.line(header + ":")
        self._depth += bool(header)
        yield
        self._depth -= bool(header)

    def constant(self, stem: str, value: Any) -> str:
        name = f"{stem}{len(self._names)}"
        self._names[name] = value
        return name

    def gather(
        self, array: str, start: str, offsets: Sequence[int], lanes: int, step: int = 1
    ) -> str:
        return (
            f"dl.gather({array}, {start}, {self.constant('AT', tuple(offsets))}, {lanes}, {step})"
        )

    def scatter(
        self,
        array: str,
        start: str,
        offsets: Sequence[int],
        values: str,
        step: int = 1,
        stream: bool = False,
    ) -> None:
        self.line(
            f"dl.scatter({array}, {start}, {self.constant('AT', tuple(offsets))}, {values}, "
            f"{step}, {stream})"
        )

    def zeros(self, count: int, lanes: int, like: str) -> str:
        formula = Formula.trace(lambda zero: zero * count, 1)
        return f"{self.constant('REPEAT', formula)}((dl.full({lanes}, 0, {like}.dtype),))"

    def kernel(self, name: str) -> Kernel:
        return generated_kernel(name, "\n".join([*self._lines, ""]), self._names)
