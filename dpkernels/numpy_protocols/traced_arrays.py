"""NumPy's functions and methods on traced arrays, each as our function of the same name."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from dpkernels import everyday, fft, linalg
from dpkernels.functions import methods
from dpkernels.functions.dtypes import API_VERSIONS
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.ordering.sort import sort
from dpkernels.language.expression import NUMBERS
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import Number, derive, example
from dpkernels.runtime.traced import Traced

Function = Callable[..., object]
_NOT_NUMPYS = {"load", "save", "empty", "zeros"}
_OUR_NAMES = {"trapz": "trapezoid", "concatenate": "concat"}
_OUR_KEYWORDS = {"a_min": "min", "a_max": "max", "newshape": "shape"}
# What asks for nothing beyond what we do anyway: sorts are stable, and einsum finds its own order.
_SATISFIED: dict[str, list[object]] = {
    "out": [None], "dtype": [None], "order": [None, "C"], "where": [True], "subok": [True, False],
    "kind": [None, "stable", "quicksort", "mergesort", "heapsort"],
    "optimize": [True, False, "greedy", "optimal"],
}  # fmt: skip
_METHODS = """
    all any argmax argmin argsort clip cumprod cumsum diagonal dot nonzero prod ptp repeat round
    searchsorted squeeze std take trace var
"""


def namespace(x: object = None, /, *, api_version: str | None = None) -> ModuleType:
    if api_version not in (None, *API_VERSIONS):
        raise ValueError(f"api_version must be one of {API_VERSIONS}, got {api_version!r}")
    return sys.modules["dpkernels"]


def _lacking(name: str) -> TypeError:
    return TypeError(
        f"dpkernels has no {name} for traced arrays, and copies none to the host; write it with "
        "dk's functions, or as a dk.custom_op"
    )


def counterpart(name: str, module: str) -> Function | None:
    if name in _NOT_NUMPYS:
        return None
    is_main = module in ("numpy", "numpy.lib.stride_tricks")
    home = namespace() if is_main else {"numpy.linalg": linalg, "numpy.fft": fft}.get(module)
    return getattr(home, _OUR_NAMES.get(name, name), None)


def _ours(name: str, module: str) -> Function:
    if (found := counterpart(name, module)) is None:
        raise _lacking(f"{module}.{name}")
    return found


def _called(
    name: str, function: Function, given: Sequence[object], options: dict[str, object]
) -> object:
    options = {
        _OUR_KEYWORDS.get(key, key): value
        for key, value in options.items()
        if not any(
            value is each or (type(value) is str and value == each)
            for each in _SATISFIED.get(key, ())
        )
    }
    try:
        _signature(function).bind(*given, **options)
    except TypeError as error:
        listed = ", ".join(_signature(function).parameters)
        raise TypeError(
            f"{name} on a traced or device array: {error}; ours takes ({listed})"
        ) from None
    return function(*given, **options)


_signature = functools.cache(inspect.signature)


def array_ufunc(x: Traced, ufunc: np.ufunc, method: str, *operands: object, **options: Any) -> Any:
    name = ufunc.__name__
    if method != "__call__":
        if not hasattr(ours := _ours(name, "numpy"), method):
            raise _lacking(f"numpy.{name}.{method}")
        return _called(f"numpy.{name}.{method}", getattr(ours, method), operands, options)
    if name == "power" and not options and operands[0] is x and type(x) is not Number:
        return x ** operands[1]  # type: ignore[operator]
    if len(options.get("out", ())) == 1:
        (options["out"],) = options["out"]
    return _called(f"numpy.{name}", _ours(name, "numpy"), operands, options)


def array_function(
    x: Array, function: Function, types: object, given: tuple, options: dict[str, object]
) -> object:
    """NumPy's optional arguments come in an order of their own, so those go by name."""
    ours = _ours(function.__name__, function.__module__)
    try:
        listed = list(_signature(function).parameters.values())
    except ValueError:  # written in C
        listed = []
    optional = (
        n
        for n, each in enumerate(listed)
        if each.kind is each.POSITIONAL_OR_KEYWORD and each.default is not each.empty
    )
    count = next(optional, len(given))
    for each in listed[len(given) : max(count, len(given))]:
        given += (options.pop(each.name),) if each.name in options else ()
    named = {each.name: value for each, value in zip(listed[count:], given[count:])}
    return _called(
        f"{function.__module__}.{function.__name__}", ours, given[:count], named | options
    )


_on_traced_ufunc = methods.as_numpy_would(array_ufunc, "__array_ufunc__")


def _on_number_ufunc(
    x: Traced, ufunc: np.ufunc, method: str, *operands: object, **options: object
) -> object:
    """Of numbers alone, the program computes it on the host."""
    if (
        method == "__call__"
        and not options
        and all(isinstance(example(each), NUMBERS) for each in operands)
    ):
        return derive(ufunc, *operands)
    return array_ufunc(x, ufunc, method, *operands, **options)


class _ForNumPyAlone:
    """NumPy asks a class for `__array_ufunc__`, and CuPy's operators an instance. On None, those
    defer to ours."""

    def __init__(self, function: Function) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type) -> Function | None:
        return self._function if instance is None else None


def _method(function: Function) -> Function:
    return lambda x, *given, **options: function(x, *given, **options)


def _numpys_method(name: str) -> Function:
    return lambda x, *given, **options: array_function(
        x, getattr(np, name), (), (x, *given), options
    )


MEMBERS: dict[str, Function | property] = {
    "__array_function__": array_function,
    "__array_namespace__": namespace,
    "__divmod__": everyday.divmod,
    **{name: _numpys_method(name) for name in _METHODS.split()},
    "clip": _method(catalogue.clip),
    "conj": _method(catalogue.conj),
    "conjugate": _method(catalogue.conj),
    "flatten": lambda x, order="C": catalogue.copy(everyday.ravel(x, order)),
    "sort": lambda x, axis=-1: x.__setitem__(..., sort(x, axis)),
    "to_device": lambda x, device, /: arrays.asarray(x, device=device),
    "real": property(catalogue.real),
    "imag": property(catalogue.imag),
    "device": property(arrays.device_of),
    "itemsize": property(lambda x: x.dtype.itemsize),
    "nbytes": property(lambda x: x.size * x.dtype.itemsize),
}


def install() -> None:
    methods.install_methods(MEMBERS)
    setattr(Traced, "__array_ufunc__", _ForNumPyAlone(_on_traced_ufunc))  # noqa: B010
    setattr(Number, "__array_ufunc__", _ForNumPyAlone(_on_number_ufunc))  # noqa: B010
