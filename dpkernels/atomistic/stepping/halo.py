"""The features of ghosts. Those that other processes own travel through the host, inside a step."""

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
    arrivals: int  # the rows that come


class Halo(Boundary):
    def __init__(self, shipping: Shipping | None, wanted: Array, sources: Array) -> None:
        """`wanted` lists the atoms whose rows the courier takes away. `sources` gives each ghost's
        row, among the own atoms' and then those that come."""
        self.shipping, self.wanted, self.sources = shipping, wanted, sources

    def sent(self, per_atom: Array) -> Array:
        known = per_atom
        if self.shipping:
            arrived = _carried(dk.take(per_atom, self.wanted, 0), *self.shipping, False)
            known = dk.concatenate([per_atom, arrived])
        return dk.concatenate([per_atom, dk.take(known, self.sources, 0)])

    def returned(self, gradient: Array) -> Array:
        """The transpose of `sent`."""
        nodes, (courier, arrivals) = len(gradient) - len(self.sources), self.shipping or (0, 0)
        known = dk.segment_sum(gradient[nodes:], self.sources, nodes + arrivals)
        own = dk.add(gradient[:nodes], known[:nodes])
        if not self.shipping:
            return own
        home = _carried(known[nodes:], courier, len(self.wanted), True)
        return dk.add(own, dk.segment_sum(home, self.wanted, nodes))
