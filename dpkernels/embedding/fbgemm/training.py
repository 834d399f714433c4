"""FBGEMM's split lookup with row-wise Adagrad, whose backward pass updates the tables in place."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dpkernels.core.placement import Placement, is_on_host
from dpkernels.core.registry import custom_op
from dpkernels.core.tracer import Tracer, as_constant
from dpkernels.embedding.fbgemm import arguments
from dpkernels.embedding.fbgemm.arguments import Values
from dpkernels.embedding.lookup import pooling, stepping
from dpkernels.embedding.lookup.bags import Bags, sample_weights
from dpkernels.embedding.lookup.joining import Joined
from dpkernels.embedding.lookup.layout import SUM, Block, Lookup, Table
from dpkernels.embedding.lookup.updates import Update
from dpkernels.embedding.optimizers import RowwiseAdagrad
from dpkernels.functions import reductions
from dpkernels.functions.elementwise.catalogue import astype, clip, contiguous
from dpkernels.functions.views import broadcast_to, reshape
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.transforms.tape import Taped

_NAME = "split_embedding_codegen_lookup_rowwise_adagrad_function_pt2"
# What FBGEMM packs into its lists. Earlier releases have no last entries.
_LISTS = {
    "aux_tensor": (
        "B_offsets", "vbe_output_offsets_feature_rank", "vbe_B_offsets_rank_per_feature",
        "lxu_cache_locations", "uvm_cache_stats", "prev_iter_dev", "vbe_output_offsets",
    ),
    "aux_float": ("gwd_lower_bound", "max_gradient"),
    "aux_bool": (
        "is_experimental_tbe", "use_uniq_cache_locations_bwd", "use_homogeneous_placements",
        "apply_global_weight_decay", "gradient_clipping", "stochastic_rounding", "mixed_D",
    ),
    "optim_int": ("weight_decay_mode",),
    "optim_float": ("eps", "weight_decay", "max_norm"),
}  # fmt: skip


class _Trained(NamedTuple):
    """To a gradient these are static, as it changes them and does not pass through them."""

    weights: Array
    moments: Array


class _Rate(NamedTuple):
    """Like the tables, it has no gradient and is the same for all examples."""

    value: Array


class _Settings(NamedTuple):
    update: Update  # for a learning rate of 1
    clip: float | None
    rounds_at_random: bool
    trained_factors: tuple[int, ...] | None


@custom_op("dk::_pool_and_train", prepared=True)
def _lookup(
    placeholder: Array, factors: Array | None, rate: _Rate, bags: Bags, trained: _Trained,
    settings: _Settings, dtype: DTypeLike,
) -> Array:  # fmt: skip
    return pooling.pooled(trained.weights, factors, bags, dtype)


_lookup.rules.returns_bfloat16 = True
_lookup.rules.updates = (4,)
_lookup.rules.reads_result = False


@functools.lru_cache(maxsize=64)
def _in_moments(lookup: Lookup) -> Lookup:
    """The lookup of each bag's sum of moments."""
    blocks = tuple(
        Block(first, bags, first, 1, Table(table.first_key, table.rows, 1, table.first_key))
        for first, bags, _, _, table in lookup.blocks
    )
    shape = (sum(block.bags for block in blocks),)
    return dataclasses.replace(lookup, blocks=blocks, shape=shape, pooling=SUM)


@custom_op("dk::_noise_of_step", prepared=True)
def _noise(moments: Array, bags: Bags) -> Array:
    """Counters for stochastic rounding. The operator has no seed, but its moments keep growing."""
    sums = pooling.pooled(moments, None, bags._replace(lookup=_in_moments(bags.lookup)), np.float32)
    bits = arrays.view(sums, sums.shape, dtype=np.int32)
    return contiguous(broadcast_to(reductions.sum(astype(bits, np.int64)), (2,)))


@_lookup.register_vjp
def _backward(
    grad: Array, out: Array, placeholder: Array, factors: Array | None, rate: _Rate, bags: Bags,
    trained: _Trained, settings: _Settings, dtype: DTypeLike, needs: Sequence[bool],
) -> tuple:  # fmt: skip
    if needs[1] and isinstance(grad, Taped):
        raise TypeError(
            f"{_NAME}: the gradient of indice_weights has no gradient of its own, because taking "
            "it updates the rows that it reads; dk.jvp gives its derivative"
        )
    grad = grad if settings.clip is None else clip(grad, -settings.clip, settings.clip)
    for_factors = pooling.factor_gradient(grad, trained.weights, bags) if needs[1] else None
    for_factors = arguments.where_trained(settings.trained_factors, bags, for_factors, 0)
    counters = _noise(trained.moments, bags) if settings.rounds_at_random else None
    batch = as_constant((grad, factors, bags, rate.value))
    stepping.update_rows(*trained, counters, settings.rounds_at_random, *batch, *settings.update)
    return None, for_factors, None, None, None, None, None


