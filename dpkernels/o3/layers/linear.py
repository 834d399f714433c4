"""The equivariant linear layer: a tensor product with the scalar 1."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dpkernels.core.placement import Placement
from dpkernels.functions.elementwise.catalogue import add
from dpkernels.functions.indexing.segments import take
from dpkernels.functions.shapes import concatenate
from dpkernels.o3.algebra.irreps import Irrep, Irreps
from dpkernels.o3.checks import expect_one_precision
from dpkernels.o3.product.instructions import within_limit
from dpkernels.o3.product.tensor_product import TensorProduct
from dpkernels.plumbing.choices import choice
from dpkernels.runtime import arrays

_NAME = "Linear"


class Linear:
    """Mixes the channels of equal irreps. With `biases`, `b` has an entry per `0e` output
    channel."""

    def __init__(
        self,
        irreps_in: Any,
        irreps_out: Any,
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
        biased = np.repeat(
            [ir == Irrep("0e") and bool(biases) for _, ir in self.irreps_out],
            [s.dim for s in self.irreps_out],
        )
        self.bias_numel = int(np.sum(biased))
        self._bias_places = (np.cumsum(biased) * biased).astype(np.int64)  # into (0, *b)

    def __repr__(self) -> str:
        return f"{_NAME}({self.irreps_in} -> {self.irreps_out} | {self.weight_numel} weights)"

    def __call__(self, x: Any, w: Any, b: Any = None) -> Any:
        call = Placement(_NAME, x=x, w=w, b=b)
        x, w, b = call.arrays
        if (0 if b is None else b.shape[-1] if b.ndim else None) != self.bias_numel:
            raise ValueError(
                f"{_NAME}: the layer has {self.bias_numel} biases, "
                f"got {None if b is None else b.shape}"
            )
        expect_one_precision(_NAME, x=x, b=b if self.bias_numel else None)
        ones = arrays.upload(np.ones((*x.shape[:-1], 1), x.dtype), call.device)
        z = self._product._on_samples(_NAME, x, ones, w)
        if self.bias_numel:
            padded = concatenate([arrays.zeros((*b.shape[:-1], 1), b.dtype, call.device), b], -1)
            z = add(z, take(padded, self._bias_places, -1))
        return call.result(z)
