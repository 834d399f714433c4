"""Checks on the device that integers lie within limits, where they would otherwise wrap."""

import functools
import math

import numpy as np

from dpkernels import language as dl
from dpkernels.functions.indexing.alarm import Alarm
from dpkernels.kernels.kernel import serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_SPAN = {"cpu": 4096, "gpu": 1}


@serial_kernel
def check_limits(item: Item, values: Memory, span: int, low: int, high: int, alarm: Memory) -> None:
    first, outside = item.get_id(0) * span, False
    for at in range(first, min(first + span, values.size)):
        outside |= not low <= dl.int64(values[at]) <= high
    if outside:
        alarm[0] = 1


def _explain(low: int, high: int, error: type[Exception], message: str, values: Array) -> None:
    host = arrays.asnumpy(values).ravel()
    for at in np.flatnonzero((host < host.dtype.type(low)) | (host > high))[:1]:
        raise error(message.format(at=at, value=host[at]))


def expect_between(
    values: Array, low: int, high: int, error: type[Exception], message: str
) -> None:
    """For C-ordered values and limits that int64 holds. The message may name {at} and {value}."""
    found = arrays.describe(values)
    size, span, alarm = math.prod(found.shape), _SPAN[found.device.tuning], Alarm(found.device)
    launch(check_limits, -(-size // span), found.flat(0, size), span, low, high, alarm.flag)
    alarm.check(functools.partial(_explain, low, high, error, message), values)
