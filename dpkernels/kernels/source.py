"""Writing the source text of a generated kernel, with the tables that it refers to."""

import collections
import contextlib
import hashlib
import itertools
import keyword
import linecache
import math
import re
import types
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from dpkernels import language as dl
from dpkernels import settings
from dpkernels.kernels.kernel import Kernel, Options
from dpkernels.kernels.store import cache
from dpkernels.language.formula import Formula
from dpkernels.language.primitives import HELPERS

_TAKEN = ("dl", "np", "math", "item", "range", "min", "max", "abs", "complex", *HELPERS)
_serial_numbers = itertools.count()


class Source:
    def __init__(self, *taken: str) -> None:
        self._lines: list[str] = []
        self._globals: dict[str, Any] = {"dl": dl, "np": np, "math": math}
        self._uses = collections.Counter([*_TAKEN, *keyword.kwlist, *taken])
        self._constants: dict[tuple[str, type, object], str] = {}
        self._depth = 0

    def name(self, wish: str) -> str:
        """An identifier like `wish` that nothing else has."""
        stem = name = re.sub(r"\W+|^(?=\d)", "_", wish, flags=re.ASCII)
        while name in self._uses:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] += 1
        return name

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

    def define(self, name: str, value: object) -> None:
        self._globals[name] = value

    def constant(self, wish: str, value: object) -> str:
        spelled = isinstance(value, (tuple, np.generic))
        key = (wish, type(value), repr(value) if spelled else id(value))
        if key not in self._constants:
            self._constants[key] = self.name(wish)
            self.define(self._constants[key], value)
        return self._constants[key]

    def gather(
        self, array: str, start: str, offsets: Sequence[int], lanes: int, step: int = 1
    ) -> str:
        places = self.constant(f"{array}_offsets".upper(), tuple(offsets))
        return f"dl.gather({array}, {start}, {places}, {lanes}, {step})"

    def scatter(
        self,
        array: str,
        start: str,
        offsets: Sequence[int],
        values: str,
        step: int = 1,
        stream: bool = False,
    ) -> None:
        places = self.constant(f"{array}_offsets".upper(), tuple(offsets))
        self.line(f"dl.scatter({array}, {start}, {places}, {values}, {step}, {stream})")

    def zeros(self, count: int, lanes: int, like: str) -> str:
        formula = Formula.trace(lambda value: value * count, 1)
        return f"{self.constant('repeated', formula)}((dl.full({lanes}, 0, {like}.dtype),))"

    def identity(self) -> Hashable:
        """Equal for sources that give the same kernel."""
        named = self._globals.items()
        return *self._lines, *((n, repr(x) if isinstance(x, np.generic) else x) for n, x in named)

    def kernel(self, name: str, float64: bool = False, sums: int = 0) -> Kernel:
        """`float64` says that it means to compute in that type, and `sums` how many 32-bit words
        each work-item keeps in registers."""
        floats = "float64" if float64 else "float32"
        return Kernel(self.function(name), Options(floats=floats, vectorise=False, sums=sums))

    def function(self, name: str) -> types.FunctionType:
        text = "\n".join([*self._lines, ""])
        stem = f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        filename = f"<{stem}-{next(_serial_numbers)}>"
        linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
        if settings.debug():
            cache.keep_source(stem, text)
        namespace = {**self._globals, "__name__": "dpkernels.generated"}
        exec(compile(text, filename, "exec"), namespace)
        function = namespace.pop(name)
        weakref.finalize(function.__code__, linecache.cache.pop, filename, None)
        return function
