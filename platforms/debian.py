"""A root folder with Intel's GPU drivers and Wine from Debian unstable, apart from the system."""

import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

FOLDER = Path("build/platforms").resolve()
ROOT = FOLDER / "debian"
_PACKAGES = """
    base-files bash coreutils dash libc-bin libbz2-1.0 libffi8 libsqlite3-0 libssl3t64 spirv-tools
    intel-ocloc intel-opencl-icd libigc2 libigdfcl2 libze1 libze-intel-gpu1 wine wine64
"""
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def _download(apt: Path) -> list[Path]:
    for folder in ("lists/partial", "archives/partial", "none"):
        (apt / folder).mkdir(parents=True, exist_ok=True)
    known = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    mirror = next(
        x for x in subprocess.check_output(known, text=True).split() if "security" not in x
    )
    (apt / "sources").write_text(f"deb [signed-by={_KEYRING}] {mirror} unstable main\n")
    (apt / "status").touch()
    places = {
        "Etc::SourceList": "sources",
        "Etc::SourceParts": "none",
        "State::Lists": "lists",
        "State::status": "status",
        "Cache": ".",
    }
    command = ["apt-get", "-qq", *(f"-oDir::{name}={apt / at}" for name, at in places.items())]
    subprocess.run([*command, "update"], check=True)
    wanted = ["--yes", "--download-only", "--no-install-recommends", *_PACKAGES.split()]
    subprocess.run([*command, "install", *wanted], check=True)
    # base-files makes /lib and /bin links, which the others must find in place.
    return sorted(apt.glob("archives/*.deb"), key=lambda path: "base-files" not in path.name)


def _configure() -> None:
    """In place of the packages' own scripts."""
    tools = ROOT / "usr/bin"
    for name in ("ocloc", "wine", "wine64"):
        (tools / name).unlink(missing_ok=True)
        (tools / name).symlink_to(max(tools.glob(f"{name}-*")).name)
    zlib = bytearray((ROOT / "usr/x86_64-w64-mingw32/lib/zlib1.dll").read_bytes())
    zlib[64:96] = b"Wine builtin DLL".ljust(32, b"\0")
    (ROOT / "usr/lib/x86_64-linux-gnu/wine/x86_64-windows/zlib1.dll").write_bytes(zlib)
    (ROOT / "etc/passwd").write_text("root:x:0:0::/tmp:/bin/sh\n")
    subprocess.run(["chroot", ROOT, "/usr/sbin/ldconfig"], check=True)


def prepare() -> None:
    if (ROOT / "ready").exists():
        return
    print("Unpacking Intel's drivers and Wine", flush=True)
    ROOT.mkdir(parents=True, exist_ok=True)
    for package in _download(FOLDER / "apt"):
        files = subprocess.check_output(["dpkg-deb", "--fsys-tarfile", package])
        subprocess.run(["tar", "-xC", ROOT, "--keep-directory-symlink"], input=files, check=True)
    _configure()
    shutil.rmtree(FOLDER / "apt")
    (ROOT / "ready").touch()


def inside(*command: str | Path, variables: Mapping[str, object] | None = None) -> list[str]:
    """A command line that runs there, and sees this folder and this Python. Its mounts are in a
    namespace of their own, so they end with it."""
    shared = sorted({Path.cwd(), Path(sys.prefix).resolve(), Path(sys.base_prefix), Path.home()})
    steps = []
    for folder in ("/dev", "/proc", "/sys", *map(str, shared)):
        Path(target := f"{ROOT}{folder}").mkdir(parents=True, exist_ok=True)
        kind = "--bind" if Path(folder) in shared else "--rbind"
        steps.append(shlex.join(["mount", kind, folder, target]))
    settings = [f"{name}={value}" for name, value in (variables or {}).items()]
    start = ["chroot", ROOT, "/usr/bin/env", "-C", Path.cwd(), "PATH=/usr/bin", *settings]
    steps.append('exec "$@"')
    return ["unshare", "--mount", "sh", "-ec", "\n".join(steps), "-", *map(str, [*start, *command])]