@_lookup.register_jvp
def _tangent(
    tangents: tuple, out: Array, placeholder: Array, factors: Array | None, rate: _Rate, bags: Bags,
    trained: _Trained, settings: _Settings, dtype: DTypeLike, needs: Sequence[bool],
) -> Array | None:  # fmt: skip
    moved = arguments.where_trained(settings.trained_factors, bags, tangents[1], 0)
    return pooling.pooled(trained.weights, moved, bags, dtype) if needs[1] else None


@_lookup.register_batch
def _batch(
    size: int, batched: tuple, placeholder: Array, factors: Array | None, rate: _Rate, bags: Bags,
    trained: _Trained, settings: _Settings, dtype: DTypeLike,
) -> Array:  # fmt: skip
    """The examples are one batch, so that their gradient makes one update."""
    if batched[2] or batched[4]:
        raise TypeError(f"{_NAME}: the examples of dk.vmap must share the tables and their rate")
    mask = settings.trained_factors
    whole = Joined.of(size, batched[3], bags, 0)
    given = (whole.positions(batched[1], factors), rate, whole.bags, trained)
    settings = settings._replace(trained_factors=mask and mask * size)
    return whole.output(_lookup(placeholder, *given, settings, dtype))


def _unpacked(**lists: Sequence) -> dict:
    found: dict = {}
    for name, given in lists.items():
        names = _LISTS[name]
        least = len(names) - (name in ("aux_tensor", "aux_bool"))
        if not isinstance(given, Sequence) or not least <= len(given) <= len(names):
            raise ValueError(f"{_NAME}: {name} must be the list [{', '.join(names)}], got {given}")
        found |= dict.fromkeys(names) | dict(zip(names, given))
    return found


def _stored(name: str, given: Sequence[Array], lengths: tuple[int, int]) -> tuple[Array, ...]:
    """The values, placements and offsets, from FBGEMM's list for a CPU or from that for a GPU."""
    if not isinstance(given, Sequence) or len(given) not in lengths:
        raise ValueError(
            f"{_NAME}: {name} must be the list [values, placements, offsets], or [dev, uvm, "
            f"placements, offsets{', lxu_cache_weights' * (lengths[1] == 5)}]"
        )
    if len(given) > 3:
        arguments.refuse_filled(_NAME, "managed memory (UVM)", **{f"{name}[1]": given[1]})
        arguments.refuse_filled(_NAME, "a cache", lxu_cache_weights=(*given, None)[4])
        given = (given[0], *given[2:4])
    if isinstance(given[0], Tracer) and given[0].level.differentiates:
        raise TypeError(
            f"{_NAME}: {name} is updated in place, and has no gradient; differentiate with "
            "respect to placeholder_autograd_tensor instead"
        )
    if is_on_host(given[0]):
        raise TypeError(
            f"{_NAME}: the backward pass updates {name}[0] in place, so it must be a device array; "
            "move it once with dk.asarray"
        )
    return tuple(given)


def _settings(options: dict, mask: Values | None, weights: Array, dtype: type) -> _Settings:
    for name in ("apply_global_weight_decay", "max_norm"):
        if options[name]:
            raise NotImplementedError(f"{_NAME}: {name} is not supported")
    if options["weight_decay_mode"] not in (0, 1, 2):
        raise NotImplementedError(
            f"{_NAME}: weight_decay_mode {options['weight_decay_mode']} is not supported; "
            "there are 0 (NONE), 1 (L2) and 2 (DECOUPLE)"
        )
    limit = float(options["max_gradient"]) if options["gradient_clipping"] else None
    if limit is not None and dtype is np.uint16:
        raise NotImplementedError(f"{_NAME}: gradient_clipping of a bf16 output is not supported")
    if limit is not None and not limit >= 0:
        raise ValueError(f"{_NAME}: max_gradient must not be negative, got {limit}")
    optimizer = RowwiseAdagrad(
        1.0, *(options[x] for x in ("eps", "weight_decay", "weight_decay_mode"))
    )
    rounds = bool(options["stochastic_rounding"]) and weights.dtype == np.float16
    flags = None if mask is None else tuple(arrays.description(mask).tolist())
    return _Settings(optimizer._update(), limit, rounds, flags)


