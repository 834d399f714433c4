"""Adds to the site what lies outside docs/: the root's pages, the examples and the API reference.

The pages' links are written for a reader of the repository, and are turned into the site's here.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
ROOT_PAGES = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
}


def _reference() -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(__file__).with_name("reference.py")
        subprocess.run([sys.executable, "-W", "ignore", script, folder], check=True)
        found = (path for path in Path(folder).rglob("*") if path.is_file())
        return {f"api/{x.relative_to(folder).as_posix()}": x.read_bytes() for x in found}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages: dict[str, str | bytes] = {**_reference()}
    pages |= {page: (ROOT / name).read_text("utf-8") for name, page in ROOT_PAGES.items()}
    for path in (ROOT / "examples").rglob("*.py"):
        name = path.relative_to(ROOT).as_posix()
        pages[f"{name[:-3]}.md"] = f"# {name}\n\n```python\n{path.read_text('utf-8')}```\n"
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def _on_site(link: re.Match[str]) -> str:
    path, mark, anchor = link[1].removeprefix("../").removeprefix("docs/").partition("#")
    path = re.sub(r"^(examples/.*)\.py$", r"\1.md", ROOT_PAGES.get(path, path))
    return f"]({path}{mark}{anchor})"


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.src_uri.startswith("examples/"):
        return markdown
    return re.sub(r"\]\(((?:\.\./|docs/|[A-Z]+\.md)[^)\s]*)\)", _on_site, markdown)
