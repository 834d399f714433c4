"""From a captured program (see `kernels.capture`) back to functions that numba can compile."""

import ast
import builtins
import functools
import importlib
import itertools
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import types
from numba_dpex.kernel_api_impl.spirv.dispatcher import SPIRVKernelDispatcher

from dpkernels.compiler import SITES_PER_FUNCTION
from dpkernels.compiler.frontend import as_numba, assignments, mistakes, pipeline, templates
from dpkernels.compiler.frontend.constants import Folder
from dpkernels.compiler.lowering import checks, clamped, formulas, printing, scratch  # noqa: F401
from dpkernels.compiler.lowering.emitter import RULES
from dpkernels.compiler.lowering.kernel_types import WEAK, Operation
from dpkernels.compiler.lowering.tiles.layout import ON_TILES, bound
from dpkernels.compiler.request import Encoded, Request, SourceLine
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


_FLOATS = {"float32": types.float32, "python": WEAK}  # by the request's name; else float64


class Rebuilt:
    """The program's functions; `kernel` is the first."""

    def __init__(self, request: Request, places: Sequence[SourceLine]) -> None:
        self._program, self._places, floats = request.program, places, request.floats
        self.strict, self.tiling = request.checks_errors, request.tiling
        self._default_float, self._as_numba = _FLOATS.get(floats, types.float64), floats == "numba"
        self.doubted: list[str] = []  # the variables whose reads are checked
        self.names_float64 = False
        self._functions: dict[str, SPIRVKernelDispatcher] = {}
        self.prints: printing.PrintCalls = []
        self.suspects: dict[tuple[str, int], str] = {}
        self.kernel = self._function(0, {})

    def _operation(self, name: str) -> Operation:
        if self.tiling and name in ON_TILES:
            return Operation(name, bound(name, self.tiling))
        name = _MATH_ALIASES.get(name, name)
        return Operation(name, as_numba.named(name, RULES[name]) if self._as_numba else RULES[name])

    def _function(self, number: int, constants: dict[str, list]) -> SPIRVKernelDispatcher:
        """With these of its constexpr parameters fixed."""
        if (key := repr((number, constants))) not in self._functions:
            self._functions[key] = self._build(number, constants)
        return self._functions[key]

    def _build(self, number: int, constants: dict[str, list]) -> SPIRVKernelDispatcher:
        record, (filename, first_line) = self._program[number], self._places[number]
        if not linecache.getlines(filename):
            lines = ["\n"] * (first_line - 1) + record.source.splitlines(keepends=True)
            linecache.cache[filename] = (0, None, lines, filename)
        node = definition(record.source, first_line)
        namespace: dict[str, Any] = {"__name__": "kernel", "__builtins__": builtins}
        namespace.update({name: self._operation(name) for name in _REPLACED_BUILTINS})
        names = {**record.names, **constants}
        fixed = list(constants) if number else record.constants
        parameters = [name for name in parameters_of(node) if name not in fixed]
        node.body = Folder(node, names, fixed, self._program, filename).body
        self.suspects.update(mistakes.suspects(node, names, filename))
        binder = _Binder(self, names, namespace, filename)
        node.body = [binder.visit(statement) for statement in node.body]
        if self.strict:
            node.body = assignments.with_checked_reads(node.body, parameters, binder.assigned)
        node.decorator_list, node.returns = [], None
        node.args = ast.arguments(
            [], [*map(ast.arg, parameters)], node.args.vararg, [], [], None, []
        )
        module = ast.fix_missing_locations(ast.Module([node], []))
        exec(compile(module, filename, "exec"), namespace)
        function = namespace.pop(node.name)
        defaults = record.defaults
        optional = list(itertools.takewhile(defaults.__contains__, reversed(parameters)))[::-1]
        function.__defaults__ = tuple(self.value(defaults[name]) for name in optional) or None
        function.default_float, function.as_numba = self._default_float, self._as_numba
        function.site_base = number * SITES_PER_FUNCTION - first_line
        return pipeline.device_function(function)

    def value(self, encoded: Encoded) -> Any:
        kind, *details = encoded
        self.names_float64 |= kind in ("dtype", "numpy") and details[0] in ("float64", "complex128")
        match kind:
            case "literal":
                return details[0]
            case "float":
                return float.fromhex(details[0])
            case "complex":
                single = self._default_float != types.float64
                return (np.complex64 if single else np.complex128)(complex(details[0]))
            case "numpy":
                dtype, shape, content = details
                return np.frombuffer(bytes.fromhex(content), dtype).reshape(shape)[()]
            case "dtype":
                return np.dtype(details[0]).type
            case "tuple":
                return tuple(map(self.value, details))
            case "builtin":
                return self._operation(details[0])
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

    def _refuse(self, node: ast.expr, reason: str) -> CompileError:
        return located_error(reason, self._filename, node.lineno)

    def _global(self, value: object, node: ast.AST) -> ast.expr:
        name = f"_constant{len(self._namespace)}"
        self._namespace[name] = value
        return ast.copy_location(ast.Name(name, ast.Load()), node)

    def _applied(self, rule: Callable[..., object], node: ast.AST, *given: ast.expr) -> ast.expr:
        function = self._global(Operation("check", rule), node)
        return ast.copy_location(ast.Call(function, list(given), []), node)

    def assigned(self, variable: ast.Name, flag: ast.Name) -> ast.expr:
        rule = functools.partial(checks.expect_assigned, len(self._program.doubted))
        self._program.doubted.append(variable.id)
        return self._applied(rule, variable, flag)

    def visit_Name(self, node: ast.Name | ast.Attribute) -> ast.AST:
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
        if encoded[0] == "builtin" and encoded[1] in ON_TILES and not self._program.tiling:
            cure = "launch the kernel over dk.Tiles(counts, rows)"
            raise self._refuse(node, f"{name} needs a work-group that holds tiles; {cure}")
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

    def _check_place(self, node: ast.Call) -> None:
        for keyword in (each for each in node.keywords if each.arg == "index"):
            keyword.value = self._applied(checks.checked_index, node, node.args[0], keyword.value)
        if node.args[1:]:
            node.args[1] = self._applied(checks.checked_index, node, *node.args[:2])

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
        plain = not any(isinstance(each, ast.Starred) for each in node.args)
        if called == ["builtin", "range"] and self._program.strict and plain and node.args[2:]:
            node.args[2] = self._applied(checks.nonzero_step, node, node.args[2])
        if called[0] == "import" and called[-1] == "AtomicRef" and plain and node.args:
            self._check_place(node)
        if converts and len(node.args) == 1:
            try:
                return self._global(np.float64(ast.literal_eval(node.args[0])), node)
            except ValueError:
                pass
        return node
