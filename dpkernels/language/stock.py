"""Placeholders for the names of numba-dpex's `kernel_api` that the compiler takes from there."""

import enum

from dpkernels.language import Builtin

MODULE = "numba_dpex.kernel_api"


class Name(Builtin):
    pass


class Choice(enum.IntEnum):
    pass


class MemoryOrder(Choice):
    """How an atomic operation or a fence orders the accesses around it."""

    RELAXED, ACQUIRE, CONSUME_UNSUPPORTED, RELEASE, ACQ_REL, SEQ_CST = range(6)


class MemoryScope(Choice):
    """The work-items among which that order holds."""

    WORK_ITEM, SUB_GROUP, WORK_GROUP, DEVICE, SYSTEM = range(5)


class AddressSpace(Choice):
    """The kind of memory that an array lies in."""

    PRIVATE, GLOBAL, CONSTANT, LOCAL, GENERIC = range(5)
