"""Working out a function's compile-time constants, in its syntax tree.

Integers, flags and strings are followed through assignments and arithmetic. A branch on one is
taken or dropped, `static_range` is unrolled, and a helper is specialised to its constants.
"""

import ast
import copy
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from dpkernels.compiler.request import CapturedFunction
from dpkernels.errors import CompileError, located_error
from dpkernels.language.source import definition, dotted_name, parameters_of

MOST_UNROLLED = 1024
_ARITHMETIC: dict[type, Callable[..., object]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.USub: operator.neg,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
}  # fmt: skip
_COMPARISONS: dict[type, Callable[..., object]] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., object]] = {"min": min, "max": max, "abs": abs, "len": len}
_LOOPS = (ast.For, ast.While)


class _UnknownError(Exception):
    """An expression has its value only when the kernel runs."""


@dataclass(frozen=True)
class _Other:
    """A constant that is passed on but not computed with: a float, a dtype, a function."""

    encoded: list


def _decoded(encoded: list) -> object:
    if encoded[0] == "tuple":
        return tuple(map(_decoded, encoded[1:]))
    return encoded[1] if encoded[0] == "literal" else _Other(encoded)


def _encoded(value: object) -> list:
    if isinstance(value, tuple):
        return ["tuple", *map(_encoded, value)]
    return value.encoded if isinstance(value, _Other) else ["literal", value]


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else type(value) is not _Other


def _applied(function: Callable[..., object] | None, *operands: Any) -> object:
    """Only where Python and a device agree: within int64, and with no division by zero."""
    if function is None or (function in (pow, operator.pow, operator.lshift) and operands[1] > 64):
        raise _UnknownError
    try:
        result = function(*operands)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        raise _UnknownError from None
    if isinstance(result, float) or (isinstance(result, int) and abs(result) >> 63):
        raise _UnknownError
    return result


def _stored(*nodes: ast.AST) -> list[ast.Name]:
    found = (each for node in nodes for each in ast.walk(node))
    return [each for each in found if type(each) is ast.Name and type(each.ctx) is not ast.Load]


def _exits(statements: Iterable[ast.AST]) -> list[ast.stmt]:
    """Each break and continue that belongs to the loop of these statements."""
    found: list[ast.stmt] = []
    for each in statements:
        if isinstance(each, (ast.Break, ast.Continue)):
            found.append(each)
        found += _exits(each.orelse if isinstance(each, _LOOPS) else ast.iter_child_nodes(each))
    return found


