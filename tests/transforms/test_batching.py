import dataclasses

import numpy as np
import pytest

import dpkernels as dk
from dpkernels.core.op import CompositeOp
from dpkernels.functions.indexing.subscripts import index
from tests.samples import increment
from tests.support import assert_close, assert_equal, needs_sycl
from tests.transforms import plainly
from tests.transforms.plainly import assert_maps_like_a_loop


@dk.fuse
def three_shapes(a, b):
    return a * 2, b + 1, a * b


CALLS = {
    "broadcasting": (three_shapes, [(), (2, 3)]),
    "reshapes": (lambda x: dk.transpose(x, (1, 0, 2)).reshape(-1, 2).T[::-1, None], [(2, 3, 4)]),
    "joins": (lambda a, b: dk.split(dk.stack([a, b], -1), [1], -2), [(2, 3), (2, 3)]),
    "broadcast_to": (lambda x: dk.broadcast_to(x, (2, 5, 3)), [(3,)]),
    "reductions": (lambda x: [x.sum(), x.mean(-2, True), x.max((0, 2)), x.sum(())], [(2, 3, 4)]),
    "softmaxes": (lambda x: [dk.softmax(x, None), dk.log_softmax(x, 0), dk.logsumexp(x)], [(2, 3)]),
    "layer_norm": (dk.layer_norm, [(2, 3, 4), (3, 4), (3, 4)]),
    "rms_norm": (dk.rms_norm, [(4,), (4,)]),
    **{
        f"{a} @ {b}": (dk.matmul, [a, b])
        for a, b in [((3,), (3,)), ((2, 3), (3,)), ((3,), (3, 4)), ((2, 1), (1, 4)),
                     ((2, 3), (5, 3, 4)), ((5, 2, 3), (3,)), ((3,), (5, 3, 4)),
                     ((2, 1, 2, 3), (5, 3, 4))]
    },
}  # fmt: skip


@pytest.mark.parametrize("name", CALLS)
def test_functions_and_their_gradients(device, rng, name):
    function, shapes = CALLS[name]

    def both(*arguments):
        result, pullback = dk.vjp(function, *arguments)
        return result, pullback(dk.tree_map(dk.sin, result))

    batches = [rng.standard_normal((3, *shape), "f4") for shape in shapes]
    assert_maps_like_a_loop(both, *batches, tolerance=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: dk.take(x, i, 1),
        lambda x, i: index(x, i[0, 0]),
        lambda x, i: index(x, (i, slice(None), i[0])),
        lambda x, i: dk.segment_sum(x, dk.abs(i[0]), 5),
        lambda x, i: dk.grad(lambda x: dk.sum(x[i] ** 2))(x),
    ],
)
def test_index_arrays(device, rng, function):
    x, indices = rng.standard_normal((3, 4, 4, 4), "f4"), rng.integers(-4, 4, (3, 2, 4))
    assert_maps_like_a_loop(function, x, indices)


@needs_sycl
def test_a_dpnp_array_takes_a_batched_index():
    table = np.arange(12, dtype="f4").reshape(4, 3)
    shared, rows = dk.asarray(table, device="opencl:cpu"), np.array([3, 0])
    assert_equal(dk.vmap(lambda n: shared[n, 1:])(rows), table[rows, 1:])


def test_an_index_never_reaches_the_next_example(device):
    with pytest.raises(IndexError, match=r"indices\[0, 1\] is 3, out of range for a size of 3"):
        dk.vmap(dk.take)(np.ones((2, 3), "f4"), np.array([[0, 3], [0, 0]]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: dk.sum(x, -3),
        lambda x: dk.softmax(x, 2),
        lambda x: dk.transpose(x, (0, 1, 2)),
        lambda x: dk.concatenate([x, x], -3),
        lambda x: dk.split(x, 2, -3),
        lambda x: dk.reshape(x, (2, 2, 2)),
        lambda x: dk.broadcast_to(x, (2,)),
        lambda x: dk.matmul(x[0, 0], x),
        lambda x: dk.layer_norm(x[0, 0]),
        lambda x: dk.rms_norm(x[0], dk.zeros((2, 2))),
        lambda x: dk.add(x, x, out=x[0]),
        lambda x: x[0, 0, 0],
    ],
)
def test_what_an_example_refuses_does_not_reach_the_batch_axis(function):
    x = dk.zeros((2, 2, 2))
    with pytest.raises((ValueError, IndexError)) as plain:
        dk.jit(function)(x[0])
    with pytest.raises(plain.type):
        dk.vmap(function)(x)


