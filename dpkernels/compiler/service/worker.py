"""The compiler as a process of its own: a JSON job per line in, a JSON reply per line out.

Run as a script by the private Python, which must see this package and none of its neighbours.
"""

import importlib.util
import linecache
import os
import sys
import types
from collections.abc import Callable, Iterable
from pathlib import Path


def _load(name: str, path: Path) -> None:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


class _AbsentDpnp(types.ModuleType):
    """numba-dpex imports dpnp only to register its names, which no captured kernel holds. The real
    one would need all of oneMKL."""

    ndarray = dpnp_array = type("ndarray", (), {})

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)

        def function() -> None:
            raise NotImplementedError(f"the compiler's process has no dpnp.{name}")

        function.__name__ = name
        setattr(self, name, function)
        return function


def _remember_sources(sources: Iterable[tuple[str, tuple[str, int]]]) -> None:
    """Errors quote lines, and a notebook's cell is no file that this process could read."""
    files: dict[str, list[str]] = {}
    for source, (filename, first_line) in sources:
        lines, own = files.setdefault(filename, []), source.splitlines(keepends=True)
        lines += ["\n"] * (first_line + len(own) - len(lines))
        lines[first_line - 1 : first_line - 1 + len(own)] = own
    linecache.cache.update({name: (0, None, lines, name) for name, lines in files.items()})


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must stay out of the replies
    _load("_dpkernels_loader", Path(sys.argv[1]))
    sys.modules["dpnp"] = sys.modules["dpnp.dpnp_array"] = _AbsentDpnp("dpnp")
    _load("dpkernels", Path(__file__).parents[2] / "__init__.py")
    from dpkernels.compiler.request import Job
    from dpkernels.compiler.service.client import answer

    for line in sys.stdin:
        job = Job.from_json(line)
        _remember_sources(zip((each.source for each in job.request.program), job.places))
        print(answer(job), file=replies, flush=True)


if __name__ == "__main__":
    main()
