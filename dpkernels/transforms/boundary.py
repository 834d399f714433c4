"""What every transformation does with the caller's values, on their way in and out."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dpkernels.core import hooks
from dpkernels.core.deferral import make_dpnp_defer
from dpkernels.core.placement import as_kind_of, put
from dpkernels.core.tracer import Tracer, innermost, is_differentiated
from dpkernels.plumbing.trees import leaves
from dpkernels.runtime import arrays, devices, writes
from dpkernels.runtime.geometry import Array, Strided
from dpkernels.runtime.programs.numbers import example


def zeros_like(x: Array) -> Array:
    """New zeros with the shape, type and device of `x`."""
    host = isinstance(x, (np.ndarray, np.generic))
    return np.zeros_like(x) if host else arrays.zeros(x.shape, x.dtype, arrays.device_of(x))


def is_number(leaf: object) -> bool:
    return isinstance(example(leaf), (float, np.generic)) or getattr(leaf, "is_number", False)


class Boundary:
    """The first device array among the arguments decides where the others go, and what kind of
    array the results are."""

    def __init__(self, arguments: object) -> None:
        found = (leaf for leaf in leaves(arguments) if arrays.place_of(innermost(leaf)))
        model = self._model = next(found, None)
        self.device = devices.default_device() if model is None else arrays.device_of(model)
        make_dpnp_defer()

    def placed(self, leaf: Any) -> Array:
        """An array or a number, as a device array or a traced one."""
        if isinstance(number := example(leaf), (int, float, complex, np.generic)):
            dtype = self.device.narrowed(arrays.on_host(number).dtype)
            return hooks.full((), leaf, dtype, self.device)
        return put(leaf, None if arrays.is_device_array(leaf) else self.device)

    def real(self, leaf: Any) -> Array:
        kind = getattr(getattr(leaf, "dtype", None), "kind", None)
        if isinstance(example(leaf), (float, np.floating)) or kind == "f":
            return self.placed(leaf)
        got = getattr(example(leaf), "dtype", type(example(leaf)).__name__)
        raise TypeError(
            f"gradients are taken with respect to real floating-point arrays, got {got}"
        )

    def returned(self, value: object) -> Any:
        return as_kind_of(self._model, value)


def split_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError("with has_aux=True the function must return a pair (output, aux)")
    return tuple(result) if has_aux else (result, None)


def of_chosen(
    function: Callable[..., Any], argnums: int | Sequence[int], arguments: tuple, keywords: dict
) -> tuple[Callable[..., Any], tuple]:
    """The function of the arguments that `argnums` names, and those."""
    chosen, count = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,), len(arguments)
    if any(not -count <= n < count for n in chosen) or len({n % count for n in chosen}) < len(
        chosen
    ):
        raise ValueError(
            f"argnums={argnums} must name distinct ones of {count} positional arguments"
        )

    def partial(*traced: object) -> Any:
        merged = list(arguments)
        for position, value in zip(chosen, traced):
            merged[position] = value
        return function(*merged, **keywords)

    return partial, tuple(arguments[n] for n in chosen)


class Owned:
    """The caller may update a result in place, so it shares memory with nothing noted before."""

    def __init__(self) -> None:
        self._taken: writes.Regions[bool] = writes.Regions()

    def note(self, value: object) -> None:
        if arrays.is_device_array(array := innermost(value)):
            self._taken.add(arrays.describe(array), True)

    def __call__(self, value: Array) -> Array:
        if is_differentiated(value):
            return value
        found = arrays.describe(innermost(value))
        # Between vmaps the axes may lie in any order, which costs nothing until the last one ends.
        scattered = found.repeats_elements() if isinstance(value, Tracer) else not found.contiguous
        if scattered or self._taken.sharing(found):
            return hooks.copy(value)
        self._taken.add(found, True)
        return value


class HostCopies:
    """Carries writes back to the NumPy arrays that the caller gave."""

    def __init__(self, caller: str, hosts: list[tuple[np.ndarray, Array]]) -> None:
        self._caller, self._pairs = caller, [(host, arrays.describe(copy)) for host, copy in hosts]
        self.written: dict[int, tuple[np.ndarray, Strided]] = {}
        if hosts:
            writes.watch(self)

    def note_write(self, array: Strided) -> None:
        self.written.update({id(pair[0]): pair for pair in self._pairs if pair[1].overlaps(array)})

    def copy_back(self) -> None:
        for host, copy in list(self.written.values()):
            if any(other is not host and np.shares_memory(host, other) for other, _ in self._pairs):
                raise ValueError(
                    f"{self._caller}: a NumPy argument that is written overlaps another; "
                    "pass device arrays"
                )
            host[...] = arrays.asnumpy(copy)