@custom_op(f"fbgemm::{_NAME}", composite=True)
def split_embedding_codegen_lookup_rowwise_adagrad_function_pt2(
    placeholder_autograd_tensor: ArrayLike,
    weights: Sequence,
    D_offsets: ArrayLike,
    total_D: int,
    max_D: int,
    hash_size_cumsum: ArrayLike,
    total_hash_size_bits: int,
    indices: ArrayLike,
    offsets: ArrayLike,
    pooling_mode: int,
    indice_weights: ArrayLike | None,
    feature_requires_grad: ArrayLike | None,
    output_dtype: int,
    aux_tensor: Sequence,
    aux_int: Sequence[int],
    aux_float: Sequence[float],
    aux_bool: Sequence[bool],
    momentum1: Sequence,
    learning_rate_tensor: ArrayLike,
    optim_int: Sequence[int],
    optim_float: Sequence[float],
    max_B: int = -1,
    max_B_feature_rank: int = -1,
    vbe_output_size: int = -1,
    vbe_output: ArrayLike | None = None,
) -> Array:
    """Look up and pool bags of rows. Each gradient that is taken with respect to the placeholder or
    `indice_weights` updates `weights[0]` and `momentum1[0]` once. See docs/fbgemm.md."""
    options = _unpacked(
        aux_tensor=aux_tensor, aux_float=aux_float, aux_bool=aux_bool, optim_int=optim_int,
        optim_float=optim_float,
    )  # fmt: skip
    arguments.refuse_filled(_NAME, "a cache", lxu_cache_locations=options["lxu_cache_locations"])
    if vbe_output is not None or options["vbe_output_offsets"] is not None:
        raise NotImplementedError(f"{_NAME}: vbe_output and vbe_output_offsets are not supported")
    table, placements, starts = _stored("weights", weights, (3, 5))
    moments, moment_placements, moment_starts = _stored("momentum1", momentum1, (3, 4))
    if table.dtype not in (np.float32, np.float16) or moments.dtype != np.float32:
        raise TypeError(
            f"{_NAME}: weights[0] must be float32 or float16, and momentum1[0] float32; got "
            f"{table.dtype} and {moments.dtype}"
        )
    call = Placement(
        _NAME, weights=table, momentum1=moments, placeholder=placeholder_autograd_tensor,
        indices=indices, offsets=offsets, indice_weights=indice_weights,
        learning_rate_tensor=learning_rate_tensor,
    )  # fmt: skip
    table, moments, placeholder, rows, bounds, factors, rate = call.arrays
    variable = arguments.VariableBatch(aux_tensor[0], aux_tensor[1], aux_tensor[2], vbe_output_size)
    tables = (table, starts, D_offsets, total_D, max_D, hash_size_cumsum)
    bags = arguments.float_bags(
        _NAME, *tables, rows, bounds, pooling_mode, feature_requires_grad, variable
    )
    keys = arguments.integers(_NAME, "hash_size_cumsum", hash_size_cumsum)
    arguments.expect_on_device(_NAME, "the weights' placements", placements, len(keys) - 1)
    arguments.expect_on_device(_NAME, "momentum1's placements", moment_placements, len(keys) - 1)
    name = "momentum1's offsets"
    arguments.expect(_NAME, name, arguments.integers(_NAME, name, moment_starts), keys[:-1])
    if moments.ndim != 1 or moments.size < keys[-1] or rate.size != 1:
        raise ValueError(
            f"{_NAME}: expected a moment for each of {keys[-1]} rows and one learning rate, got "
            f"the shapes {moments.shape} and {rate.shape}"
        )
    dtype = arguments.output_type(_NAME, output_dtype)
    settings = _settings(options, feature_requires_grad, table, dtype)
    factors = sample_weights(_NAME, "indice_weights", None if pooling_mode == 2 else factors, rows)
    step = _Rate(reshape(astype(as_constant(rate), np.float32), (1,)))
    return call.result(
        _lookup(placeholder, factors, step, bags, _Trained(table, moments), settings, dtype)
    )


def _sample_tables(rng: np.random.Generator) -> _Trained:
    return _Trained(arrays.asarray(rng.standard_normal(80, np.float32)), arrays.zeros(10))


@_lookup.register_samples
def _lookup_samples(rng: np.random.Generator) -> Iterator[Sequence[object]]:
    _, factors, _, bags = pooling.sample_batch(rng)
    settings = _Settings(Update("rowwise", 1.0, 1e-8), None, False, None)
    yield (
        np.zeros(1, "f4"),
        factors,
        _Rate(arrays.zeros(1)),
        bags,
        _sample_tables(rng),
        settings,
        np.float32,
    )


_noise.register_samples(
    lambda rng: [(rng.integers(0, 9, 10).astype("f4"), pooling.sample_batch(rng)[3])]
)


@split_embedding_codegen_lookup_rowwise_adagrad_function_pt2.register_samples
def _samples(rng: np.random.Generator) -> Iterator[Sequence[object]]:
    table, moments = _sample_tables(rng)
    tables = ([table, [0, 0], [0, 40]], [0, 8, 16], 16, 8, [0, 5, 10], 4)
    batch = (
        rng.integers(0, 5, 9),
        np.array([0, 3, 3, 7, 9]),
        1,
        rng.random(9, np.float32),
        None,
        0,
    )
    auxiliary = ([None] * 7, [0, 30, 2**30 - 1], [0.0, 1.0], [False] * 7)
    optimizer = ([moments, [0, 0], [0, 5]], 0.0, [0], [1e-8, 0.0, 0.0])
    yield np.zeros(1, np.float32), *tables, *batch, *auxiliary, *optimizer
