"""Which rank holds an id. Checkpoints rely on this staying as it is."""

import numpy as np

from dpkernels.functions.elementwise.op import fixed

_FACTOR = 0x2545F4914F6CDD1D


def owners_of(ids: np.ndarray, ranks: int) -> np.ndarray:
    stirred = (ids ^ (ids >> 32 & 0xFFFFFFFF)) * _FACTOR
    stirred = (stirred ^ (stirred >> 29 & 0x7FFFFFFFF)) * _FACTOR
    return (stirred >> 32 & 0xFFFFFFFF) * ranks >> 32


owners = fixed(owners_of, "owner_of_id")
