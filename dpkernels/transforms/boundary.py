"""What every transformation does with the caller's values, on their way in and out."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np

from dpkernels.core.placement import as_kind_of, is_on_host, leading, on_device, put
from dpkernels.core.tracer import Tracer, innermost
from dpkernels.functions.elementwise.catalogue import copy, full
from dpkernels.plumbing import branches, trees
from dpkernels.plumbing.interrupts import uninterrupted
from dpkernels.plumbing.trees import Tree, leaves
from dpkernels.runtime import arrays, devices, modes, writes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import example
from dpkernels.runtime.programs.recording import current_stage
from dpkernels.runtime.regions import Regions
from dpkernels.runtime.strided import Strided
from dpkernels.runtime.traced import Traced
from dpkernels.transforms.interception import intercept_array_libraries

T = TypeVar("T", bound=Traced)


def zeros_like(x: Array) -> Array:
    """New zeros with the shape, type and device of `x`."""
    host = isinstance(x, (np.ndarray, np.generic))
    return np.zeros_like(x) if host else arrays.zeros(x.shape, x.dtype, arrays.device_of(x))


def is_number(leaf: object) -> bool:
    return isinstance(example(leaf), (float, np.generic)) or getattr(leaf, "is_number", False)


def standing_for(leaf: object, traced: T) -> T:
    traced.on_host, traced.is_number = is_on_host(leaf), is_number(leaf)
    return traced


def _outline(branch: object) -> list[object]:
    if type(branch) in branches.registered:  # whose function may make new containers each time
        return list(leaves(branch))
    static = branches.structure_of(branch)
    named = [*branches.keys(branch), *static] if not isinstance(branch, (tuple, list)) else []
    return [*named, *branches.members(branch), *static.values()]


@contextmanager
def keeping_branches(caller: str, given: object, callers_own: object = None) -> Iterator[None]:
    """The function gets copies of the caller's lists, dicts and dataclasses, which would hide a
    change to them."""
    own = set(map(id, trees.branches(callers_own)))
    outlines = [(x, _outline(x)) for x in trees.branches(given) if id(x) not in own]
    yield
    for branch, before in outlines:
        now = _outline(branch)
        if len(now) != len(before) or any(map(operator.is_not, now, before)):
            raise TypeError(
                f"{caller}: the function changes a {type(branch).__name__} among its arguments, "
                "which the caller would not see; change a copy, and return that"
            )


class Boundary:
    """Where a transformation's arguments go, and what kind of array its results are."""

    def __init__(self, arguments: object) -> None:
        model = self._model = leading(leaves(arguments))
        self.device = devices.default_device() if model is None else arrays.device_of(model)
        self.hosts = HostCopies()
        intercept_array_libraries()

    def placed(self, leaf: Any, for_the_user: bool = False) -> Array:
        """An array or a number, as a device array or a traced one. The user may write to it."""
        if isinstance(number := example(leaf), (int, float, complex, np.generic)):
            dtype = self.device.narrowed(arrays.on_host(number).dtype)
            return full((), leaf, dtype, self.device)
        stage, leaf = current_stage(), writes.current(leaf)
        if stage is not None and isinstance(leaf, Tracer) and leaf.level.depth < stage.depth:
            return stage.lifted(on_device(leaf))
        if isinstance(leaf, np.ndarray) and for_the_user and not modes.current().recording:
            return self.hosts.copy_of(leaf, self.device)
        return put(leaf, None if arrays.is_device_array(leaf) else self.device)

    def inexact(self, leaf: Tree, for_the_user: bool = False) -> Array:
        kind = getattr(getattr(leaf, "dtype", None), "kind", None)
        if isinstance(example(leaf), (float, complex, np.inexact)) or kind in ("f", "c"):
            return self.placed(leaf, for_the_user)
        got = getattr(example(leaf), "dtype", type(example(leaf)).__name__)
        raise TypeError(
            f"gradients are taken with respect to floating-point or complex arrays, got {got}"
        )

    def returned(self, value: object) -> Tree:
        return as_kind_of(self._model, value)


