"""dpkernels' side of each workload, and the array libraries that share its environment.

Each function prepares its inputs on the default device, and returns the call to be timed.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import dpkernels as dk
from benchmarks import programs, workloads
from benchmarks.dpex_kernels import dpex_kernel  # noqa: F401
from benchmarks.loops import first_scan_gradient, network_gradient, wave_gradient  # noqa: F401
from benchmarks.matrix_units import (  # noqa: F401
    attention,
    product,
    resnet,
    small_cnn,
    tiled_product,
    tutorial_attention,
)
from benchmarks.tables import keyed_step, serving_lookup, sparse_operator, training_operator  # noqa: F401
from dpkernels import o3

Call = Callable[[], Any]


def synchronize() -> None:
    dk.synchronize()


def to_host(result: Any) -> np.ndarray:
    return dk.asnumpy(result)


def _normal(*shapes: tuple[int, ...]) -> list[Any]:
    return [
        workloads.normal(shape, seed, dk.asarray, dk.concatenate)
        for seed, shape in enumerate(shapes)
    ]


def muladd(size: int) -> Call:
    a, b = _normal((size,), (size,))
    return lambda: dk.muladd(a, b, 2.0)


def add(size: int) -> Call:
    a, b = _normal((size,), (size,))
    return lambda: dk.add(a, b)


def library_add(size: int) -> Call:
    a, b = _normal((size,), (size,))
    return lambda: a + b


def library_muladd(size: int) -> Call:
    a, b = _normal((size,), (size,))
    return lambda: a * b + 2.0


def numpy_muladd(size: int) -> Call:
    a, b = map(dk.asnumpy, _normal((size,), (size,)))
    return lambda: a * b + np.float32(2)


def recorded_muladd(size: int) -> Call:
    """The call as it runs inside a gradient, on a tape that stays open."""
    from dpkernels.transforms.tape import Tape

    (a, b), tape = _normal((size,), (size,)), Tape()
    traced = tape.trace(a)

    def call() -> Any:
        tape.entries.clear()
        return dk.muladd(traced, b, 2.0).primal

    return call


@dk.fuse
def _swiglu(x: Any, gate: Any) -> Any:
    return x * gate / (1 + dk.exp(-gate))


def swiglu(size: int) -> Call:
    x, gate = _normal((size,), (size,))
    return lambda: _swiglu(x, gate)


def softmax(size: int) -> Call:
    (x,) = _normal((size, size))
    return lambda: dk.softmax(x)


def layer_norm(size: int) -> Call:
    x, weight, bias = _normal((size, size), (size,), (size,))
    return lambda: dk.layer_norm(x, weight, bias)


def generated_softmax(size: int) -> Call:
    @dk.jit
    def in_ops(x: dk.Array) -> dk.Array:
        raised = dk.exp(x - dk.max(x, 1, True))
        return raised * (1 / dk.sum(raised, 1, True))

    return functools.partial(in_ops, *_normal((size, size)))


def generated_layer_norm(size: int) -> Call:
    @dk.jit
    def in_ops(x: dk.Array, weight: dk.Array, bias: dk.Array) -> dk.Array:
        for _ in range(2):  # as in `dk.layer_norm`, the second time removes the first's rounding
            x = x - dk.mean(x, 1, True)
        return x * dk.rsqrt(dk.mean(x * x, 1, True) + 1e-5) * weight + bias

    return functools.partial(in_ops, *_normal((size, size), (size,), (size,)))


def total(size: int) -> Call:
    (x,) = _normal((size,))
    return lambda: dk.sum(x)


def _dense_lookup(rows: int, width: int, bags: int) -> tuple[Callable[[Any], Any], list[Any]]:
    indices, offsets = map(dk.asarray, workloads.uniform_bags(rows, bags))
    starts, columns, keys = (dk.asarray(np.array(each)) for each in ([0], [0, width], [0, rows]))
    look_up = dk.ops.fbgemm.dense_embedding_codegen_lookup_function
    tables = (starts, columns, width, width, keys, rows.bit_length())
    return lambda weights: look_up(weights, *tables, indices, offsets, 0, None, None), _normal(
        (rows * width,), (bags, width)
    )


def lookup(rows: int, width: int, bags: int) -> Call:
    look_up, (weights, _) = _dense_lookup(rows, width, bags)
    return lambda: look_up(weights)


def lookup_gradient(rows: int, width: int, bags: int) -> Call:
    look_up, (weights, grad) = _dense_lookup(rows, width, bags)
    return lambda: dk.vjp(look_up, weights)[1](grad)[0]


def bag(rows: int, width: int, bags: int) -> Call:
    (weight,), (indices, offsets) = (
        _normal((rows, width)),
        map(dk.asarray, workloads.uniform_bags(rows, bags)),
    )
    return lambda: dk.embedding_bag(indices, weight, offsets, mode="sum", include_last_offset=True)


def training_step(tables: Any, count: int, rows: int, width: int, batch: int) -> Call:
    indices, offsets = map(dk.asarray, workloads.zipf_bags(count, rows, batch))
    (grad,), first = _normal((batch, count * width)), None
    if isinstance(tables, dk.embedding.TableBatchedEmbedding):
        first = tables.weights[0]

    def step() -> dk.Array | None:
        tables(indices, offsets)
        tables.step(grad, indices, offsets)
        return first

    return step


def table_step(count: int, rows: int, width: int, batch: int, optimizer: str) -> Call:
    """Every table starts alike, so that the peer can start from the same."""
    settings = getattr(dk.embedding, optimizer)(1e-3 if optimizer == "Adam" else 0.01)
    start = [dk.multiply(_normal((rows, width))[0], 0.01)] * count
    tables = dk.embedding.TableBatchedEmbedding.from_pretrained(start, optimizer=settings)
    return training_step(tables, count, rows, width, batch)


def padding(rows: int, most: int, width: int) -> Call:
    offsets = workloads.jagged_offsets(rows, most)
    (values,), placed = _normal((int(offsets[-1]), width)), [dk.asarray(offsets)]
    return lambda: dk.ops.fbgemm.jagged_to_padded_dense(values, placed, [most])


def dlrm_step(count: int, rows: int, width: int, batch: int) -> Call:
    """With SGD. Every table starts alike, so that the peer can start from the same."""
    start = dk.multiply(_normal((rows, width))[0], 0.01)
    tables = dk.embedding.TableBatchedEmbedding.from_pretrained([start] * count)
    params, *samples = dk.tree_map(dk.asarray, workloads.dlrm(count, width, batch))
    bags = [dk.asarray(each) for each in workloads.zipf_bags(count, rows, batch)]
    pairs = dk.asarray(np.flatnonzero(np.tri(count + 1, k=-1)))

    def layers(params: list, x: dk.Array) -> dk.Array:
        for w, b in zip(params[::2], params[1::2]):
            x = dk.relu(dk.matmul(x, w) + b)
        return x

    def loss(params: list, pooled: dk.Array, dense: dk.Array, clicks: dk.Array) -> dk.Array:
        bottom = layers(params[:6], dense)
        vectors = dk.concatenate([bottom, pooled], 1).reshape(batch, -1, width)
        products = dk.take((vectors @ vectors.mT).reshape(batch, -1), pairs, 1)
        hidden = layers(params[6:10], dk.concatenate([bottom, products], 1))
        logits = (hidden @ params[10] + params[11])[:, 0]
        return dk.mean(dk.softplus(logits) - clicks * logits)

    @dk.jit
    def update(params: list, bags: list, samples: list) -> list:
        gradients, d_pooled = dk.grad(loss, (0, 1))(params, tables(*bags), *samples)
        tables.step(d_pooled, *bags)
        return [value - 0.01 * slope for value, slope in zip(params, gradients)]

    def step() -> dk.Array:
        params[:] = update(params, bags, samples)
        return params[7]

    return step


def sharded_step(count: int, rows: int, width: int, batch: int, optimizer: str) -> Call:
    from mpi4py import MPI

    tables = dk.embedding.ShardedEmbedding(
        [(rows, width)] * count, MPI.COMM_WORLD, optimizer=getattr(dk.embedding, optimizer)()
    )
    return training_step(tables, count, rows, width, batch)


def convolution(problem: str, nodes: int, passes: str = "forward") -> Call:
    channelwise = problem in workloads.CHANNELWISE
    build = o3.ChannelwiseTensorProduct if channelwise else o3.FullyConnectedTensorProduct
    tp = build(
        *{**workloads.CHANNELWISE, **workloads.FULLY_CONNECTED}[problem], shared_weights=False
    )
    rows, cols, _ = workloads.regular_graph(nodes)
    graph, edges, conv = o3.Graph(rows, cols, nodes), len(rows), o3.TensorProductConv(tp)
    shapes = [
        (nodes, tp.irreps_in1.dim),
        (edges, tp.irreps_in2.dim),
        (edges, tp.weight_numel),
        (nodes, tp.irreps_out.dim),
    ]
    *inputs, grad = _normal(*shapes)
    if passes == "forward":
        return lambda: conv(*inputs, graph)

    def recorded() -> Any:
        return dk.vjp(lambda *traced: conv(*traced, graph), *inputs)[1]

    if passes == "both":
        return lambda: recorded()(grad)[1]
    pullback = recorded()
    return lambda: pullback(grad)[1]


def contraction(nodes: int) -> Call:
    layer = o3.SymmetricContraction(*workloads.CONTRACTION)
    x, w = _normal((nodes, 128, 16), layer.weight_shape)
    species = dk.asarray(np.arange(nodes) % layer.num_elements)
    return lambda: layer(x, w, species)


def chain(size: int) -> Call:
    x, y = _normal((size,), (size,))
    compiled = dk.jit(functools.partial(workloads.chain, dk))
    return lambda: compiled(x, y)


_network_loss = functools.partial(workloads.network_loss, dk)


def network_step(batch: int) -> Call:
    *params, x, y = _normal(*workloads.network_shapes(batch))
    step = dk.jit(functools.partial(workloads.network_step, dk.grad, _network_loss))
    return lambda: step(params, x, y)[-2]


def network(batch: int) -> Call:
    *params, x, y = _normal(*workloads.network_shapes(batch))
    return lambda: _network_loss(params, x, y)


def network_jvp(batch: int) -> Call:
    """Along every parameter."""
    *params, x, y = _normal(*workloads.network_shapes(batch))
    tangents = [dk.cos(each) for each in params]
    return lambda: dk.jvp(lambda p: _network_loss(p, x, y), (params,), (tangents,))[0]


def per_sample_gradients(batch: int, width: int) -> Call:
    *params, x, y = _normal(*workloads.network_shapes(batch, width))
    gradients = dk.jit(dk.vmap(dk.grad(_network_loss), (None, 0, 0)))
    return lambda: gradients(params, x, y)[2]


def looped_gradients(batch: int, width: int, jit: bool) -> Call:
    *params, x, y = _normal(*workloads.network_shapes(batch, width))
    gradient = dk.jit(dk.grad(_network_loss)) if jit else dk.grad(_network_loss)
    examples = list(zip(x, y))
    return lambda: [dk.stack(each) for each in zip(*(gradient(params, *e) for e in examples))][2]


def deep_gradient(batch: int, checkpointed: bool, jit: bool) -> Call:
    """Of 32 layers of width 256, in blocks of 4."""
    x, *weights = _normal((batch, 256), *[(256, 256)] * 32)

    def block(x: Any, four: list) -> Any:
        for w in four:
            x = dk.tanh(dk.matmul(x, w))
        return x

    def loss(weights: list, x: Any) -> Any:
        for first in range(0, 32, 4):
            x = (dk.checkpoint(block) if checkpointed else block)(x, weights[first : first + 4])
        return dk.mean(dk.square(x))

    weights = [dk.multiply(w, 1 / 16) for w in weights]
    gradient = dk.jit(dk.grad(loss)) if jit else dk.grad(loss)
    return lambda: gradient(weights, x)[0]


def small_ops(count: int, jit: bool = True) -> Call:
    """Every other op is one that nothing fuses with."""
    (x,) = _normal((4, 4))

    def function(x: Any) -> Any:
        for number in range(count):
            x = dk.softmax(x) if number % 2 else dk.tanh(x)
        return x

    compiled = dk.jit(function) if jit else function
    return lambda: compiled(x)


def lowering(layers: int) -> Call:
    """Tracing, the passes, the program and one run, for a gradient through many layers."""
    x, w = _normal((4, 4), (4, 4))

    def loss(w: Any, x: Any) -> Any:
        for _ in range(layers):
            x = dk.tanh(x @ w * 0.1 + x)
        return dk.sum(x)

    return lambda: dk.jit(dk.grad(loss))(w, x)


def first_sevennet_step(repeats: list[int], checkpoint: str) -> Call:
    """With a new calculator each time, so that it traces and lowers."""
    from dpkernels.atomistic import SevenNet, SevenNetCalculator

    atoms, model = workloads.rock_salt(repeats), SevenNet.load(checkpoint)
    step = workloads.Stepping(atoms)

    def first_step() -> np.ndarray:
        atoms.calc = SevenNetCalculator(model)
        return step()

    return first_step


def eager_sevennet(repeats: list[int], checkpoint: str) -> Call:
    return sevennet(repeats, checkpoint, jit=False)


def sevennet(repeats: list[int], checkpoint: str, **options: object) -> Call:
    from dpkernels.atomistic import SevenNetCalculator

    atoms = workloads.rock_salt(repeats)
    atoms.calc = SevenNetCalculator(checkpoint, **options)
    return workloads.Stepping(atoms)


def mace(repeats: list[int], checkpoint: str, **options: object) -> Call:
    from dpkernels.atomistic import MACECalculator

    atoms = workloads.silicon(repeats)
    atoms.calc = MACECalculator(checkpoint, **options)
    return workloads.Stepping(atoms)


def sevennet_dynamics(repeats: list[int], checkpoint: str, steps: int) -> Call:
    from ase.units import fs

    from dpkernels.atomistic import SevenNetCalculator, dynamics

    atoms = workloads.warm(workloads.rock_salt(repeats))
    frames = dynamics(SevenNetCalculator(checkpoint), atoms, 10**9, fs, every=steps)
    return lambda: next(frames).get_forces()


def sevennet_dynamics_in_ase(repeats: list[int], checkpoint: str, steps: int) -> Call:
    from ase.md import VelocityVerlet
    from ase.units import fs

    from dpkernels.atomistic import SevenNetCalculator

    atoms = workloads.warm(workloads.rock_salt(repeats))
    atoms.calc, integrator = SevenNetCalculator(checkpoint), VelocityVerlet(atoms, fs)

    def frame() -> np.ndarray:
        integrator.run(steps)
        return atoms.get_forces()

    return frame


def sevennet_batch(structures: int, checkpoint: str) -> Call:
    from dpkernels.atomistic import SevenNetCalculator

    calculator, crystals = SevenNetCalculator(checkpoint), workloads.small_crystals(structures)
    return lambda: calculator.evaluate(crystals)[0]["forces"]


def sevennet_as_many(structures: int, checkpoint: str) -> Call:
    """One structure with about as many atoms as the batch."""
    cells = round(sum(map(len, workloads.small_crystals(structures))) / 8 / 64)
    step = sevennet([8, 8, cells], checkpoint) if cells else sevennet([1, 1, 1], checkpoint)
    return lambda: step().shape and None


def tutorial(name: str, length: int, checked: bool = True) -> Call:
    from benchmarks.tutorials import launcher

    shapes = {"muladd": (length**2,), "row_norms": (length, length)}
    return launcher(name, checked, *_normal(shapes[name]))


def top_k(rows: int, size: int, k: int) -> Call:
    (x,) = _normal((rows, size))
    return lambda: dk.top_k(x, min(k, size))[0]


def of_a_vector(name: str, size: int) -> Call:
    (x,) = _normal((size,))
    return functools.partial(getattr(dk, name), x)


def random_normal(size: int) -> Call:
    key = dk.random.key(0)
    return lambda: dk.random.normal(key, size).shape and None


def cross_entropy(size: int) -> Call:
    (x,), labels = _normal((size, size)), dk.asarray(workloads.labels((size,), size))
    gradient = dk.value_and_grad(lambda x: dk.sum(dk.nn.cross_entropy(x, labels)))
    return lambda: gradient(x)[1]


def adam(count: int) -> Call:
    params, optimizer = _normal(*workloads.optimizer_shapes(count)), dk.optim.adam(0.1)
    gradients, run = [dk.cos(each) for each in params], [params, optimizer.init(params)]

    @dk.jit
    def update(params: list, state: tuple, gradients: list) -> tuple:
        updates, state = optimizer.update(gradients, state)
        return dk.optim.apply_updates(params, updates), state

    def step() -> dk.Array:
        run[:] = update(*run, gradients)
        return run[0][0]

    return step


def adam_in_place(count: int) -> Call:
    """As torch's is."""
    params, optimizer = _normal(*workloads.optimizer_shapes(count)), dk.optim.adam(0.1)
    gradients, state = [dk.cos(each) for each in params], optimizer.init(params)

    @dk.jit
    def update(gradients: list) -> None:
        updates, following = optimizer.update(gradients, state)
        for value, change in zip(params, updates):
            value += change
        dk.tree_map(lambda old, new: old.__setitem__(..., new), state, following)

    return lambda: update(gradients) or params[0]


