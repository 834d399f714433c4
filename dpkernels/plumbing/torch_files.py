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
    "ShortStorage": "<i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "ComplexFloatStorage": "<c8",
    "ComplexDoubleStorage": "<c16",
    "BFloat16Storage": "bfloat16",
}
# Tensors of these types are saved as bytes, with the type's name.
_LATER_TYPES = {"uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2"}
_MOST_REPEATED = 1 << 20  # elements of a tensor that repeats its storage's
_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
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


def plain_value(value: object, where: str) -> object:
    """What is neither a tensor nor a container, as Python's own."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Stored) and value.kind == "Size":
        return tuple(*value.arguments)
    if isinstance(value, Stored) and value.kind == "device":
        return ":".join(map(str, value.arguments))
    if isinstance(value, Stored) and value.kind == "scalar":
        return np.frombuffer(value.arguments[1], value.arguments[0].arguments[0])[0]
    kind = getattr(value, "kind", type(value).__name__)
    raise ValueError(f"{where} is a {kind}; only tensors, numbers and strings can be loaded")


def _typed(name: str) -> np.dtype:
    if not name.startswith(("bfloat", "float8")):
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def _later_tensor(storage: np.ndarray, *arguments: Any) -> np.ndarray:
    if arguments[5] not in _LATER_TYPES:
        raise pickle.UnpicklingError(f"it holds a tensor of {arguments[5]}")
    return _tensor(storage.view(_typed(arguments[5])), *arguments[:5], *arguments[6:])


def _tensor(
    storage: np.ndarray, offset: int, shape: tuple, strides: tuple, requires_grad: object = None,
    hooks: object = None, marks: dict[str, bool] | None = None,
) -> np.ndarray:  # fmt: skip
    if marks and marks.get("conj"):
        storage = storage.conj()
    if marks and marks.get("neg"):
        storage = -storage
    if 0 in shape:
        return np.zeros(shape, storage.dtype)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (
        min(offset, *shape, *strides, 0) < 0
        or last >= storage.size
        or math.prod(shape) > max(storage.size, _MOST_REPEATED)
    ):
        raise pickle.UnpicklingError(f"a tensor of shape {shape} does not fit its storage")
    steps = [stride * storage.itemsize for stride in strides]
    found: np.ndarray = np.ndarray(
        shape, storage.dtype, storage.view(np.uint8), offset * storage.itemsize, steps
    )
    found.flags.writeable = False
    return found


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
        if (module, name) == ("torch._utils", "_rebuild_tensor_v3"):
            return lambda *arguments: _later_tensor(*arguments)
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return STORAGES["ByteStorage"]
        if module == "torch" and name in _LATER_TYPES:
            return name
        if module == "torch" and name in STORAGES:
            return STORAGES[name]
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda *arguments: _parameter(*arguments)
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: text.encode("latin-1")
        if f"{module}.{name}" in _PLACEHOLDERS or self._admits(module, name):
            return placeholder(module, name)  # its own, as the file may alter it
        cure = "; gather its shards into plain tensors" if "distributed" in module else ""
        raise pickle.UnpicklingError(
            f"it refers to {module}.{name}, which is not implemented{cure}"
        )

    def persistent_load(self, identity: Any) -> np.ndarray:
        kind, dtype, key, _device, count = identity
        if kind != "storage" or dtype not in STORAGES.values():
            raise pickle.UnpicklingError(f"it refers to an unknown {kind!r}")
        return np.frombuffer(self._read(key), _typed(dtype), count)


def is_torch_file(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"\x80") and _OLD_MAGIC in start:
        raise ValueError(
            f"{path} has the format of torch before 1.6; save it again with a later one"
        )
    return start.startswith(b"PK\3\4")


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
