"""What a kernel body may use. These names are placeholders, which the compiler fills in.

Vectors take Python's arithmetic, comparison and bit operators and the functions of `math`. Beside
a vector, a scalar counts as that value in every lane. A vector of one lane is a scalar. Tiles
take the same, and broadcast along an axis of size 1.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any

from numpy import (
    bool_,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)


@dataclass(frozen=True)
class Builtin:
    name: str
    summary: str = field(compare=False)

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        raise RuntimeError(f"{self.name} works only inside a kernel that dk.launch runs")


def _builtin(usage: str, summary: str) -> Builtin:
    return Builtin(usage.partition("(")[0], f"{usage}: {summary}")


constexpr = Annotated[Any, "constexpr"]
"""Annotates a parameter of a kernel or a helper whose value is a compile-time constant."""

static_range = _builtin("static_range(start, stop, step)", "unroll a loop; its index is a constant")

local_array = _builtin("local_array(shape, dtype)", "memory that a work-group shares")
private_array = _builtin("private_array(shape, dtype)", "memory of one work-item")
barrier = _builtin("barrier(item)", "wait for the whole work-group, and see its writes")

atomic_add = _builtin("atomic_add(array, index, value)", "add, and return the old element")
atomic_min = _builtin("atomic_min(array, index, value)", "keep the less; return the old element")
atomic_max = _builtin("atomic_max(array, index, value)", "keep the more; return the old element")
atomic_exchange = _builtin("atomic_exchange(array, index, value)", "store; return the old element")
atomic_compare_exchange = _builtin(
    "atomic_compare_exchange(array, index, expected, value)",
    "store if the element has the expected bits; return the old element",
)

group_sum = _builtin("group_sum(item, value)", "the sum over the work-group")
group_max = _builtin("group_max(item, value)", "the largest in the work-group")
group_min = _builtin("group_min(item, value)", "the smallest in the work-group")

sub_group_size = _builtin("sub_group_size(item)", "the number of work-items in this sub-group")
sub_group_id = _builtin("sub_group_id(item)", "this sub-group's number in its work-group")
sub_group_count = _builtin("sub_group_count(item)", "the number of sub-groups in the work-group")
sub_group_local_id = _builtin("sub_group_local_id(item)", "this work-item's place in its sub-group")
sub_group_sum = _builtin("sub_group_sum(item, value)", "the sum over the sub-group")
sub_group_max = _builtin("sub_group_max(item, value)", "the largest in the sub-group")
sub_group_min = _builtin("sub_group_min(item, value)", "the smallest in the sub-group")
sub_group_shuffle = _builtin("sub_group_shuffle(item, value, source)", "another member's value")

load = _builtin(
    "load(array, start, lanes, step=1, count=lanes, fill=0)",
    "a vector of elements start, start + step, ...; lanes from `count` on hold `fill`",
)
store = _builtin(
    "store(array, start, value, step=1, count=lanes, stream=False)",
    "write the first `count` lanes; `stream` hints that they will not be read soon",
)
prefetch = _builtin(
    "prefetch(array, start, count=1, near=False)",
    "hint that elements will be read soon; `near` asks for the first cache, not the second",
)
full = _builtin("full(lanes, value, dtype=None)", "a vector with one value in every lane")
cast = _builtin("cast(value, dtype)", "convert, lane by lane")
bitcast = _builtin("bitcast(value, dtype)", "read the same bits as a type of the same size")
where = _builtin("where(condition, a, b)", "choose, lane by lane")
fma = _builtin("fma(a, b, c)", "a * b + c, rounded once")
lane_sum = _builtin("lane_sum(vector)", "the sum of the lanes")
lane_max = _builtin("lane_max(vector)", "the largest lane")
lane_min = _builtin("lane_min(vector)", "the smallest lane")
from_half_bits = _builtin("from_half_bits(bits)", "the float32 that a float16's bits stand for")
to_half_bits = _builtin("to_half_bits(value)", "the bits of the nearest float16, as uint16")

full_tile = _builtin("full_tile(shape, value, dtype=None)", "a tile with one value everywhere")
load_tile = _builtin(
    "load_tile(array, start, shape, fill=0)",
    "from (row, column) of a matrix or a local tile; elements outside that hold `fill`",
)
store_tile = _builtin("store_tile(array, start, tile)", "write the elements that are inside")
local_tile = _builtin("local_tile(shape, dtype)", "a matrix in local memory, laid out for `dot`")
copy_tile = _builtin(
    "copy_tile(local, array, start)",
    "begin to fill a local tile, with zeros outside the array; it is whole after the next barrier",
)
dot = _builtin(
    "dot(a, b, total=None, tf32=False)",
    "total + a @ b, for a local tile b or its .T; `a` is rounded to b's type",
)
row_sum = _builtin("row_sum(tile)", "a column with each row's sum")
row_max = _builtin("row_max(tile)", "a column with each row's largest")
row_min = _builtin("row_min(tile)", "a column with each row's smallest")
row_numbers = _builtin("row_numbers()", "0, 1, 2, ... as a column of int32")
column_numbers = _builtin("column_numbers(columns)", "0, 1, 2, ... as a row of int32")

# For generated kernels; not public.
gather = _builtin(
    "gather(array, start, offsets, lanes, step=1)", "a tuple with a `load` for each constant offset"
)
scatter = _builtin(
    "scatter(array, start, offsets, values, step=1, stream=False)", "a `store` for each offset"
)
load_clamped = _builtin(
    "load_clamped(array, start, lanes, step=1, aligned=False)",
    "as `load`, but lanes outside the array hold any element; `aligned` promises one whole access",
)
load_at = _builtin("load_at(array, places)", "the same, with an int64 index for each lane")
store_run = _builtin(
    "store_run(array, start, value, count, hint)",
    "a `store`. The hint streams a wide vector, and promises one whole access for a narrow one",
)
is_aligned = _builtin("is_aligned(array)", "whether a GPU may access it in vectors of 16 bytes")
lane_numbers = _builtin("lane_numbers(lanes)", "0, 1, 2, ... as a vector of int32")
divide_id = _builtin("divide_id(number, by)", "`divmod` of positive integers below 2**32")
array_at = _builtin("array_at(like, address, size)", "a vector of another's type, at an address")
part_of = _builtin("part_of(array, start, size)", "a slice of a vector, unchecked")
matrix_at = _builtin("matrix_at(array, start, shape, steps)", "a view of a vector, unchecked")
direction = _builtin("direction(z)", "a complex number over its length, or 0")
poll = _builtin("poll(array, index)", "read an integer that another work-group may be writing")

__all__ = [
    "bool_", "float32", "float64",
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "constexpr", "static_range", "local_array", "private_array", "barrier",
    "atomic_add", "atomic_min", "atomic_max", "atomic_exchange", "atomic_compare_exchange",
    "group_sum", "group_max", "group_min",
    "sub_group_size", "sub_group_id", "sub_group_count", "sub_group_local_id",
    "sub_group_sum", "sub_group_max", "sub_group_min", "sub_group_shuffle",
    "load", "store", "prefetch", "full", "cast", "bitcast", "where", "fma",
    "lane_sum", "lane_max", "lane_min", "from_half_bits", "to_half_bits",
    "full_tile", "load_tile", "store_tile", "local_tile", "copy_tile", "dot",
    "row_sum", "row_max", "row_min", "row_numbers", "column_numbers",
]  # fmt: skip
