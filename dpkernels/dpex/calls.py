"""numba-dpex's decorators and launchers."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar, overload

from dpkernels.kernels import kernel as kernels
from dpkernels.kernels import text
from dpkernels.kernels.kernel import Kernel
from dpkernels.kernels.launch import launch
from dpkernels.kernels.ranges import NdRange, Range
from dpkernels.kernels.source import Source
from dpkernels.runtime import arrays
from dpkernels.runtime.backend import Event

F = TypeVar("F", bound=Callable[..., object])
# What asks for nothing beyond what we do anyway: all is inlined, and errors show their line.
_SATISFIED = ("debug", "inline_threshold")


def _expect_plain_use(name: str, function: object, options: Mapping[str, object]) -> None:
    if function is not None and not inspect.isfunction(function):
        raise TypeError(
            f"{name}: expected a Python function, got {function!r}. It compiles for the types that "
            "it gets, so leave a signature out"
        )
    for option, value in options.items():
        if option not in _SATISFIED and (option, value) != ("error_model", "numpy"):
            raise TypeError(f"{name}: there is no option {option}={value!r}")


@overload
def kernel(
    function: Callable[..., None], /, *, checked: bool = True, **options: object
) -> Kernel: ...
@overload
def kernel(
    *, checked: bool = True, **options: object
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Callable[..., None] | None = None, /, *, checked: bool = True, **options: object
) -> Kernel | Callable[[Callable[..., None]], Kernel]:
    """As `dk.kernel`, with numba's types, and so with numba-dpex's numbers."""
    _expect_plain_use("kernel", function, options)
    if function is None:
        return functools.partial(kernel, checked=checked)
    return kernels.with_numbas_types(function, checked)


@overload
def device_func(function: F, /, **options: object) -> F: ...
@overload
def device_func(**options: object) -> Callable[[F], F]: ...
def device_func(function: F | None = None, /, **options: object) -> F | Callable[[F], F]:
    """Marks a helper of kernels. Any Python function may be one, so it is returned as it is."""
    _expect_plain_use("device_func", function, options)
    if function is None:
        return device_func
    text.remember(function)  # type: ignore[arg-type]
    return function


@functools.lru_cache(maxsize=256)
def _ignoring_the_item(kernel: Kernel) -> Kernel:
    source, code = Source(), kernel.py_func.__code__
    listed = ", ".join(map(source.name, code.co_varnames[: code.co_argcount]))
    name, body = source.name(kernel.__name__), source.constant("body", kernel.py_func)
    with source.block(f"def {name}(item, {listed})"):
        source.line(f"return {body}({listed})")
    return Kernel(source.function(name), kernel.options)


def call_kernel(kernel_fn: Kernel, index_space: Range | NdRange, *kernel_args: object) -> None:
    """As `dk.launch`. A kernel that has a parameter for each argument gets no work-item."""
    if type(kernel_fn) is Kernel and kernel_fn.py_func.__code__.co_argcount == len(kernel_args):
        kernel_fn = _ignoring_the_item(kernel_fn)
    launch(kernel_fn, index_space, *kernel_args)


def call_kernel_async(
    kernel_fn: Kernel,
    index_space: Range | NdRange,
    dependent_events: Iterable[Event],
    *kernel_args: object,
) -> tuple[Event, Event]:
    """Launches once the events are done, and returns two events that can `wait()`.

    On SYCL those are dpctl's, and the kernel has already finished. On CUDA it is queued.
    """
    for event in dependent_events:
        event.wait()
    call_kernel(kernel_fn, index_space, *kernel_args)
    device = next(filter(None, map(arrays.place_of, kernel_args)))
    return device.event(), device.event()
