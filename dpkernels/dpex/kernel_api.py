"""numba-dpex's `kernel_api`: what a kernel's body uses, and the memory that its groups share."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.kernels.kernel import with_numbas_types
from dpkernels.kernels.launch import launch
from dpkernels.kernels.ranges import NdRange, Range
from dpkernels.language import Builtin
from dpkernels.language.stock import AddressSpace, MemoryOrder, MemoryScope, Name
from dpkernels.plumbing.pickling import Immutable
from dpkernels.runtime import arrays

__all__ = [
    "Range", "NdRange", "Item", "NdItem", "Group", "LocalAccessor", "PrivateArray", "AtomicRef",
    "group_barrier", "atomic_fence", "AddressSpace", "MemoryOrder", "MemoryScope", "call_kernel",
]  # fmt: skip

AtomicRef = Name(
    "AtomicRef",
    "AtomicRef(array, index, memory_order, memory_scope, address_space): an element, with "
    "fetch_add, fetch_sub, fetch_min, fetch_max, fetch_and, fetch_or, fetch_xor, load, store, "
    "exchange and compare_exchange",
)
atomic_fence = Name("atomic_fence", "atomic_fence(memory_order, memory_scope): order accesses")
group_barrier = Builtin("group_barrier", "group_barrier(group, fence_scope): wait for the group")
PrivateArray = Builtin(
    "private_array", "PrivateArray(shape, dtype, fill_zeros=False): memory of one work-item"
)


class Group(Protocol):
    """A work-group, from `NdItem.get_group`."""

    dimensions: int
    leader: bool

    def get_group_id(self, dim: int) -> int: ...
    def get_group_range(self, dim: int) -> int: ...
    def get_local_range(self, dim: int) -> int: ...
    def get_group_linear_id(self) -> int: ...
    def get_group_linear_range(self) -> int: ...
    def get_local_linear_range(self) -> int: ...


class Item(Protocol):
    """A kernel's first argument, in a `Range`."""

    dimensions: int

    def get_id(self, idx: int) -> int: ...
    def get_range(self, idx: int) -> int: ...
    def get_linear_id(self) -> int: ...
    def get_linear_range(self) -> int: ...


class NdItem(Protocol):
    """A kernel's first argument, in an `NdRange`."""

    dimensions: int

    def get_global_id(self, idx: int) -> int: ...
    def get_global_range(self, idx: int) -> int: ...
    def get_local_id(self, idx: int) -> int: ...
    def get_local_range(self, idx: int) -> int: ...
    def get_global_linear_id(self) -> int: ...
    def get_global_linear_range(self) -> int: ...
    def get_local_linear_id(self) -> int: ...
    def get_local_linear_range(self) -> int: ...
    def get_group(self) -> Group: ...


class LocalAccessor(Immutable):
    """An argument that arrives as an array which each work-group shares. Each shape compiles a
    kernel of its own."""

    def __init__(self, shape: int | Sequence[int], dtype: DTypeLike) -> None:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))  # type: ignore[arg-type]
        if not 1 <= len(sizes) <= 3 or min(sizes) < 1:
            raise TypeError(f"LocalAccessor: expected 1 to 3 positive sizes, got {shape}")
        self.shape, self.dtype = sizes, arrays.checked_dtype(dtype)

    def __eq__(self, other: object) -> bool:
        return type(other) is LocalAccessor and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"LocalAccessor({self.shape}, {self.dtype.name!r})"


def call_kernel(
    kernel_fn: Callable[..., None], index_range: Range | NdRange, *kernel_args: object
) -> None:
    """For trying out a plain function on NumPy's arrays, which it copies to a device and back.

    numba-dpex interprets the function here. We compile it, so barriers work too.
    """
    hosts = {id(x): x for x in kernel_args if isinstance(x, np.ndarray)}
    if any(np.shares_memory(a, b) for a, b in itertools.combinations(hosts.values(), 2)):
        raise ValueError("call_kernel: NumPy arrays that overlap cannot be copied to a device")
    device = next(filter(None, map(arrays.place_of, kernel_args)), None)
    copies = {key: arrays.asarray(host, device=device) for key, host in hosts.items()}
    given = (copies.get(id(x), x) for x in kernel_args)
    launch(with_numbas_types(kernel_fn), index_range, *given)
    for key, host in hosts.items():
        if host.flags.writeable:
            host[...] = arrays.asnumpy(copies[key])
