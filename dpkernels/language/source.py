"""Reading a kernel's source text, as both the cache key and the compiler do."""

import ast


def definition(source: str, first_line: int) -> ast.FunctionDef:
    """Parse a function that may be indented, keeping its place in its file."""
    if source[0].isspace():
        node = ast.parse("if True:\n" + source).body[0].body[0]  # type: ignore[attr-defined]
        first_line -= 1
    else:
        node = ast.parse(source).body[0]
    return ast.increment_lineno(node, first_line - 1) if first_line != 1 else node


def parameters_of(node: ast.FunctionDef) -> list[str]:
    return [each.arg for each in node.args.posonlyargs + node.args.args + node.args.kwonlyargs]


def dotted_name(node: ast.AST) -> str | None:
    """`a.b.c` for an expression that reads such a name."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        return node.id
    if isinstance(node, ast.Attribute) and (base := dotted_name(node.value)):
        return f"{base}.{node.attr}"
    return None
