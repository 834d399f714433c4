"""The types of tiles, and which work-item holds which element.

A tile's rows are divided into bands, and a work-item has a grid of short vectors, its pieces.

- On a CPU a band is one work-item's, and each piece is 16 rows of a column. So a row is
  reduced lane by lane, and a product only ever broadcasts its right factor's elements.
- On a GPU a band is a warp's, as in the results of NVIDIA's `mma`. Four neighbours share every
  eighth row, and each has two columns out of every eight.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from llvmlite import ir
from numba import types
from numba.core.datamodel import DataModelManager, models
from numba.core.errors import TypingError
from numba_dpex.core.descriptor import dpex_kernel_target

from dpkernels.compiler import TILE_SIDES
from dpkernels.compiler.lowering.emitter import RULES, Emitter, Value, constant_of
from dpkernels.compiler.lowering.kernel_types import HALF, I32, I64, LOCAL, Vector
from dpkernels.compiler.request import Tiling

F = TypeVar("F", bound=Callable[..., Value | None])
Place = tuple[ir.Value, ir.Value]  # a row and a column
ON_TILES: set[str] = set()
ACCESS_BYTES = 16  # a GPU's widest
BANKS_BYTES = 128


class Bound(functools.partial):
    """A rule of tiles, with the launch's tiling as its first argument."""


def tile_rule(function: F) -> F:
    RULES[function.__name__] = function
    ON_TILES.add(function.__name__)
    return function


@functools.cache
def bound(name: str, tiling: Tiling) -> Bound:
    return Bound(RULES[name], tiling)


class Steps(NamedTuple):
    """The rows and columns from one piece to the next, and from one lane to the next."""

    lanes: int
    down: int
    across: int
    lane_down: int
    lane_across: int


class Tile(types.Type):
    def __init__(self, dtype: types.Type, shape: tuple[int, int], tiling: Tiling) -> None:
        self.dtype, self.shape, self.tiling = dtype, shape, tiling
        self.steps = Steps(2, 8, 8, 0, 1) if tiling.in_warps else Steps(16, 16, 1, 1, 0)
        self.slots = tiling.band // self.steps.down if shape[0] > 1 else 1
        self.chunks = max(shape[1] // self.steps.across, 1)
        super().__init__(f"{dtype} tile of {shape[0]} x {shape[1]}")

    @property
    def key(self) -> tuple:
        return self.dtype, self.shape, self.tiling

    @property
    def grid(self) -> list[tuple[int, int]]:
        return list(itertools.product(range(self.slots), range(self.chunks)))

    def offset(self, slot: int, chunk: int, lane: int) -> tuple[int, int]:
        """From the work-item's first element."""
        _, down, across, lane_down, lane_across = self.steps
        row, column = slot * down + lane * lane_down, chunk * across + lane * lane_across
        return row * (self.shape[0] > 1), column * (self.shape[1] > 1)


class LocalTile(types.Type):
    """On a GPU, eight rows of a column must lie in different banks. So the rows are padded; or,
    where they fill the banks evenly, each has its runs of 16 bytes in an order of its own, which
    keeps copies aligned. A CPU keeps float16's values as float32."""

    def __init__(
        self, dtype: types.Type, shape: tuple[int, int], tiling: Tiling, transposed: bool = False
    ) -> None:
        self.dtype, self.shape, self.tiling, self.transposed = dtype, shape, tiling, transposed
        self.stored = types.float32 if dtype == HALF and not tiling.in_warps else dtype
        self.itemsize = 2 if self.stored == HALF else self.stored.bitwidth // 8
        self.line = shape[not transposed]
        self.is_shuffled = tiling.in_warps and dtype == HALF and 2 * self.line % BANKS_BYTES == 0
        self.line += ACCESS_BYTES // self.itemsize * (tiling.in_warps and not self.is_shuffled)
        name = f"local {'float16' if dtype == HALF else dtype} tile of {shape[0]} x {shape[1]}"
        super().__init__("transposed " * transposed + name)

    @property
    def key(self) -> tuple:
        return self.dtype, self.shape, self.tiling, self.transposed

    def turned(self) -> "LocalTile":
        return LocalTile(self.dtype, self.shape[::-1], self.tiling, not self.transposed)


class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, tile: Tile) -> None:
        piece = ir.VectorType(manager.lookup(tile.dtype).get_value_type(), tile.steps.lanes)
        super().__init__(manager, tile, ir.ArrayType(piece, tile.slots * tile.chunks))


class _LocalTileModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, tile: LocalTile) -> None:
        element = manager.lookup(tile.stored).get_data_type()
        super().__init__(manager, tile, element.as_pointer(LOCAL))


_models = dpex_kernel_target.target_context.data_model_manager
_models.register(Tile, _TileModel)
_models.register(LocalTile, _LocalTileModel)


def shape_of(shape: Value) -> tuple[int, int]:
    sizes = constant_of(shape, "a tile's shape")
    if not isinstance(sizes, tuple) or len(sizes) != 2:
        raise TypingError(f"a tile's shape is (rows, columns), got {sizes}")
    return sizes


