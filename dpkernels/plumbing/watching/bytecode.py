"""The names that a function's code reads, with the attributes and subscripts that follow."""

import dis
import enum
import functools
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

_IGNORED = (
    *("EXTENDED_ARG", "NOP", "PUSH_NULL", "PRECALL", "NOT_TAKEN"),
    *("COPY", "SWAP", "DUP_TOP", "DUP_TOP_TWO", "ROT_TWO", "ROT_THREE"),
)
# Python's versions have many names for these.
_KINDS = {
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"), "attribute"),
    **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT"), "constant"),
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME"), "global"),
    **dict.fromkeys(("LOAD_DEREF", "LOAD_CLASSDEREF"), "cell"),
    **dict.fromkeys(("CALL", "CALL_FUNCTION", "CALL_METHOD"), "call"),
    **dict.fromkeys(("COMPARE_OP", "CONTAINS_OP", "IS_OP"), "test"),
    **dict.fromkeys(("BINARY_SUBSCR", "[]"), "item"),
    **dict.fromkeys(("INPLACE_ADD", "+="), "increment"),
}


class Scope(enum.Enum):
    GLOBAL, CLOSURE, FIRST_ARGUMENT, IMPORT = range(4)


class Use(enum.Enum):
    VALUE = "anything"
    TARGET = "only assigned to, as in x.name = 1"
    COUNTER = "only counted up, as in x += 1"
    LENGTH = "as in len(x)"
    BARE_CALL = "as in x()"


class Link(NamedTuple):
    is_attribute: bool
    key: str | int


class Read(NamedTuple):
    scope: Scope
    root: str
    links: tuple[Link, ...]
    use: Use


class Survey(NamedTuple):
    reads: list[Read]
    loose: set[str]  # the attributes of locals and of results, whose owners are unknown
    questions: set[str]  # "type" for `type(x) is ...`, and "flag" for `x is True`
    literals: list[object]


class _Instruction(NamedTuple):
    kind: str
    argument: object
    is_joined: bool = False  # whether a jump may bring another value here


def _instructions(code: types.CodeType) -> Iterator[_Instruction]:
    joined = False
    for each in dis.get_instructions(code):
        name, joined = each.opname, joined or each.is_jump_target
        if name in _IGNORED:
            continue
        if "LOAD_FAST" in name:  # which may stand for two instructions
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            for n, local in enumerate(names):
                stores = not n and name.startswith("STORE")
                yield _Instruction("STORE_FAST" if stores else "local", local, joined)
        else:
            kind = _KINDS.get(each.argrepr if name == "BINARY_OP" else name, name)
            yield _Instruction(kind, each.argval, joined)
        joined = False


def _kinds(listed: Sequence[_Instruction], at: int, count: int) -> list[str]:
    return ["joined" if each.is_joined else each.kind for each in listed[at : at + count]]


def _chain(listed: Sequence[_Instruction], at: int) -> tuple[list[Link], int]:
    """The links from `at` on, and where they end."""
    links: list[Link] = []
    while True:
        kinds, key = _kinds(listed, at, 2), listed[at].argument
        is_item = kinds == ["constant", "item"]
        if not (is_item or kinds[0] == "attribute") or not isinstance(key, (str, int)):
            return links, at
        links.append(Link(not is_item, key))
        at += 1 + is_item


def _use(listed: Sequence[_Instruction], start: int, end: int) -> Use:
    after = _kinds(listed, end, 3)
    if after[:2] == ["constant", "increment"] and after[2] != "STORE_FAST":
        return Use.COUNTER
    if after[0] == "STORE_ATTR" or after[:2] == ["constant", "STORE_SUBSCR"]:
        return Use.TARGET
    if after[0] == "call" and listed[end].argument == 0:
        return Use.BARE_CALL
    is_sole = after[0] == "call" and listed[end].argument == 1 and not listed[start].is_joined
    return Use.LENGTH if is_sole and listed[start - 1][:2] == ("global", "len") else Use.VALUE


def _questions(listed: Sequence[_Instruction]) -> Iterator[str]:
    for at, (kind, argument, _) in enumerate(listed[:-1]):
        if kind == "constant" and type(argument) is bool and listed[at + 1].kind == "test":
            yield "flag"
        if (kind, argument) == ("global", "type"):
            call = next((n for n in range(at, len(listed)) if listed[n].kind == "call"), at)
            if {"test", "item", "STORE_FAST"} & {each.kind for each in listed[call + 1 : call + 5]}:
                yield "type"


def _add(found: Survey, code: types.CodeType, outer: Mapping[str, Scope]) -> None:
    """`outer` has the variables whose values are known before a call."""
    listed, chained = list(_instructions(code)), 0
    found.questions.update(_questions(listed))
    found.literals.extend(each.argument for each in listed if each.kind == "constant")
    for at, (kind, name, _) in enumerate(listed):
        scope = {"global": Scope.GLOBAL, "IMPORT_NAME": Scope.IMPORT}.get(kind)
        if kind == "cell" or (kind == "local" and name not in code.co_cellvars + code.co_freevars):
            scope = outer.get(str(name))
        if scope is not None:
            links, chained = ([], at + 1) if scope is Scope.IMPORT else _chain(listed, at + 1)
            found.reads.append(Read(scope, str(name), tuple(links), _use(listed, at, chained)))
        elif kind == "attribute" and at >= chained:
            found.loose.add(str(name))
        elif kind == "MATCH_CLASS" and isinstance(names := listed[at - 1].argument, tuple):
            found.loose.update(names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            _add(found, inner, {name: outer[name] for name in inner.co_freevars if name in outer})


@functools.lru_cache(maxsize=4096)
def surveyed(code: types.CodeType, is_method: bool) -> Survey:
    """With the functions and comprehensions inside it."""
    found, outer = Survey([], set(), set(), []), dict.fromkeys(code.co_freevars, Scope.CLOSURE)
    stored = (each.argument for each in _instructions(code) if each.kind.startswith("STORE_"))
    if is_method and code.co_argcount and code.co_varnames[0] not in stored:
        outer[code.co_varnames[0]] = Scope.FIRST_ARGUMENT
    _add(found, code, outer)
    return found._replace(reads=list(dict.fromkeys(found.reads)))
