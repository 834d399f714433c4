"""The built-in elementwise ops and activations. Each takes `out=`, and inlines into `fuse`."""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_linear, keeps_leading_axes
from dpkernels.core.tracer import Tracer
from dpkernels.functions.elementwise import evaluation
from dpkernels.functions.elementwise.op import ElementwiseOp, builtin, fixed
from dpkernels.functions.elementwise.tasks import Named
from dpkernels.language import promotion, special
from dpkernels.language.expression import Expression, Symbol, apply
from dpkernels.language.primitives import PRIMITIVES
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import Number, derive

Operand = Array | complex | np.generic
_POSITIVE, _UNIT = (0.5, 2), (-0.9, 0.9)
_DOMAINS: dict[str, Any] = {
    **dict.fromkeys(("log", "log2", "log10", "log1p", "sqrt", "power", "divide"), _POSITIVE),
    **dict.fromkeys(("floor_divide", "remainder", "gammaln"), _POSITIVE),
    **dict.fromkeys(("arcsin", "arccos", "arctanh", "tan", "erfinv"), _UNIT),
    **dict.fromkeys(("left_shift", "right_shift"), np.int32),
    "arccosh": (1.2, 3),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor", "invert"), bool),
}


def _primitive_op(name: str) -> ElementwiseOp:
    template = PRIMITIVES[name].expression
    function: Any = lambda x: apply(name, x)  # noqa: E731
    if "{2}" in template:
        function = lambda condition, x, y: apply(name, condition, x, y)  # noqa: E731
    elif "{1}" in template or name == "_promoted":
        function = lambda x, y: apply(name, x, y)  # noqa: E731
    library = "SciPy" if name.startswith(("erf", "gamma")) else "NumPy"
    function.__doc__ = f"The elementwise {name}, as in {library}."
    return builtin(function, name, _DOMAINS.get(name, (-2, 2)))


BY_NAME = {name: _primitive_op(name) for name in PRIMITIVES}

add, subtract, multiply = BY_NAME["add"], BY_NAME["subtract"], BY_NAME["multiply"]
divide, power, negative = BY_NAME["divide"], BY_NAME["power"], BY_NAME["negative"]
absolute, sign, where = BY_NAME["absolute"], BY_NAME["sign"], BY_NAME["where"]
maximum, minimum = BY_NAME["maximum"], BY_NAME["minimum"]
floor, ceil, sqrt = BY_NAME["floor"], BY_NAME["ceil"], BY_NAME["sqrt"]
exp, expm1, log, log1p = BY_NAME["exp"], BY_NAME["expm1"], BY_NAME["log"], BY_NAME["log1p"]
log2, log10 = BY_NAME["log2"], BY_NAME["log10"]
sin, cos, tan = BY_NAME["sin"], BY_NAME["cos"], BY_NAME["tan"]
arcsin, arccos = BY_NAME["arcsin"], BY_NAME["arccos"]
arctan, arctan2 = BY_NAME["arctan"], BY_NAME["arctan2"]
sinh, cosh, tanh = BY_NAME["sinh"], BY_NAME["cosh"], BY_NAME["tanh"]
erf, sigmoid = BY_NAME["erf"], BY_NAME["sigmoid"]
erfc, erfinv, gammaln = BY_NAME["erfc"], BY_NAME["erfinv"], BY_NAME["gammaln"]
exp2, rint, from_parts = BY_NAME["exp2"], BY_NAME["rint"], BY_NAME["_complex"]
isnan, isinf, isfinite = BY_NAME["isnan"], BY_NAME["isinf"], BY_NAME["isfinite"]
arcsinh, arccosh, arctanh = BY_NAME["arcsinh"], BY_NAME["arccosh"], BY_NAME["arctanh"]
floor_divide, remainder, trunc = BY_NAME["floor_divide"], BY_NAME["remainder"], BY_NAME["trunc"]
positive, copysign, nextafter = BY_NAME["positive"], BY_NAME["copysign"], BY_NAME["nextafter"]
real, imag, conj = BY_NAME["real"], BY_NAME["imag"], BY_NAME["conjugate"]
hypot, logaddexp = BY_NAME["hypot"], BY_NAME["logaddexp"]
equal, not_equal = BY_NAME["equal"], BY_NAME["not_equal"]
less, less_equal = BY_NAME["less"], BY_NAME["less_equal"]
greater, greater_equal = BY_NAME["greater"], BY_NAME["greater_equal"]
logical_and, logical_or = BY_NAME["logical_and"], BY_NAME["logical_or"]
logical_not, logical_xor = BY_NAME["logical_not"], BY_NAME["logical_xor"]
bitwise_and, bitwise_or = BY_NAME["bitwise_and"], BY_NAME["bitwise_or"]
bitwise_xor, invert = BY_NAME["bitwise_xor"], BY_NAME["invert"]
left_shift, right_shift = BY_NAME["left_shift"], BY_NAME["right_shift"]


