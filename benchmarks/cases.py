"""What is compared with what, and the ratio of times (theirs over ours) that we aim for."""

import math
from typing import Any, NamedTuple

from benchmarks import programs, sparse, workloads


class Entry(NamedTuple):
    label: str
    side: str  # "ours", "current" (ours on the current stack) or "peers"
    function: str
    parameters: dict[str, Any]
    target: float | None = None
    same_result: bool = True


class Case(NamedTuple):
    name: str
    function: str
    parameters: dict[str, Any]
    others: list[Entry]
    memory: bool = False
    tolerance: float = 1e-3  # of a difference in results, beside the largest magnitude


def _case(
    name: str, function: str, parameters: dict[str, Any], *others: tuple, memory: bool = False
) -> Case:
    """Each other is (label, target), then optionally a side, a function and changed parameters."""
    entries = []
    for label, target, *rest in others:
        side, theirs, changes = (*rest, *("peers", function, {})[len(rest) :])
        resized = any(name in parameters for name in changes)
        merged = changes if theirs == "copy" else {**parameters, **changes}
        entries.append(Entry(label, side, theirs, merged, target, not resized))
    return Case(name, function, parameters, entries, memory)


_16M = 2**24
_TRAINING = {"count": 26, "rows": 100_000, "width": 128, "batch": 2048}
_SEVENNET = {"repeats": [3, 3, 3], "checkpoint": "build/sevennet/sevennet-0.pth"}
_CURRENT = ("current stack", None, "current")


def _sevennet(repeats: list[int], jit: bool, *others: tuple, memory: bool = False) -> Case:
    atoms = 8 * math.prod(repeats)
    name = f"{'jit: ' * jit}SevenNet-0, {atoms:,} atoms"
    parameters = {**_SEVENNET, "repeats": repeats}
    function = "sevennet" if jit else "eager_sevennet"
    return _case(name, function, parameters, *others, memory=memory)


def _mace(repeats: list[int], *others: tuple) -> Case:
    name = f"jit: MACE, {8 * math.prod(repeats):,} atoms"
    parameters = {"repeats": repeats, "checkpoint": "build/mace/mpa.model"}
    return _case(name, "mace", parameters, *others, memory=True)


_DLRM = _case(
    "jit: a DLRM's step",
    "dlrm_step",
    _TRAINING,
    ("torch.compile", 1.5),
    ("torch", None, "peers", "dlrm_step", {"eager": True}),
)
_HASHED = [
    _case(
        f"hashed lookup and Adagrad, 10M ids, {name}",
        "keyed_step",
        {
            "count": 26,
            "rows": 384_616,
            "width": 64,
            "batch": 2048,
            "skewed": skewed,
            "kind": "hashed",
        },
        ("our plain tables", 1 / 1.5, "ours", "keyed_step", {"kind": "plain"}),
        *[("evicting", None, "ours", "keyed_step", {"kind": "evicting"})] * skewed,
    )
    for name, skewed in (("Zipf", True), ("uniform", False))
]
_NETWORK_STEP = _case(
    "jit: a training step",
    "network_step",
    {"batch": 256},
    ("torch.compile", 1),
    ("jax.jit", 1, "peers", "jax_network_step"),
)
_SEVENN = ("peers", "sevennet")
_OEQ = ("peers", "sevennet_with_oeq")
_COMPILING = [
    _case(
        "jit: 100 small ops",
        "small_ops",
        {"count": 100, "jit": True},
        ("without jit", None, "ours", "small_ops", {"jit": False}),
        ("one eager op", None, "ours", "small_ops", {"count": 1, "jit": False}),
    ),
    _case(
        "jit: tracing 40 layers",
        "lowering",
        {"layers": 40},
        ("400 layers", None, "ours", "lowering", {"layers": 400}),
    ),
]