def transformer_step(batch: int) -> Call:
    from examples.train_transformer import training_step

    params, windows = dk.tree_map(dk.asarray, workloads.small_gpt2(batch))
    optimizer = dk.optim.chain(dk.optim.clip_by_global_norm(1.0), dk.optim.adamw(1e-3))
    compiled, run = dk.jit(functools.partial(training_step, optimizer)), [params]
    run.append(optimizer.init(params))

    def step() -> dk.Array:
        *run[:], _ = compiled(*run, windows)
        return run[0]["wpe.weight"]

    return step


def gpt2(tokens: int) -> Call:
    """The likeliest continuation; or, for no further tokens, the logits of 128 given ones."""
    from examples import continue_text
    from helpers.networks.gpt2 import continued, logits

    params, config = continue_text.pretrained(workloads.PUBLISHED_GPT2)
    if tokens:
        return lambda: np.array([*continued(params, config["n_head"], workloads.PROMPT, tokens)])
    given, compiled = dk.asarray(workloads.labels((1, 128), 50257)), dk.jit(logits, 1)
    return lambda: compiled(params, config["n_head"], given)


def program(name: str, scale: int) -> Call:
    row_max, bordered = functools.partial(dk.max, axis=1, keepdims=True), lambda x: dk.pad(x, 1)
    solve = functools.partial(dk.linalg.solve_triangular, lower=True)
    lib = programs.Library(dk, dk.grad, dk.scan, dk.erf, row_max, dk.softmax, bordered, solve)
    return programs.call(lib, name, scale, dk.jit, dk.asarray)


def with_precision(function: str, precision: str, **parameters: object) -> Call:
    inner = globals()[function](**parameters)

    @functools.wraps(inner, assigned=("cycle",), updated=())
    def call() -> object:
        with dk.matmul_precision(precision):
            return inner()

    return call
