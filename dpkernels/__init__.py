"""Array kernels in Python for CPUs, Intel GPUs and NVIDIA GPUs."""

from dpkernels import embedding, language, o3
from dpkernels.core.registry import custom_op, ops
from dpkernels.core.tracer import stop_gradient
from dpkernels.embedding.bag import embedding_bag
from dpkernels.errors import (
    CompileError,
    DeviceNotFoundError,
    KernelUnavailableError,
    OpCheckError,
    PrecisionWarning,
)
from dpkernels.functions import methods as _methods
from dpkernels.functions.elementwise.catalogue import absolute as abs
from dpkernels.functions.elementwise.catalogue import (
    add,
    arccos,
    arcsin,
    arctan,
    arctan2,
    astype,
    ceil,
    clip,
    copy,
    cos,
    cosh,
    divide,
    erf,
    exp,
    expm1,
    floor,
    gelu,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    maximum,
    minimum,
    muladd,
    multiply,
    negative,
    power,
    relu,
    rsqrt,
    sigmoid,
    sign,
    silu,
    sin,
    sinh,
    softplus,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    where,
)
from dpkernels.functions.elementwise.fuse import fuse
from dpkernels.functions.indexing.segments import segment_sum, take
from dpkernels.functions.normalisation import layer_norm, log_softmax, rms_norm, softmax
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.reductions import logsumexp, max, mean, min, sum
from dpkernels.functions.shapes import broadcast_to, concatenate, reshape, split, stack, transpose
from dpkernels.kernels.kernel import kernel
from dpkernels.kernels.launch import launch
from dpkernels.plumbing.trees import tree_leaves, tree_map
from dpkernels.runtime.arrays import asarray, asnumpy, device_of, empty, empty_like, zeros
from dpkernels.runtime.devices import default_device, device, devices, synchronize
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.profiling import profile
from dpkernels.testing.opcheck import opcheck
from dpkernels.transforms.batching import vmap
from dpkernels.transforms.checkpointing import checkpoint
from dpkernels.transforms.forward import jvp
from dpkernels.transforms.jacobians import hessian, jacfwd, jacrev
from dpkernels.transforms.jit.compiled import jit
from dpkernels.transforms.reverse import grad, value_and_grad, vjp
from dpkernels.version import __version__

_methods.install()

__all__ = [
    "__version__", "embedding", "language", "o3",
    "CompileError", "DeviceNotFoundError", "KernelUnavailableError", "OpCheckError",
    "PrecisionWarning",
    "devices", "device", "default_device", "device_of", "synchronize", "profile",
    "asarray", "asnumpy", "empty", "empty_like", "zeros",
    "kernel", "launch", "Array", "custom_op", "ops", "opcheck",
    "jit", "grad", "value_and_grad", "vjp", "jvp", "vmap", "jacfwd", "jacrev", "hessian",
    "checkpoint", "stop_gradient", "tree_map", "tree_leaves",
    "fuse", "muladd", "add", "subtract", "multiply", "divide", "power", "negative", "abs", "sign",
    "square", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "erf",
    "sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2", "sinh", "cosh", "tanh",
    "floor", "ceil", "maximum", "minimum", "clip", "where", "isnan", "isinf", "isfinite",
    "sigmoid", "relu", "silu", "gelu", "softplus", "astype", "copy",
    "reshape", "transpose", "broadcast_to", "concatenate", "split", "stack", "take", "matmul",
    "sum", "mean", "max", "min", "logsumexp", "segment_sum",
    "softmax", "log_softmax", "layer_norm", "rms_norm", "embedding_bag",
]  # fmt: skip
