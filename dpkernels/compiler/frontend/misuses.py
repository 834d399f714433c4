"""Why an operation does not go with its operands, in the kernel's own terms.

Most are asked only once numba has failed, so that they never refuse what it could compile.
"""

import operator
from collections.abc import Sequence

from numba import types
from numba.core.errors import TypingError
from numba.core.utils import OPERATORS_TO_BUILTINS
from numba_dpex.kernel_api import AtomicRef

from dpkernels.compiler.lowering import cooperation
from dpkernels.compiler.lowering.kernel_types import WHOLE_NUMBERS, Item, Method, Vector
from dpkernels.compiler.lowering.tiles.layout import LocalTile, Tile
from dpkernels.language import advice

_ONE_AT_A_TIME = "write a loop over the elements, or use dl.load and dl.store"
_OF_AN_ARRAY = ("shape", "size", "ndim", "dtype", "itemsize")


def expect_whole_bounds(kinds: Sequence[types.Type]) -> None:
    """numba would truncate a float."""
    for kind in (each for each in kinds if isinstance(each, types.Float)):
        raise TypingError(
            f"range takes integers, got {kind}; divide with //, or convert with int()"
        )


def attribute(owner: types.Type, name: str) -> str:
    if isinstance(owner, Item):
        return f"a work-item has no {name}{advice.spelling(name, cooperation.METHODS)}"
    if str(owner).startswith("AtomicRef") and hasattr(AtomicRef, name):
        integers = ", which must be an integer" * name.endswith(("and", "or"))
        return (
            f"{name} needs operands of its array's type{integers}; convert with x.dtype.type(value)"
        )
    if isinstance(owner, types.Array):
        cure = advice.instead_of({"T": "reshape", "copy": "empty"}.get(name, name))
        return f"an array in a kernel has {', '.join(_OF_AN_ARRAY)}, and no {name}; {cure}"
    if isinstance(owner, Tile) and name == "T":
        return "only a local tile has .T; put this one in a dl.local_tile with dl.store_tile"
    return f"{owner} has no {name}{advice.spelling(name, ())}"


def _index(array: types.Array, index: types.Type) -> str | None:
    members = list(index) if isinstance(index, types.BaseTuple) else [index]
    if len(members) > array.ndim:
        return f"a {array} takes one index for each axis, got {len(members)}"
    for each in members:
        if isinstance(each, types.Float):
            return f"an index must be an integer, got {each}; divide with //, or convert with int()"
        if isinstance(each, Item):
            return "the work-item is not an index; its position is item.get_id(0)"
        if isinstance(each, Method):
            return f"{each.method} is a method: call it, as in item.get_id(0)"
        if isinstance(each, (types.Array, Vector)):
            return f"an index must be an integer, got a {each}; {_ONE_AT_A_TIME}"
        if not isinstance(each, (*WHOLE_NUMBERS, types.SliceType)):
            return f"an index must be an integer, got {each}"
    return None


def reading(whole: types.Type, index: types.Type) -> str:
    if isinstance(whole, types.Array):
        return _index(whole, index) or "a kernel cannot slice an array; add the start to an index"
    if isinstance(whole, Method):
        return f"{whole.method} is a method: call it, as in item.get_id(0)"
    if isinstance(whole, types.BaseTuple):
        return f"{whole} needs a constant index, as dl.static_range gives, or members of one type"
    return f"{whole} is not an array, so it cannot be indexed"


def writing(whole: types.Type, index: types.Type, value: types.Type) -> str:
    if isinstance(whole, (types.BaseTuple, Vector)):
        return f"a {whole} cannot be changed in place; use dl.private_array"
    if not isinstance(whole, types.Array):
        return f"{whole} is not an array, so it cannot be written to"
    if cause := _index(whole, index):
        return cause
    if isinstance(value, types.Array):
        return f"a kernel cannot assign a whole row or array at once; {_ONE_AT_A_TIME}"
    if isinstance(value, Vector):
        return f"a {value} does not fit in one element; use dl.store, or reduce it with dl.lane_sum"
    forgotten = "; does a helper lack its return?" * isinstance(value, types.NoneType)
    return f"{value} cannot be stored in a {whole}{forgotten}"


def call(function: object, kinds: Sequence[types.Type]) -> str | None:
    if isinstance(function, types.BoundFunction):
        key = function.typing_key
        method = str(key[1] if isinstance(key, tuple) else key).rpartition(".")[2]
        return attribute(function.this, method)
    if isinstance(function, types.Type) and not isinstance(function, types.Callable):
        return f"{function} is not a function; index with [], or leave the brackets out"
    if isinstance(function, types.Dispatcher):  # a helper's own failure has its line
        return None
    key = function.typing_key if isinstance(function, types.Function) else function
    if key is AtomicRef:
        return "AtomicRef takes an array of 32 or 64 bits, an index, and that array's address space"
    if key is operator.getitem:
        return reading(*kinds)
    if key == "getiter":
        return f"a for loop cannot run over {kinds[0]}; use range"
    if key in (bool, operator.truth, operator.not_):
        cure = "use dl.where" if isinstance(kinds[0], (Vector, Tile)) else "test one element"
        return f"a condition must be a single value, got a {kinds[0]}; {cure}"
    name = OPERATORS_TO_BUILTINS.get(key) or getattr(key, "__name__", None)
    if name and any(isinstance(kind, LocalTile) for kind in kinds):
        listed = ", ".join(map(str, kinds))
        return f"{name} does not take ({listed}); a local tile is read with dl.load_tile"
    if name and any(isinstance(kind, types.Array) for kind in kinds):
        return f"in a kernel, {name} does not work on whole arrays; {_ONE_AT_A_TIME}"
    return name and f"{name} does not take ({', '.join(map(str, kinds))}) in a kernel"
