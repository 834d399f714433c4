"""A transformation changes no result, and leaves the caller's objects as the plain call does."""

import collections
import dataclasses
import functools
import signal

import numpy as np
import pytest

import dpkernels as dk
from tests.samples import increment, library_of, vector
from tests.support import assert_close, assert_equal, not_on_windows

WAYS = {
    "grad": lambda f: lambda w: dk.value_and_grad(f)(w)[0],
    "vjp": lambda f: lambda w: dk.vjp(f, w)[0],
    "jvp": lambda f: lambda w: dk.jvp(f, (w,), (dk.ones_like(w),))[0],
    "hessian": lambda f: lambda w: dk.hessian(lambda w: (y := f(w), y), has_aux=True)(w)[1],
    "jit of grad": lambda f: dk.jit(lambda w: dk.value_and_grad(f)(w)[0]),
}
ways = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@ways
def test_a_plain_array_gets_what_is_added_to_it(device, way):
    parts, base, w = [dk.zeros(2), dk.ones(2)], dk.zeros((2, 2)), vector(1, 2)

    def function(w):
        for part in [*parts, base[1]]:
            part += w
            part *= w
        w += 1
        return dk.sum(part * w)

    assert_equal(way(function)(w), 14)
    found = [dk.asnumpy(each).tolist() for each in (*parts, base, w)]
    assert found == [[1, 4], [2, 6], [[0, 0], [1, 4]], [2, 3]]


@ways
def test_meanwhile_only_ops_can_use_it(device, way):
    def function(use, w):
        parts = [dk.zeros(2)]
        for part in parts:
            part += w
        return dk.sum(w) + dk.sum(use(parts[0][:1]))

    for use in (dk.sum, lambda x: (2 * x).sum() / 2, lambda x: x.sum(), lambda x: x.T):
        assert_equal(way(functools.partial(function, use))(vector(1, 2)), 4)
        assert_equal(dk.grad(function, 1)(use, vector(1, 2)), [2, 1])
    for use in (library_of(device).exp, dk.asnumpy):
        with pytest.raises(TypeError, match=r"dk's function|dk.jit traces"):
            way(functools.partial(function, use))(vector(1, 2))


def test_accumulating_into_zeros_has_its_gradient(device):
    def function(w):
        acc = dk.zeros(2)
        before = dk.sum(w * acc)
        for _ in range(3):
            acc += w * w
        return dk.sum(acc) + before

    w, gradient = vector(1, 2), dk.grad(function)
    for found in (gradient(w), dk.jit(gradient)(w), dk.vmap(gradient)(dk.stack([w, w]))[1]):
        assert_equal(found, [6, 12])
    kept = dk.zeros(2)
    with pytest.raises(TypeError, match="not batched"):
        dk.vmap(dk.grad(lambda w: dk.sum(kept.__iadd__(w))))(dk.ones((3, 2)))


def test_a_numpy_input_is_updated_too(device):
    def function(w):
        w *= w
        return dk.sum(w)

    assert_equal(dk.grad(function)(w := np.array([1, 3], "f4")), [2, 6])
    assert_equal(w, [1, 9])


WRITES = {
    "+=": lambda library, t: t.__iadd__(1),
    "out=": lambda library, t: library.add(t, 1, out=t),
    "one element": lambda library, t: t.__setitem__(-1, 7),
}


@pytest.mark.parametrize("size", [3, 100_003])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_saved_array_is_followed_or_noticed(device, name, size):
    write = functools.partial(WRITES[name], library_of(device))

    def counting(w, t, use):
        total = 0.0
        for _ in range(3):
            write(t)
            seen.append(dk.asnumpy(t).astype("f4"))
            total += dk.sum(use(w, t))
        return total

    w, seen = dk.ones(size), []
    for t in (dk.zeros(size), dk.zeros((size, 2))[:, 1], dk.zeros(size + 1, "u1")[1:]):
        for use in (dk.multiply, dk.checkpoint(lambda w, t: (w + t) * t)):
            if name == "out=":
                with pytest.raises(RuntimeError, match="saved for its gradient was overwritten"):
                    dk.grad(counting)(w, t, use)
            else:
                assert_equal(dk.grad(counting)(w, t, use), sum(seen[-3:]))
        assert_equal(dk.grad(counting)(w, t, dk.add), 3)
    y, pullback = dk.vjp(lambda w: dk.softmax(w[:2] * w[:2]), w)
    write(y)
    assert_equal(pullback(vector(1, 0))[0][:2], [0.5, -0.5])
    w[0] = 5
    with pytest.raises(RuntimeError, match="overwritten"):
        pullback(y)


