"""`save` and `load` for trees. The format is set out in docs/training.md."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from dpkernels.core.tracer import is_array
from dpkernels.plumbing import branches
from dpkernels.plumbing.files import PathLike, user_path
from dpkernels.plumbing.tensor_files import Contents, Format, TensorFile, open_tensors, save_tensors
from dpkernels.plumbing.torch_files import is_torch_file, plain_value, read_torch_file
from dpkernels.plumbing.trees import Tree
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.regions import Regions
from dpkernels.runtime.strided import Strided

KIND, VERSION = "dpkernels.tree", 2
_DICTS = (collections.OrderedDict, collections.Counter, collections.defaultdict)
_FACTORIES = {kind.__name__: kind for kind in (int, float, complex, bool, str, tuple, list, dict)}
_CONTAINERS = {kind.__name__: kind for kind in (tuple, list, dict, *_DICTS)}
_DEEPEST = 100

Node = (
    dict  # of JSON, with one of the keys value, float, complex, tensor, container, class or stored
)
T = TypeVar("T")
_writers: dict[type, Callable[..., Contents]] = {}
_readers: dict[str, tuple[int, Callable[[TensorFile, Device], object]]] = {}


def register_stored(
    kind: type[T],
    form: Format,
    write: Callable[[T], Contents],
    read: Callable[[TensorFile, Device], T],
) -> None:
    """Let a tree hold objects that have a file format of their own."""
    _writers[kind], _readers[form.kind] = write, (form.version, read)


def _geometry(value: np.ndarray) -> Strided | None:
    """Of a NumPy array too, which has no device. None if its steps are no whole elements."""
    if arrays.is_device_array(value):
        return arrays.describe(value)
    if any(step % value.itemsize for step in value.strides):
        return None
    strides = tuple(step // value.itemsize for step in value.strides)
    place = (value.ctypes.data, value.shape, strides, value.dtype, value.flags.c_contiguous)
    return Strided(*place, False, None, value)  # type: ignore[arg-type]


class _Writer:
    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self._arrays: dict[str, Strided] = {}
        self._stored: dict[int, Node] = {}  # by the object's id
        self._regions: dict[object, Regions[str]] = collections.defaultdict(Regions)

    def ties(self) -> list[dict[str, list]]:
        """For each set of arrays that share elements, each one's offset and strides."""
        sets = {name: {name} for name in self._arrays}
        for name, array in self._arrays.items():
            for other in itertools.chain(*self._regions[array.device].sharing(array)):
                if sets[other] is not sets[name]:
                    sets.update(dict.fromkeys(joined := sets[name] | sets[other], joined))
        return [self._tie(sorted(x)) for name, x in sets.items() if len(x) > 1 and name == min(x)]

    def _tie(self, names: list[str]) -> dict[str, list]:
        tied = [self._arrays[name] for name in names]
        low, dtype = min(array.byte_range()[0] for array in tied), tied[0].dtype
        if any(array.dtype != dtype or (array.pointer - low) % dtype.itemsize for array in tied):
            raise TypeError(
                f"save: {' and '.join(names)} share memory as different types; copy one"
            )
        return {n: [(x.pointer - low) // dtype.itemsize, x.strides] for n, x in zip(names, tied)}

    def _tensor(self, value: np.ndarray, path: tuple) -> Node:
        name = ".".join(map(str, path)) or "array"
        while name in self.tensors or name == "__metadata__":
            name += "'"
        host = np.asarray(arrays.asnumpy(value), arrays.checked_dtype(value.dtype), order="C")
        if is_array(value) and (array := _geometry(value)):
            self._arrays[name] = array
            self._regions[array.device].add(array, name)
        paired = host.dtype.kind == "c"
        self.tensors[name] = np.stack([host.real, host.imag], -1) if paired else host
        return {"tensor": name, "paired": paired, "scalar": isinstance(value, np.generic)}

    def _stored_node(self, value: object, path: tuple) -> Node:
        if id(value) not in self._stored:
            form, tensors, description = _writers[type(value)](value)
            prefix = ".".join(map(str, (*path, "")))
            while any(prefix + name in self.tensors for name in tensors):
                prefix += "'"
            self.tensors |= {prefix + name: each for name, each in tensors.items()}
            self._stored[id(value)] = {"stored": form, "prefix": prefix, "description": description}
        return self._stored[id(value)]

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
        if kind in _writers:
            return self._stored_node(value, path)
        if kind in branches.registered:
            parts = [list(branches.members(value)), branches.static_fields(value)["static"]]
            return {
                "registered": [kind.__module__, kind.__qualname__],
                "parts": self.node(parts, path),
            }
        named = hasattr(value, "_make") or branches.fields_of(kind)
        if not named and not isinstance(value, (dict, tuple, list)):
            raise TypeError(
                f"save: {_dotted(path)} is a {kind.__name__}; a tree "
                "holds arrays, tables on one device, numbers, strings and None, in tuples, lists, "
                "dicts and dataclasses"
            )
        keys = list(getattr(value, "_fields", None) or branches.keys(value))
        members = [self.node(x, (*path, key)) for key, x in zip(keys, branches.members(value))]
        further = {
            key: self.node(x, (*path, key)) for key, x in _further(value, named, path).items()
        }
        if not named:
            base = [name for name, each in _CONTAINERS.items() if isinstance(value, each)][-1]
            listed = [self.node(key, (*path, "key")) for key in keys if isinstance(value, dict)]
            return {"container": base, "keys": listed, "members": members, **_factory(value, path)}
        static = {
            key: self.node(x, (*path, key)) for key, x in branches.static_fields(value).items()
        }
        return {
            "class": [kind.__module__, kind.__qualname__],
            "tuple": isinstance(value, tuple),
            "members": dict(zip(keys, members)),
            "static": static,
            **({"attributes": further} if further else {}),
        }


def _further(branch: Tree, is_named: object, path: tuple) -> dict[str, object]:
    """The attributes that are no fields. A container comes back as Python's own, which has none."""
    found = branches.further_attributes(branch)
    if isinstance(branch, collections.defaultdict):
        del found["default_factory"]
    if found and not is_named:
        raise TypeError(
            f"save: {_dotted(path)} is a {type(branch).__name__}, whose attribute {min(found)} "
            "would be lost; make it a member, or use a dataclass"
        )
    return found


def _factory(container: object, path: tuple) -> Node:
    if not isinstance(container, collections.defaultdict) or not container.default_factory:
        return {}
    if container.default_factory not in _FACTORIES.values():
        raise TypeError(f"save: {_dotted(path)} would lose its default_factory; save dict(it)")
    return {"factory": container.default_factory.__name__}


def _dotted(path: tuple) -> str:
    return ".".join(map(str, path)) or "the tree"


def save(path: PathLike, tree: object) -> None:
    """Write a tree of arrays, tables, numbers and strings to a safetensors file.

    The old file stays in place until the new one is complete.
    """
    writer = _Writer()
    described = {"tree": writer.node(tree), "ties": writer.ties()}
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
        return collections.namedtuple(name, members, rename=True)
    fixed = [(each, object, dataclasses.field(metadata={"static": True})) for each in static]
    if not all(each.isidentifier() for each in (name, *members, *static)):
        raise ValueError(f"{name!r} or one of its fields is not a valid Python name")
    return dataclasses.make_dataclass(name, [*members, *fixed])


def _unflattened(module: str, name: str, members: list, static: object) -> object:
    for kind, (_, unflatten) in reversed(branches.registered.items()):
        if (kind.__module__, kind.__qualname__) == (module, name):
            return unflatten(static, tuple(members))
    raise ImportError(
        f"load: the tree holds a {module}.{name}; register that with dk.register_tree first"
    )


def _widened(host: np.ndarray) -> np.ndarray:
    return host.astype(np.float32) if host.dtype.name.startswith(("bfloat", "float8")) else host


class _Reader:
    def __init__(self, file: TensorFile, device: Device) -> None:
        self._file, self._device = file, device
        self._classes: dict[tuple, type] = {}
        self._ties = {name: tie for tie in file.description.get("ties", ()) for name in tie}
        self._tied: dict[str, Tree] = {}
        self._stored: dict[tuple[str, str], object] = {}

    def _class(self, module: str, name: str, is_tuple: bool, *fields: tuple) -> type:
        """The program's latest one of that name and those fields. Nothing is imported."""
        if (key := (module, name, is_tuple, *fields)) not in self._classes:
            named = [
                x for x in _live_classes() if x.__qualname__ == name and x.__module__ == module
            ]
            shapes = [
                (getattr(x, "_fields", None), ()) if issubclass(x, tuple) else branches.fields_of(x)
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

    def _host(self, name: str, paired: bool) -> np.ndarray:
        host = self._file.read(name)
        if paired:
            host = host.view(np.result_type(host.dtype, np.complex64))[..., 0]
        return _widened(host)

    def _share_memory(self, tie: dict[str, list], paired: bool) -> None:
        hosts = {name: self._host(name, paired) for name in tie}
        places = {n: (hosts[n].shape, tuple(steps), at) for n, (at, steps) in tie.items()}
        size = 1 + max(
            at + sum(max((n - 1) * step, 0) for n, step in zip(shape, strides, strict=True))
            for shape, strides, at in places.values()
        )
        whole = np.zeros(size, next(iter(hosts.values())).dtype)
        for name, (shape, strides, at) in places.items():
            steps = [step * whole.itemsize for step in strides]
            np.ndarray(shape, whole.dtype, whole, at * whole.itemsize, steps)[...] = hosts[name]
        placed = arrays.asarray(whole, device=self._device)
        views = {place: arrays.view(placed, *place) for place in places.values()}
        self._tied |= {name: views[place] for name, place in places.items()}

    def array(self, name: str, paired: bool = False, scalar: bool = False) -> Tree:
        if name in self._ties:
            if name not in self._tied:
                self._share_memory(self._ties[name], paired)
            return self._tied[name]
        host = self._host(name, paired)
        return host[()] if scalar else arrays.asarray(host, device=self._device)

    def _stored_object(self, stored: tuple[str, int], prefix: str, description: object) -> object:
        kind, version = stored
        if kind not in _readers or version > _readers[kind][0]:
            raise ValueError(
                f"{self._file.path} holds a {kind} of format version {version}, which this release "
                "cannot read; upgrade dpkernels"
            )
        if (kind, prefix) not in self._stored:
            part = self._file.inner(prefix, description)
            self._stored[kind, prefix] = _readers[kind][1](part, self._device)
        return self._stored[kind, prefix]

    def tree(self, node: Node) -> Tree:
        if "stored" in node:
            return self._stored_object(**node)
        if "tensor" in node:
            return self.array(node["tensor"], node["paired"], node["scalar"])
        if "container" in node:
            kind, members = _CONTAINERS[node["container"]], map(self.tree, node["members"])
            keys = map(self.tree, node["keys"])
            if kind in (tuple, list):
                return (tuple if kind is tuple else list)(members)
            made: dict = kind()  # type: ignore[assignment]
            if "factory" in node:
                made = collections.defaultdict(_FACTORIES[node["factory"]])
            for key, member in zip(keys, members, strict=True):
                made[key] = member
            return made
        if "registered" in node:
            return _unflattened(*node["registered"], *self.tree(node["parts"]))
        if "class" in node:
            names, values = tuple(node["members"]), list(map(self.tree, node["members"].values()))
            static = {name: self.tree(each) for name, each in node["static"].items()}
            module, name = node["class"]
            found = self._class(module, name, node["tuple"], names, tuple(static))
            further = {name: self.tree(each) for name, each in node.get("attributes", {}).items()}
            if issubclass(found, tuple):
                return branches.with_attributes(tuple.__new__(found, values), further)
            return branches.instance(found, names, {**static, **further}, values)
        ((kind_name, value),) = node.items()
        return (
            value
            if kind_name == "value"
            else {"float": float, "complex": complex}[kind_name](value)
        )


def _from_torch(path: Path, device: Device) -> object:
    """Tensors that are the very same view, as tied weights are, become one array."""
    placed: dict[tuple, Tree] = {}
    converted: dict[int, object] = {}

    def convert(value: Tree, place: tuple) -> object:
        if len(place) > _DEEPEST:
            raise ValueError(f"{path} is over {_DEEPEST} deep, or contains itself")
        if isinstance(value, np.ndarray):
            view = (value.ctypes.data, value.shape, value.strides, value.dtype)
            if view not in placed:
                placed[view] = arrays.asarray(_widened(np.asarray(value)), device=device)
            return placed[view]
        if isinstance(value, (dict, list, tuple)):
            if id(value) not in converted:
                pairs = value.items() if isinstance(value, dict) else enumerate(value)
                found = {key: convert(each, (*place, key)) for key, each in pairs}
                converted[id(value)] = (
                    found if isinstance(value, dict) else type(value)(found.values())
                )
            return converted[id(value)]
        return plain_value(value, f"{path}: {_dotted(place)}")

    return convert(read_torch_file(path), ())


def load(path: PathLike, device: DeviceLike = None) -> object:
    """Read a tree that `save` wrote, with its arrays on a device. No code from the file runs.

    Any other safetensors file gives a dict of arrays, and a file of `torch.save` gives its tensors
    in their dicts and lists.
    """
    place = devices.device(device)
    if is_torch_file(user_path(path)):
        return _from_torch(user_path(path), place)
    with open_tensors(user_path(path), KIND, VERSION, any_kind=True) as file:
        reader = _Reader(file, place)
        if file.kind == KIND:
            return reader.tree(file.description["tree"])
        return {name: reader.array(name) for name in file.names}
