"""A call of `print` as a template for `str.format`, and the expressions that fill it."""

import ast


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _constant_text(node: ast.expr, what: str) -> str:
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.JoinedStr(parts):
            return "".join(_constant_text(part, what) for part in parts)
        case ast.FormattedValue(ast.Constant(value), -1, None):
            return str(value)
    raise ValueError(f"{what} must be a constant string")


def _field(node: ast.expr, values: list[ast.expr]) -> str:
    match node:
        case ast.Constant(str(text)):
            return _escaped(text)
        case ast.JoinedStr(parts):
            return "".join([_field(part, values) for part in parts])
        case ast.FormattedValue(value, conversion, specification):
            values.append(value)
            converted = f"!{chr(conversion)}" if conversion >= 0 else ""
            form = _constant_text(specification, "a format") if specification else ""
            return f"{{{converted}:{form}}}"
        case ast.Starred():
            raise ValueError("print cannot unpack with * in a kernel; print the tuple whole")
    values.append(node)
    return "{}"


def of_print(call: ast.Call) -> tuple[str, list[ast.expr]]:
    """Raises ValueError for what a kernel cannot print."""
    options = {"sep": " ", "end": "\n"}
    for keyword in call.keywords:
        if keyword.arg in options:
            options[keyword.arg] = _constant_text(keyword.value, f"print's {keyword.arg}")
        elif keyword.arg != "flush":  # the output is always flushed
            raise ValueError(f"print takes sep, end and flush in a kernel, got {keyword.arg}")
    values: list[ast.expr] = []
    fields = [_field(argument, values) for argument in call.args]
    return _escaped(options["sep"]).join(fields) + _escaped(options["end"]), values