_TRANSFORMING = [
    _case(
        "jvp of a network",
        "network_jvp",
        {"batch": 256},
        ("the plain call", 0.333, "ours", "network"),
    ),
    _case(
        "per-sample gradients, w = 32",
        "per_sample_gradients",
        {"batch": 64, "width": 32},
        ("our loop", 10, "ours", "looped_gradients", {"jit": False}),
        ("our loop, over jit", 10, "ours", "looped_gradients", {"jit": True}),
    ),
    _case(
        "per-sample gradients, w = 512",
        "per_sample_gradients",
        {"batch": 64, "width": 512},
        ("torch.func", 1),
    ),
    *(
        _case(
            f"{'jit: ' * jit}32 layers, checkpointed",
            "deep_gradient",
            {"batch": 8192, "checkpointed": True, "jit": jit},
            ("all kept", 0.667, "ours", "deep_gradient", {"checkpointed": False}),
            memory=True,
        )
        for jit in (False, True)
    ),
    _case(
        "grad(jit(f)) of a network",
        "network_gradient",
        {"batch": 256, "order": "grad(jit(f))"},
        ("jit(grad(f))", 1 / 1.3, "ours", "network_gradient", {"order": "jit(grad(f))"}),
        ("grad(f)", None, "ours", "network_gradient", {"order": "grad(f)"}),
    ),
    _case(
        "first call: scan's gradient, 10,000",
        "first_scan_gradient",
        {"steps": 10_000},
        ("100 steps", None, "ours", "first_scan_gradient", {"steps": 100}),
    ),
    _case(
        "jit: 1,000 wave steps, checkpointed",
        "wave_gradient",
        {"steps": 1000, "side": 128, "checkpointed": True},
        ("all kept", None, "ours", "wave_gradient", {"checkpointed": False}),
        memory=True,
    ),
]


def _attention(target: float | None) -> Case:
    return _case(
        "causal attention, length 2,048",
        "attention",
        {"length": 2048},
        ("torch", target),
        ("the tutorial's kernel", None, "ours", "tutorial_attention"),
        ("length 8,192", None, "ours", "attention", {"length": 8192}),
        memory=True,
    )


def _beside_torch(
    name: str, function: str, parameters: dict[str, Any], target: float | None
) -> Case:
    eager = ("torch", target, "peers", function, {"eager": True})
    return _case(name, function, parameters, ("torch.compile", None), eager)


_SMALL_CNN = _beside_torch("jit: a small CNN's gradient", "small_cnn", {"batch": 128}, None)
_HALF = {"size": 4096, "dtype": "float16"}
_ON_MATRIX_UNITS = [
    _case("float16 product, 4,096", "product", _HALF, ("torch", 0.95)),
    _case(
        "TF32 product, 4,096",
        "product",
        {**_HALF, "dtype": "float32", "precision": "tf32"},
        ("torch", 0.95),
    ),
    _case(
        "float16 product in tiles, 4,096",
        "tiled_product",
        _HALF,
        ("cuBLAS", 0.45, "ours", "product"),
    ),
    *(
        _case(
            f"float16 attention{' and gradient' * gradient}, 8,192",
            "attention",
            {"length": 8192, "dtype": "float16", "gradient": gradient},
            ("torch's flash", target, "peers", "attention", {"way": "FLASH_ATTENTION"}),
            ("torch's cuDNN", None, "peers", "attention", {"way": "CUDNN_ATTENTION"}),
        )
        for gradient, target in [(False, 0.8), (True, 0.6)]
    ),
]
_CHECKS = [
    _case(
        f"checked {name}",
        "tutorial",
        {"name": name, "length": length},
        ("checked=False", None, "ours", "tutorial", {"checked": False}),
    )
    for name, length in [("muladd", 4096), ("row_norms", 4096)]
]


_BY_HAND = [
    _case(
        f"by hand: {name}", name, {"size": 4096}, ("generated", None, "ours", f"generated_{name}")
    )
    for name in ("softmax", "layer_norm")
]


