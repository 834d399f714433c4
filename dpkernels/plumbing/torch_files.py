"""Reading what `torch.save` wrote, without torch and without running the file's code."""

import collections
import functools
import io
import math
import pickle
import pickletools
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Admits = Callable[[str, str], bool]

STORAGES = {
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "HalfStorage": "<f2",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "BoolStorage": "?",
}
_MAX_EXPANSION = 100  # torch does not compress, and weights hardly would
# Training settings hold these. They are admitted as placeholders, which do nothing.
_PLACEHOLDERS = {
    "torch.device",
    "torch.Size",
    "collections.Counter",
    "__builtin__.set",
    "builtins.set",
    "numpy.ndarray",
    "numpy.dtype",
    *(
        f"numpy.{core}.multiarray.{name}"
        for core in ("core", "_core")
        for name in ("_reconstruct", "scalar")
    ),
}


class Stored:
    """Stands for an object or a call that the file names: it keeps their data, and does nothing.
    Indexing finds an attribute, or a module's child, parameter or buffer."""

    module: str
    kind: str
    arguments: tuple[Any, ...]
    state: Any = None
    was_called = False  # and not only made, as pickle makes an instance

    def __new__(cls, *arguments: object) -> "Stored":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __init__(self, *arguments: object) -> None:
        self.was_called = True

    def __setstate__(self, state: object) -> None:
        self.state = state

    def get(self, name: str, absent: object = None) -> Any:
        scopes = [self.state.get(part, {}) for part in ("_modules", "_parameters", "_buffers")]
        return collections.ChainMap(self.state, *scopes).get(name, absent)

    def __getitem__(self, name: str) -> Any:
        if (found := self.get(name)) is None:
            raise KeyError(f"{self.kind}.{name}")
        return found


def placeholder(module: str, name: str) -> type[Stored]:
    return type(name, (Stored,), {"module": module, "kind": name})


class Parameter(np.ndarray):
    requires_grad = True


def _parameter(tensor: np.ndarray, requires_grad: object, *unused: object) -> Parameter:
    found = tensor.view(Parameter)
    found.requires_grad = bool(requires_grad)
    return found


def number(value: object) -> float:
    """A number that Python, NumPy or torch stored."""
    if isinstance(value, Stored):
        dtype, data = value.arguments
        value = np.frombuffer(data, dtype.arguments[0])
    return float(np.asarray(value).item())


def _tensor(
    storage: np.ndarray, offset: int, shape: tuple, strides: tuple, *unused: object
) -> np.ndarray:
    if 0 in shape:
        return np.zeros(shape, storage.dtype)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (
        min(offset, *shape, *strides, 0) < 0
        or last >= storage.size
        or math.prod(shape) > storage.size
    ):
        raise pickle.UnpicklingError(f"a tensor of shape {shape} does not fit its storage")
    steps = [stride * storage.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(storage[offset:], shape, steps, writeable=False)


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, folder: str, admits: Admits) -> None:
        self._admits = admits
        program = archive.read(f"{folder}/data.pkl")
        # The unpickler allocates whatever a length or a memo's index asks for. This reads first.
        for operation, index, _ in pickletools.genops(program):
            if operation.name.endswith("PUT") and int(index or 0) > len(program):
                raise pickle.UnpicklingError(f"its pickle has a memo index of {index}")
        super().__init__(io.BytesIO(program))
        self._read = functools.cache(lambda key: archive.read(f"{folder}/data/{key}"))

    def find_class(self, module: str, name: str) -> object:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _tensor(*arguments)
        if module == "torch" and name in STORAGES:
            return STORAGES[name]
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda *arguments: _parameter(*arguments)
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: text.encode("latin-1")
        if f"{module}.{name}" in _PLACEHOLDERS or self._admits(module, name):
            return placeholder(module, name)  # its own, as the file may alter it
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not implemented")

    def persistent_load(self, identity: Any) -> np.ndarray:
        kind, dtype, key, _device, count = identity
        if kind != "storage" or dtype not in STORAGES.values():
            raise pickle.UnpicklingError(f"it refers to an unknown {kind!r}")
        return np.frombuffer(self._read(key), dtype, count)


def is_torch_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\3\4"


def read_torch_file(
    path: Path, admits: Admits = lambda module, name: False, nested: bytes | None = None
) -> Any:
    """The saved object, with read-only NumPy arrays for its tensors, and a `Stored` for each name
    that `admits` allows. `nested` is an archive that the file held, to be read in its place."""
    size = path.stat().st_size if nested is None else len(nested)
    try:
        with zipfile.ZipFile(path if nested is None else io.BytesIO(nested)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MAX_EXPANSION * size:
                raise zipfile.BadZipFile(f"it unpacks to over {_MAX_EXPANSION} times its size")
            folders = [
                name.removesuffix("/data.pkl")
                for name in archive.namelist()
                if name.endswith("/data.pkl")
            ]
            if not folders:
                raise pickle.UnpicklingError("it is an archive without data.pkl")
            if nested is None and f"{folders[0]}/constants.pkl" in archive.namelist():
                plain = path.name.replace("_compiled", "") if "_compiled" in path.name else ""
                raise pickle.UnpicklingError(
                    f"it is compiled TorchScript; open {plain or 'the model that it was made of'}, "
                    "which training wrote too"
                )
            order = f"{folders[0]}/byteorder"
            if order in archive.namelist() and archive.read(order) != b"little":
                raise pickle.UnpicklingError("it was written on a big-endian machine")
            return _Unpickler(archive, folders[0], admits).load()
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a PyTorch checkpoint: {error}"
        ) from None
    except (
        pickle.UnpicklingError,
        KeyError,
        TypeError,
        ValueError,
        AttributeError,
        IndexError,
        ArithmeticError,
    ) as error:
        raise ValueError(f"{path} is refused: {error}") from None
