"""Proves from a launch's sizes that a kernel's indices lie inside its arrays.

Each integer is followed as an interval. Whatever is not understood leaves the kernel checked.
"""

import ast
import functools
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from dpkernels.compiler.request import CapturedFunction, Encoded
from dpkernels.kernels.arguments import local_memory
from dpkernels.kernels.capture import Capture
from dpkernels.language.source import definition, dotted_name, parameters_of
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Shape

_LARGEST = 2**31
_MAKES_AN_ARRAY = re.compile(r"array|'numpy', '\w+', \(\d", re.IGNORECASE)


@dataclass(frozen=True)
class Interval:
    low: int
    high: int


@dataclass(frozen=True)
class Memory:
    shape: Shape


@dataclass(frozen=True)
class WorkItem:
    """It stands for its group too."""

    extent: Shape
    local_size: Shape | None


Known = Interval | Memory | WorkItem | tuple["Known", ...] | None
Variables = dict[str, Known]


class _UnprovenError(Exception):
    pass


def _between(*numbers: int) -> Interval | None:
    low, high = min(numbers), max(numbers)
    return Interval(low, high) if low > -_LARGEST and high < _LARGEST else None


def _either(a: Known, b: Known) -> Known:
    if isinstance(a, Interval) and isinstance(b, Interval):
        return _between(a.low, a.high, b.low, b.high)
    return a if a == b else None


def _at_corners(function: Callable[[int, int], int], a: Known, b: Known) -> Known:
    """For a function that is monotonic in each argument."""
    if not isinstance(a, Interval) or not isinstance(b, Interval):
        return None
    return _between(*(function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)))


def _arithmetic(operation: ast.operator, a: Known, b: Known) -> Known:
    match operation, a, b:
        case ast.Add(), _, _:
            return _at_corners(operator.add, a, b)
        case ast.Sub(), _, _:
            return _at_corners(operator.sub, a, b)
        case ast.Mult(), _, _:
            return _at_corners(operator.mul, a, b)
        case ast.FloorDiv(), _, Interval(low) if low > 0:
            return _at_corners(operator.floordiv, a, b)
        case ast.Mod(), Interval(), Interval(low, high) if low > 0:
            return Interval(0, high - 1)
    return None


def _counter(*given: Known) -> Known:
    """What a `range` takes, if it takes anything."""
    one = Interval(1, 1)
    match (Interval(0, 0), *given, one) if len(given) == 1 else (*given, one)[:3]:
        case Interval(first, start), Interval(_, stop), Interval(least, step) if least > 0:
            is_regular = first == start and least == step
            last = stop - 1 - is_regular * ((stop - 1 - first) % step)
            return _between(first, max(last, first))
    return None


