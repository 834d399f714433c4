"""The equivariant linear layer: a tensor product with the scalar 1."""

from collections.abc import Sequence

from dpkernels.core.placement import Placement
from dpkernels.functions.views import broadcast_to
from dpkernels.o3.algebra.irreps import Irrep, Irreps, IrrepsLike
from dpkernels.o3.checks import expect_features, expect_one_precision, leading_axes
from dpkernels.o3.layers.mixing import mix
from dpkernels.o3.product.instructions import within_limit
from dpkernels.o3.product.tensor_product import TensorProduct
from dpkernels.plumbing.choices import choice
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_NAME = "Linear"


class Linear:
    """Mixes the channels of equal irreps. With `biases`, `b` has an entry per `0e` output
    channel."""

    def __init__(
        self,
        irreps_in: IrrepsLike,
        irreps_out: IrrepsLike,
        *,
        biases: bool = False,
        shared_weights: bool = True,
        path_normalization: str = "element",
        instructions: Sequence[tuple[int, int]] | None = None,
        layout: str = "mul_ir",
    ) -> None:
        self.irreps_in, self.irreps_out = Irreps(irreps_in), Irreps(irreps_out)
        path_normalization = choice(
            _NAME, "path_normalization", path_normalization, ("element", "path")
        )
        if instructions is None:
            places = self.irreps_out._places()
            instructions = within_limit(
                (i, k) for i, (_, ir) in enumerate(self.irreps_in) for k in places.get(ir, ())
            )
        self._product = TensorProduct(
            self.irreps_in,
            "0e",
            self.irreps_out,
            [(i, 0, k, "uvw", True) for i, k in instructions],
            path_normalization=path_normalization,
            shared_weights=shared_weights,
            layout=layout,
        )
        self.weight_numel, self.shared_weights = self._product.weight_numel, bool(shared_weights)
        self._biased = tuple(
            (part.start, part.stop)
            for (mul, ir), part in zip(self.irreps_out, self.irreps_out.slices())
            if biases and mul and ir == Irrep("0e")
        )
        self.bias_numel = sum(stop - start for start, stop in self._biased)

    def __repr__(self) -> str:
        return f"{_NAME}({self.irreps_in} -> {self.irreps_out} | {self.weight_numel} weights)"

    def __call__(self, x: Array, w: Array | None, b: Array | None = None) -> Array:
        call = Placement(_NAME, x=x, w=w, b=b)
        x, w, b = call.arrays
        if (0 if b is None else b.shape[-1] if b.ndim else None) != self.bias_numel:
            raise ValueError(
                f"{_NAME}: the layer has {self.bias_numel} biases, "
                f"got {None if b is None else b.shape}"
            )
        b = b if self.bias_numel else None
        expect_features(_NAME, "x", x, self.irreps_in)
        w = self._product._checked_weights(_NAME, w)
        expect_one_precision(_NAME, x=x, w=w, b=b)
        if self.shared_weights and w is not None and (b is None or b.ndim == 1):
            return call.result(mix(x, w, None, b, self._product._form, self._biased))
        leading = leading_axes(_NAME, x, *(each for each in (w, b) if each is not None))
        shape = (*(() if self.shared_weights else leading), self.weight_numel)
        w = arrays.zeros(shape, x.dtype, call.device) if w is None else broadcast_to(w, shape)
        x = broadcast_to(x, (*leading, x.shape[-1]))
        return call.result(mix(x, w, None, b, self._product._form, self._biased))