def total(terms: Iterable[Array | None]) -> Array | None:
    """None stands for zero."""
    present = [term for term in terms if term is not None]
    return functools.reduce(add, present) if present else None


def _to_decimals(x: Symbol, scale: Symbol) -> Symbol:
    """What would overflow has no such decimals."""
    scaled = x * scale
    return where(isfinite(scaled), apply("round", scaled) / scale, x)


def _to_whole_multiple(x: Symbol, step: Symbol) -> Symbol:
    below, rest = x // step, x % step
    return (below + (rest + (below & 1) > step // 2)) * step


_decimal_rounding = fixed(_to_decimals, "round")
_float_rounding = fixed(lambda x, step: apply("round", x / step) * step, "round")
_whole_rounding = fixed(_to_whole_multiple, "round")


def round(x: Array, /, decimals: int = 0) -> Array:
    """Round to a number of decimals. A value halfway between two goes to the even one."""
    if not decimals:
        return BY_NAME["round"](x)
    if (dtype := promotion.strong(promotion.type_of(x))).kind == "c":
        return from_parts(round(real(x), decimals), round(imag(x), decimals))
    if dtype.kind != "f" and decimals > 0:
        return BY_NAME["round"](x)
    if dtype.kind == "f":
        wide = astype(x, np.float32) if dtype == np.float16 else x
        scale = min(10 ** abs(decimals), float(np.finfo(promotion.working(dtype)).max))
        found = (_decimal_rounding if decimals > 0 else _float_rounding)(wide, float(scale))
        return found if wide is x else astype(found, dtype)
    widest, step = np.uint64 if dtype.kind == "u" else np.int64, 10**-decimals
    if step > np.iinfo(widest).max:
        return multiply(x, 0)
    return astype(_whole_rounding(x, widest(step)), dtype)


@functools.partial(builtin, domain=_POSITIVE)
def reciprocal(x: Symbol) -> Symbol:
    """1 / x, which is a float for integers too."""
    return 1 / x


@functools.partial(builtin, domain=_POSITIVE)
def digamma(x: Symbol) -> Symbol:
    """The derivative of gammaln."""
    return special.digamma(apply, x)


@builtin
def signbit(x: Symbol) -> Symbol:
    """Whether the sign bit is set, as it is in -0.0."""
    return copysign(1, x) < 0


@builtin
def muladd(a: Symbol, b: Symbol, c: Symbol) -> Symbol:
    """a * b + c, with NumPy's broadcasting and type rules."""
    return a * b + c


@builtin
def square(x: Symbol) -> Symbol:
    """x * x."""
    return x**2


@functools.partial(builtin, domain=_POSITIVE)
def rsqrt(x: Symbol) -> Symbol:
    """1 / sqrt(x)."""
    return 1 / sqrt(x)


class _Clip(ElementwiseOp):
    def __call__(  # type: ignore[override]
        self,
        x: Operand,
        min: Operand | None = None,
        max: Operand | None = None,
        out: Array | None = None,
    ) -> Array:
        if min is None:
            return positive(x, out) if max is None else minimum(x, max, out)
        return maximum(x, min, out) if max is None else super().__call__(x, min, max, out)


@functools.partial(builtin, kind=_Clip)
def clip(x: Symbol, min: Symbol, max: Symbol) -> Symbol:
    """x, held between two bounds, of which either may be None."""
    return minimum(maximum(x, min), max)


vars(clip)["__signature__"] = inspect.signature(clip.__call__)


@builtin
def relu(x: Symbol) -> Symbol:
    """max(x, 0), with a gradient of 0 at 0."""
    return where(x <= 0, 0, x)


@builtin
def silu(x: Symbol) -> Symbol:
    """x * sigmoid(x)."""
    return x * sigmoid(x)


@builtin
def gelu(x: Symbol) -> Symbol:
    """x times the normal distribution function of x, without approximation."""
    return x * special.normal_distribution(apply, x)


@builtin
def softplus(x: Symbol) -> Symbol:
    """log(1 + exp(x)), without overflow."""
    x = apply("_promoted", x, exp(x))  # -x wraps for unsigned integers
    return where(x > 0, x, 0) + log1p(exp(where(x > 0, -x, x)))


@functools.cache
def _cast_to(dtype: np.dtype) -> Named:
    return Named("astype", ("x",), Expression.trace(lambda x: x.astype(dtype), 1))


@custom_op("dk::astype", prepared=True)
def _astype(x: Array, dtype: DTypeLike) -> Array:
    dtype = arrays.checked_dtype(dtype)
    if x.dtype.kind == "c" and dtype.kind not in "bc":
        raise TypeError(f"astype: {dtype} would drop the imaginary part of {x.dtype}")
    return evaluation.evaluate(_cast_to(dtype), [x], [None])[0]


_astype.register_reference(
    lambda x, dtype: x.astype(np.result_type(x, dtype) if np.dtype(dtype).kind in "fc" else dtype)
)
_astype.register_vjp(lambda grad, out, x, dtype: (grad, None))
declare_linear(_astype)
keeps_leading_axes(_astype)
_astype.register_samples(
    lambda rng: [(rng.standard_normal((3, 21), np.float32), devices.default_device().narrowed("d"))]
)


@custom_op("dk::_full", prepared=True)
def full(
    shape: tuple,
    value: int | float | complex | np.generic | Number,
    dtype: DTypeLike,
    device: Device,
) -> Array:
    dtype = arrays.checked_dtype(dtype)
    out = arrays.allocate(shape, dtype, device)
    evaluation.assign(out, derive(dtype.type, value))
    return out


full.register_reference(lambda shape, value, dtype, device: np.full(shape, value, dtype))
full.register_samples(lambda: [((3, 21), 0.5, np.float32, devices.default_device())])


def astype(x: Array, dtype: DTypeLike, *, copy: bool = False, device: DeviceLike = None) -> Array:
    """`x` in another type; without `copy`, `x` itself if it already has it."""
    if type(x) is Symbol:
        return x.astype(dtype)
    if device is not None:
        x = arrays.asarray(x, device=device)
    return x if x.dtype == dtype and not copy else _astype(x, dtype)


@builtin
def copy(x: Symbol) -> Symbol:
    """A new C-ordered array with the same values."""
    return apply("positive", x)


def contiguous(x: Any) -> Any:
    """A device array in C order, copied only if it is not. A traced one is left to its rules."""
    return x if isinstance(x, Tracer) or x.flags.c_contiguous else copy(x)


@contextlib.contextmanager
def written_densely(x: Array) -> Iterator[Array]:
    """`x`, or if it is not in C order, a copy that is then written back."""
    yield (dense := contiguous(x))
    if dense is not x:
        evaluation.assign(x, dense)