def _position(item: WorkItem, method: str, axis: int) -> Known:
    extent = item.extent[axis]
    sizes = {"": extent, "global_": extent}
    if item.local_size:
        sizes |= {"local_": item.local_size[axis], "group_": extent // item.local_size[axis]}
    for kind, size in sizes.items():
        if method in (f"get_{kind}id", f"get_{kind}range"):
            return _between(0 if method.endswith("id") else size, size - method.endswith("id"))
    return None


def _constant(encoded: Encoded) -> Known:
    match encoded:
        case ["literal", number] if type(number) is int:
            return _between(number)
        case ["tuple", *members]:
            return tuple(map(_constant, members))
        case ["numpy", _, shape, _] if shape:
            return Memory(tuple(shape))
    return None


def _without_memory(known: Known) -> Known:
    """An array that goes anywhere but before a subscript is indexed out of our sight."""
    if isinstance(known, Memory):
        raise _UnprovenError
    return tuple(map(_without_memory, known)) if isinstance(known, tuple) else known


def _assigned(nodes: Iterable[ast.AST]) -> set[str]:
    found = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return {each.id for each in found if isinstance(each.ctx, ast.Store)}


class _Proof:
    def __init__(self, kernel: CapturedFunction, given: Iterable[Known]) -> None:
        self._names, self._function = kernel.names, definition(kernel.source, 1)
        parameters = [x for x in parameters_of(self._function) if x not in kernel.constants]
        self._given = dict(zip(parameters, given, strict=True))
        self._locals = _assigned([self._function])
        is_array = (name for name, x in self._given.items() if isinstance(x, Memory))
        if self._locals & {*is_array, *kernel.names}:
            raise _UnprovenError

    def run(self) -> None:
        self._block(self._function.body, dict(self._given))

    def _builtin(self, node: ast.expr) -> str | None:
        name = dotted_name(node)
        if name is None or name.partition(".")[0] in {*self._locals, *self._given}:
            return None
        kind, *rest = self._names.get(name, ["builtin", name])
        return str(rest[0]) if kind == "builtin" else None

    def _makes_an_array(self, node: ast.expr) -> bool:
        return bool(_MAKES_AN_ARRAY.search(str(self._names.get(dotted_name(node) or ""))))

    def _value(self, node: ast.expr, known: Variables) -> Known:
        return _without_memory(self._anything(node, known))

    def _anything(self, node: ast.expr, known: Variables) -> Known:
        if (name := dotted_name(node)) in self._names:
            if (found := _constant(self._names[name])) is None and self._makes_an_array(node):
                raise _UnprovenError
            return found
        match node:
            case ast.Name(name):
                return known.get(name)
            case ast.Constant(number):
                return _constant(["literal", number])
            case ast.Tuple(members):
                return tuple(self._value(each, known) for each in members)
            case ast.Attribute(owner, "shape" | "dtype" | "ndim" | "size" as attribute):
                found = self._anything(owner, known)
                is_shape = isinstance(found, Memory) and attribute == "shape"
                return tuple(map(_between, found.shape)) if is_shape else None  # type: ignore[union-attr]
            case ast.BinOp(a, operation, b):
                return _arithmetic(operation, self._value(a, known), self._value(b, known))
            case ast.Subscript(owner, index):
                return self._member(self._anything(owner, known), self._value(index, known))
            case ast.Call():
                return self._call(node, known)
            case ast.Attribute() | ast.UnaryOp() | ast.BoolOp() | ast.Compare() | ast.IfExp():
                for child in ast.iter_child_nodes(node):
                    if isinstance(child, ast.expr):
                        self._value(child, known)
                return None
        raise _UnprovenError

    def _member(self, owner: Known, index: Known) -> Known:
        indices = index if isinstance(index, tuple) else (index,)
        if not isinstance(owner, (Memory, tuple)):
            raise _UnprovenError
        shape = (len(owner),) if isinstance(owner, tuple) else owner.shape
        if len(indices) != len(shape):
            raise _UnprovenError
        for each, size in zip(indices, shape):
            if not isinstance(each, Interval) or each.low < 0 or each.high >= size:
                raise _UnprovenError
        if isinstance(owner, tuple) and isinstance(index, Interval):
            return functools.reduce(
                _either, map(_without_memory, owner[index.low : index.high + 1])
            )
        return None

    def _call(self, node: ast.Call, known: Variables) -> Known:
        builtin = self._builtin(node.func)
        if builtin == "len" and len(node.args) == 1:
            found = self._anything(node.args[0], known)
            return _between(found.shape[0]) if isinstance(found, Memory) else None
        given = [self._value(each, known) for each in node.args]
        for keyword in node.keywords:
            self._value(keyword.value, known)
        match builtin, given:
            case "min" | "max", [a, b]:
                return _at_corners(min if builtin == "min" else max, a, b)
            case "local_array" | "private_array", [shape, *_]:
                sizes = shape if isinstance(shape, tuple) else (shape,)
                if all(isinstance(each, Interval) for each in sizes):
                    return Memory(tuple(each.low for each in sizes))  # type: ignore[union-attr]
        if self._makes_an_array(node.func):
            raise _UnprovenError
        if not isinstance(node.func, ast.Attribute):
            return None
        match self._value(node.func.value, known), node.func.attr, given:
            case WorkItem() as item, "get_group", []:
                return item
            case WorkItem(extent) as item, method, [Interval(low, high)] if low == high:
                return _position(item, method, low) if 0 <= low < len(extent) else None
        return None

    def _assign(self, target: ast.expr, value: Known, known: Variables) -> None:
        if isinstance(target, ast.Name):
            known[target.id] = value
        elif isinstance(target, ast.Tuple):
            fits = isinstance(value, tuple) and len(value) == len(target.elts)
            for n, each in enumerate(target.elts):
                self._assign(each, value[n] if fits else None, known)  # type: ignore[index]
        else:
            self._value(target, known)

    def _knowing(self, test: ast.expr, outcome: bool, known: Variables) -> Variables:
        """The variables, where the test has had this outcome."""
        match test:
            case ast.BoolOp(kind, parts) if isinstance(kind, ast.And) == outcome:
                return functools.reduce(lambda x, y: self._knowing(y, outcome, x), parts, known)
            case ast.Compare(ast.Name(name), [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() as how]):
                x, bound = known.get(name), self._value(test.comparators[0], known)
                if isinstance(x, Interval) and isinstance(bound, Interval):
                    is_strict = isinstance(how, (ast.Lt, ast.Gt)) == outcome
                    if isinstance(how, (ast.Lt, ast.LtE)) == outcome:
                        x = Interval(x.low, min(x.high, bound.high - is_strict))
                    else:
                        x = Interval(max(x.low, bound.low + is_strict), x.high)
                    return known | ({name: x} if x.low <= x.high else {})
        return dict(known)

    def _block(self, body: list[ast.stmt], known: Variables) -> Variables:
        for statement in body:
            known = self._statement(statement, known)
        return known

    def _forgetting(self, names: Iterable[str], known: Variables) -> Variables:
        if any(isinstance(known.get(name), Memory) for name in names):
            raise _UnprovenError
        return known | dict.fromkeys(names)

    def _statement(self, node: ast.stmt, known: Variables) -> Variables:
        match node:
            case ast.Assign([target], value):
                # Only at the top level is a new array sure to be there when it is used.
                may_make = isinstance(value, ast.Call) and node in self._function.body
                found = (self._anything if may_make else self._value)(value, known)
                known = self._forgetting(_assigned([target]), known)
                self._assign(target, found, known)
            case ast.AugAssign(target, operation, value):
                found = self._value(ast.BinOp(target, operation, value), known)
                self._assign(target, found, known)
            case ast.If(test, body, otherwise):
                self._value(test, known)
                taken = self._block(body, self._knowing(test, True, known))
                other = self._block(otherwise, self._knowing(test, False, known))
                if isinstance(body[-1], (ast.Return, ast.Continue, ast.Break)):
                    return other
                return {name: _either(taken.get(name), other.get(name)) for name in taken | other}
            case ast.For(ast.Name(name), ast.Call(function, given, []), body, []) if (
                self._builtin(function) == "range"
            ):
                counter = _counter(*(self._value(each, known) for each in given))
                known = self._forgetting(_assigned([node]), known)
                self._block(body, known | {name: counter})
            case ast.While(test, body, []):
                self._value(test, known := self._forgetting(_assigned([node]), known))
                self._block(body, self._knowing(test, True, known))
            case ast.Expr(value):
                self._value(value, known)
            case ast.Pass() | ast.Break() | ast.Continue() | ast.Return(None):
                pass
            case _:
                raise _UnprovenError
        return known


@functools.lru_cache(maxsize=256)
def _is_proven(capture: Capture, given: tuple[Known, ...]) -> bool:
    kernel, *helpers = capture.program
    if any("[" in x.source or _MAKES_AN_ARRAY.search(f"{x.names}{x.defaults}") for x in helpers):
        return False
    try:
        _Proof(kernel, given).run()
    except _UnprovenError:
        return False
    return True


def _argument(value: object) -> Known:
    if type(value) is tuple:
        return tuple(map(_argument, value))
    if reader := arrays.readers[type(value)]:
        return Memory(reader.describe(value).shape or (1,))
    if local := local_memory(value):
        return Memory(local[1])
    return _constant(["literal", value])


def stays_inside(
    capture: Capture, extent: Shape, local_size: Shape | None, given: Mapping[str, object]
) -> bool:
    """`given` has the kernel's arguments in their order, without its constants."""
    return _is_proven(capture, (WorkItem(extent, local_size), *map(_argument, given.values())))
