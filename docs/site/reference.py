"""Writes the API reference from the docstrings: `python docs/site/reference.py FOLDER`."""

import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import pdoc
from numpy.typing import DTypeLike

import dpkernels as dk
from dpkernels.core.op import Op
from dpkernels.functions.elementwise.fuse import Fused
from dpkernels.language import Builtin
from dpkernels.runtime.devices import DeviceLike

PAGES = [
    *("", ".language", ".dpex", ".dpex.kernel_api", ".linalg", ".fft", ".special", ".random"),
    *(".nn", ".optim", ".embedding", ".o3", ".atomistic"),
]
ALIASES = {"DTypeLike": DTypeLike, "DeviceLike": DeviceLike}


class _Verbatim(str):
    __repr__ = str.__str__


def _signature(thing: Callable[..., object]) -> inspect.Signature:
    if not isinstance(thing, Builtin):
        return inspect.signature(thing)
    written = thing.summary.partition("(")[2].partition(")")[0].split(", ")
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    return inspect.Signature(
        [
            inspect.Parameter(name, kind, default=_Verbatim(default) if default else empty)
            for name, _, default in (each.partition("=") for each in written if each)
        ]
    )


def _as_function(name: str, thing: Callable[..., object], module: ModuleType) -> object:
    """pdoc would show an op, which is an object, as a bare variable."""

    def function() -> None: ...

    function.__name__, function.__qualname__, function.__module__ = name, name, module.__name__
    function.__doc__ = thing.__doc__
    if isinstance(thing, Builtin):
        summary = thing.summary.partition("): ")[2]
        function.__doc__ = f"{summary[0].upper()}{summary[1:]}."
    function.__signature__ = _signature(thing)
    return function


def _with_aliases(spell: Callable[[object], str]) -> Callable[[object], str]:
    """Spelt out, NumPy's DTypeLike alone takes four lines."""

    def briefly(annotation: object) -> str:
        text = spell(annotation)
        for name, alias in ALIASES.items():
            text = text.replace(spell(alias), name)
        return text

    return briefly


def main(folder: Path) -> None:
    modules = [importlib.import_module(f"dpkernels{page}") for page in PAGES]
    for module in modules:
        members = {name: getattr(module, name) for name in module.__all__}
        for name, thing in members.items():
            if inspect.isclass(thing) and thing.__module__.startswith("numpy"):
                module.__all__.remove(name)
            elif isinstance(thing, (Op, Fused, Builtin)):
                setattr(module, name, _as_function(name, thing, module))
    inspect.formatannotation = _with_aliases(inspect.formatannotation)
    pdoc.render.configure(show_source=False, footer_text=f"dpkernels {dk.__version__}")
    pdoc.pdoc("dpkernels", "dpkernels.atomistic", output_directory=folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
