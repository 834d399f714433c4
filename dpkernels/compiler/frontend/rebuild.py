"""From a captured program (see `jit.capture`) back to functions that numba can compile."""

import ast
import builtins
import functools
import importlib
import linecache
from typing import Any

import numpy as np
from numba import types

from dpkernels.compiler import SITES_PER_FUNCTION
from dpkernels.compiler.frontend import pipeline
from dpkernels.compiler.lowering import formulas, scratch
from dpkernels.compiler.lowering.emitter import RULES
from dpkernels.compiler.lowering.kernel_types import Operation
from dpkernels.errors import CompileError
from dpkernels.language.source import definition, dotted_name

_REPLACED_BUILTINS = ("max", "min", "abs", "float", "round")
_MATH_ALIASES = {
    "gamma": "tgamma",
    "absolute": "abs",
    "maximum": "max",
    "minimum": "min",
    "arctan2": "atan2",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}


def _operation(name: str) -> Operation:
    name = _MATH_ALIASES.get(name, name)
    return Operation(name, RULES[name])


class Rebuilt:
    """The program's functions; `kernel` is the first."""

    def __init__(self, program: list[dict], places: list[list], default_float: types.Type) -> None:
        self._program, self._places, self._default_float = program, places, default_float
        self._functions: dict[int, Any] = {}
        self.kernel = self._function(0)

    def _function(self, number: int) -> Any:
        if number not in self._functions:
            self._functions[number] = self._build(number)
        return self._functions[number]

    def _build(self, number: int) -> Any:
        record, (filename, first_line) = self._program[number], self._places[number]
        if not linecache.getlines(filename):
            lines = ["\n"] * (first_line - 1) + record["source"].splitlines(keepends=True)
            linecache.cache[filename] = (0, None, lines, filename)
        node = definition(record["source"], first_line)
        namespace: dict[str, Any] = {"__name__": "kernel", "__builtins__": builtins}
        namespace.update({name: _operation(name) for name in _REPLACED_BUILTINS})
        binder = _Binder(self, record["names"], namespace, filename)
        node.body = [binder.visit(statement) for statement in node.body]
        node.decorator_list, node.returns, node.args.defaults = [], None, []
        for argument in node.args.args + node.args.posonlyargs:
            argument.annotation = None
        module = ast.fix_missing_locations(ast.Module([node], []))
        exec(compile(module, filename, "exec"), namespace)
        function = namespace.pop(node.name)
        function.__defaults__ = tuple(map(self.value, record["defaults"])) or None
        function.default_float = self._default_float
        function.site_base = number * SITES_PER_FUNCTION - first_line
        return pipeline.device_function(function)

    def value(self, encoded: list) -> Any:
        kind, *details = encoded
        match kind:
            case "literal":
                return details[0]
            case "float":
                return np.dtype(self._default_float.name).type(float.fromhex(details[0]))
            case "complex":
                single = self._default_float == types.float32
                return (np.complex64 if single else np.complex128)(complex(details[0]))
            case "numpy":
                dtype, shape, content = details
                return np.frombuffer(bytes.fromhex(content), dtype).reshape(shape)[()]
            case "dtype":
                return np.dtype(details[0]).type
            case "tuple":
                return tuple(map(self.value, details))
            case "builtin":
                return _operation(details[0])
            case "formula":
                return Operation("formula", functools.partial(formulas.unroll, details[0]))
            case "function":
                return self._function(details[0])
        return functools.reduce(getattr, details[1:], importlib.import_module(details[0]))


class _Binder(ast.NodeTransformer):
    """Puts the captured values in place of their names.

    Integers and flags become literals, so Python itself folds them and drops dead branches.
    """

    def __init__(self, program: Rebuilt, names: dict, namespace: dict, filename: str) -> None:
        self._program, self._names = program, names
        self._namespace, self._filename = namespace, filename

    def _refuse(self, node: Any, reason: str) -> CompileError:
        return located_error(reason, self._filename, node.lineno)

    def _global(self, value: Any, node: ast.AST) -> ast.expr:
        name = f"_constant{len(self._namespace)}"
        self._namespace[name] = value
        return ast.copy_location(ast.Name(name, ast.Load()), node)

    def visit_Name(self, node: ast.AST) -> ast.AST:
        name = dotted_name(node)
        if name not in self._names:
            return self.generic_visit(node)
        encoded = self._names[name]
        if encoded[0] == "float":
            return ast.copy_location(ast.Constant(float.fromhex(encoded[1])), node)
        if encoded[0] == "builtin" and _MATH_ALIASES.get(encoded[1], encoded[1]) not in RULES:
            raise self._refuse(node, f"{name} is not available in kernels")
        value = self._program.value(encoded)
        if encoded[0] == "literal":
            return ast.copy_location(ast.Constant(value), node)
        if isinstance(value, np.ndarray):
            maker = Operation(str(name), functools.partial(scratch.table, value))
            return ast.copy_location(ast.Call(self._global(maker, node), [], []), node)
        return self._global(value, node)

    visit_Attribute = visit_Name

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """`float64(0.1)` must not pass through float32 on the way."""
        converts = self._names.get(dotted_name(node.func)) == ["dtype", "float64"]
        self.generic_visit(node)
        if converts and len(node.args) == 1:
            try:
                return self._global(np.float64(ast.literal_eval(node.args[0])), node)
            except ValueError:
                pass
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return self.visit(ast.copy_location(plain, node))

    def visit_Raise(self, node: ast.AST) -> ast.AST:
        raise self._refuse(
            node,
            "a kernel cannot raise or assert: the work-item would stop unnoticed. "
            "Validate before the launch, or set a flag in an array",
        )

    visit_Assert = visit_Raise


def located_error(cause: str, filename: str, line: int, details: str = "") -> CompileError:
    source = linecache.getline(filename, line).strip()
    return CompileError(f'{cause}\n  File "{filename}", line {line}\n    {source}{details}')