def split_aux(result: Tree, has_aux: bool) -> tuple[Tree, Tree]:
    if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError("with has_aux=True the function must return a pair (output, aux)")
    return tuple(result) if has_aux else (result, None)


def of_chosen(
    function: Callable[..., Tree], argnums: int | Sequence[int], arguments: tuple, keywords: dict
) -> tuple[Callable[..., Tree], tuple]:
    """The function of the arguments that `argnums` names, and those."""
    chosen, count = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,), len(arguments)
    if any(not -count <= n < count for n in chosen) or len({n % count for n in chosen}) < len(
        chosen
    ):
        raise ValueError(
            f"argnums={argnums} must name distinct ones of {count} positional arguments"
        )

    def partial(*traced: object) -> Tree:
        merged = list(arguments)
        for position, value in zip(chosen, traced):
            merged[position] = value
        return function(*merged, **keywords)

    return partial, tuple(arguments[n] for n in chosen)


class Owned:
    """The caller may update a result in place, so it shares memory with nothing noted before."""

    def __init__(self) -> None:
        self._taken: Regions[bool] = Regions()

    def note(self, value: object) -> None:
        if arrays.is_device_array(array := innermost(value)):
            self._taken.add(arrays.describe(array), True)

    def __call__(self, value: Array) -> Array:
        found = arrays.describe(innermost(value))
        # Between vmaps the axes may lie in any order, which costs nothing until the last one ends.
        scattered = found.repeats_elements() if isinstance(value, Tracer) else not found.contiguous
        if scattered or self._taken.sharing(found):
            return copy(value)
        self._taken.add(found, True)
        return value


def _in_like_layout(host: np.ndarray, device: Device) -> Array:
    """A copy whose axes lie in the same order and merge where the original's do, so that a reshape
    of it is a view just where NumPy's is."""
    if arrays.unmasked(host).flags.c_contiguous or 0 in host.strides:
        return put(host, device)
    order = sorted(range(host.ndim), key=lambda axis: -abs(host.strides[axis]))
    ordered, within = host.transpose(order), host.itemsize
    gaps: list[bool] = []
    for size, step in zip(ordered.shape[::-1], ordered.strides[::-1]):
        gaps.insert(0, size > 1 and step != within)
        within = size * step if size > 1 else within
    # A gap below an axis is one more row of the next. That below the last is a second column.
    padded = np.pad(ordered[..., None], [(0, 0), *((0, int(gap)) for gap in gaps)])
    whole = arrays.describe(put(padded, device))
    strides = tuple(whole.strides[order.index(axis)] for axis in range(host.ndim))
    return arrays.view(whole, host.shape, strides)


class HostCopies:
    """Carries writes back to the NumPy arrays that the caller gave."""

    def __init__(self) -> None:
        self._pairs: dict[int, tuple[np.ndarray, Array]] = {}
        self.written: dict[int, np.ndarray] = {}  # by the id of the copy

    def copy_of(self, host: np.ndarray, device: Device) -> Array:
        if not self._pairs:
            writes.observe(self)
        if id(host) not in self._pairs:
            self._pairs[id(host)] = host, _in_like_layout(host, device)
        return self._pairs[id(host)][1]

    def note_write(self, array: Strided) -> None:
        """It comes before the write, so a refusal changes nothing."""
        pairs = list(self._pairs.values())
        for host, twin in pairs:
            if id(twin) in self.written or not arrays.describe(twin).overlaps(array):
                continue
            if not host.flags.writeable:
                raise ValueError("the function writes to a NumPy argument that is read-only")
            if any(other is not host and np.shares_memory(host, other) for other, _ in pairs):
                raise ValueError(
                    "the function writes to a NumPy argument that overlaps another; "
                    "pass device arrays"
                )
            self.written[id(twin)] = host

    @contextmanager
    def copied_back(self) -> Iterator[None]:
        """Whatever was written, even before an error or Ctrl-C."""
        try:
            yield
        finally:
            with uninterrupted() if self.written else nullcontext():
                for host, twin in self._pairs.values():
                    if id(twin) in self.written:
                        host[...] = arrays.asnumpy(twin)
