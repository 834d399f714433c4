import collections
import dataclasses

import numpy as np
import pytest

import dpkernels as dk
from tests.support import assert_close


@dataclasses.dataclass(frozen=True, slots=True)
class Layer:
    w: dk.Array
    b: dk.Array | None = None
    power: int = dataclasses.field(default=2, metadata={"static": True})

    def __post_init__(self):
        assert self.w.ndim == 1


def test_leaves_come_in_an_order_that_equal_trees_share():
    assert dk.tree_leaves({"b": [1, None, (2,)], "a": 3, 0: 4}) == [4, 3, 1, 2]
    assert dk.tree_leaves(collections.OrderedDict(b=1, a=2)) == [1, 2]
    assert dk.tree_leaves(None) == [] and dk.tree_leaves(5) == [5]
    assert dk.tree_leaves([Layer, sgd := dk.embedding.SGD()]) == [Layer, sgd]


def test_a_dataclass_is_mapped_without_its_constructor_or_its_static_fields():
    layer = Layer(np.ones(3), np.ones(2), 3)
    sizes = dk.tree_map(lambda x, y: x.size + y.size, layer, layer)
    assert (type(sizes), sizes.w, sizes.b, sizes.power) == (Layer, 6, 4, 3)
    for other in (Layer(np.ones(3), np.ones(2)), (1, 2)):
        with pytest.raises(ValueError, match="expected a Layer"):
            dk.tree_map(max, layer, other)


def test_a_dataclass_passes_through_grad_and_jit():
    step = dk.jit(dk.grad(lambda layer: dk.sum(layer.w**layer.power)))
    for power, w in [(2, 1), (2, 5), (3, 5)]:
        gradient = step(Layer(dk.asarray(np.full(3, w, "f4")), None, power))
        assert (gradient.b, gradient.power) == (None, power)
        assert_close(gradient.w, np.full(3, power * w ** (power - 1)))


def test_a_static_dataclass_counts_by_its_hash():
    @dataclasses.dataclass(eq=False)
    class Settings:
        scale: dk.Array
        names: set

    scaled, x = dk.jit(lambda x, s: x * s.scale, static_argnums=1), dk.asarray(np.ones(3, "f4"))
    for scale in (np.float32([2]), np.float32([1, 2, 3])):
        assert_close(scaled(x, Settings(dk.asarray(scale), set())), scale * np.ones(3))


class Scaled:
    def __init__(self, parts, factor):
        self.parts, self.factor = parts, factor


def test_a_registered_class_is_a_tree_everywhere(device, tmp_path):
    def total(x):
        return dk.sum(x.parts["a"] * x.parts["b"]) * x.factor

    x, compiled = Scaled({"a": dk.ones(2), "b": dk.full(2, 3.0, "f4")}, 2), dk.jit(total)
    if not dk.tree_leaves(x)[1:]:
        with pytest.raises(TypeError, match="holds a Scaled"):
            compiled(x)
    dk.register_tree(
        Scaled, lambda x: ([dict(x.parts)], x.factor), lambda k, parts: Scaled(*parts, k)
    )
    assert [float(compiled(Scaled(x.parts, factor))) for factor in (2, 3)] == [12, 18]
    gradient = dk.grad(compiled)(x)
    assert type(gradient) is Scaled and gradient.factor == 2
    assert dk.asnumpy(dk.vmap(total)(gradient)).tolist() == [24, 24]
    doubled = dk.fori_loop(0, 2, lambda i, y: dk.tree_map(dk.add, y, y), x)
    dk.save(tmp_path / "file", doubled)
    assert float(total(dk.load(tmp_path / "file"))) == 192
    with pytest.raises(ValueError, match="same static"):
        dk.tree_map(dk.add, x, Scaled(x.parts, 5))
    with pytest.raises(ValueError, match="meaning of its own"):
        dk.register_tree(dict, print, print)
