"""A check of values on the device, which holds under every transformation."""

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.core.rules import keeps_leading_axes
from dpkernels.functions.elementwise.catalogue import copy
from dpkernels.functions.indexing.limits import expect_between
from dpkernels.runtime.geometry import Array


@custom_op("dk::_expect", prepared=True)
def expect(flags: Array, message: str) -> Array:
    """A copy of the flags, or a ValueError unless all are true."""
    expect_between(flags := copy(flags), 1, 1, ValueError, message)
    return flags


expect.register_reference(lambda flags, message: flags.copy())
expect.register_samples(lambda: [(np.ones((3, 5), bool), "")])
keeps_leading_axes(expect)
