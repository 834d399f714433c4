"""Makes the pip-installed SYCL stack import, find the CPU and use its vector unit.

A .pth file imports this at every interpreter start, so that `import dpnp` works before
`import dpkernels`. It is a top-level module, and imports late, to keep that start cheap.
"""

import os
import sys

_PINNED_RUNTIME = "libsycl.so.7"
_PINNED_LIBRARIES = [
    _PINNED_RUNTIME,
    "libOpenCL.so.1",
    "libmkl_intel_ilp64.so.2",
    "libmkl_tbb_thread.so.2",
    "libmkl_core.so.2",
    *("libimf.so", "libintlc.so.5", "libirng.so", "libsvml.so"),
    *(f"libmkl_sycl_{part}.so.4" for part in ("blas", "lapack", "dft", "rng", "stats", "vm")),
]
_ADDED_DRIVER = "_DPKERNELS_ADDED_DRIVER"
_VECTOR_UNITS = ("skx", "core-avx2", "corei7")
_LINUX_FLAGS = ("avx512vl", "avx2", "sse4_2")
_WINDOWS_FEATURES = (41, 40, 38)  # PF_AVX512F, PF_AVX2 and PF_SSE4_2_INSTRUCTIONS_AVAILABLE

_prepared = False
failure: OSError | None = None


class _DpctlWatcher:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name in ("dpctl", "dpnp"):
            prepare()


def watch_for_dpctl() -> None:
    sys.meta_path.insert(0, _DpctlWatcher)


def prepare() -> None:
    """Set the process up, once. A library that fails to load is kept in `failure`."""
    global _prepared, failure
    if _prepared:
        return
    _prepared = True
    from importlib.machinery import PathFinder

    spec = PathFinder.find_spec("dpctl")
    if spec is None or spec.origin is None:
        return
    # Wheels put shared libraries beside the Python tree: <prefix>/lib or <prefix>\Library\bin.
    above = os.path.abspath(os.path.join(spec.origin, *[os.pardir] * 4))
    _restore_system_drivers()
    try:
        if sys.platform == "win32":
            _prepare_windows(os.path.join(above, "Library", "bin"))
        elif sys.platform == "linux":
            _prepare_linux(above)
    except OSError as error:
        failure = error


def _prepare_windows(folder: str) -> None:
    if not os.path.isdir(folder):  # the libraries come from elsewhere, such as oneAPI's installer
        return
    if not folder.isascii():  # the CPU driver would not find its own files
        import ctypes

        short = ctypes.create_unicode_buffer(32768)
        ctypes.windll.kernel32.GetShortPathNameW(folder, short, len(short))  # type: ignore[attr-defined]
        folder = short.value or folder
    os.add_dll_directory(folder)  # type: ignore[attr-defined]
    os.environ["PATH"] = folder + os.pathsep + os.environ.get("PATH", "")
    _add_driver(os.path.join(folder, "intelocl64.dll"))
    _configure_driver()


def _prepare_linux(folder: str) -> None:
    _add_driver(os.path.join(folder, "libintelocl.so"))
    _configure_driver()
    if os.path.exists(os.path.join(folder, _PINNED_RUNTIME)):
        # The compiler's environment has no oneMKL.
        present = [x for x in _PINNED_LIBRARIES if os.path.exists(os.path.join(folder, x))]
        _load_as_one_group(folder, present)


def _restore_system_drivers() -> None:
    """Undo the wheel's conda activation script, which hides the system's vendor folder."""
    if os.environ.pop("OCL_ICD_VENDORS_RESET", None):
        os.environ.pop("OCL_ICD_VENDORS", None)
    elif saved := os.environ.pop("OCL_ICD_VENDORS_SAVED", None):
        os.environ["OCL_ICD_VENDORS"] = saved


def _add_driver(library: str) -> None:
    """List the CPU driver after the user's own, in place of a parent process's."""
    if os.path.exists(library):
        stale = ("", library, os.environ.get(_ADDED_DRIVER))
        listed = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
        kept = [name for name in listed if name not in stale]
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join([*kept, library])
        os.environ[_ADDED_DRIVER] = library


def cpu_driver() -> str | None:
    return os.environ.get(_ADDED_DRIVER)


def vector_unit() -> str | None:
    """The CPU driver's name for the widest that this processor has."""
    if sys.platform == "win32":
        import ctypes

        present = map(ctypes.windll.kernel32.IsProcessorFeaturePresent, _WINDOWS_FEATURES)
    else:
        with open("/proc/cpuinfo") as info:
            flags = next((line for line in info if line.startswith("flags")), "").split()
        present = map(flags.__contains__, _LINUX_FLAGS)
    return next((name for name, found in zip(_VECTOR_UNITS, present) if found), None)


def _configure_driver() -> None:
    """On a CPU that it does not know, the driver emits SSE code and aborts on floor(). The pinned
    one offers 32 KB of local memory, too little for kernels that were written for a GPU."""
    os.environ.setdefault("CL_CONFIG_CPU_FORCE_LOCAL_MEM_SIZE", "256KB")
    if name := vector_unit():
        os.environ.setdefault("CL_CONFIG_CPU_TARGET_ARCH", name)


def _load_as_one_group(folder: str, libraries: list[str]) -> None:
    """Load libraries that need each other's symbols, without exporting those symbols.

    Exported, MKL's 64-bit-integer BLAS would replace SciPy's and crash it.
    """
    import ctypes

    descriptor = ctypes.CDLL(None).memfd_create(b"sycl-runtime", 1)  # conda's os module lacks it
    os.write(descriptor, _library_that_only_needs(folder, libraries))
    ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def _library_that_only_needs(folder: str, libraries: list[str]) -> bytes:
    """An x86-64 ELF shared object with no code: a search path and a list of dependencies."""
    from struct import pack

    needed, string_table, symbol_table, string_size, symbol_size, search_path = 1, 5, 6, 10, 11, 15
    symbols_at, strings_at = 64 + 3 * 56, 64 + 3 * 56 + 24
    strings, entries = b"\0", b""
    for tag, text in [(search_path, folder), *((needed, name) for name in libraries)]:
        entries += pack("<2Q", tag, len(strings))
        strings += os.fsencode(text) + b"\0"
    entries += pack("<4Q", symbol_table, symbols_at, symbol_size, 24)
    entries += pack("<6Q", string_table, strings_at, string_size, len(strings), 0, 0)
    strings += bytes(-len(strings) % 8)
    entries_at = strings_at + len(strings)
    load, dynamic, stack = 1, 2, 0x6474E551
    segments = [
        (load, 0, entries_at + len(entries), 4096),
        (dynamic, entries_at, len(entries), 8),
        (stack, 0, 0, 16),
    ]
    image = pack("<16s2HI3QI6H", b"\x7fELF\2\1\1", 3, 62, 1, 0, 64, 0, 0, 64, 56, 3, 0, 0, 0)
    for kind, start, size, alignment in segments:
        image += pack("<2I6Q", kind, 6, start, start, start, size, size, alignment)
    return image + bytes(24) + strings + entries
