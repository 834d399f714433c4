"""From a captured program (see `kernels.capture`) back to functions that numba can compile."""

import ast
import builtins
import functools
import importlib
import itertools
import linecache
from typing import Any

import numpy as np
from numba import types

from dpkernels.compiler import SITES_PER_FUNCTION
from dpkernels.compiler.frontend import mistakes, pipeline, templates
from dpkernels.compiler.frontend.constants import Folder
from dpkernels.compiler.lowering import formulas, printing, scratch
from dpkernels.compiler.lowering.emitter import RULES
from dpkernels.compiler.lowering.kernel_types import Operation
from dpkernels.errors import CompileError, located_error
from dpkernels.language import advice
from dpkernels.language.source import definition, dotted_name, parameters_of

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

    def __init__(
        self,
        program: list[dict],
        places: list[list],
        default_float: types.Type,
    ) -> None:
        self._program, self._places, self._default_float = program, places, default_float
        self._functions: dict[str, Any] = {}
        self.prints: printing.Table = []
        self.suspects: dict[tuple[str, int], str] = {}
        self.kernel = self._function(0, {})

    def _function(self, number: int, constants: dict[str, list]) -> Any:
        """With these of its constexpr parameters fixed."""
        if (key := repr((number, constants))) not in self._functions:
            self._functions[key] = self._build(number, constants)
        return self._functions[key]

    def _build(self, number: int, constants: dict[str, list]) -> Any:
        record, (filename, first_line) = self._program[number], self._places[number]
        if not linecache.getlines(filename):
            lines = ["\n"] * (first_line - 1) + record["source"].splitlines(keepends=True)
            linecache.cache[filename] = (0, None, lines, filename)
        node = definition(record["source"], first_line)
        namespace: dict[str, Any] = {"__name__": "kernel", "__builtins__": builtins}
        namespace.update({name: _operation(name) for name in _REPLACED_BUILTINS})
        names = {**record["names"], **constants}
        fixed = list(constants) if number else record["constants"]
        parameters = [name for name in parameters_of(node) if name not in fixed]
        node.body = Folder(node, names, fixed, self._program, filename).body
        self.suspects.update(mistakes.suspects(node, names, filename))
        binder = _Binder(self, names, namespace, filename)
        node.body = [binder.visit(statement) for statement in node.body]
        node.decorator_list, node.returns = [], None
        node.args = ast.arguments(
            [], [*map(ast.arg, parameters)], node.args.vararg, [], [], None, []
        )
        module = ast.fix_missing_locations(ast.Module([node], []))
        exec(compile(module, filename, "exec"), namespace)
        function = namespace.pop(node.name)
        defaults = record["defaults"]
        optional = list(itertools.takewhile(defaults.__contains__, reversed(parameters)))[::-1]
        function.__defaults__ = tuple(self.value(defaults[name]) for name in optional) or None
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
                return self._function(details[0], details[1] if details[1:] else {})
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
            cure = (
                advice.instead_of(encoded[1]).removeprefix("in a kernel, ")
                if str(name).partition(".")[0] != "math"
                else ""
            )
            if encoded[1] == "static_range":
                cure = "it stands only at the head of a for loop"
            raise self._refuse(node, f"{name} is not available in kernels{'; ' * bool(cure)}{cure}")
        value = self._program.value(encoded)
        if encoded[0] == "literal":
            return ast.copy_location(ast.Constant(value), node)
        if isinstance(value, np.ndarray):
            maker = Operation(str(name), functools.partial(scratch.table, value))
            return ast.copy_location(ast.Call(self._global(maker, node), [], []), node)
        return self._global(value, node)

    visit_Attribute = visit_Name

    def _print(self, node: ast.Call) -> ast.AST:
        template, values = templates.of_print(node)
        rule = functools.partial(printing.record, self._program.prints, template)
        function = self._global(Operation("print", rule), node)
        return ast.copy_location(ast.Call(function, list(map(self.visit, values)), []), node)

    def _parse_text(self, node: ast.Call) -> None:
        """`float("-inf")`, and its kin."""
        match node.args:
            case [ast.Constant(str(text))]:
                try:
                    node.args = [ast.copy_location(ast.Constant(float(text)), node)]
                except ValueError as error:
                    raise self._refuse(node, str(error)) from None

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = dotted_name(node.func)
        called = self._names.get(name, ["builtin", name])
        if called == ["builtin", "print"]:
            return self._print(node)
        if called[0] in ("builtin", "dtype") and called[1] in ("float", "float32", "float64"):
            self._parse_text(node)
        converts = called == ["dtype", "float64"]  # 0.1 must not pass through float32 on the way
        self.generic_visit(node)
        if converts and len(node.args) == 1:
            try:
                return self._global(np.float64(ast.literal_eval(node.args[0])), node)
            except ValueError:
                pass
        return node
