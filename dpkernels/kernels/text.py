"""A function's source text, checked against the code that Python imported."""

import __future__

import ast
import dis
import inspect
import itertools
import linecache
import sys
import types
import warnings
import weakref

from dpkernels.errors import CompileError
from dpkernels.language.source import definition

# How a call is set up depends on whether the whole file imports the name, and on nothing in it.
_IGNORED = ("NOP", "EXTENDED_ARG", "PUSH_NULL", "PRECALL")
_ALIKE = {"LOAD_METHOD": "LOAD_ATTR"}

_remembered: weakref.WeakKeyDictionary[types.CodeType, str] = weakref.WeakKeyDictionary()
_checked: weakref.WeakSet[types.CodeType] = weakref.WeakSet()


def _is_generated(function: types.FunctionType) -> bool:
    return function.__globals__.get("__name__") == "dpkernels.generated"


def _read(function: types.FunctionType) -> str:
    code = function.__code__
    lines = linecache.getlines(code.co_filename, function.__globals__)
    if not lines and code.co_filename == "<string>" and sys.argv[:1] == ["-c"]:
        lines = sys.orig_argv[-len(sys.argv)].splitlines(keepends=True)
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    if not lines or code.co_name == "<lambda>":
        raise CompileError(
            f"cannot read the source of {function.__qualname__}: kernels and their helpers are "
            "compiled from text, so write each with `def` in a file or a notebook cell"
        )
    header, *rest = lines[code.co_firstlineno - 1 :] or ["\n"]
    if _is_generated(function):  # these are long, and their indentation alone shows their end
        block = [header, *itertools.takewhile(lambda line: line[0].isspace(), rest)]
    else:
        block = inspect.getblock([header, *rest])
    return "".join(block).rstrip() + "\n"


def remember(function: types.FunctionType) -> None:
    """Read the text now, before its file can be edited."""
    if function.__code__ not in _remembered:
        linecache.checkcache(function.__code__.co_filename)
        _remembered[function.__code__] = _read(function)


def _meaning(code: types.CodeType) -> list[object]:
    instructions: list[dis.Instruction] = []
    places = {}
    for each in dis.get_instructions(code):
        places[each.offset] = len(instructions)
        instructions += [each] * (each.opname not in _IGNORED)

    def operand(each: dis.Instruction) -> object:
        if each.opcode in dis.hasjrel or each.opcode in dis.hasjabs:
            return places[each.argval]
        if isinstance(each.argval, types.CodeType):
            return _meaning(each.argval)
        return each.argval if isinstance(each.argval, frozenset) else repr(each.argval)

    steps = [(_ALIKE.get(each.opname, each.opname), operand(each)) for each in instructions]
    return [code.co_name, code.co_varnames, *steps]


def _compiles_to(text: str, code: types.CodeType) -> bool:
    try:
        node = definition(text, 1)
        if any(isinstance(each, ast.Assert) for each in ast.walk(node)):
            return True  # pytest rewrites these, and the compiler refuses them
        scope = ast.parse(f"def scope({', '.join(code.co_freevars)}): pass")
        node.decorator_list = []
        own_name = [] if node.name in code.co_freevars else [ast.Global([node.name])]
        scope.body[0].body = [*own_name, node]  # type: ignore[attr-defined]
        flags = code.co_flags & __future__.annotations.compiler_flag
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = compile(ast.fix_missing_locations(scope), "", "exec", flags, dont_inherit=True)
    except (SyntaxError, IndexError, AttributeError):
        return False
    for _ in range(2):
        found = [each for each in found.co_consts if isinstance(each, types.CodeType)][-1]
    return _meaning(found) == _meaning(code)


def source_of(function: types.FunctionType) -> str:
    code = function.__code__
    for fresh in (False, True):
        if code in _checked:
            break
        if fresh:
            linecache.checkcache(code.co_filename)
        if fresh or code not in _remembered:
            _remembered[code] = _read(function)
        if _is_generated(function) or _compiles_to(_remembered[code], code):
            _checked.add(code)
    if code not in _checked:
        raise CompileError(
            f"the text of {function.__qualname__} in {code.co_filename} is not what Python "
            "imported: the file has been edited since. Reload its module, or restart Python"
        )
    return _remembered[code]
