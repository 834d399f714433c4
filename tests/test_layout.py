import ast
import shutil
from collections import defaultdict

import pytest

from dpkernels import compiler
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