def test_writes_beside_what_was_saved_and_through_stop_gradient(device):
    def by_columns(w):
        table, total = dk.zeros((2, 3)), 0.0
        for n in range(3):
            table[:, n] = n
            total += dk.sum(w * table[:, n])
        return total

    def behind_the_back(w, write):
        y = dk.sin(w)
        total = dk.sum(y * y)
        write(dk.stop_gradient(y))
        return total + dk.sum(y)

    assert_equal(dk.grad(by_columns)(vector(1, 1)), [3, 3])
    assert_close(dk.grad(behind_the_back)(vector(1, 1), lambda y: y.fill(0)), np.sin([2, 2]))
    for write in (
        lambda y: library_of(device).add(y, 1, out=y),
        lambda y: dk.launch(increment, 2, y),
    ):
        with pytest.raises(RuntimeError, match="stop_gradient"):
            dk.grad(behind_the_back)(vector(1, 1), write)


@dataclasses.dataclass
class Layer:
    w: dk.Array
    scale = 1.0  # no field

    @functools.cached_property
    def doubled(self):
        return 2 * self.w


class Attributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


TREE_WAYS = {
    "jit": dk.jit,
    "vmap": lambda f: lambda tree: dk.vmap(f)(tree)[0],
    "grad": lambda f: lambda tree: dk.value_and_grad(f)(tree)[0],
    "jvp": lambda f: lambda tree: dk.jvp(f, (tree,), (tree,))[0],
}
tree_ways = pytest.mark.parametrize("way", TREE_WAYS.values(), ids=TREE_WAYS)


@tree_ways
def test_a_change_to_a_container_is_refused(device, way):
    changes = [
        lambda tree: tree.__setitem__("w", tree["w"] * 2),
        lambda tree: tree["rest"].append(1.0),
        lambda tree: setattr(tree["rest"][0], "w", None),
        lambda tree: setattr(tree["rest"][0], "note", 1),
    ]
    for change in changes:
        tree = {"w": (w := vector(1)), "rest": [Layer(w)]}
        with pytest.raises(TypeError, match=r"changes a \w+ among its arguments"):
            way(lambda tree, change=change: change(tree) or dk.sum(tree["w"]))(tree)
        (layer,) = tree["rest"]
        assert tree["w"] is w and layer.w is w and vars(layer).keys() == vars(Layer(w)).keys()


@tree_ways
def test_a_branch_keeps_its_class_and_its_other_attributes(device, way):
    def function(tree):
        layer, named, counts = tree
        return dk.sum(layer.doubled * layer.scale + named.w + counts["absent"])

    run = way(function)
    for scale, w in ((2.0, 1), (3.0, 1), (vector(4), 1), (vector(5), 2)):
        layer = Layer(vector(w))
        layer.scale, _ = scale, layer.doubled
        tree = layer, Attributes(w=vector(w)), collections.Counter(other=vector(0))
        assert_equal(run(tree), dk.asnumpy(function(tree)))


def test_a_mask_is_never_dropped(device, tmp_path):
    masked = np.ma.array([1.0, 2.0], mask=[0, 1])
    uses = [dk.asnumpy, dk.sum, dk.jit(dk.sin), dk.grad(dk.sum), dk.vmap(dk.sin)]
    uses += [
        lambda x: dk.asarray([x, x]),
        lambda x: dk.asarray(x, "f4"),
        lambda x: dk.jit(dk.sin)(x[::-1]),
    ]
    for use in (*uses, lambda x: dk.save(tmp_path / "file", {"x": x})):
        with pytest.raises(TypeError, match="lose its mask"):
            use(masked)


QUESTIONS = [
    lambda k, s, flag: {"layer2": 20.0}.get(f"layer{k}", 1.0),
    lambda k, s, flag: len(str(s)) + len(repr([s])) + len(f"{s:.0f}") + len("%s" % k),  # noqa: UP031
    lambda k, s, flag: 2.0 * isinstance(s, float) + isinstance(k, int) + 4 * np.isscalar(s * 2),
    lambda k, s, flag: 1.0 + (flag is True) + 2 * ((k > 2) is True),
    lambda k, s, flag: 5.0 if type(s) is float else 1.0,
    lambda k, s, flag: s.real + hasattr(s, "dtype"),
]


@pytest.mark.parametrize("question", QUESTIONS, ids=range(len(QUESTIONS)))
def test_a_traced_number_gives_pythons_answer(device, question):
    run = dk.jit(lambda x, *numbers: x * question(*numbers))
    for numbers in [(2, 0.5, True), (3, 10.25, False), (2, np.float32(1), True), (2, 0.5, False)]:
        assert_equal(run(vector(1), *numbers), [question(*numbers)])