class Folder(ast.NodeTransformer):
    """`body` is the function's, folded. `names` gains the specialised helpers that it calls."""

    def __init__(
        self,
        function: ast.FunctionDef,
        names: dict[str, list],
        fixed: Sequence[str],
        program: Sequence[CapturedFunction],
        filename: str,
    ) -> None:
        self._names, self._program, self._filename = names, program, filename
        self._known: dict[str, object] = {}
        self._unrolled = 0
        stored = _stored(function)
        self._locals = {each.id for each in stored} | set(parameters_of(function))
        shared = (each for each in ast.walk(function) if isinstance(each, ast.Nonlocal))
        self._shared = {name for each in shared for name in each.names}
        for each in stored:
            if each.id in fixed:
                raise self._refusal(each, f"{each.id} is a dl.constexpr, so it cannot be assigned")
        self.body = self._block(function.body) or [ast.copy_location(ast.Pass(), function)]

    def _refusal(self, node: ast.stmt | ast.expr, cause: str) -> CompileError:
        return located_error(cause, self._filename, node.lineno)

    def _called(self, node: ast.expr) -> list:
        name = dotted_name(node.func) if isinstance(node, ast.Call) else None
        return self._names.get(name or "", ["builtin", None if name in self._locals else name])

    def _plain(self, node: ast.expr, *kinds: type) -> Any:
        value = self._value(node)
        if not _is_plain(value) or (kinds and type(value) not in kinds):
            raise _UnknownError
        return value

    def _value(self, node: ast.AST) -> Any:
        match node:
            case ast.Constant(None | int() | str() | tuple() as value):
                return value
            case ast.Constant(float(value)):
                return _Other(["float", value.hex()])
            case ast.Name(name, ast.Load()) if name in self._known:
                return self._known[name]
            case ast.Name() | ast.Attribute() if (dotted := dotted_name(node)) in self._names:
                return _decoded(self._names[dotted])
            case ast.Tuple(members, ast.Load()):
                return tuple(map(self._value, members))
            case ast.BinOp(left, op, right):
                operands = self._plain(left, int), self._plain(right, int)
                return _applied(_ARITHMETIC.get(type(op)), *operands)
            case ast.UnaryOp(ast.Not(), operand):
                return not self._plain(operand)
            case ast.UnaryOp(op, operand):
                return _applied(_ARITHMETIC.get(type(op)), self._plain(operand, int))
            case ast.Compare(left, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                return _COMPARISONS[type(op)](self._value(left), None)
            case ast.Compare(left, ops, others):
                values = list(map(self._plain, [left, *others]))
                tests = (_COMPARISONS[type(op)] for op in ops)
                return all(map(_applied, tests, values, values[1:]))
            case ast.BoolOp(op, operands):
                for operand in operands[:-1]:
                    if (flag := self._plain(operand, bool)) == isinstance(op, ast.Or):
                        return flag
                return self._plain(operands[-1], bool)
            case ast.Subscript(whole, index, ast.Load()) if (
                type(held := self._value(whole)) is tuple
            ):
                return _applied(operator.getitem, held, self._plain(index, int))
            case ast.IfExp(test, first, second):
                return self._value(first if self._plain(test) else second)
            case ast.Call(_, given, []) if (called := self._called(node))[0] == "builtin":
                if called[1] == "len":
                    return _applied(len, *map(self._value, given))
                if called[1] in _FUNCTIONS:
                    return _applied(_FUNCTIONS[called[1]], *(self._plain(x, int) for x in given))
        raise _UnknownError

    def _is_known(self, node: ast.AST) -> bool:
        try:
            self._value(node)
        except _UnknownError:
            return False
        return True

    def _forget(self, *nodes: ast.AST) -> None:
        for each in _stored(*nodes) if self._known else ():
            self._known.pop(each.id, None)

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr) and self._is_known(node):
            if isinstance(value := self._value(node), (int, str, type(None))):
                return ast.copy_location(ast.Constant(value), node)
        elif isinstance(node, (ast.BinOp, ast.UnaryOp)):
            operands = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
            if all(map(self._is_known, operands)):  # Python must not fold what was refused here
                return node
        return super().visit(node)

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        folded: list[ast.stmt] = []
        for statement in statements:
            folded += self._statement(statement)
        return folded

    def _maybe(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """A block that may run any number of times."""
        before = dict(self._known)
        folded = self._block(statements)
        self._known = before
        return folded or [ast.copy_location(ast.Pass(), each) for each in statements[:1]]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        if isinstance(node, ast.AnnAssign):
            plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
            node = ast.copy_location(plain, node)
        if isinstance(node, ast.For) and self._called(node.iter) == ["builtin", "static_range"]:
            return self._unroll(node)
        if isinstance(node, ast.If):
            self._forget(node.test)
            node.test = self.visit(node.test)
            if isinstance(node.test, ast.Constant):
                return self._block(node.body if node.test.value else node.orelse)
            node.body, node.orelse = self._maybe(node.body), self._maybe(node.orelse)
        elif isinstance(node, _LOOPS):
            self._forget(node)
            head = "iter" if isinstance(node, ast.For) else "test"
            setattr(node, head, self.visit(getattr(node, head)))
            node.body, node.orelse = self._maybe(node.body), self._maybe(node.orelse)
        elif isinstance(node, (ast.Assign, ast.AugAssign)):
            return [self._assignment(node)]
        else:
            self._forget(node)
            node = self.visit(node)
        self._forget(node)
        return [node]

    def _assignment(self, node: ast.Assign | ast.AugAssign) -> ast.stmt:
        self._forget(node.value)
        pairs: list[tuple[ast.expr, ast.expr]] = []
        match node:
            case ast.AugAssign(ast.Name(name) as target, op, value):
                pairs = [(target, ast.BinOp(ast.Name(name, ast.Load()), op, value))]
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if not any(
                isinstance(each, ast.Starred) for each in targets + values
            ):
                pairs = list(zip(targets, values))
            case ast.Assign([ast.Tuple(targets)], value) if ast.Starred not in map(type, targets):
                members = (ast.Subscript(value, ast.Constant(n), ast.Load()) for n in count())
                pairs = list(zip(targets, members))
            case ast.Assign([target], value):
                pairs = [(target, value)]
        learnt = {
            target.id: self._value(value)
            for target, value in pairs
            if isinstance(target, ast.Name) and self._is_known(value)
        }
        node.value = self.visit(node.value)
        self._forget(node)
        value, node.value = node.value, ast.Constant(None)
        self.generic_visit(node)  # its targets' indices
        node.value = value
        self._known.update({name: x for name, x in learnt.items() if name not in self._shared})
        return node

    def _unroll(self, node: ast.For) -> list[ast.stmt]:
        assert isinstance(node.iter, ast.Call)
        try:
            steps = range(*[self._plain(bound, int) for bound in node.iter.args])
        except (_UnknownError, TypeError, ValueError):
            cause = "static_range takes 1 to 3 compile-time integers, as range; else use range"
            raise self._refusal(node, cause) from None
        for each in _exits(node.body):
            raise self._refusal(each, "an unrolled loop has no break or continue; use if, or range")
        self._unrolled += len(steps)
        if self._unrolled > MOST_UNROLLED:
            cause = f"a function unrolls at most {MOST_UNROLLED:,} steps in all; use range"
            raise self._refusal(node, cause)
        unrolled = []
        for step in steps:
            start = ast.copy_location(ast.Assign([node.target], ast.Constant(step)), node)
            unrolled += self._block(copy.deepcopy([ast.fix_missing_locations(start), *node.body]))
        return unrolled + self._block(node.orelse)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        node.test = self.visit(node.test)
        if isinstance(node.test, ast.Constant):
            return self.visit(node.body if node.test.value else node.orelse)
        return self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        """A closure reads its variables when it is called."""
        known, self._known = self._known, {}
        if isinstance(node, ast.FunctionDef):
            node.body = self._maybe(node.body)
        else:
            self.generic_visit(node)
        self._known = known
        return node

    visit_Lambda = visit_FunctionDef

    def visit_Call(self, node: ast.Call) -> ast.AST:
        kind, number, *_ = [*self._called(node), None]
        spread = any(isinstance(each, ast.Starred) for each in node.args)
        if kind == "function" and self._program[number].constants and not spread:
            self._specialise(node, number)
        return self.generic_visit(node)

    def _specialise(self, node: ast.Call, number: int) -> None:
        """An argument that is no constant here, such as `x.dtype`, is passed as any other."""
        record = self._program[number]
        parameters = parameters_of(definition(record.source, 1))
        given = dict(zip(parameters, node.args)) | {str(k.arg): k.value for k in node.keywords}
        constants = {}
        for name in record.constants:
            if name not in given and name in record.defaults:
                constants[name] = record.defaults[name]
            elif name in given and self._is_known(given[name]):
                constants[name] = _encoded(self._value(given[name]))
        taken = [given[name] for name in constants if name in given]
        node.args = [each for each in node.args if each not in taken]
        node.keywords = [each for each in node.keywords if each.value not in taken]
        self._names[alias := f"{dotted_name(node.func)}#{len(self._names)}"] = [
            "function", number, constants,
        ]  # fmt: skip
        node.func = ast.copy_location(ast.Name(alias, ast.Load()), node.func)
