"""Large shared `uvw` blocks as matrix products.

The unweighted products P[u,v,k] come from a form of their own, summed over a graph's edges first.
One matrix product per output segment then mixes the channels, once per node and not per edge.
"""

import itertools
from collections.abc import Sequence

from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.shapes import concatenate, split
from dpkernels.functions.views import reshape, transpose
from dpkernels.o3.product.form import Form, Path, Segment, X, Y, Z, form_of
from dpkernels.o3.product.graph import Edges
from dpkernels.o3.product.partials import partials
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_SMALLEST_SIDE = 16
_CACHED_WEIGHTS = 2**16
_MOST_PRODUCTS = 4096  # per component of a sample: beyond that, storing P costs more than it saves


class DenseMixing:
    """Splits a form into the paths that go through matrix products, and the `rest`."""

    def __init__(self, form: Form) -> None:
        self._form = form
        into: dict[Segment, list[Path]] = {}
        for path in form.paths:
            if form.shared and path.mode == "uvw" and path.z.mul >= _SMALLEST_SIDE:
                into.setdefault(path.z, []).append(path)
        self.blocks = {
            z: paths
            for z, paths in sorted(into.items())
            if _SMALLEST_SIDE <= _rows(paths) <= _MOST_PRODUCTS
        }
        rest = tuple(path for path in form.paths if path not in self.blocks.get(path.z, ()))
        self.rest = form_of(rest, form.dims, form.shared)
        self._products = {z: _products(form, paths) for z, paths in self.blocks.items()}
        weights = [path.w for paths in self.blocks.values() for path in paths if path.w]
        self._cuts = sorted({end for w in weights for end in (w.offset, w.offset + w.mul)})

    def wins(self, tuning: str, convolves: bool) -> bool:
        """On a CPU, one direct kernel beats several library calls while a block stays in cache."""
        awkward = (
            _rows(paths) * z.mul > _CACHED_WEIGHTS or z.mul % 8 for z, paths in self.blocks.items()
        )
        return convolves or tuning == "gpu" or any(awkward)

    def __call__(self, x: Array, y: Array, w: Array, edges: Edges | None) -> Array:
        blocks = dict(zip([0, *self._cuts], split(w, self._cuts)))
        count = y.shape[0] if edges is None else edges.receivers.rows
        pieces, done = [], 0

        def skip_to(offset: int) -> None:
            if offset > done:
                pieces.append(arrays.zeros((count, offset - done), x.dtype, arrays.device_of(x)))

        for z, paths in self.blocks.items():
            (products,) = partials(x, y, None, None, self._products[z], edges, (Z,))
            matrix = _joined([blocks[path.w.offset] for path in paths if path.w], 0)
            mixed = matmul(
                reshape(products, (count * z.dim, _rows(paths))),
                reshape(matrix, (_rows(paths), z.mul)),
            )
            if z.channel_step > 1:
                mixed = transpose(reshape(mixed, (count, z.dim, z.mul)), (0, 2, 1))
            skip_to(z.offset)
            pieces.append(reshape(mixed, (count, z.dim * z.mul)))
            done = z.offset + z.dim * z.mul
        skip_to(self._form.dims[Z])
        return _joined(pieces, 1)


def _joined(pieces: Sequence[Array], axis: int) -> Array:
    return pieces[0] if len(pieces) == 1 else concatenate(pieces, axis)


def _rows(paths: Sequence[Path]) -> int:
    return sum(path.x.mul * path.y.mul for path in paths)


def _products(form: Form, paths: Sequence[Path]) -> Form:
    rows, dim = _rows(paths), paths[0].z.dim
    starts = itertools.accumulate((path.x.mul * path.y.mul for path in paths), initial=0)
    unweighted = tuple(
        path._replace(
            w=None,
            z=Segment(start, path.x.mul * path.y.mul, dim, 1, rows),
            mode="uvu" if path.y.mul == 1 else "uvuv",
        )
        for path, start in zip(paths, starts)
    )
    return form_of(unweighted, (form.dims[X], form.dims[Y], 0, dim * rows), True)
