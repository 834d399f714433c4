"""Our side of the workloads of products, attention and convolution."""

from collections.abc import Callable

import dpkernels as dk
from benchmarks import workloads

Call = Callable[[], dk.Array]


def _normal(dtype: str, *shapes: tuple[int, ...]) -> list[dk.Array]:
    drawn = (workloads.normal(x, n, dk.asarray, dk.concatenate) for n, x in enumerate(shapes))
    return [dk.astype(each, dtype) for each in drawn]


def product(size: int, dtype: str, precision: str = "float32") -> Call:
    a, b = _normal(dtype, (size, size), (size, size))

    def call() -> dk.Array:
        with dk.matmul_precision(precision):
            return dk.matmul(a, b)

    return call


def tiled_product(size: int, dtype: str) -> Call:
    from examples import matrix_product

    a, b = _normal(dtype, (size, size), (size, size))
    return lambda: matrix_product.product(a, b)


def attention(length: int, dtype: str = "float32", gradient: bool = False) -> Call:
    q, k, v, pull = _normal(dtype, *[(1, 8, length, 64)] * 4)

    def attend(*given: dk.Array) -> dk.Array:
        return dk.nn.attention(*given, causal=True)

    if not gradient:
        return lambda: attend(q, k, v)
    both = dk.jit(lambda pull, *given: dk.vjp(attend, *given)[1](pull))
    return lambda: both(pull, q, k, v)[1]


def tutorial_attention(length: int, dtype: str = "float32") -> Call:
    from examples.attention import attention

    q, k, v = _normal(dtype, *[(8, length, 64)] * 3)
    return lambda: attention(q, k, v)


def resnet() -> Call:
    from examples import classify_picture

    params, _ = classify_picture.pretrained(workloads.PUBLISHED_RESNET)
    (picture,) = _normal("float32", (1, 3, 224, 224))
    return lambda: classify_picture.logits(params, picture)


def small_cnn(batch: int) -> Call:
    x, *weights = _normal("float32", (batch, 1, 28, 28), *workloads.SMALL_CNN)

    def loss(weights: list[dk.Array], x: dk.Array) -> dk.Array:
        for weight in weights[:-1]:
            x = dk.nn.max_pool(dk.relu(dk.nn.conv(x, weight, padding=1)), 2)
        return dk.mean((x.reshape(batch, -1) @ weights[-1]) ** 2)

    gradient = dk.jit(dk.grad(loss))
    return lambda: gradient(weights, x)[0]
