"""Opening a potential's file without knowing which model it holds."""

import os

from numpy.typing import DTypeLike

from dpkernels.atomistic.mace.model import MACE
from dpkernels.atomistic.sevennet.model import SevenNet
from dpkernels.atomistic.sevennet.names import checkpoint_path
from dpkernels.extending import DeviceLike
from dpkernels.plumbing.tensor_files import open_tensors
from dpkernels.plumbing.torch_files import is_torch_file, read_torch_file

_KINDS = (MACE, SevenNet)


def load_potential(
    path: str | os.PathLike,
    device: DeviceLike = None,
    dtype: DTypeLike = "float32",
    output: str | None = None,
) -> MACE | SevenNet:
    """Open a MACE or a SevenNet, from its authors' file or from ours.

    `output` names MACE's head, or SevenNet's modality.
    """
    path = checkpoint_path(path)
    if is_torch_file(path):
        is_mace = not isinstance(read_torch_file(path, lambda module, name: True), dict)
    else:
        newest = max(kind._FORMAT[1] for kind in _KINDS)
        with open_tensors(path, "potential", newest, any_kind=True) as file:
            is_mace = file.kind == MACE._FORMAT[0]
            if file.kind == "dpkernels.tree":
                raise ValueError(
                    f"{path} holds neither a MACE nor a SevenNet; open a potential of your own "
                    "with its class's `load`"
                )
    return (MACE if is_mace else SevenNet).load(path, device, dtype, output)
