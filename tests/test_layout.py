import ast
import inspect
import re
import shutil
from collections import defaultdict

import pytest

import dpkernels as dk
from dpkernels import atomistic, compiler
from tests.support import ROOT

PACKAGE = ROOT / "dpkernels"


def private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_package_uses_anothers_private_names():
    defined, used = defaultdict(set), defaultdict(set)
    for path in PACKAGE.rglob("*.py"):
        package = path.relative_to(PACKAGE).parts[0]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("dpkernels."):
                names = [alias.name for alias in node.names if private(alias.name)]
                assert not names or node.module.split(".")[1] == package, (path, names)
            elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                defined[node.name].add(package)
            elif isinstance(node, (ast.Attribute, ast.Name)):
                name = node.attr if isinstance(node, ast.Attribute) else node.id
                (defined if isinstance(node.ctx, ast.Store) else used)[name].add(package)
    foreign = {name: users - defined[name] for name, users in used.items() if defined[name]}
    assert not {name: users for name, users in foreign.items() if private(name) and users}


@pytest.mark.parametrize(
    ("file", "counts"),
    [
        ("build.py", True),
        ("frontend/pipeline.py", True),
        ("lowering/memory.py", True),
        ("targets/ptx.py", True),
        ("targets/new/deeper.py", True),
        ("service/client.py", False),
    ],
)
def test_the_fingerprint_covers_the_compilers_subfolders(tmp_path, monkeypatch, file, counts):
    copy = shutil.copytree(PACKAGE / "compiler", tmp_path / "compiler")
    monkeypatch.setattr(compiler, "REQUIREMENTS", copy / "requirements.txt")
    before = compiler.fingerprint.__wrapped__()
    (copy / file).parent.mkdir(exist_ok=True)
    with (copy / file).open("a") as source:
        source.write("CHANGED = 1\n")
    assert (compiler.fingerprint.__wrapped__() != before) == counts


def public_signatures():
    modules = (dk, dk.embedding, dk.o3, dk.linalg, dk.nn, dk.optim, dk.random, atomistic)
    for thing in (getattr(module, name) for module in modules for name in module.__all__):
        is_ours = str(getattr(thing, "__module__", "")).startswith("dpkernels")
        members = [
            x for name, x in inspect.getmembers(thing) if not private(name)
        ] * inspect.isclass(thing)
        for each in members or [thing] if is_ours and thing is not dk.Array else ():
            each = getattr(each, "fget", each)
            function = inspect.unwrap(each) if callable(each) else None
            if inspect.isfunction(function) and str(PACKAGE) in function.__code__.co_filename:
                yield inspect.getsource(function).partition(":\n")[0]


def test_no_public_signature_says_any():
    assert [each for each in public_signatures() if re.search(r"\bAny\b", each)] == []


def test_no_test_module_imports_another():
    found = [
        path.name
        for path in ROOT.glob("tests/**/*.py")
        if re.search(r"(?m)^from tests\.(\w+\.)*test_", path.read_text("utf-8"))
    ]
    assert found == []
