"""Python that no kernel can run, found from its syntax, as numba would speak of its own insides."""

import ast
import builtins

from dpkernels.compiler.frontend import templates
from dpkernels.errors import located_error
from dpkernels.language import advice
from dpkernels.language.source import dotted_name

_NO_EXCEPTIONS = (
    "a kernel cannot raise or assert: the work-item would stop unnoticed. "
    "Validate before the launch, or set a flag in an array"
)
_PRINT = ["builtin", "print"]
_NO_LISTS = "a kernel has no lists; use a tuple, or dl.private_array for values that change"
_NO_TEXT = "a kernel makes no strings; only print takes them, as in print(f'{i}: {x[i]:.2f}')"
_REFUSED: dict[type, str] = {
    **dict.fromkeys((ast.Raise, ast.Assert), _NO_EXCEPTIONS),
    **dict.fromkeys((ast.ListComp, ast.List), _NO_LISTS),
    **dict.fromkeys((ast.Dict, ast.DictComp), "a kernel has no dicts; use a tuple or an array"),
    **dict.fromkeys((ast.Set, ast.SetComp), "a kernel has no sets; use a tuple"),
    **dict.fromkeys((ast.Yield, ast.YieldFrom), "a kernel cannot yield; write to an array"),
    **dict.fromkeys((ast.Import, ast.ImportFrom), "a kernel cannot import; do that above it"),
    ast.GeneratorExp: "a kernel has no generators; write a for loop",
    ast.Try: "a kernel has no exceptions to catch; test with if",
    ast.With: "a kernel has no with statement",
    ast.ClassDef: "a kernel has no classes; use tuples",
    ast.JoinedStr: _NO_TEXT,
}
_CALLS = {
    **dict.fromkeys(("str", "repr", "format", "chr", "hex"), _NO_TEXT),
    **dict.fromkeys(("list", "sorted"), _NO_LISTS),
    "reversed": "a kernel has no reversed; count down, as in range(n - 1, -1, -1)",
    "print": "a kernel can only call print, and not pass it on",
}


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _cause(node: ast.AST, defined: set[str], stored: set[str]) -> str | None:
    match node:
        case ast.Global(names) if stored.intersection(names):
            return "a kernel cannot assign to a global; write to an array"
        case ast.Name(name, ast.Load()) if name not in defined:
            if not hasattr(builtins, name):
                return f"{name} is not defined{advice.spelling(name, defined)}"
            return _CALLS.get(name)
        case ast.BinOp(left, _, right) if _is_text(left) or _is_text(right):
            return _NO_TEXT
        case ast.Attribute(value) if _is_text(value):
            return _NO_TEXT
        case ast.BinOp(op=ast.MatMult()):
            return (
                "a kernel has no @; write a loop over the elements, or multiply tiles with dl.dot"
            )
    return _REFUSED.get(type(node))


def _inner(node: ast.AST, names: dict[str, list]) -> list[ast.AST]:
    """Without what the compiler replaces: captured names, and the text that print is given."""
    if dotted_name(node) in names:
        return []
    called = dotted_name(node.func) if isinstance(node, ast.Call) else None
    if isinstance(node, ast.Call) and names.get(str(called), ["builtin", called]) == _PRINT:
        return [*templates.of_print(node)[1]]
    return list(ast.iter_child_nodes(node))


def suspects(
    function: ast.FunctionDef, names: dict[str, list], filename: str
) -> dict[tuple[str, int], str]:
    """What to blame on each line, should numba fail: it does take a few of these, as a constant
    list in a for loop. What it would compile wrongly, or never finish, is refused here."""
    found: dict[tuple[str, int], str] = {}
    stored, defined = set(), {name.partition(".")[0] for name in names}
    for each in ast.walk(function):
        if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load):
            stored.add(each.id)
        elif isinstance(each, (ast.arg, ast.FunctionDef)):
            defined.add(each.arg if isinstance(each, ast.arg) else each.name)
    defined |= stored | names.keys()
    pending: list[ast.AST] = function.body[::-1]  # type: ignore[assignment]
    while pending:
        node = pending.pop()
        place = filename, getattr(node, "lineno", 0)
        if cause := _cause(node, defined, stored):
            if cause in (_NO_EXCEPTIONS, _NO_TEXT) or isinstance(node, (ast.Try, ast.Yield)):
                raise located_error(cause, *place)
            found.setdefault(place, cause)
        try:
            pending += _inner(node, names)[::-1]
        except ValueError as error:
            raise located_error(str(error), *place) from None
    return found
