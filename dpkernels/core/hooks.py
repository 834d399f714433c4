"""The one way from a lower layer to a higher: the ops that transformations are written in.

Importing `dpkernels.functions.methods` fills these in.
"""

from collections.abc import Callable

from dpkernels.core.tasks import ElementwiseTask
from dpkernels.runtime.geometry import Array

add: Callable[[Array, Array], Array]
astype: Callable[..., Array]  # (x, dtype)
copy: Callable[[Array], Array]
full: Callable[..., Array]  # (shape, value, dtype, device)
sum_to_shape: Callable[..., Array]  # (x, shape)
launch_elementwise: Callable[[ElementwiseTask], None]
