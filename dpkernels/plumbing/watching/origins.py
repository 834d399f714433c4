"""Whose code a value is, and which values give another answer each time they are asked."""

import builtins
import enum
import functools
import io
import logging
import pickle
import random
import re
import sys
import sysconfig
import types

import numpy as np

OWN = "dpkernels"
DEVICE_LIBRARIES = frozenset({"dpnp", "dpctl", "cupy", "cupyx", "numba", "numba_dpex"})
_INSTALLED = tuple({sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")})
_UNREPEATABLE = """
    time time_ns perf_counter perf_counter_ns monotonic monotonic_ns process_time now today utcnow
    urandom uuid1 uuid4 token_bytes token_hex randbits randbelow
    open input eval exec globals getenv read_text read_bytes load loadtxt genfromtxt fromfile
"""
_SEEDED_BY_CHANCE = (np.random.default_rng, np.random.RandomState, random.Random)
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
# Nothing in these changes, or nothing that a result could depend on.
INERT = (
    *(int, float, complex, str, bytes, range, slice, type(None), type(...), np.generic, np.dtype),
    *(enum.Enum, np.ufunc, io.IOBase, logging.Logger, types.CodeType),
)


def package_of(value: object) -> str:
    """That of a module, a class or a function; of anything else, that of its class."""
    if isinstance(value, types.FunctionType):
        name = value.__globals__.get("__name__") or "__main__"  # none, if `exec` made it
    elif isinstance(value, types.ModuleType):
        name = value.__name__
    else:
        named = isinstance(value, (type, types.BuiltinFunctionType)) or _is_cythons(value)
        name = (value if named else type(value)).__module__
    return str(name or builtins.__name__).partition(".")[0]


def _is_cythons(value: object) -> bool:
    return type(value).__name__ in ("cython_function_or_method", "fused_cython_function")


@functools.lru_cache(maxsize=1024)
def _is_library(package: str) -> bool:
    if package in (OWN, *DEVICE_LIBRARIES, *sys.builtin_module_names):
        return True
    modules = [x for name, x in list(sys.modules.items()) if name.partition(".")[0] == package]
    files = [str(file) for each in modules if (file := getattr(each, "__file__", None))]
    if package == "__main__" or not files:
        return package in sys.stdlib_module_names
    if not (files[0].startswith(_INSTALLED) or re.search(r"(site|dist)-packages", files[0])):
        return False
    kinds = (types.ModuleType, types.FunctionType, type)
    names = (x for each in modules for x in list(getattr(each, "__dict__", {}).values()))
    return not any(package_of(x if issubclass(type(x), kinds) else type(x)) == OWN for x in names)


def is_users(value: object) -> bool:
    """Or a library's: installed code that does not import us, whose globals count as constants."""
    return not _is_library(package_of(value))


def is_device_array(value: object) -> bool:
    names = ((package_of(kind), kind.__name__) for kind in type(value).__mro__)
    arrays = ("dpnp_array", "usm_ndarray", "ndarray")
    return any(package in DEVICE_LIBRARIES and name in arrays for package, name in names)


def is_unrepeatable(function: object, has_arguments: bool) -> bool:
    """Of a library's function: whether it asks a clock, a file or the system."""
    name = getattr(function, "__name__", None)
    return name in _UNREPEATABLE.split() or (not has_arguments and function in _SEEDED_BY_CHANCE)


def state_of(generator: random.Random | np.random.Generator | np.random.RandomState) -> object:
    if isinstance(generator, random.SystemRandom):
        return object()
    return pickle.dumps(generator)
