"""The peers' side of each workload. It runs in an environment with PyTorch, on its GPU if any."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks import programs, sparse, workloads

Call = Callable[[], Any]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


_unfinished: list[Any] = []  # JAX's last result


def synchronize() -> None:
    while _unfinished:
        _unfinished.pop().block_until_ready()
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def to_host(result: Any) -> np.ndarray:
    return result.detach().cpu().numpy() if torch.is_tensor(result) else result


def _compiled(function: Callable[..., Any], eager: bool = False) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, disable=eager)


def _jax() -> Any:
    """In float32 throughout, as the others: its default rounds a product's inputs to 10 bits."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")
    return jax


def _upload(host: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(host).to(DEVICE)


def _normal(*shapes: tuple[int, ...]) -> list[torch.Tensor]:
    return [workloads.normal(shape, seed, _upload, torch.cat) for seed, shape in enumerate(shapes)]


def copy(nbytes: int) -> Call:
    """A copy that moves `nbytes` in all, reads and writes together."""
    (source,) = _normal((nbytes // 8,))
    target = torch.empty_like(source)
    return lambda: target.copy_(source).shape and None


def swiglu(size: int) -> Call:
    x, gate = _normal((size,), (size,))
    return lambda: x * torch.nn.functional.silu(gate)


def softmax(size: int) -> Call:
    (x,) = _normal((size, size))
    return lambda: torch.softmax(x, -1)


def layer_norm(size: int) -> Call:
    x, weight, bias = _normal((size, size), (size,), (size,))
    return lambda: torch.nn.functional.layer_norm(x, (size,), weight, bias)


def total(size: int) -> Call:
    return _normal((size,))[0].sum


def _dense_lookup(rows: int, width: int, bags: int) -> tuple[Callable[[Any], Any], list[Any]]:
    import fbgemm_gpu  # noqa: F401

    indices, offsets = map(_upload, workloads.uniform_bags(rows, bags))
    tables = (
        torch.tensor([0]),
        torch.tensor([0, width]).int(),
        width,
        width,
        torch.tensor([0, rows]),
        rows.bit_length(),
    )
    look_up = torch.ops.fbgemm.dense_embedding_codegen_lookup_function
    return lambda weights: look_up(weights, *tables, indices, offsets, 0, None, None), _normal(
        (rows * width,), (bags, width)
    )


def lookup(rows: int, width: int, bags: int) -> Call:
    look_up, (weights, _) = _dense_lookup(rows, width, bags)
    return lambda: look_up(weights)


def lookup_gradient(rows: int, width: int, bags: int) -> Call:
    look_up, (weights, grad) = _dense_lookup(rows, width, bags)
    return lambda: torch.autograd.grad(look_up(weights.requires_grad_()), weights, grad)[0]


def bag(rows: int, width: int, bags: int) -> Call:
    (weight,), (indices, offsets) = (
        _normal((rows, width)),
        map(_upload, workloads.uniform_bags(rows, bags)),
    )
    return lambda: torch.nn.functional.embedding_bag(
        indices, weight, offsets, mode="sum", include_last_offset=True
    )


def _fused_tables(count: int, rows: int, width: int, optimizer: str) -> torch.nn.Module:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as split
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    specs = [(rows, width, split.EmbeddingLocation.HOST, split.ComputeDevice.CPU)] * count
    return split.SplitTableBatchedEmbeddingBagsCodegen(specs, optimizer=EmbOptimType[optimizer])


def table_step(count: int, rows: int, width: int, batch: int, optimizer: str) -> Call:
    assert optimizer == "RowwiseAdagrad"
    tables = _fused_tables(count, rows, width, "EXACT_ROWWISE_ADAGRAD")
    indices, offsets = map(_upload, workloads.zipf_bags(count, rows, batch))
    (grad,) = _normal((batch, count * width))
    matrices = tables.split_embedding_weights()
    for matrix in matrices:
        matrix.copy_(_normal((rows, width))[0] * 0.01)
    return lambda: tables(indices, offsets).backward(grad) or matrices[0]


def _one_table(count: int, rows: int, width: int, batch: int) -> tuple[torch.nn.Module, Call]:
    """All tables as one, which is torch's fastest form, and its lookup."""
    table = torch.nn.EmbeddingBag(
        count * rows, width, mode="sum", sparse=True, include_last_offset=True, device=DEVICE
    )
    indices, offsets = workloads.zipf_bags(count, rows, batch)
    indices = indices + np.repeat(np.arange(count) * rows, len(indices) // count)
    return table, functools.partial(table, _upload(indices), _upload(offsets))


def sparse_step(count: int, rows: int, width: int, batch: int, optimizer: str) -> Call:
    table, look_up = _one_table(count, rows, width, batch)
    table.weight.data.view(count, rows, width)[:] = _normal((rows, width))[0] * 0.01
    kind = {"Adagrad": torch.optim.Adagrad, "Adam": torch.optim.SparseAdam}[optimizer]
    rule = kind(table.parameters(), eps=1e-8)
    grad = _normal((batch, count, width))[0].transpose(0, 1).reshape(-1, width)

    def step() -> torch.Tensor:
        rule.zero_grad()
        look_up().backward(grad)
        rule.step()
        return table.weight.data[:rows]

    return step


def sparse_operator(name: str, batch: int) -> Call:
    import fbgemm_gpu  # noqa: F401

    op = getattr(torch.ops.fbgemm, name).default
    given = torch.utils._pytree.tree_map_only(np.ndarray, _upload, sparse.arguments(name, batch))
    if isinstance(op(*given), tuple):
        return lambda: op(*given)[sparse.OPERATORS[name]]
    return lambda: op(*given)


def serving_lookup(rows: int, width: int, bags: int, bits: int, as_operator: bool = False) -> Call:
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
    from fbgemm_gpu.split_embedding_configs import SparseType

    spec = ("", rows, width, SparseType[f"INT{bits}"], inference.EmbeddingLocation.HOST)
    tables = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        [spec],
        device="cpu",
        output_dtype=SparseType.FP32,
        bounds_check_mode=inference.BoundsCheckMode.NONE,
    )
    tables.initialize_weights()
    tables.split_embedding_weights(False)[0][0].copy_(
        _upload(sparse.serving_rows(rows, width, bits))
    )
    batch = [_upload(x).int() for x in workloads.uniform_bags(rows, bags)]
    return lambda: tables(*batch)


def padding(rows: int, most: int, width: int) -> Call:
    import fbgemm_gpu  # noqa: F401

    offsets = workloads.jagged_offsets(rows, most)
    (values,), placed = _normal((int(offsets[-1]), width)), [_upload(offsets)]
    return lambda: torch.ops.fbgemm.jagged_to_padded_dense(values, placed, [most])


def dlrm_step(count: int, rows: int, width: int, batch: int, eager: bool = False) -> Call:
    """With FBGEMM's fused tables on the CPU."""
    start, (weights, *samples) = (
        _normal((rows, width))[0] * 0.01,
        workloads.dlrm(count, width, batch),
    )
    params, (dense, clicks) = [_upload(x).requires_grad_() for x in weights], map(_upload, samples)
    pairs = _upload(np.flatnonzero(np.tri(count + 1, k=-1)))
    if DEVICE == "cpu":
        tables = _fused_tables(count, rows, width, "EXACT_SGD")
        look_up = functools.partial(tables, *map(_upload, workloads.zipf_bags(count, rows, batch)))
        matrices, optimizer = tables.split_embedding_weights(), torch.optim.SGD(params, 0.01)
    else:
        tables, look_up = _one_table(count, rows, width, batch)
        matrices = tables.weight.data.split(rows)
        optimizer = torch.optim.SGD([{"params": params}, {"params": tables.parameters()}], 0.01)
    for matrix in matrices:
        matrix.copy_(start)

    def layers(params: list, x: torch.Tensor) -> torch.Tensor:
        for w, b in zip(params[::2], params[1::2]):
            x = torch.addmm(b, x, w).relu_()
        return x

    @functools.partial(_compiled, eager=eager)
    def loss(pooled: torch.Tensor) -> torch.Tensor:
        bottom = layers(params[:6], dense)
        if DEVICE == "cuda":
            pooled = pooled.view(count, batch, width).transpose(0, 1)
        vectors = torch.cat([bottom[:, None], pooled.view(batch, count, width)], 1)
        products = torch.bmm(vectors, vectors.mT).flatten(1).index_select(1, pairs)
        hidden = layers(params[6:10], torch.cat([bottom, products], 1))
        logits = torch.addmm(params[11], hidden, params[10])[:, 0]
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, clicks)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss(look_up()).backward()
        optimizer.step()
        return params[7]

    return step


def _description(problem: str) -> tuple[Any, Any, Any, list]:
    from e3nn import o3

    first, second, third = map(
        o3.Irreps, {**workloads.CHANNELWISE, **workloads.FULLY_CONNECTED}[problem]
    )
    pairs = [
        (i, j, mul, out)
        for i, (mul, a) in enumerate(first)
        for j, (_, b) in enumerate(second)
        for out in a * b
    ]
    if problem in workloads.FULLY_CONNECTED:
        paths = sorted(
            (i, j, k, "uvw", True)
            for i, j, _, out in pairs
            for k, (_, ir) in enumerate(third)
            if ir == out
        )
        return first, second, third, paths
    kept = sorted(
        (pair for pair in pairs if pair[3] in third), key=lambda pair: (pair[3].l, pair[3].p)
    )
    outputs = o3.Irreps([(mul, out) for _, _, mul, out in kept])
    return first, second, outputs, [(i, j, k, "uvu", True) for k, (i, j, _, _) in enumerate(kept)]


def _passes(function: Callable[..., Any], tp: Any, nodes: int, edges: int, passes: str) -> Call:
    shapes = [
        (nodes, tp.irreps_in1.dim),
        (edges, tp.irreps_in2.dim),
        (edges, tp.weight_numel),
        (nodes, tp.irreps_out.dim),
    ]
    *inputs, grad = _normal(*shapes)
    if passes == "forward":
        return lambda: function(*inputs)
    inputs = [each.requires_grad_() for each in inputs]
    if passes == "both":
        return lambda: torch.autograd.grad(function(*inputs), inputs, grad)[1]
    out = function(*inputs)
    return lambda: torch.autograd.grad(out, inputs, grad, retain_graph=True)[1]


def convolution(problem: str, nodes: int, passes: str = "forward") -> Call:
    from e3nn import o3

    tp = o3.TensorProduct(*_description(problem), shared_weights=False, internal_weights=False).to(
        DEVICE
    )
    rows, cols, _ = map(_upload, workloads.regular_graph(nodes))

    def convolve(x: torch.Tensor, y: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(nodes, tp.irreps_out.dim).index_add_(0, rows, tp(x[cols], y, w))

    return _passes(convolve, tp, nodes, len(rows), passes)


def open_equivariance(
    problem: str, nodes: int, deterministic: bool, passes: str = "forward"
) -> Call:
    import openequivariance as oeq

    *irreps, paths = _description(problem)
    tp = oeq.TPProblem(
        *(oeq.Irreps(str(each)) for each in irreps),
        paths,
        shared_weights=False,
        internal_weights=False,
    )
    conv = oeq.TensorProductConv(tp, torch_op=True, deterministic=deterministic)
    graph = list(map(_upload, workloads.regular_graph(nodes)))[: 2 + deterministic]
    return _passes(lambda x, y, w: conv(x, y, w, *graph), tp, nodes, len(graph[0]), passes)


def contraction(nodes: int) -> Call:
    from e3nn import o3
    from mace.modules.symmetric_contraction import SymmetricContraction

    irreps_in, irreps_out, correlation, elements = workloads.CONTRACTION
    layer = SymmetricContraction(
        o3.Irreps(irreps_in),
        o3.Irreps(irreps_out),
        correlation,
        num_elements=elements,
        use_reduced_cg=False,
    )
    weights = [
        each
        for part in layer.requires_grad_(False).contractions
        for each in (part.weights_max, *part.weights)
    ]
    counts = [each.shape[1] for each in weights]
    x, joined = _normal((nodes, 128, 16), (elements, sum(counts), 128))
    for each, values in zip(weights, joined.split(counts, 1)):
        each.copy_(values)
    species = torch.eye(elements)[torch.arange(nodes) % elements]
    return lambda: layer(x, species)


def chain(size: int) -> Call:
    x, y = _normal((size,), (size,))
    return functools.partial(_compiled(functools.partial(workloads.chain, torch)), x, y)


def network_step(batch: int) -> Call:
    """As torch is written: fused layers, and the update in one call for all parameters."""
    *params, x, y = _normal(*workloads.network_shapes(batch))

    def loss(params: list) -> torch.Tensor:
        hidden = x
        for layer, (w, b) in enumerate(zip(params[::2], params[1::2])):
            hidden = torch.addmm(b, hidden, w, alpha=len(w) ** -0.5)
            hidden = torch.tanh(hidden) if layer < 2 else hidden
        return torch.nn.functional.mse_loss(hidden, y)

    @_compiled
    def step() -> list:
        return torch._foreach_add(params, torch.func.grad(loss)(params), alpha=-0.1)

    return lambda: step()[-2]


def per_sample_gradients(batch: int, width: int) -> Call:
    *params, x, y = _normal(*workloads.network_shapes(batch, width))
    loss = functools.partial(workloads.network_loss, torch)
    gradients = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
    return lambda: gradients(params, x, y)[2]


def jax_network_step(batch: int) -> Call:
    jax = _jax()
    *params, x, y = (
        jax.numpy.asarray(to_host(each)) for each in _normal(*workloads.network_shapes(batch))
    )
    loss = functools.partial(workloads.network_loss, jax.numpy)
    compiled = jax.jit(functools.partial(workloads.network_step, jax.grad, loss))

    def step() -> Any:
        _unfinished[:] = [compiled(params, x, y)[-2]]
        return _unfinished[0]

    return step


def sevennet_with_oeq(repeats: list[int], checkpoint: str) -> Call:
    return sevennet(repeats, checkpoint, enable_oeq=True)


def sevennet(repeats: list[int], checkpoint: str, **options: bool) -> Call:
    from sevenn.calculator import SevenNetCalculator

    atoms = workloads.rock_salt(repeats)
    atoms.calc = SevenNetCalculator(checkpoint, device=DEVICE, **options)
    return workloads.Stepping(atoms)


def mace(repeats: list[int], checkpoint: str, **options: object) -> Call:
    from mace.calculators import MACECalculator

    atoms = workloads.silicon(repeats)
    atoms.calc = MACECalculator(checkpoint, device=DEVICE, default_dtype="float32", **options)
    return workloads.Stepping(atoms)


def symmetrix(repeats: list[int], checkpoint: str) -> Call:
    from symmetrix import Symmetrix

    atoms, converted = workloads.silicon(repeats), checkpoint.replace(".model", ".json")
    atoms.calc = Symmetrix(converted, dtype="float32", execution_profile="speed")
    return workloads.Stepping(atoms)


def product(size: int, dtype: str, precision: str = "float32") -> Call:
    a, b = (x.to(getattr(torch, dtype)) for x in _normal((size, size), (size, size)))

    def call() -> torch.Tensor:
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        out = a @ b
        torch.backends.cuda.matmul.allow_tf32 = False
        return out

    return call


def attention(length: int, dtype: str = "float32", gradient: bool = False, way: str = "") -> Call:
    """By torch's fused kernel of that name, or of its own choice."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    *given, pull = (x.to(getattr(torch, dtype)) for x in _normal(*[(1, 8, length, 64)] * 4))
    given = [each.requires_grad_(gradient) for each in given]

    def call() -> torch.Tensor:
        with sdpa_kernel(getattr(SDPBackend, way)) if way else contextlib.nullcontext():
            out = torch.nn.functional.scaled_dot_product_attention(*given, is_causal=True)
        return torch.autograd.grad(out, given, pull)[1] if gradient else out

    return call


def resnet(eager: bool = False) -> Call:
    from transformers import ResNetForImageClassification

    model = (
        ResNetForImageClassification.from_pretrained(workloads.PUBLISHED_RESNET).to(DEVICE).eval()
    )
    (picture,), logits = _normal((1, 3, 224, 224)), _compiled(lambda x: model(x).logits, eager)
    return torch.inference_mode()(lambda: logits(picture))


def small_cnn(batch: int, eager: bool = False) -> Call:
    x, *weights = _normal((batch, 1, 28, 28), *workloads.SMALL_CNN)
    weights, nn = [each.requires_grad_() for each in weights], torch.nn.functional
    torch.backends.cudnn.allow_tf32 = False

    def loss(weights: list[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        for weight in weights[:-1]:
            x = nn.max_pool2d(torch.relu(nn.conv2d(x, weight, padding=1)), 2)
        return torch.mean((x.reshape(batch, -1) @ weights[-1]) ** 2)

    compiled = _compiled(loss, eager)
    return lambda: torch.autograd.grad(compiled(weights, x), weights)[0]


def top_k(rows: int, size: int, k: int) -> Call:
    (x,) = _normal((rows, size))
    return lambda: torch.topk(x, k)[0]


def of_a_vector(name: str, size: int) -> Call:
    (x,) = _normal((size,))
    return functools.partial(getattr(torch, name), x, 0)


def random_normal(size: int) -> Call:
    return lambda: torch.randn(size, device=DEVICE).shape and None


def cross_entropy(size: int) -> Call:
    x, labels = _normal((size, size))[0].requires_grad_(), _upload(workloads.labels((size,), size))
    loss = functools.partial(torch.nn.functional.cross_entropy, x, labels, reduction="sum")
    return lambda: torch.autograd.grad(loss(), x)[0]


def adam(count: int) -> Call:
    params = _normal(*workloads.optimizer_shapes(count))
    for each in params:
        each.grad = torch.cos(each)
    optimizer = torch.optim.Adam(params, 0.1, fused=True)
    return lambda: optimizer.step() or params[0]


def transformer_step(batch: int, eager: bool = False) -> Call:
    """With torch's fused attention, activation, linear layers and optimizer."""
    functional, (start, windows) = torch.nn.functional, workloads.small_gpt2(batch)
    params = {name: _upload(value).requires_grad_() for name, value in start.items()}
    optimizer = torch.optim.AdamW(params.values(), 1e-3, weight_decay=1e-4, fused=True)
    tokens, labels = _upload(windows[:, :-1].copy()), _upload(windows[:, 1:].ravel())

    def norm(name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, (128,), params[f"{name}.weight"], params[f"{name}.bias"])

    def linear(name: str, x: torch.Tensor) -> torch.Tensor:
        return torch.addmm(params[f"{name}.bias"], x, params[f"{name}.weight"])

    @functools.partial(_compiled, eager=eager)
    def loss() -> torch.Tensor:
        x = functional.embedding(tokens, params["wte.weight"]) + params["wpe.weight"]
        x = x.flatten(0, 1)
        for n in range(3):
            mixed = linear(f"h.{n}.attn.c_attn", norm(f"h.{n}.ln_1", x)).view(batch, 64, 3, 4, 32)
            q, k, v = (each.transpose(1, 2) for each in mixed.unbind(2))
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + linear(f"h.{n}.attn.c_proj", attended.transpose(1, 2).reshape(x.shape))
            hidden = linear(f"h.{n}.mlp.c_fc", norm(f"h.{n}.ln_2", x))
            x = x + linear(f"h.{n}.mlp.c_proj", functional.gelu(hidden, approximate="tanh"))
        return functional.cross_entropy(norm("ln_f", x) @ params["wte.weight"].T, labels)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(params.values(), 1.0)
        optimizer.step()
        return params["wpe.weight"]

    return step


def gpt2(tokens: int) -> Call:
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(workloads.PUBLISHED_GPT2).to(DEVICE).eval()
    given = _upload(np.array([workloads.PROMPT]) if tokens else workloads.labels((1, 128), 50257))
    options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}

    @torch.inference_mode()
    def call() -> torch.Tensor:
        return model.generate(given, **options)[0, -tokens:] if tokens else model(given).logits

    return call


def torch_program(name: str, scale: int) -> Call:
    lib = programs.Library(
        torch,
        torch.func.grad,
        None,
        torch.erf,
        lambda x: torch.amax(x, 1, keepdim=True),
        lambda x: torch.softmax(x, -1),
        lambda x: torch.nn.functional.pad(x, (1, 1, 1, 1)),
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=False),
    )
    return programs.call(lib, name, scale, _compiled, _upload)


def jax_program(name: str, scale: int) -> Call:
    jax = _jax()
    lib = programs.Library(
        jax.numpy,
        jax.grad,
        jax.lax.scan,
        jax.lax.erf,
        lambda x: x.max(1, keepdims=True),
        jax.nn.softmax,
        lambda x: jax.numpy.pad(x, 1),
        lambda a, b: jax.scipy.linalg.solve_triangular(a, b, lower=True),
    )
    run = programs.call(lib, name, scale, jax.jit, jax.numpy.asarray)

    def call() -> Any:
        _unfinished[:] = [run()]
        return _unfinished[0]

    return call
