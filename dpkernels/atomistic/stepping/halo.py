"""Features of ghosts that other processes own. They travel through the host, inside a step."""

import itertools
import weakref
from typing import NamedTuple

import numpy as np

import dpkernels as dk
from dpkernels import Array
from dpkernels.atomistic.neighbourhood import Boundary

_numbers = itertools.count()


class Courier:
    """An op's argument names one by its number, so that its routes may change under a program."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        _couriers[self.number] = self

    def carry(self, rows: np.ndarray, into: np.ndarray, homeward: bool) -> None:
        """From owners to ghosts, or back. Both arrays end in padding."""
        raise NotImplementedError


_couriers: "weakref.WeakValueDictionary[int, Courier]" = weakref.WeakValueDictionary()


@dk.custom_op("atomistic::_carried")
def _carried(rows: Array, courier: int, count: int, homeward: bool) -> Array:
    into = np.zeros((count, *rows.shape[1:]), rows.dtype)
    _couriers[courier].carry(np.ascontiguousarray(dk.asnumpy(rows)), into, homeward)
    return dk.asarray(into, device=dk.device_of(rows))


def _blank(rows: Array, courier: int, count: int, homeward: bool) -> Array:
    return dk.empty((count, *rows.shape[1:]), rows.dtype, dk.device_of(rows))


@_carried.register_vjp
def _carried_back(
    grad: Array, out: Array, rows: Array, courier: int, _: int, homeward: bool
) -> tuple:
    return _carried(grad, courier, len(rows), not homeward), None, None, None


_carried.rules.blank = _blank  # so a rank that traces does not send what no other awaits


class Shipping(NamedTuple):
    courier: int
    ghosts: int


class Halo(Boundary):
    def __init__(self, shipping: Shipping, wanted: Array) -> None:
        """`wanted` lists the atoms that are others' ghosts, in the courier's order."""
        self.shipping, self.wanted = shipping, wanted

    def sent(self, per_atom: Array) -> Array:
        ghosts = _carried(dk.take(per_atom, self.wanted, 0), *self.shipping, False)
        return dk.concatenate([per_atom, ghosts])

    def returned(self, gradient: Array, nodes: int) -> Array:
        """The transpose of `sent`."""
        home = _carried(gradient[nodes:], self.shipping.courier, len(self.wanted), True)
        return dk.add(gradient[:nodes], dk.segment_sum(home, self.wanted, nodes))