def _programs(on_gpu: bool) -> list[Case]:
    found = []
    for program, sizes in programs.SIZES.items():
        target = 0.3 if program is programs.small and not on_gpu else 0.8
        peers = [("jax.jit", target, "peers", "jax_program")]
        peers += [("torch.compile", target, "peers", "torch_program")] * (
            program not in programs.WITH_LOOPS
        )
        parameters = {"name": program.__name__, "scale": sizes[on_gpu]}
        found.append(_case(f"program: {program.__name__}", "program", parameters, *peers))
    peers = [("jax.jit", 1, "peers", "jax_program"), ("torch.compile", 1, "peers", "torch_program")]
    for program, size in programs.SCIENCE.items():
        parameters = {"name": program.__name__, "scale": size}
        found.append(_case(f"science: {program.__name__}", "program", parameters, *peers))
    return found


_DPEX = [
    _case(
        f"dpex: {name}",
        "dpex_kernel",
        {"name": name, "size": size},
        ("call_kernel", 1, "ours", "dpex_kernel", {"package": "numba_dpex"}),
    )
    for name, size in [("vector_sum", 1 << 22), ("distances", 2048), ("tiled_product", 512)]
]


def _training() -> list[Case]:
    return [
        _case(
            "top_k, 100 of 64 x 200,000",
            "top_k",
            {"rows": 64, "size": 200_000, "k": 100},
            ("torch", 1.5),
        ),
        *(
            _case(f"{name}, 16M", "of_a_vector", {"name": name, "size": _16M}, ("torch", 1))
            for name in ("cumsum", "var", "argmax")
        ),
        _case("random.normal, 16M", "random_normal", {"size": _16M}, ("torch", 1)),
        _case("cross_entropy and gradient", "cross_entropy", {"size": 4096}, ("torch", 1)),
        _case("jit: Adam, 100 arrays", "adam", {"count": 100}, ("torch, fused", 1)),
        _case(
            "jit: Adam in place, 100 arrays",
            "adam_in_place",
            {"count": 100},
            ("torch, fused", 1, "peers", "adam"),
        ),
        _case(
            "jit: the transformer's step",
            "transformer_step",
            {"batch": 32},
            ("torch.compile", 1),
            ("torch", None, "peers", "transformer_step", {"eager": True}),
        ),
    ]


