"""Tensor products and their fused convolution."""

import math
from collections.abc import Sequence
from typing import Any

from dpkernels.core.placement import Placement
from dpkernels.functions.elementwise.catalogue import add
from dpkernels.functions.views import broadcast_to, reshape
from dpkernels.o3.algebra.irreps import Irreps, IrrepsLike, checked_layout
from dpkernels.o3.algebra.wigner import sign_convention
from dpkernels.o3.checks import expect_features, expect_one_precision, leading_axes
from dpkernels.o3.product.dense import DenseMixing
from dpkernels.o3.product.form import Path, Segment, Z, form_of, segments_of
from dpkernels.o3.product.graph import Edges, Graph
from dpkernels.o3.product.instructions import couplings, normalised, within_limit
from dpkernels.o3.product.partials import partials
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


class TensorProduct:
    """z = TP(x, y, w), for instructions (i_in1, i_in2, i_out, mode, has_weight[, path_weight]).

    Building one compiles nothing; each kernel is compiled when a call first needs it.
    """

    def __init__(
        self,
        irreps_in1: IrrepsLike,
        irreps_in2: IrrepsLike,
        irreps_out: IrrepsLike,
        instructions: Sequence[Sequence],
        in1_var: Sequence[float] | None = None,
        in2_var: Sequence[float] | None = None,
        out_var: Sequence[float] | None = None,
        irrep_normalization: str | None = None,
        path_normalization: str | None = None,
        *,
        shared_weights: bool = True,
        internal_weights: bool = False,
        layout: str = "mul_ir",
        cg_signs: str = "0.5",
    ) -> None:
        name = type(self).__name__
        if internal_weights:
            raise ValueError(f"{name}: objects hold no weights here; pass w to each call")
        irreps = [Irreps(each) for each in (irreps_in1, irreps_in2, irreps_out)]
        self.irreps_in1, self.irreps_in2, self.irreps_out = irreps
        self.shared_weights, self.layout = bool(shared_weights), checked_layout(name, layout)
        self.instructions = normalised(
            instructions,
            irreps,
            (in1_var, in2_var, out_var),
            irrep_normalization or "component",
            path_normalization or "element",
        )
        sign_convention(name, cg_signs)
        segments = [segments_of(each, self.layout) for each in irreps]
        paths, self.weight_numel = [], 0
        for each in self.instructions:
            x, y, z = (listed[position] for listed, position in zip(segments, each[:3]))
            w = (
                Segment(self.weight_numel, math.prod(each.path_shape), 1, 1, 1)
                if each.has_weight
                else None
            )
            self.weight_numel += w.mul if w else 0
            sign = sign_convention(name, cg_signs, x.dim // 2, y.dim // 2, z.dim // 2)
            if math.prod(each.path_shape) and z.mul:
                paths.append(Path(x, y, w, z, each.connection_mode, sign * each.path_weight))
        dims = (irreps[0].dim, irreps[1].dim, self.weight_numel, irreps[2].dim)
        self._form = form_of(tuple(paths), dims, self.shared_weights)
        self._dense = DenseMixing(self._form)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.irreps_in1} x {self.irreps_in2} -> {self.irreps_out} | "
            f"{len(self.instructions)} paths | {self.weight_numel} weights)"
        )

    def _checked(self, caller: str, x: Array, y: Array, w: Any) -> Array | None:
        """Returns the weights, or None if the product has none."""
        expect_features(caller, "x", x, self.irreps_in1)
        expect_features(caller, "y", y, self.irreps_in2)
        w = self._checked_weights(caller, w)
        expect_one_precision(caller, x=x, y=y, w=w)
        return w

    def _checked_weights(self, caller: str, w: Array | None) -> Array | None:
        if not self.weight_numel and (w is None or not w.size):
            w = None
        elif (
            w is None
            or w.shape[-1:] != (self.weight_numel,)
            or (w.ndim == 1) != self.shared_weights
        ):
            wanted = (
                f"({self.weight_numel},)" if self.shared_weights else f"(..., {self.weight_numel})"
            )
            raise ValueError(
                f"{caller}: with weight_numel={self.weight_numel} and "
                f"shared_weights={self.shared_weights}, "
                f"w must have shape {wanted}; got {None if w is None else w.shape}"
            )
        return w

    def _apply(self, x: Any, y: Any, w: Any, edges: Edges | None) -> Any:
        dense = self._dense
        if not dense.blocks or not dense.wins(arrays.device_of(x).tuning, edges is not None):
            return partials(x, y, w, None, self._form, edges, (Z,))[0]
        mixed = dense(x, y, w, edges)
        return (
            add(mixed, partials(x, y, w, None, dense.rest, edges, (Z,))[0])
            if dense.rest.paths
            else mixed
        )

    def _on_samples(self, caller: str, x: Any, y: Any, w: Any) -> Any:
        w = self._checked(caller, x, y, w)
        batched = [x, y] if w is None or self.shared_weights else [x, y, w]
        leading = leading_axes(caller, *batched)

        def as_rows(each: Any) -> Array:
            each = (
                each
                if each.shape[:-1] == leading
                else broadcast_to(each, (*leading, each.shape[-1]))
            )
            return each if each.ndim == 2 else reshape(each, (math.prod(leading), each.shape[-1]))

        x, y, w = (*map(as_rows, batched), w)[:3]
        z = self._apply(x, y, w, None)
        return z if len(leading) == 1 else reshape(z, (*leading, self.irreps_out.dim))

    def __call__(self, x: Array, y: Array, w: Array | None = None) -> Array:
        """Leading axes broadcast. `w` holds the weighted instructions' blocks, in their order."""
        call = Placement("TensorProduct", x=x, y=y, w=w)
        return call.result(self._on_samples("TensorProduct", *call.arrays))


