"""NumPy's operators, methods and indexing for traced arrays."""

import math
import operator
from typing import Any

import numpy as np

from dpkernels.functions import elementwise, reductions, shapes
from dpkernels.functions.expression import Expression
from dpkernels.functions.fuse import anonymous
from dpkernels.functions.grouping import POSITION_BITS, checked_records
from dpkernels.functions.matmul import matmul
from dpkernels.functions.primitives import install_operators
from dpkernels.functions.segments import take
from dpkernels.operators.tape import Tracer, untraced
from dpkernels.runtime import arrays


def _operate(name: str, *operands: Any) -> Any:
    if name == "power" and type(operands[1]) is int and 1 <= operands[1] <= 4:
        return anonymous("power", Expression.trace(lambda x: x ** operands[1], 1))(operands[0])
    if name in ("equal", "not_equal") and isinstance(operands[1], (str, type(None))):
        return NotImplemented
    return elementwise.BY_NAME[name](*operands)


def _parts(x: Tracer, index: Any) -> list[Any]:
    """The index as slices, None, integers and integer arrays, one for each axis."""
    parts: list[Any] = []
    given = [untraced(part) for part in (index if isinstance(index, tuple) else (index,))]
    given = [
        np.asarray(part, None if part else int) if isinstance(part, list) else part
        for part in given
    ]
    masks = [arrays.is_array(part) and part.dtype == bool for part in given]
    used = [
        part.ndim if mask else part is not None and part is not ...
        for part, mask in zip(given, masks)
    ]
    if sum(used) > x.ndim or sum(part is ... for part in given) > 1:
        raise IndexError(f"too many indices for an array of shape {x.shape}")
    axis = 0
    for part, mask, count in zip(given, masks, used):
        if part is ...:
            count = x.ndim - sum(used)
            parts += [slice(None)] * count
        elif mask:
            if part.shape != x.shape[axis : axis + count]:
                raise IndexError(
                    f"a mask of shape {part.shape} does not fit an array of shape {x.shape}"
                )
            parts += np.nonzero(arrays.asnumpy(part))
        elif part is None or isinstance(part, slice) or arrays.is_array(part):
            parts.append(part)
        elif isinstance(part, (int, np.integer)) and not isinstance(part, bool):
            parts.append(operator.index(part))
        else:
            raise IndexError(
                f"an index is an integer, a slice, None, ... or an array, got {part!r}"
            )
        axis += count
    return parts


def _index(x: Tracer, index: Any) -> Any:
    parts = _parts(x, index)
    if not any(map(arrays.is_array, parts)):
        return shapes.basic_index(x, tuple(parts))
    # As in NumPy, integers beside arrays count as arrays, and all of them broadcast together.
    chosen = [n for n, part in enumerate(parts) if part is not None and not isinstance(part, slice)]
    base = shapes.basic_index(
        x, tuple(slice(None) if n in chosen else p for n, p in enumerate(parts))
    )
    if len(chosen) == 1:
        return take(base, parts[chosen[0]], chosen[0])
    flat: Any = 0
    for axis in chosen:
        ids, size = arrays.asarray(parts[axis], device=arrays.device_of(x)), base.shape[axis]
        records = arrays.view(
            checked_records("indexing", f"index {axis}", ids, size, wrap=True), ids.shape
        )
        flat = elementwise.muladd(flat, size, _operate("floor_divide", records, 1 << POSITION_BITS))
    others = [n for n in range(base.ndim) if n not in chosen]
    place = chosen[0] if chosen[-1] - chosen[0] < len(chosen) else 0
    moved = shapes.transpose(base, others[:place] + chosen + others[place:])
    sizes = [base.shape[n] for n in others]
    sizes.insert(place, math.prod(base.shape[n] for n in chosen))
    return take(shapes.reshape(moved, sizes), flat, place)


def _refuse_assignment(x: Tracer, index: Any, value: Any) -> None:
    raise TypeError(
        "a traced array cannot be assigned to; build a new one with dk.where or dk.concatenate"
    )


def _spread_out(given: tuple) -> Any:
    return given[0] if len(given) == 1 else given


_METHODS: dict[str, Any] = {
    "__getitem__": _index,
    "__setitem__": _refuse_assignment,
    "__iter__": lambda x: (x[n] for n in range(len(x))),
    "__matmul__": lambda a, b: matmul(a, b),
    "__rmatmul__": lambda b, a: matmul(a, b),
    "T": property(lambda x: shapes.transpose(x)),
    "mT": property(lambda x: shapes.swap_axes(x, -1, -2)),
    "reshape": lambda x, *shape: shapes.reshape(x, _spread_out(shape)),
    "transpose": lambda x, *axes: shapes.transpose(x, _spread_out(axes) if axes else None),
    "swapaxes": shapes.swap_axes,
    "ravel": lambda x: shapes.reshape(x, (x.size,)),
    "astype": elementwise.astype,
    "copy": lambda x: elementwise.copy(x),
    "sum": lambda x, axis=None, keepdims=False: reductions.sum(x, axis, keepdims),
    "mean": lambda x, axis=None, keepdims=False: reductions.mean(x, axis, keepdims),
    "max": lambda x, axis=None, keepdims=False: reductions.max(x, axis, keepdims),
    "min": lambda x, axis=None, keepdims=False: reductions.min(x, axis, keepdims),
}


def install() -> None:
    install_operators(Tracer, _operate)
    for name, method in _METHODS.items():
        setattr(Tracer, name, method)