def on_cpu(avx512: bool) -> list[Case]:
    small, large = ({"rows": rows, "width": 64, "bags": 16384} for rows in (10_000, 2_000_000))
    mace = {"problem": "mace-large", "nodes": 200}
    beside_muladd = [("dpnp", 8, "ours", "library_muladd"), ("NumPy", 2, "ours", "numpy_muladd")]
    return [
        _case(
            "muladd, 16",
            "muladd",
            {"size": 16},
            ("dpnp", 30, "ours", "library_muladd"),
            ("while recording", None, "ours", "recorded_muladd"),
            _CURRENT,
        ),
        _case("muladd, 16M", "muladd", {"size": _16M}, *beside_muladd, _CURRENT),
        _case("muladd, 16M (prime)", "muladd", {"size": _16M - 3}, *beside_muladd),
        _case("SwiGLU, 16M", "swiglu", {"size": _16M}, ("torch", 3), _CURRENT, memory=True),
        _case("softmax, 4096 x 4096", "softmax", {"size": 4096}, ("torch", 2), _CURRENT),
        _case("layer norm, 4096 x 4096", "layer_norm", {"size": 4096}, ("torch", 2), _CURRENT),
        _case("sum, 16M", "total", {"size": _16M}, ("torch", 1), _CURRENT),
        _case(
            "lookup, 10k rows",
            "lookup",
            small,
            ("FBGEMM", 1.3),
            ("torch", 1.2, "peers", "bag"),
            _CURRENT,
        ),
        _case(
            "lookup, 2M rows",
            "lookup",
            large,
            ("FBGEMM", 1.3),
            ("torch", 1, "peers", "bag"),
            _CURRENT,
        ),
        _case("lookup and gradient, 10k rows", "lookup_gradient", small, ("FBGEMM", 1.5)),
        _case("lookup and gradient, 2M rows", "lookup_gradient", large, ("FBGEMM", 3)),
        *(
            _case(
                f"{bits}-bit lookup, 2M rows{', the operator' * as_operator}",
                "serving_lookup",
                {**large, "bits": bits, "as_operator": as_operator},
                ("FBGEMM", 1.2),
            )
            for bits in (8, 4)
            for as_operator in (False, True)
        ),
        *(
            _case(f"fbgemm.{name}", "sparse_operator", {"name": name, "batch": 2048}, ("FBGEMM", 1))
            for name in sparse.OPERATORS
        ),
        _case(
            "jit: the training operator, 26 tables",
            "training_operator",
            {**_TRAINING, "optimizer": "RowwiseAdagrad"},
            ("FBGEMM", 1, "peers", "table_step"),
        ),
        *_HASHED,
        _case(
            "lookup and Adagrad, 26 tables",
            "table_step",
            {**_TRAINING, "optimizer": "RowwiseAdagrad"},
            ("FBGEMM", 1.5),
            ("10x the batch", None, "ours", "table_step", {"batch": 20480}),
            ("sharded, one rank", None, "ours", "sharded_step"),
            _CURRENT,
        ),
        _case(
            "lookup and Adam, 26 tables",
            "table_step",
            {**_TRAINING, "optimizer": "Adam"},
            ("torch", 3, "peers", "sparse_step"),
        ),
        _case(
            "jagged_to_padded_dense",
            "padding",
            {"rows": 2048, "most": 200, "width": 128},
            ("FBGEMM", 5),
        ),
        _DLRM,
        _case(
            "mace-large, forward",
            "convolution",
            mace,
            ("e3nn", 120 if avx512 else 70),
            ("10x the edges", None, "ours", "convolution", {"nodes": 2000}),
            _CURRENT,
            memory=True,
        ),
        _case(
            "mace-large, forward and backward",
            "convolution",
            {**mace, "passes": "both"},
            ("e3nn", 60 if avx512 else 40),
            memory=True,
        ),
        *(
            _case(
                f"{problem}, forward",
                "convolution",
                {**mace, "problem": problem},
                ("e3nn", 30 if problem in workloads.CHANNELWISE else 2),
            )
            for problem in [*workloads.CHANNELWISE, *workloads.FULLY_CONNECTED][1:]
        ),
        _case(
            "symmetric contraction, 1,000 nodes", "contraction", {"nodes": 1000}, ("mace-torch", 5)
        ),
        _sevennet([3, 3, 3], False, ("sevenn", 9, *_SEVENN), memory=True),
        _sevennet(
            [3, 3, 3],
            True,
            ("sevenn", 25),
            ("2,160 atoms", None, "ours", "sevennet", {"repeats": [5, 6, 9]}),
            ("without splines", None, "ours", "sevennet", {"splines": False}),
            ("without a skin", None, "ours", "sevennet", {"skin": 0}),
            memory=True,
        ),
        _mace(
            [3, 3, 3],
            ("symmetrix-xl", 1.3, "peers", "symmetrix"),
            ("mace-torch", None),
            ("2,160 atoms", None, "ours", "mace", {"repeats": [5, 6, 9]}),
        ),
        _sevennet(
            [1, 1, 1], True, ("sevenn", 12), ("with tracing", None, "ours", "first_sevennet_step")
        ),
        _case("jit: a chain of 8 ops, 16M", "chain", {"size": _16M}, ("torch.compile", 1)),
        _NETWORK_STEP,
        *_COMPILING,
        *_TRANSFORMING,
        *_BY_HAND,
        *_programs(on_gpu=False),
        *_DPEX,
        *_training(),
        _attention(1),
        _beside_torch("jit: ResNet-50, one picture", "resnet", {}, 0.8)._replace(tolerance=1e-4),
        _SMALL_CNN,
        *_CHECKS,
        _case("distilgpt2, logits of 128", "gpt2", {"tokens": 0}, ("transformers", None))._replace(
            tolerance=1e-4
        ),
        _case("distilgpt2, 128 new tokens", "gpt2", {"tokens": 128}, ("transformers", None)),
    ]