class FullyConnectedTensorProduct(TensorProduct):
    """A weighted `uvw` path for every three segments that couple."""

    def __init__(
        self,
        irreps_in1: IrrepsLike,
        irreps_in2: IrrepsLike,
        irreps_out: IrrepsLike,
        **options: object,
    ) -> None:
        first, second, outs = map(Irreps, (irreps_in1, irreps_in2, irreps_out))
        places = outs._places()
        instructions = within_limit(
            (i, j, k, "uvw", True)
            for i, j, out in couplings(first, second, outs)
            for k in places[out]
        )
        super().__init__(first, second, outs, sorted(instructions), **options)  # type: ignore[arg-type]


class ChannelwiseTensorProduct(TensorProduct):
    """MACE's and NequIP's product: a weighted `uvu` path, with an output segment of its own, for
    each coupling to an irrep in `filter_irreps_out`. The segments are sorted and not merged."""

    def __init__(
        self,
        irreps_in1: IrrepsLike,
        irreps_in2: IrrepsLike,
        filter_irreps_out: IrrepsLike | None = None,
        **options: object,
    ) -> None:
        kept = None if filter_irreps_out is None else Irreps(filter_irreps_out)
        first, second = Irreps(irreps_in1), Irreps(irreps_in2)
        paths = sorted((out, i, j) for i, j, out in couplings(first, second, kept))
        instructions = [(i, j, k, "uvu", True) for k, (_, i, j) in enumerate(paths)]
        outs = [(first[i].mul, out) for out, i, _ in paths]
        super().__init__(first, second, outs, instructions, **options)  # type: ignore[arg-type]


class TensorProductConv:
    """z[r] = the sum of tp(x[cols[e]], y[e], w[e]) over the edges e with rows[e] == r."""

    def __init__(self, tp: TensorProduct) -> None:
        if not isinstance(tp, TensorProduct):
            raise TypeError(f"TensorProductConv: expected a TensorProduct, got {type(tp).__name__}")
        self.tp, self.weight_numel = tp, tp.weight_numel

    def __repr__(self) -> str:
        return f"TensorProductConv({self.tp})"

    def __call__(
        self,
        x: Array,
        y: Array,
        w: Array | None,
        rows: Array | Graph,
        cols: Array | None = None,
        sender_perm: Array | None = None,
    ) -> Array:
        """`rows` may be a Graph. `sender_perm` is OpenEquivariance's hint of the edges' order by
        sender: no result depends on it, and only its length is checked."""
        name, graph = "TensorProductConv", rows if isinstance(rows, Graph) else None
        if (graph is None) == (cols is None):
            raise TypeError(f"{name}: pass either a Graph, or both rows and cols")
        x = x if graph is None else graph.for_senders(x)
        call = Placement(name, x=x, y=y, w=w, rows=None if graph else rows, cols=cols)
        x, y, w, rows, cols = call.arrays
        w = self.tp._checked(name, x, y, w)
        graph = graph or Graph(rows, cols, x.shape[0])
        if sender_perm is not None and len(sender_perm) != graph.num_edges:
            raise ValueError(
                f"{name}: sender_perm needs an entry for each of {graph.num_edges} edges, "
                f"got {len(sender_perm)}"
            )
        expected = [("x", x, graph.num_senders, "sender"), ("y", y, graph.num_edges, "edge")]
        if w is not None and not self.tp.shared_weights:
            expected.append(("w", w, graph.num_edges, "edge"))
        for label, array, count, what in expected:
            if array.shape[:-1] != (count,):
                raise ValueError(
                    f"{name}: {label} needs a row for each of {count} {what}s, "
                    f"got shape {array.shape}"
                )
        return call.result(self.tp._apply(x, y, w, graph.edges(call.device)))
