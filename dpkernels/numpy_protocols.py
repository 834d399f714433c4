"""NumPy's functions and methods on traced arrays, each as our function of the same name."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from dpkernels import linalg
from dpkernels.functions import arranging, creation, methods, shapes, views
from dpkernels.functions.dtypes import API_VERSIONS
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import Operand
from dpkernels.functions.products import contractions
from dpkernels.language.expression import NUMBERS
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import Number, derive, example
from dpkernels.runtime.traced import Traced

Function = Callable[..., object]
_NOT_NUMPYS = {"load", "save", "empty", "zeros"}
_OUR_KEYWORDS = {"a_min": "min", "a_max": "max", "newshape": "shape"}
# What asks for nothing beyond what we do anyway: sorts are stable, and einsum finds its own order.
_SATISFIED: dict[str, list[object]] = {
    "out": [None], "dtype": [None], "order": [None, "C"], "where": [True], "subok": [True, False],
    "kind": [None, "stable", "quicksort", "mergesort", "heapsort"],
    "optimize": [True, False, "greedy", "optimal"],
}  # fmt: skip
_METHODS = """
    all any argmax argmin argsort clip cumprod cumsum diagonal dot nonzero prod repeat round
    searchsorted squeeze std take trace var
"""


def _namespace(x: object = None, /, *, api_version: str | None = None) -> ModuleType:
    if api_version not in (None, *API_VERSIONS):
        raise ValueError(f"api_version must be one of {API_VERSIONS}, got {api_version!r}")
    return sys.modules["dpkernels"]


def _diagonal(x: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    return linalg.diagonal(arranging.moveaxis(x, (axis1, axis2), (-2, -1)), offset)


def _diag(x: Array, k: int = 0) -> Array:
    if x.ndim != 1:
        return _diagonal(x, k)
    row = arranging.pad(x, (max(k, 0), max(-k, 0)))
    return catalogue.where(
        creation.eye(row.size, k=k, dtype=bool, device=arrays.device_of(x)), row, False
    )


def _at_least(ndim: int, x: Operand) -> Array:
    array = creation.asarray(x)
    return views.reshape(array, (1,) * (ndim - array.ndim) + array.shape)


def _hstack(parts: Sequence[Array]) -> Array:
    parts = [_at_least(1, part) for part in parts]
    return shapes.concatenate(parts, min(parts[0].ndim - 1, 1))


def _where(condition: Operand, *choices: Operand) -> Array | tuple[Array, ...]:
    return catalogue.where(condition, *choices) if choices else _namespace().nonzero(condition)


def _listed(join: Function) -> Function:
    return lambda parts, *given, **options: join(
        [x if hasattr(x, "shape") else arrays.on_host(x) for x in parts], *given, **options
    )


_OTHERS: dict[str, Function] = {
    "amax": lambda *given, **options: _namespace().max(*given, **options),
    "amin": lambda *given, **options: _namespace().min(*given, **options),
    "around": catalogue.round,
    "atleast_1d": functools.partial(_at_least, 1),
    "atleast_2d": functools.partial(_at_least, 2),
    "concatenate": _listed(arranging.concat),
    "stack": _listed(shapes.stack),
    "cross": linalg.cross,
    "diag": _diag,
    "diagonal": _diagonal,
    "hstack": _hstack,
    "vstack": lambda parts: shapes.concatenate([_at_least(2, part) for part in parts]),
    "inner": lambda a, b: contractions.tensordot(a, b, (-1, -1)),
    "trace": lambda x, **options: _namespace().sum(_diagonal(x, **options), -1),
    "where": _where,
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
    "size": lambda x, axis=None: x.size if axis is None else x.shape[axis],
    "iscomplexobj": lambda x: x.dtype.kind == "c",
    "fabs": lambda x: catalogue.absolute(catalogue.copysign(x, 1)),
    "rint": catalogue.BY_NAME["rint"],
    "exp2": catalogue.BY_NAME["exp2"],
    "divmod": lambda a, b: (catalogue.floor_divide(a, b), catalogue.remainder(a, b)),
}


def _lacking(name: str) -> TypeError:
    return TypeError(
        f"dpkernels has no {name} for traced arrays, and copies none to the host; write it with "
        "dk's functions, or as a dk.custom_op"
    )


def _ours(name: str, module: str) -> Function:
    home = {"numpy": _namespace(), "numpy.linalg": linalg}.get(module)
    if module == "numpy" and name in _OTHERS:
        return _OTHERS[name]
    if home is None or name in _NOT_NUMPYS or not hasattr(home, name):
        raise _lacking(f"{module}.{name}")
    return getattr(home, name)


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
        raise TypeError(f"{name} on a traced array: {error}") from None
    return function(*given, **options)


_signature = functools.cache(inspect.signature)


def _array_ufunc(x: Traced, ufunc: np.ufunc, method: str, *operands: object, **options: Any) -> Any:
    name = ufunc.__name__
    if method != "__call__":
        raise _lacking(f"numpy.{name}.{method}")
    if name == "power" and not options and operands[0] is x and type(x) is not Number:
        return x ** operands[1]  # type: ignore[operator]
    if len(options.get("out", ())) == 1:
        (options["out"],) = options["out"]
    return _called(f"numpy.{name}", _ours(name, "numpy"), operands, options)


def _array_function(
    x: Traced, function: Function, types: object, given: tuple, options: dict[str, object]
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


_on_traced_ufunc = methods.as_numpy_would(_array_ufunc, "__array_ufunc__")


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
    return _array_ufunc(x, ufunc, method, *operands, **options)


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
    return lambda x, *given, **options: _array_function(
        x, getattr(np, name), (), (x, *given), options
    )


def install() -> None:
    members: dict[str, Function | property] = {
        "__array_function__": _array_function,
        "__array_namespace__": _namespace,
        "__divmod__": _OTHERS["divmod"],
        **{name: _numpys_method(name) for name in _METHODS.split()},
        "clip": _method(catalogue.clip),
        "conj": _method(catalogue.conj),
        "flatten": lambda x: catalogue.copy(arranging.ravel(x)),
        "to_device": lambda x, device, /: arrays.asarray(x, device=device),
        "real": property(catalogue.real),
        "imag": property(catalogue.imag),
        "device": property(arrays.device_of),
        "itemsize": property(lambda x: x.dtype.itemsize),
        "nbytes": property(lambda x: x.size * x.dtype.itemsize),
    }
    methods.install_methods(members)
    setattr(Traced, "__array_ufunc__", _ForNumPyAlone(_on_traced_ufunc))  # noqa: B010
    setattr(Number, "__array_ufunc__", _ForNumPyAlone(_on_number_ufunc))  # noqa: B010
