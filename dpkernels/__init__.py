"""Array kernels in Python for CPUs, Intel GPUs and NVIDIA GPUs."""

from types import SimpleNamespace as _SimpleNamespace

from numpy import (
    bool_,
    complex64,
    complex128,
    complexfloating,
    double,
    dtype,
    e,
    errstate,
    float16,
    float32,
    float64,
    floating,
    inexact,
    inf,
    int8,
    int16,
    int32,
    int64,
    int_,
    integer,
    intp,
    isscalar,
    issubdtype,
    nan,
    newaxis,
    number,
    pi,
    printoptions,
    promote_types,
    s_,
    set_printoptions,
    signedinteger,
    single,
    uint8,
    uint16,
    uint32,
    uint64,
    unsignedinteger,
)

from dpkernels import embedding, fft, language, linalg, nn, o3, optim, random, special
from dpkernels import everyday as _everyday
from dpkernels import numpy_protocols as _numpy_protocols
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
from dpkernels.everyday import *  # noqa: F403
from dpkernels.everyday import ufuncs as _ufuncs
from dpkernels.functions import dtypes as _dtypes
from dpkernels.functions import methods as _methods
from dpkernels.functions import statistics as _statistics
from dpkernels.functions.arranging import (
    broadcast_arrays,
    broadcast_shapes,
    concat,
    diff,
    expand_dims,
    flip,
    matrix_transpose,
    meshgrid,
    moveaxis,
    pad,
    permute_dims,
    roll,
    squeeze,
    tile,
    unstack,
)
from dpkernels.functions.creation import (
    arange,
    asarray,
    eye,
    from_dlpack,
    full_like,
    linspace,
    ones_like,
    tril,
    triu,
    zeros_like,
)
from dpkernels.functions.dtypes import can_cast, finfo, iinfo, isdtype, result_type
from dpkernels.functions.elementwise import catalogue as _catalogue
from dpkernels.functions.elementwise.catalogue import absolute as abs
from dpkernels.functions.elementwise.catalogue import (
    add,
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    astype,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    ceil,
    clip,
    conj,
    copy,
    copysign,
    cos,
    cosh,
    digamma,
    divide,
    equal,
    erf,
    erfc,
    erfinv,
    exp,
    exp2,
    expm1,
    floor,
    floor_divide,
    gammaln,
    gelu,
    greater,
    greater_equal,
    hypot,
    imag,
    invert,
    isfinite,
    isinf,
    isnan,
    left_shift,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    muladd,
    multiply,
    negative,
    nextafter,
    not_equal,
    positive,
    power,
    real,
    reciprocal,
    relu,
    remainder,
    right_shift,
    rint,
    rsqrt,
    sigmoid,
    sign,
    signbit,
    silu,
    sin,
    sinh,
    softplus,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
)
from dpkernels.functions.elementwise.fuse import fuse
from dpkernels.functions.indexing.assignment import at
from dpkernels.functions.indexing.gathering import index_add, take_along_axis
from dpkernels.functions.indexing.segments import segment_max, segment_mean, segment_sum, take
from dpkernels.functions.ordering.extremes import argmax, argmin
from dpkernels.functions.ordering.searching import (
    isin,
    nonzero,
    repeat,
    searchsorted,
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
)
from dpkernels.functions.ordering.sort import argsort, sort
from dpkernels.functions.ordering.top import top_k
from dpkernels.functions.products.contractions import dot, einsum, outer, tensordot, vecdot
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.reductions import max, mean, min, sum
from dpkernels.functions.scans import cumprod, cumsum, cumulative_prod, cumulative_sum
from dpkernels.functions.shapes import concatenate, split, stack
from dpkernels.functions.softmax import log_softmax, logsumexp, softmax
from dpkernels.functions.statistics import count_nonzero, prod
from dpkernels.functions.views import broadcast_to, reshape, transpose
from dpkernels.functions.views import swap_axes as swapaxes
from dpkernels.kernels.autotuning.tuned import autotune
from dpkernels.kernels.kernel import kernel
from dpkernels.kernels.launch import launch
from dpkernels.kernels.ranges import Tiles
from dpkernels.moments.normalisation import layer_norm, rms_norm
from dpkernels.moments.variance import std, var
from dpkernels.plumbing.branches import register_tree
from dpkernels.plumbing.trees import tree_leaves, tree_map
from dpkernels.runtime.arrays import asnumpy, device_of, empty_like
from dpkernels.runtime.devices import default_device, device, devices, synchronize
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.modes import matmul_precision
from dpkernels.runtime.profiling import profile
from dpkernels.saving import load, save
from dpkernels.testing.opcheck import opcheck
from dpkernels.transforms.batching import vmap
from dpkernels.transforms.checkpointing import checkpoint
from dpkernels.transforms.control.functions import cond, fori_loop, scan, switch, while_loop
from dpkernels.transforms.forward import jvp
from dpkernels.transforms.jacobians import hessian, jacfwd, jacrev
from dpkernels.transforms.jit.compiled import jit
from dpkernels.transforms.reverse import grad, value_and_grad, vjp
from dpkernels.version import __version__

