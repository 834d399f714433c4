"""Writes jagged.npz. Run it beside fbgemm-gpu-cpu 1.8.0: `python -m oracles.make_jagged`."""

import fbgemm_gpu
import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.embedding.jagged.cases import FIXTURE, calls, cotangent, has_gradient, is_real


def main() -> None:
    stored = {"source": f"FBGEMM {fbgemm_gpu.__version__}, on the CPU"}
    for seed in range(6):
        for number, (name, given) in enumerate(calls(seed)):
            arguments = tree_map_only(np.ndarray, torch.tensor, given)
            inputs = [x for x, y in zip(arguments, given) if is_real(y) and has_gradient(name)]
            inputs = [each.requires_grad_() for each in inputs]
            results = tree_leaves(getattr(torch.ops.fbgemm, name)(*arguments))
            results = [each for each in results if each is not None]
            if inputs:
                weights = torch.tensor(cotangent(results[0].shape))
                results += torch.autograd.grad(results[0], inputs, weights)
            for place, each in enumerate(results):
                stored[f"{seed}.{number}.{place}"] = each.detach().numpy()
    np.savez_compressed(FIXTURE, **stored)


if __name__ == "__main__":
    main()