def on_gpu() -> list[Case]:
    bags = {"rows": 8_000_000, "width": 128, "bags": 131_072}
    moved = 131_072 * (41 * 128 * 4 + 40 * 8 + 8)
    modes = [
        (
            f"OEQ {name}",
            None,
            "peers",
            "open_equivariance",
            {"deterministic": name == "deterministic"},
        )
        for name in ("deterministic", "atomic")
    ]
    return [
        _case("add, 16", "add", {"size": 16}, ("CuPy", 0.667, "ours", "library_add")),
        _case(
            "muladd, 256M",
            "muladd",
            {"size": 16 * _16M},
            ("a copy of its bytes", 0.9, "peers", "copy", {"nbytes": 12 * 16 * _16M}),
        ),
        _case("SwiGLU, 16M", "swiglu", {"size": _16M}, ("torch", 1.4)),
        _case("softmax, 4096 x 4096", "softmax", {"size": 4096}, ("torch", 1)),
        _case("layer norm, 4096 x 4096", "layer_norm", {"size": 4096}, ("torch", 1)),
        _case("sum, 16M", "total", {"size": _16M}, ("torch", 0.8)),
        _case(
            "lookup, 8M rows",
            "bag",
            bags,
            ("torch", 2),
            ("a copy of its bytes", 0.92, "peers", "copy", {"nbytes": moved}),
        ),
        *_HASHED,
        _case(
            "lookup and Adagrad, 26 tables",
            "table_step",
            {**_TRAINING, "optimizer": "Adagrad"},
            ("torch", 3, "peers", "sparse_step"),
        ),
        _DLRM,
        *(
            _case(
                f"{problem}, {passes}",
                "convolution",
                {"problem": problem, "nodes": 4000, "passes": passes},
                *modes,
            )
            for problem in workloads.CHANNELWISE
            for passes in ("forward", "backward")
        ),
        _sevennet([3, 3, 3], False, ("sevenn", None, *_SEVENN), ("sevenn with OEQ", 1, *_OEQ)),
        _sevennet([3, 3, 3], True, ("sevenn with OEQ", 8, *_OEQ)),
        _sevennet(
            [11, 11, 11],
            True,
            ("sevenn with OEQ", 5, *_OEQ),
            ("without a skin", None, "ours", "sevennet", {"skin": 0}),
            (
                "in TF32",
                None,
                "ours",
                "with_precision",
                {"function": "sevennet", "precision": "tf32"},
            ),
            memory=True,
        ),
        _case(
            "100 steps of dynamics, SevenNet-0, 216 atoms",
            "sevennet_dynamics",
            {**_SEVENNET, "steps": 100},
            ("through ASE", 2, "ours", "sevennet_dynamics_in_ase"),
        ),
        _mace([3, 3, 3], ("symmetrix-xl", 1.5, "peers", "symmetrix")),
        _mace(
            [11, 11, 11],
            ("symmetrix-xl", 2, "peers", "symmetrix"),
            ("cuEquivariance", None, "peers", "mace", {"enable_cueq": True}),
            ("106,480 atoms", None, "ours", "mace", {"repeats": [11, 22, 55]}),
        ),
        _case(
            "SevenNet-0, 256 small structures",
            "sevennet_batch",
            {"structures": 256, "checkpoint": _SEVENNET["checkpoint"]},
            ("one large structure", 0.5, "ours", "sevennet_as_many"),
        ),
        _NETWORK_STEP,
        *_COMPILING,
        *_TRANSFORMING,
        *_BY_HAND,
        *_programs(on_gpu=True),
        *_training(),
        _attention(None),
        *(each._replace(tolerance=3e-3) for each in _ON_MATRIX_UNITS),  # a few of float16's steps
        _SMALL_CNN,
        *_CHECKS,
    ]