_methods.install()
_ufuncs.install()
_numpy_protocols.install()

__array_api_version__, __array_namespace_info__ = _dtypes.API_VERSIONS[-1], _dtypes.Info

# The standard's spelling, and NumPy's.
acos, asin, atan, atan2 = arccos, arcsin, arctan, arctan2
acosh, asinh, atanh = arccosh, arcsinh, arctanh
bitwise_invert, bitwise_left_shift, bitwise_right_shift = invert, left_shift, right_shift
absolute, conjugate, mod, true_divide = abs, conj, remainder, divide
# These stay out of __all__, so that `import *` leaves Python's own alone.
all, any, bool, pow, round = _statistics.all, _statistics.any, bool_, power, _catalogue.round
divmod = _everyday.divmod
ndarray, asanyarray = Array, asarray
lib = _SimpleNamespace(
    stride_tricks=_SimpleNamespace(sliding_window_view=_everyday.sliding_window_view)
)

__all__ = [
    "__version__", "embedding", "language", "o3",
    "CompileError", "DeviceNotFoundError", "KernelUnavailableError", "OpCheckError",
    "PrecisionWarning",
    "devices", "device", "default_device", "device_of", "synchronize", "profile",
    "asarray", "asnumpy", "empty_like",
    "kernel", "autotune", "launch", "Tiles", "matmul_precision",
    "Array", "custom_op", "ops", "opcheck",
    "jit", "grad", "value_and_grad", "vjp", "jvp", "vmap", "jacfwd", "jacrev", "hessian",
    "scan", "fori_loop", "while_loop", "cond", "switch", "at",
    "checkpoint", "stop_gradient", "tree_map", "tree_leaves", "register_tree",
    "fuse", "muladd", "add", "subtract", "multiply", "divide", "power", "negative", "abs", "sign",
    "square", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "erf",
    "sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2", "sinh", "cosh", "tanh",
    "floor", "ceil", "maximum", "minimum", "clip", "isnan", "isinf", "isfinite",
    "sigmoid", "relu", "silu", "gelu", "softplus", "astype", "copy",
    "reshape", "transpose", "broadcast_to", "concatenate", "split", "stack", "take", "matmul",
    "sum", "mean", "max", "min", "logsumexp", "segment_sum",
    "softmax", "log_softmax", "layer_norm", "rms_norm", "embedding_bag",
    "fft", "linalg", "nn", "optim", "random", "special",
    "arccosh", "arcsinh", "arctanh", "bitwise_and", "bitwise_or", "bitwise_xor", "conj", "copysign",
    "equal", "floor_divide", "greater", "greater_equal", "hypot", "imag", "invert", "left_shift",
    "less", "less_equal", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor",
    "nextafter", "not_equal", "positive", "real", "reciprocal", "remainder", "right_shift",
    "signbit", "trunc",
    "arange", "eye", "from_dlpack", "full_like", "linspace", "ones_like", "tril",
    "triu", "zeros_like",
    "can_cast", "finfo", "iinfo", "isdtype", "result_type",
    "broadcast_arrays", "broadcast_shapes", "concat", "diff", "expand_dims", "flip",
    "matrix_transpose", "meshgrid", "moveaxis", "pad", "permute_dims", "roll", "squeeze",
    "tile", "unstack",
    "cumprod", "cumsum", "cumulative_prod", "cumulative_sum",
    "count_nonzero", "prod", "std", "var",
    "argmax", "argmin",
    "argsort", "sort",
    "top_k",
    "isin", "nonzero", "repeat", "searchsorted", "unique_all", "unique_counts", "unique_inverse",
    "unique_values",
    "index_add", "take_along_axis",
    "segment_max", "segment_mean",
    "dot", "einsum", "outer", "tensordot", "vecdot",
    "load", "save",
    "complex64", "complex128", "e", "float16", "float32", "float64", "inf", "int8", "int16",
    "int32", "int64", "nan", "newaxis", "pi", "uint8", "uint16", "uint32", "uint64",
    "bool_", "swapaxes", "acos", "asin", "atan", "atan2", "acosh", "asinh", "atanh",
    "bitwise_invert", "bitwise_left_shift", "bitwise_right_shift", "absolute", "conjugate", "mod",
    "true_divide", "digamma", "erfc", "erfinv", "exp2", "gammaln", "rint",
    "complexfloating", "double", "dtype", "errstate", "floating", "inexact", "int_", "integer",
    "intp", "isscalar", "issubdtype", "number", "printoptions", "promote_types", "s_",
    "set_printoptions", "signedinteger", "single", "unsignedinteger",
]  # fmt: skip
__all__ += _everyday.__all__
