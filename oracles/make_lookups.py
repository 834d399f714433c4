"""Writes lookups.npz and state_dict.pt. Run it beside fbgemm-gpu-cpu 1.8.0:
`python -m oracles.make_lookups`."""

import fbgemm_gpu
import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.tbe.utils import quantize_embs

from tests.embedding.fbgemm import cases

OPS, tensor = torch.ops.fbgemm, torch.tensor
TYPES = {32: "FP32", 16: "FP16", 8: "INT8", 4: "INT4", 2: "INT2"}


def trained(name: str, settings: dict) -> list[torch.Tensor]:
    """Each step's output and sample weights' gradient, then the tables and their moments."""
    tables = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, EmbeddingLocation.HOST, training.ComputeDevice.CPU) for shape in cases.SHAPES],
        cases.MAPPING,
        optimizer=getattr(EmbOptimType, name),
        learning_rate=settings["lr"],
        eps=settings.get("eps", 1e-8),
        weight_decay=settings.get("weight_decay", 0),
        weight_decay_mode=training.WeightDecayMode(settings.get("weight_decay_mode", 0)),
        gradient_clipping="max_gradient" in settings,
        max_gradient=settings.get("max_gradient", 1),
    )
    for matrix, start in zip(tables.split_embedding_weights(), cases.first_weights()):
        matrix.data.copy_(tensor(start))
    found = []
    for grad, indices, offsets, factors in cases.training_batches():
        out = tables(
            tensor(indices), tensor(offsets), moving := tensor(factors, requires_grad=True)
        )
        out.backward(tensor(grad))
        found += [out, moving.grad]
    moments = [each for state in tables.split_optimizer_states() for each in state]
    return [*found, *tables.split_embedding_weights(), *moments]


def trained_by_adam(lr: float) -> list[torch.Tensor]:
    """FBGEMM has no Adam for CPUs. With a tiny eps, torch's sparse Adam has the same formula."""
    bags = [
        torch.nn.EmbeddingBag.from_pretrained(
            tensor(start), False, mode="sum", sparse=True, include_last_offset=True
        )
        for start in cases.first_weights()
    ]
    optimizer, found = torch.optim.SparseAdam([bag.weight for bag in bags], lr, eps=1e-12), []
    for grad, indices, offsets, factors in cases.training_batches():
        moving, size, parts = tensor(factors, requires_grad=True), len(grad), []
        for feature, table in enumerate(cases.MAPPING):
            own = offsets[feature * size : (feature + 1) * size + 1]
            span = slice(own[0], own[-1])
            parts.append(bags[table](tensor(indices[span]), tensor(own - own[0]), moving[span]))
        optimizer.zero_grad()
        (out := torch.cat(parts, 1)).backward(tensor(grad))
        optimizer.step()
        found += [out, moving.grad]
    moments = [optimizer.state[bag.weight][x] for x in ("exp_avg", "exp_avg_sq") for bag in bags]
    return [*found, *(bag.weight for bag in bags), *moments]


def serving_rows(matrix: np.ndarray, bits: int) -> torch.Tensor:
    codes, scales = quantize_embs(tensor(matrix), SparseType[TYPES[bits]])
    return codes if scales is None else torch.cat([scales, codes], 1)


def served(alignment: int) -> list[torch.Tensor]:
    """The inference module's own arrays, and its outputs."""
    found, matrices = [], cases.served_matrices()
    for mode, weighted in cases.SERVED_CALLS:
        tables = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
            [
                ("", *x.shape, SparseType[TYPES[n]], EmbeddingLocation.HOST)
                for n, x in matrices.items()
            ],
            pooling_mode=PoolingMode(mode),
            device="cpu",
            output_dtype=SparseType.FP32,
            row_alignment=alignment,
        )
        tables.initialize_weights()
        for (rows, _), (bits, matrix) in zip(
            tables.split_embedding_weights(False), matrices.items()
        ):
            made = serving_rows(matrix, bits)
            rows[:, : made.shape[1]] = made
        indices, offsets, factors = map(tensor, cases.served_batch())
        found.append(tables(indices, offsets, factors if weighted else None))
    return [tables.weights_host, tables.weights_offsets, tables.weights_tys, *found]


def repaired(seed: int) -> list[torch.Tensor]:
    rows, indices, offsets, first_bags = (
        x if x is None else tensor(x) for x in cases.stray_batch(seed)
    )
    OPS.bounds_check_indices(rows, indices, offsets, 1, count := tensor([7]), None, first_bags, 9)
    return [indices, offsets, count]


def state_dict() -> dict:
    """Named as TorchRec names an EmbeddingBagCollection's."""
    bags = {"users": torch.nn.EmbeddingBag(4, 3), "films": torch.nn.EmbeddingBag(4, 3)}
    bags["users"].weight.data = torch.arange(12.0).reshape(4, 3)
    bags["films"].weight = bags["users"].weight
    counting = torch.arange(6).reshape(2, 3)
    return {
        "model": torch.nn.ModuleDict({"embedding_bags": torch.nn.ModuleDict(bags)}).state_dict(),
        "types": {name: counting.to(getattr(torch, name)) for name in cases.TORCH_TYPES},
        "views": [counting.T, counting[1, 1:], counting[0].expand(4, 3), (counting * 1j).conj()],
        "others": (3, 0.5, "name", None, torch.Size([2, 3]), np.float32(1.5), tensor(7)),
    }


def main() -> None:
    found = {name: trained(*case[:2]) for name, case in cases.OPTIMIZERS.items() if name != "adam"}
    found["adam"] = trained_by_adam(cases.OPTIMIZERS["adam"][1]["lr"])
    found |= {f"served{alignment}": served(alignment) for alignment in (1, 16)}
    found |= {f"repaired{seed}": repaired(seed) for seed in range(8)}
    found["rows"] = [serving_rows(cases.served_matrices()[bits], bits) for bits in (8, 4, 2)]
    found["infos"] = [tensor(OPS.get_infos_metadata(tensor(0), *pair)) for pair in cases.INFOS]
    stored = {
        f"{name}.{n}": x.detach().numpy() for name in found for n, x in enumerate(found[name])
    }
    source = f"FBGEMM {fbgemm_gpu.__version__} and torch {torch.__version__}, on the CPU"
    np.savez_compressed("tests/data/lookups.npz", source=source, **stored)
    torch.save(state_dict(), "tests/data/state_dict.pt")


if __name__ == "__main__":
    main()
