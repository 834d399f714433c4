"""`save` and `load` for trees. The format is set out in docs/training.md."""

import collections
import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from dpkernels.core.tracer import is_array
from dpkernels.plumbing import trees
from dpkernels.plumbing.files import PathLike, user_path
from dpkernels.plumbing.tensor_files import TensorFile, open_tensors, save_tensors
from dpkernels.plumbing.trees import Tree
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device
from dpkernels.runtime.devices import DeviceLike

KIND, VERSION = "dpkernels.tree", 1
_CONTAINERS = {kind.__name__: kind for kind in (tuple, list, dict, collections.OrderedDict)}
_DEEPEST = 100

Node = dict  # of JSON, with one of the keys value, float, complex, tensor, container or class


class _Writer:
    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}

    def _tensor(self, value: np.ndarray, path: tuple) -> Node:
        name = ".".join(map(str, path)) or "array"
        while name in self.tensors or name == "__metadata__":
            name += "'"
        host = np.asarray(arrays.asnumpy(value), arrays.checked_dtype(value.dtype), order="C")
        paired = host.dtype.kind == "c"
        self.tensors[name] = np.stack([host.real, host.imag], -1) if paired else host
        return {"tensor": name, "paired": paired, "scalar": isinstance(value, np.generic)}

    def node(self, value: Tree, path: tuple = ()) -> Node:
        kind = type(value)
        if len(path) > _DEEPEST:
            raise ValueError(f"save: a tree is at most {_DEEPEST} deep; does it contain itself?")
        if is_array(value) or isinstance(value, np.generic):
            return self._tensor(value, path)
        if value is None or kind in (bool, int, str):
            return {"value": value}
        if kind in (float, complex):
            return {kind.__name__: repr(value)}
        named = hasattr(value, "_make") or trees.fields_of(kind)
        if not named and not isinstance(value, (dict, tuple, list)):
            raise TypeError(
                f"save: {'.'.join(map(str, path)) or 'the tree'} is a {kind.__name__}; a tree "
                "holds arrays, numbers, strings and None, in tuples, lists, dicts and dataclasses"
            )
        keys = list(getattr(value, "_fields", None) or trees.keys(value))
        members = [self.node(x, (*path, key)) for key, x in zip(keys, trees.members(value))]
        if not named:
            base = [name for name, each in _CONTAINERS.items() if isinstance(value, each)][-1]
            listed = [self.node(key, (*path, "key")) for key in keys if isinstance(value, dict)]
            return {"container": base, "keys": listed, "members": members}
        static = {key: self.node(x, (*path, key)) for key, x in trees.static_fields(value).items()}
        return {
            "class": [kind.__module__, kind.__qualname__],
            "tuple": isinstance(value, tuple),
            "members": dict(zip(keys, members)),
            "static": static,
        }


def save(path: PathLike, tree: Tree) -> None:
    """Write a tree as safetensors. Until the new file is whole, the old one stands."""
    writer = _Writer()
    described = {"tree": writer.node(tree)}
    save_tensors(user_path(path), KIND, VERSION, writer.tensors, described)


def _live_classes() -> Iterator[type]:
    seen: set[int] = set()
    waiting: list[type] = [object]
    while waiting:
        children: list[type] = type.__subclasses__(waiting.pop())
        fresh = [kind for kind in children if id(kind) not in seen]
        seen.update(map(id, fresh))
        waiting += fresh
        yield from fresh


@functools.cache
def _stand_in(name: str, is_tuple: bool, members: tuple, static: tuple) -> type:
    if is_tuple:
        return collections.namedtuple(name, members)
    fixed = [(each, object, dataclasses.field(metadata={"static": True})) for each in static]
    if not all(each.isidentifier() for each in (name, *members, *static)):
        raise ValueError(f"{name!r} or one of its fields is no name")
    return dataclasses.make_dataclass(name, [*members, *fixed])


class _Reader:
    def __init__(self, file: TensorFile, device: Device) -> None:
        self._file, self._device = file, device
        self._classes: dict[tuple, type] = {}

    def _class(self, module: str, name: str, is_tuple: bool, *fields: tuple) -> type:
        """The program's latest one of that name and those fields. Nothing is imported."""
        if (key := (module, name, is_tuple, *fields)) not in self._classes:
            named = [
                x for x in _live_classes() if x.__qualname__ == name and x.__module__ == module
            ]
            shapes = [
                (getattr(x, "_fields", None), ()) if issubclass(x, tuple) else trees.fields_of(x)
                for x in named
            ]
            fit = [
                x
                for x, shape in zip(named, shapes)
                if shape == fields and issubclass(x, tuple) == is_tuple
            ]
            self._classes[key] = (
                fit[-1] if fit else _stand_in(name.rpartition(".")[2], is_tuple, *fields)
            )
        return self._classes[key]

    def array(self, name: str, paired: bool = False, scalar: bool = False) -> Tree:
        host = self._file.read(name)
        if paired:
            host = host.view(np.result_type(host.dtype, np.complex64))[..., 0]
        if host.dtype.name == "bfloat16":
            host = host.astype(np.float32)
        return host[()] if scalar else arrays.asarray(host, device=self._device)

    def tree(self, node: Node) -> Tree:
        if "tensor" in node:
            return self.array(node["tensor"], node["paired"], node["scalar"])
        if "container" in node:
            kind, members = _CONTAINERS[node["container"]], map(self.tree, node["members"])
            keys = map(self.tree, node["keys"])
            return kind(zip(keys, members, strict=True) if issubclass(kind, dict) else members)
        if "class" in node:
            names, values = tuple(node["members"]), list(map(self.tree, node["members"].values()))
            static = {name: self.tree(each) for name, each in node["static"].items()}
            module, name = node["class"]
            found = self._class(module, name, node["tuple"], names, tuple(static))
            if issubclass(found, tuple):
                return tuple.__new__(found, values)
            return trees.instance(found, names, static, values)
        ((kind_name, value),) = node.items()
        return (
            value
            if kind_name == "value"
            else {"float": float, "complex": complex}[kind_name](value)
        )


def load(path: PathLike, device: DeviceLike = None) -> Tree:
    """The saved tree, with its arrays on a device. Any other safetensors file gives a dict."""
    import ml_dtypes  # noqa: F401  (NumPy then knows bfloat16)

    place = devices.device(device)
    with open_tensors(user_path(path), KIND, VERSION, any_kind=True) as file:
        reader = _Reader(file, place)
        if file.kind == KIND:
            return reader.tree(file.description["tree"])
        return {name: reader.array(name) for name in file.names}