def test_or_it_refuses(device):
    for compiled in (dk.jit, dk.fuse):
        with pytest.raises(TypeError, match=r"static_argnums|unhashable"):
            compiled(lambda x, k: x * {2: 20.0}.get(k, 1.0))(vector(1), 2)
    for question in QUESTIONS[:3]:
        with pytest.raises(TypeError, match="known only when the kernel runs"):
            dk.fuse(lambda x, k, s, question=question: x * question(k, s, True))(vector(1), 2, 0.5)
    assert_equal(dk.fuse(lambda x, s: x * QUESTIONS[4](0, s, 0))(vector(1), 0.5), [5])
    assert dk.grad(lambda s: s * isinstance(s * 2, float) * len(f"{s}"))(0.25) == 4


def running_total(x):
    total = x[0]
    total += x[1]
    return total * 1


def swapped(x):
    first = x[0]
    x[0] = x[1]
    x[1] = first
    x[2] += 1
    return x[0]


def element_of_a_result(x):
    y = dk.sin(x * 0) + 1
    element = y[0]
    element += 1
    total = alias = x.sum()
    alias += 1
    return y[0] + total


def through_our_functions(x):
    for copy in (dk.asarray(x), dk.reshape(x, -1), x[::-1].ravel()):
        copy += 1
    return x[0]


def through_numpys_views(x):
    for view in (x[:1], x.reshape(-1), np.transpose(x), x[1, ...]):
        view += 1
    return x[0]


@pytest.mark.parametrize(
    "function",
    [running_total, swapped, element_of_a_result, through_our_functions, through_numpys_views],
)
def test_numpy_arguments_are_copied_and_viewed_as_numpy_does(device, function):
    start = np.arange(1, 7, dtype="f4").reshape(2, 3)
    wanted = start.copy()
    results = [function(row) for row in wanted]
    compiled = dk.jit(function)
    for run in (dk.vmap(function), lambda x: [compiled(row) for row in x]):
        assert_equal(run(x := start.copy()), results)
        assert_equal(x, wanted)
    on_device, plain = dk.asarray(start[0]), dk.asarray(start[0])
    assert_equal(compiled(on_device), dk.asnumpy(function(plain)))
    assert_equal(on_device, dk.asnumpy(plain))


def test_an_element_of_a_numpy_input_under_grad(device):
    assert_equal(dk.grad(running_total)(x := np.ones(3, "f4")), [1, 1, 0])
    assert_equal(x, 1)


@pytest.mark.parametrize("view", [np.s_[...], np.s_[:, :2], np.s_[::2], np.s_[:, ::2], np.s_[::-1]])
@pytest.mark.parametrize("order", "CF")
def test_a_reshape_is_a_view_where_numpys_is(device, view, order):
    def function(x):
        for flat in (x.reshape(-1), x.T.reshape(-1)):
            flat += 1

    wanted, found = (np.zeros((4, 4), "f4", order) for _ in range(2))
    function(wanted[view])
    dk.jit(function)(found[view])
    assert_equal(found, wanted)


def test_numpy_arguments_keep_what_was_written_before_an_error(device):
    def function(x, y, at):
        x += 1
        y += dk.take(x, at)

    compiled = dk.jit(function)
    for place in (np.array, dk.asarray):
        x, y = place(np.zeros(2, "f4")), place(np.zeros(2, "f4"))
        with pytest.raises(IndexError):
            compiled(x, y, place([0, 5]))
        assert_equal([dk.asnumpy(x), dk.asnumpy(y)], [[1, 1], [0, 0]])
    x, y = np.zeros(2, "f4"), np.zeros(2, "f4")
    y.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        compiled(x, y, np.array([0, 1]))
    assert_equal(x, 0)


@not_on_windows("signal that Python handles at once")
def test_ctrl_c_leaves_numpy_arguments_all_written(device, monkeypatch):
    from dpkernels.runtime import arrays

    def interrupting(x):
        signal.raise_signal(signal.SIGINT)
        return asnumpy(x)

    step, asnumpy = dk.jit(lambda x, y: (x.__iadd__(1), y.__iadd__(1))), arrays.asnumpy
    x, y = np.zeros(2, "f4"), np.zeros(2, "f4")
    step(x, y)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(arrays, "asnumpy", interrupting)
        step(x, y)
    signal.signal(signal.SIGINT, previous)
    assert_equal([x, y], 2)
