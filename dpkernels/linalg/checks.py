"""What the public functions of matrices accept."""

from numpy.linalg import LinAlgError

from dpkernels.functions import reductions
from dpkernels.functions.dtypes import result_type
from dpkernels.functions.elementwise.catalogue import astype
from dpkernels.functions.elementwise.evaluation import broadcast_shape
from dpkernels.functions.views import broadcast_to
from dpkernels.runtime.geometry import Array


def expect_matrices(name: str, x: Array, square: bool = True) -> None:
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise LinAlgError(f"{name}: expected {'square ' * square}matrices, got the shape {x.shape}")


def inexact(name: str, x: Array, square: bool = True) -> Array:
    expect_matrices(name, x, square)
    if x.dtype.char == "e":
        raise TypeError(f"{name}: float16 is only a storage type; convert to float32 first")
    return astype(x, reductions.inexact_type(x))


def systems(name: str, a: Array, b: Array, square: bool = True) -> tuple[Array, Array]:
    """Matrices and their right sides, in one type and with the same leading axes."""
    a, b = inexact(name, a, square), inexact(name, b, square=False)
    if a.shape[-2] != b.shape[-2]:
        raise (ValueError if square else LinAlgError)(
            f"{name}: the matrices {a.shape} do not fit the right sides {b.shape}"
        )
    leading, dtype = broadcast_shape(name, [a.shape[:-2], b.shape[:-2]]), result_type(a, b)
    a, b = (broadcast_to(astype(x, dtype), leading + x.shape[-2:]) for x in (a, b))
    return a, b
