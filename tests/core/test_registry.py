import numpy as np
import pytest

import dpkernels as dk
from tests.samples import unique
from tests.support import assert_equal


def test_schema_defaults_several_results_and_mutation(device):
    @dk.custom_op(name := unique(), mutates=("total",))
    def tally(
        x: dk.Array, total: dk.Array, bias: dk.Array | None = None, *, scale: float = 2.0
    ) -> tuple:
        dk.add(total, x, out=total)
        return dk.muladd(x, scale, 0.0 if bias is None else bias), total

    x, total = np.arange(3, dtype="f4"), np.ones(3, "f4")
    scaled, same = getattr(dk.ops.tests, name.partition("::")[2])(x, total, scale=3)
    assert type(scaled) is np.ndarray
    assert same is total
    assert_equal([scaled, total], [[0, 3, 6], [1, 2, 3]])
    assert_equal(tally(dk.asarray(x), total, bias=x)[0], [0, 3, 6])
    for arguments, keywords, message in [
        ((x,), {}, "missing a required argument: 'total'"),
        ((x, "text"), {}, "total must be an array, got str"),
        ((x, total), {"scale": x}, "scale must be float, got ndarray"),
        ((x, total), {"other": 1}, "unexpected keyword"),
    ]:
        with pytest.raises(TypeError, match=f"{name}.*{message}"):
            tally(*arguments, **keywords)


def test_bad_registrations():
    def annotated(x: dk.Array) -> dk.Array:
        return x

    def namesake(x: dk.Array) -> dk.Array:
        return x

    with pytest.raises(ValueError, match="already registered, by dpkernels itself"):
        dk.custom_op("dk::muladd")(annotated)
    dk.custom_op(name := unique())(annotated)
    with pytest.raises(ValueError, match=f"already registered, by {__name__}"):
        dk.custom_op(name)(namesake)
    with pytest.raises(ValueError, match="namespace::op"):
        dk.custom_op("plain")
    with pytest.raises(ValueError, match="mutates names"):
        dk.custom_op(unique(), mutates=("y",))(annotated)
    with pytest.raises(TypeError, match="annotate x"):
        dk.custom_op(unique())(lambda x: x)
    with pytest.raises(AttributeError, match="fbgemm"):
        _ = dk.ops.nowhere


@dk.custom_op("test::moments", composite=True)
def moments(x: dk.Array, powers: int) -> list[dk.Array]:
    return [dk.sum(dk.power(x, n + 1)) for n in range(powers)]


def test_a_composite_op_has_the_rules_of_its_parts(device):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert [each.item() for each in moments(x, 2)] == [15, 55]
    slopes = dk.jit(dk.vmap(dk.grad(lambda row: moments(row, 2)[1])))(x)
    np.testing.assert_array_equal(dk.asnumpy(slopes), 2 * x)


def test_a_prepared_composite_runs_its_python_once_and_keeps_its_rules(device):
    runs = []

    @dk.custom_op("test::both", composite=True, prepared=True)
    def both(x: dk.Array) -> dk.Array:
        runs.append(x.shape)
        return dk.sum(dk.square(x))

    x = dk.arange(3.0)
    assert [float(both(each)) for each in (x, x + 1)] == [5, 14] and len(runs) == 1
    np.testing.assert_array_equal(dk.asnumpy(dk.grad(both)(x)), [0, 2, 4])