def tile_type(dtype: types.Type, shape: tuple[int, int], tiling: Tiling) -> Tile:
    if shape[0] not in (1, tiling.rows):
        raise TypingError(
            f"a tile has the {tiling.rows} rows that dk.Tiles names, or one, got {shape[0]}; "
            "only a dl.local_tile may have others"
        )
    if shape[1] != 1 and shape[1] not in TILE_SIDES:
        raise TypingError(
            f"a tile has one column, or a multiple of 16 up to {TILE_SIDES[-1]}, got {shape[1]}"
        )
    if not isinstance(dtype, (types.Float, types.Integer, types.Boolean)):
        raise TypingError(f"a tile holds real numbers, got {dtype}")
    return Tile(dtype, shape, tiling)


def expect_tile(caller: str, value: Value) -> Tile:
    if not isinstance(value.type, Tile):
        cure = "; read it with dl.load_tile" * isinstance(value.type, (LocalTile, types.Array))
        raise TypingError(f"{caller} takes a tile, got a {value.type}{cure}")
    return value.type


def pieces(e: Emitter, tile: Value) -> dict[tuple[int, int], ir.Value]:
    return {at: e.builder.extract_value(tile.ir, n) for n, at in enumerate(tile.type.grid)}


def assembled(e: Emitter, kind: Tile, found: Iterable[ir.Value]) -> Value:
    """From its pieces, in the order of its grid."""
    whole = ir.Constant(e.context.get_value_type(kind), ir.Undefined)
    for n, piece in enumerate(found):
        whole = e.builder.insert_value(whole, piece, n)
    return Value(kind, whole)


def as_vector(e: Emitter, piece: ir.Value, dtype: types.Type) -> Value:
    return e.join([piece], dtype, piece.type.count)


def as_piece(e: Emitter, vector: Value) -> ir.Value:
    return e.split(vector, vector.lanes)[0]


def vector_of(e: Emitter, elements: Sequence[ir.Value]) -> ir.Value:
    if all(each is elements[0] for each in elements):
        return e.splat(elements[0], len(elements))
    vector = ir.Constant(ir.VectorType(elements[0].type, len(elements)), ir.Undefined)
    for lane, element in enumerate(elements):
        vector = e.builder.insert_element(vector, element, I32(lane))
    return vector


def member(e: Emitter, tiling: Tiling) -> ir.Value:
    found = e.call_builtin("__spirv_BuiltInLocalInvocationId", I64, [I32(0)], "readnone")
    return e.builder.and_(found, I64((1 << (tiling.members - 1).bit_length()) - 1))


def band_start(e: Emitter, tiling: Tiling) -> ir.Value:
    band = e.builder.lshr(member(e, tiling), I64(5 * tiling.in_warps))
    return e.builder.mul(band, I64(tiling.band))


def first_element(e: Emitter, kind: Tile) -> Place:
    """The work-item's."""
    b, row, column = e.builder, band_start(e, kind.tiling), I64(0)
    if kind.tiling.in_warps:
        lane = b.and_(member(e, kind.tiling), I64(31))
        row, column = b.add(row, b.lshr(lane, I64(2))), b.shl(b.and_(lane, I64(3)), I64(1))
    return row if kind.shape[0] > 1 else I64(0), column if kind.shape[1] > 1 else I64(0)


def moved(e: Emitter, place: Place, by: Sequence[ir.Value | int]) -> Place:
    row, column = (e.builder.add(x, I64(n) if type(n) is int else n) for x, n in zip(place, by))
    return row, column


def piece_by_piece(
    rule: Callable[..., Value | None], e: Emitter, values: list[Value], keywords: dict[str, Value]
) -> Value:
    """A rule of vectors, on tiles. An axis of size 1 is broadcast."""
    given = [*values, *keywords.values()]
    tiles = {n: pieces(e, x) for n, x in enumerate(given) if isinstance(x.type, Tile)}
    kinds, listed = [given[n].type for n in tiles], ", ".join(str(x.type) for x in given)
    widths = {kind.shape[1] for kind in kinds}
    if len(widths - {1}) > 1 or any(isinstance(x.type, Vector) for x in given):
        raise TypingError(f"cannot broadcast ({listed}) to one tile")
    whole = Tile(types.none, (max(kind.shape[0] for kind in kinds), max(widths)), kinds[0].tiling)
    results = []
    for slot, chunk in whole.grid:
        operands = list(given)
        for (n, found), kind in zip(tiles.items(), kinds):
            operands[n] = as_vector(e, found[slot % kind.slots, chunk % kind.chunks], kind.dtype)
        result = rule(e, *operands[: len(values)], **dict(zip(keywords, operands[len(values) :])))
        if result is None or result.lanes != whole.steps.lanes:
            raise TypingError(
                f"this does not work element by element, so it cannot take ({listed}); tiles have "
                "dl.row_sum, dl.row_max, dl.row_min and dl.store_tile"
            )
        results.append(result)
    kind = Tile(results[0].dtype, whole.shape, whole.tiling)
    return assembled(e, kind, (as_piece(e, each) for each in results))