@dataclasses.dataclass
class Pair:
    left: object
    right: object


def test_axes_are_trees(rng):
    a, b, c = (rng.standard_normal(shape, "f4") for shape in [(5, 2), (2, 5), (2,)])

    def function(pair, named, label, *, scale):
        return {"sum": pair.left + pair.right * scale, "rest": (named["c"], label, 1.5)}

    axes, out_axes = [Pair(0, -1), None, None], {"rest": (0, None, 0), "sum": -1}
    got = dk.vmap(function, axes, out_axes)(Pair(a, b), {"c": c}, "text", scale=a[:, 0])
    assert type(got["sum"]) is np.ndarray and got["rest"][1] == "text"
    assert_close(got["sum"], a.T + b * a[:, 0])
    assert_equal(got["rest"][0], np.tile(c, (5, 1)))
    assert_equal(got["rest"][2], np.full(5, 1.5))


def test_nested_maps_give_an_outer_product(rng):
    a, b = rng.standard_normal((3, 2), "f4"), rng.standard_normal((2, 4), "f4")
    assert_close(dk.vmap(dk.vmap(dk.matmul, (None, 1)), (0, None))(a, b), a @ b)
    assert_close(dk.vmap(lambda x: dk.vmap(lambda y: x @ y, 1)(b), 0, 1)(a), (a @ b).T)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: dk.vmap(dk.add)(x, x.T), ValueError, r"disagree: 2 \(.*\) and 3 \("),
        (
            lambda x: dk.vmap(dk.add)(x, 1.0),
            ValueError,
            "axis 0, which is out of range for a float",
        ),
        (lambda x: dk.vmap(dk.exp, 2)(x), ValueError, "in_axes names axis 2"),
        (lambda x: dk.vmap(dk.exp, 0, 2)(x), ValueError, "out_axes names axis 2"),
        (lambda x: dk.vmap(dk.exp, None)(x), ValueError, "at least one array"),
        (lambda x: dk.vmap(dk.add, (0,))(x, x), ValueError, "does not fit"),
        (lambda x: dk.vmap(dk.exp, ((0, 0),))(x), ValueError, "does not fit"),
        (lambda x: dk.vmap(dk.exp, 0, None)(x), ValueError, "differs by example"),
        (lambda x: dk.vmap(dk.exp, "0"), TypeError, "must be an integer"),
        (lambda x: dk.vmap(lambda x: "text")(x), TypeError, "out_axes=None"),
        (lambda x: dk.vmap(lambda x: x if x[0] > 0 else -x)(x), TypeError, "dk.where"),
        (lambda x: dk.vmap(dk.grad(lambda x: x[0] if x[0] else x[1]))(x), TypeError, "dk.where"),
        (lambda x: dk.vmap(lambda x: x[x > 0])(x), TypeError, "boolean mask"),
        (lambda x: dk.vmap(dk.asnumpy)(x), TypeError, "differ from example"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(dk.zeros((2, 3)))


def test_an_array_that_outlives_its_map():
    kept = []
    dk.vmap(lambda x: kept.append(x))(dk.zeros(2))
    with pytest.raises(RuntimeError, match=r"outlived its dk\.vmap"):
        dk.exp(kept[0])


@pytest.mark.parametrize("wrap", [plainly.jit, dk.jit])
@pytest.mark.parametrize(
    "write",
    [
        lambda x, shared: dk.add(x, 1, out=shared),
        lambda x, shared: dk.add(shared, 1, out=shared),
        lambda x, shared: dk.launch(increment, 3, shared),
        lambda x, shared: dk.vmap(lambda y: dk.add(x, y, out=x))(shared),
        lambda x, shared: dk.vmap(lambda y: dk.add(y, 1, out=y))(shared),
    ],
)
def test_a_write_to_an_unbatched_array_raises(write, wrap):
    shared = dk.zeros(3)
    with pytest.raises(TypeError, match="not batched"):
        wrap(dk.vmap(write, (0, None)))(dk.zeros((2, 3)), shared)
    assert_equal(shared, np.zeros(3))


@needs_sycl
@pytest.mark.parametrize("statement", ["shared += 1", "shared += x", "shared[0] = x[0]"])
def test_dpnps_own_assignments_raise_too(statement):
    shared = dk.zeros(3)
    with pytest.raises(TypeError, match="not batched"):
        dk.vmap(lambda x: exec(statement, {"x": x, "shared": shared}))(dk.zeros((2, 3)))


@pytest.mark.parametrize("place", [np.array, dk.asarray])
def test_a_write_to_a_batched_array_is_each_examples(place):
    def update(x):
        flat, doubled = x.reshape(-1), dk.empty_like(x)
        flat += 1
        x[0] = 5
        assert dk.add(x, x, out=doubled) is doubled
        return doubled

    memory, wanted = place(np.zeros((4, 2, 3), "f4")), np.zeros((4, 2, 3))
    wanted[::2] = [[5], [1]]
    assert_equal(dk.vmap(update)(memory[::2]), 2 * wanted[::2])
    assert_equal(memory, wanted)


def test_results_and_gradients_share_no_memory():
    def gradients(x):
        first, second = dk.grad(lambda a, b: dk.sum((a + b) * x), (0, 1))(x, x)
        first += 1
        return first, second, second, x

    x = dk.asarray(np.ones((2, 3), "f4"))
    *results, same = dk.vmap(gradients)(x)
    for each in (results[1], same):
        each += 7
    assert [float(each[0, 0]) for each in (*results, x)] == [2, 8, 1, 1]


def test_stop_gradient_keeps_the_batch(rng):
    x = rng.standard_normal((3, 2), "f4")
    loss = lambda x: dk.sum(x * dk.stop_gradient(x))  # noqa: E731
    assert_close(dk.vmap(dk.grad(loss))(x), x)
    assert_close(dk.grad(lambda x: dk.sum(dk.vmap(loss)(x)))(x), x)


def test_every_built_in_op_has_its_rules():
    """The rest write to tables, take no array, move indices, or find hashed ids' rows. `vmap` loops
    over them."""
    exempt = {"_update_rows", "_fill_uniform", "_quantize_rows", "_full", "_even_offsets"}
    exempt |= {"_bucket_indices", "_move_partials", "_index_edges", "_link_edges", "_iota"}
    exempt |= {"_tabulated_convolution", "_noise_of_step", "invert_permute"}
    exempt |= {"_warn_of_repairs", "_put_in_bounds", "_expect_in_bounds"}
    exempt |= {"_starts_of_runs", "_number_runs", "_copy_runs_into", "_runs_of_requests"}
    exempt |= {"_find_buckets", "_count_buckets", "_deal_out", "_sources_of_ads"}
    exempt |= {"_rows_of_ids", "_revisit_ids", "_look_up_ids", "_pool_by_id"}
    exempt |= {"_factor_gradient_by_id", "_factor_gradient_of_ids"}
    ops = [op for op in (*dk.ops.dk, *dk.ops.fbgemm) if not isinstance(op, CompositeOp)]
    assert {op.name.partition("::")[2] for op in ops if not op.rules.batch} == exempt
    assert [op for op in ops if op.rules.vjp and not op.rules.jvp] == []
