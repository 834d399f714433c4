"""The one way from a lower layer to a higher: the ops that transformations are written in.

Importing `dpkernels.functions.methods` fills these in.
"""

from collections.abc import Callable, Sequence

from dpkernels.core.tasks import ElementwiseTask
from dpkernels.runtime.geometry import Array, Shape

add: Callable[[Array, Array], Array]
astype: Callable[..., Array]  # (x, dtype)
basic_index: Callable[[Array, tuple], Array]
broadcast_to: Callable[[Array, Shape], Array]
copy: Callable[..., Array]  # (x, out=None)
full: Callable[..., Array]  # (shape, value, dtype, device)
matmul: Callable[[Array, Array], Array]
reshape: Callable[[Array, Shape], Array]
stack: Callable[[Sequence[Array]], Array]
sum_to_shape: Callable[[Array, Shape], Array]
transpose: Callable[[Array, Shape], Array]
unslice: Callable[[Array, tuple, Shape], Array]
launch_elementwise: Callable[[ElementwiseTask], None]
