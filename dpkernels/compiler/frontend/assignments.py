"""Reads of a variable that may have no value yet, which numba would give a 0."""

import ast
from collections.abc import Callable, Iterator, Sequence

_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.GeneratorExp)
Check = Callable[[ast.Name, ast.Name], ast.expr]  # from a variable and its flag


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in () if isinstance(node, _SCOPES) else ast.iter_child_nodes(node):
        yield from _in_scope(child)


def _names(nodes: Sequence[ast.AST], context: type) -> list[ast.Name]:
    found = (each for node in nodes for each in _in_scope(node))
    return [each for each in found if type(each) is ast.Name and type(each.ctx) is context]


def _targets(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, (ast.AugAssign, ast.For)):
        return [node.target]
    return node.targets if isinstance(node, ast.Assign) else []


def _flag(name: str, context: type[ast.Load | ast.Store]) -> ast.Name:
    return ast.Name(f"_assigned_{name}", context())


class _Doubts:
    """`reads` are those that some path reaches before any assignment."""

    def __init__(self, body: list[ast.stmt], parameters: Sequence[str]) -> None:
        nodes = [each for statement in body for each in ast.walk(statement)]
        shared = {name for each in nodes if type(each) is ast.Nonlocal for name in each.names}
        self.reads: set[ast.Name] = set()
        self._block(body, {each.id for each in _names(body, ast.Store)} - {*parameters, *shared})

    def _block(self, statements: list[ast.stmt], unassigned: set[str]) -> set[str]:
        for node in statements:
            head = getattr(node, "test", None) or getattr(node, "iter", node)
            read = _names([head], ast.Load)
            read += _names([node.target], ast.Store) if isinstance(node, ast.AugAssign) else []
            self.reads.update(each for each in read if each.id in unassigned)
            after = unassigned - {each.id for each in _names(_targets(node), ast.Store)}
            if isinstance(node, ast.If):
                after = self._block(node.body, after) | self._block(node.orelse, after)
            elif isinstance(node, (ast.For, ast.While)):
                self._block(node.body, after)
                self._block(node.orelse, after := unassigned)
            unassigned = set() if type(node) in (ast.Return, ast.Break, ast.Continue) else after
        return unassigned


class _Flagging(ast.NodeTransformer):
    def __init__(self, reads: set[ast.Name], check: Check) -> None:
        self._reads, self._check = reads, check
        self.doubted = sorted({each.id for each in reads})

    def _checked(self, node: ast.Name) -> ast.expr:
        return ast.copy_location(self._check(node, _flag(node.id, ast.Load)), node)

    def _noted(self, node: ast.stmt) -> list[ast.stmt]:
        names = [each.id for each in _names(_targets(node), ast.Store) if each.id in self.doubted]
        flags: list[ast.expr] = [_flag(name, ast.Store) for name in names]
        return [ast.copy_location(ast.Assign(flags, ast.Constant(True)), node)] * bool(flags)

    @staticmethod
    def _first_of(node: ast.expr, *members: ast.expr) -> ast.expr:
        both = ast.Tuple(list(members), ast.Load())
        return ast.copy_location(ast.Subscript(both, ast.Constant(0), ast.Load()), node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        doubted = node in self._reads and isinstance(node.ctx, ast.Load)
        return self._first_of(node, node, self._checked(node)) if doubted else node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        self.generic_visit(node)
        noted = ast.NamedExpr(_flag(node.target.id, ast.Store), ast.Constant(True))
        return self._first_of(node, node, noted)

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        self.generic_visit(node)
        return [node, *self._noted(node)]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name) or node.target not in self._reads:
            return [node]
        return [ast.copy_location(ast.Expr(self._checked(node.target)), node), node]

    def visit_For(self, node: ast.For) -> ast.For:
        self.generic_visit(node)
        node.body[:0] = self._noted(node)
        return node


def with_checked_reads(
    body: list[ast.stmt], parameters: Sequence[str], check: Check
) -> list[ast.stmt]:
    """Each doubtful variable gets a flag, which LLVM drops again where it can follow it."""
    if not (reads := _Doubts(body, parameters).reads):
        return body
    flagging = _Flagging(reads, check)
    start = ast.Assign([_flag(name, ast.Store) for name in flagging.doubted], ast.Constant(False))
    return [ast.copy_location(start, body[0]), *flagging.visit(ast.Module(body, [])).body]
