"""Writing what `read_torch_file` gave, perhaps with other tensors, for `torch.load`."""

import collections
import copyreg
import io
import pickle
import zipfile
from pathlib import Path

import numpy as np

from dpkernels.plumbing.files import saving
from dpkernels.plumbing.torch_files import STORAGES, Parameter, Stored, placeholder

_TENSOR, _PARAMETER = (
    placeholder("torch._utils", f"_rebuild_{name}") for name in ("tensor_v2", "parameter")
)
_STORAGE_OF = {
    np.dtype(dtype): placeholder("torch", name)
    for name, dtype in STORAGES.items()
    if dtype != "bfloat16"
}


class _Storage:
    def __init__(self, tensor: np.ndarray) -> None:
        self.values = np.ascontiguousarray(tensor).reshape(-1)


class _Pickler(pickle._Pickler):
    """Python's own, since the names that it must write cannot be imported."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.storages: list[np.ndarray] = []

    def persistent_id(self, value: object) -> tuple | None:
        if not isinstance(value, _Storage):
            return None
        self.storages.append(values := value.values)
        return "storage", _STORAGE_OF[values.dtype], str(len(self.storages) - 1), "cpu", values.size

    def save_global(self, value: object, name: str | None = None) -> None:
        if isinstance(value, type) and issubclass(value, Stored):
            self.write(pickle.GLOBAL + f"{value.module}\n{value.kind}\n".encode())  # type: ignore[attr-defined]
            self.memoize(value)  # type: ignore[attr-defined]
        else:
            super().save_global(value, name)  # type: ignore[misc]

    def reducer_override(self, value: object) -> tuple:
        if isinstance(value, Parameter):
            return _PARAMETER, (np.asarray(value), value.requires_grad, collections.OrderedDict())
        if isinstance(value, np.ndarray):
            strides = tuple(int(np.prod(value.shape[n + 1 :])) for n in range(value.ndim))
            return _TENSOR, (
                _Storage(value),
                0,
                value.shape,
                strides,
                False,
                collections.OrderedDict(),
            )
        if not isinstance(value, Stored):
            return NotImplemented
        if value.was_called:
            return type(value), value.arguments, value.state
        return copyreg.__newobj__, (type(value), *value.arguments), value.state  # type: ignore[attr-defined]


def write_torch_file(path: Path, saved: object) -> None:
    (pickler := _Pickler(program := io.BytesIO())).dump(saved)
    entries = {"data.pkl": program.getvalue(), "byteorder": b"little", "version": b"3\n"}
    entries |= {f"data/{key}": values.tobytes() for key, values in enumerate(pickler.storages)}
    with saving(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, data in entries.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
