"""The standard's names, keywords and refusals, beside array-api-strict. Values are in fuzz/."""

import inspect
import itertools

import numpy as np
import pytest

import dpkernels as dk
from tests.fuzz import calls
from tests.support import assert_close, assert_equal

strict = pytest.importorskip("array_api_strict")

ITS_OWN = {"Device", "ArrayAPIStrictFlags"}
REFUSED = """
xp.sum(x, axis=3)
xp.cumulative_sum(x)
xp.squeeze(x, axis=0)
xp.expand_dims(x, axis=5)
xp.moveaxis(x, (0, 1), (0,))
xp.flip(x, axis=(0, 0))
xp.concat([x, y])
xp.broadcast_arrays(x, m)
xp.tile(x, (-1,))
xp.repeat(x, -1)
xp.tril(v)
xp.matrix_transpose(v)
xp.argmax(x[:0, ...])
xp.nonzero(v[0])
xp.diff(v, n=-1)
xp.linspace(0, 1, -1)
xp.meshgrid(v, indexing="yx")
xp.take_along_axis(y, i + 5)
xp.take_along_axis(x, i)
xp.tensordot(x, y, axes=1)
xp.vecdot(x, m)
xp.asarray(x, dtype=xp.float64, copy=False)
xp.sort(x, order=None)
xp.linalg.solve(m, x[:, :3, :])
xp.linalg.matrix_norm(m, ord=3)
"""


@pytest.mark.parametrize(
    ("ours", "theirs"), [(dk, strict), (dk.linalg, strict.linalg), (dk.fft, strict.fft)]
)
def test_every_name_is_there_with_its_keywords(ours, theirs):
    names = {x for x in theirs.__all__ if "strict_flags" not in x} - ITS_OWN
    assert [name for name in names if not hasattr(ours, name)] == []
    for name in filter(lambda name: inspect.isfunction(getattr(theirs, name)), names):
        wanted = inspect.signature(getattr(theirs, name)).parameters.values()
        keywords = {
            x.name: 0 for x in wanted if x.kind in (x.KEYWORD_ONLY, x.POSITIONAL_OR_KEYWORD)
        }
        leading = [0 for x in wanted if x.kind is x.POSITIONAL_ONLY]
        inspect.signature(getattr(ours, name)).bind(*leading, **keywords)


@pytest.mark.parametrize("text", calls.lines(REFUSED))
def test_what_the_standard_refuses_raises_the_same_kind_of_error(text, rng):
    given = calls.inputs(rng)
    with pytest.raises((ValueError, TypeError, IndexError)) as theirs:
        calls.evaluated(text, strict, *dk.tree_map(strict.asarray, given))
    kinds = tuple(x for x in (ValueError, TypeError, IndexError) if isinstance(theirs.value, x))
    with pytest.raises(kinds):
        calls.evaluated(text, dk, *dk.tree_map(dk.asarray, given))


def test_types():
    info = dk.__array_namespace_info__()
    names = list(strict.__array_namespace_info__().dtypes())
    assert set(info.dtypes()) == set(names) and info.default_device() in info.devices()
    for pair in itertools.product(names, repeat=2):
        ours, theirs = ([getattr(xp, name) for name in pair] for xp in (dk, strict))
        if strict.can_cast(*theirs):
            assert dk.can_cast(*ours) and dk.result_type(*ours) == ours[1]
    assert dk.result_type(dk.ones(1, "f2"), 1e9) == dk.float16 and dk.finfo(dk.ones(1)).bits == 32
    assert dk.isdtype(dk.uint8, ("bool", "integral")) and not dk.isdtype(dk.bool, "numeric")


def test_traced_arrays_give_their_namespace_and_device():
    def generic(x):
        xp = x.__array_namespace__(api_version="2023.12")
        return xp.sum(x * xp.arange(3, dtype=x.dtype, device=x.device))

    assert_equal(dk.jit(dk.grad(generic))(dk.ones(3)), [0, 1, 2])


def test_copy_says_whether_memory_is_shared():
    x = dk.zeros((2, 3))
    shared, apart = dk.reshape(x, 6, copy=False), dk.asarray(x, copy=True)
    dk.add(x, 1, out=x)
    assert_equal(shared, 1)
    assert_equal(apart, 0)
    with pytest.raises(ValueError, match="without a copy"):
        dk.reshape(x.T, 6, copy=False)


def test_lists_of_traced_arrays_and_dlpack():
    assert_equal(dk.grad(lambda x: dk.sum(dk.asarray([x[0], 2 * x[1]])))(dk.ones(2)), [1, 2])
    assert_equal(dk.from_dlpack(strict.arange(3)), [0, 1, 2])


def test_a_pair_potential_written_for_numpy_gives_forces(rng):
    def energy(positions):
        first, second = np.triu_indices(len(positions), 1)
        distances = np.linalg.norm(positions[first] - positions[second], axis=1)
        return np.sum(4 * (distances**-12 - distances**-6)) + np.mean(positions, 0).dot(np.ones(3))

    x, direction = 2 * rng.standard_normal((2, 6, 3))
    wanted = (energy(x + 1e-6 * direction) - energy(x - 1e-6 * direction)) / 2e-6
    assert_close(np.vdot(dk.jit(dk.grad(energy))(x), direction), wanted, 1e-6)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("np.partition(x, 1)", "numpy.partition"),
        ("np.linalg.tensorinv(x)", "numpy.linalg.tensorinv"),
        ("np.spacing(x)", "numpy.spacing"),
        ("np.add.reduceat(x, [0])", "numpy.add.reduceat"),
        ("np.sum(x, where=x > 0)", "where"),
        ("np.max(x, initial=0)", "initial"),
        ("np.zeros_like(x, order='F')", "order"),
        ("np.exp(x, dtype='f2')", "dtype"),
        ("np.exp(x, out=np.empty((2, 2), 'f4'))", "out|NumPy|write"),
        ("np.asarray(x)", "dk.s func"),
    ],
)
@pytest.mark.parametrize("transform", [dk.grad, dk.jit, dk.vmap])
def test_what_we_lack_raises_with_its_name(transform, text, named):
    with pytest.raises(TypeError, match=named):
        transform(lambda x: eval(text, {"np": np, "x": x}))(dk.ones((2, 2)))
