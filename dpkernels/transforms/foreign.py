"""Work by dpnp, dpctl, CuPy or numba-dpex inside a transformation, which cannot record it.

While `jit` traces, such work would happen that once and never again. So it is refused, except for
views, and for new arrays made from no device array, which are constants.
"""

import collections
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from dpkernels.core.tracer import device_arrays
from dpkernels.errors import UntraceableError
from dpkernels.plumbing.watching.origins import DEVICE_LIBRARIES, OWN
from dpkernels.runtime import arrays, modes, writes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import LeakError, Number
from dpkernels.runtime.programs.virtual import Buffer
from dpkernels.runtime.strided import Strided
from dpkernels.runtime.traced import Traced

# What only looks at an array's geometry, or gives a view of it.
HARMLESS = frozenset(
    """shape dtype ndim size itemsize nbytes strides flags device usm_type sycl_queue sycl_device
    sycl_context get_array __len__ __iter__ __getitem__ __init__ __repr__ __str__ T mT real imag
    reshape ravel transpose swapaxes squeeze diagonal view moveaxis expand_dims broadcast_to flip
    matrix_transpose permute_dims atleast_1d atleast_2d asarray result_type finfo iinfo
    _create_from_usm_ndarray""".split()  # noqa: SIM905
)
_SHAPED_ALIKE = ("empty_like", "zeros_like", "ones_like")
_Tracing = Callable[[FrameType, str, object], object]


class ForeignWorkError(UntraceableError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} would run only while dk.jit traces, and not at later calls; use dk's "
            "function, an operator or dk.launch, or put the call in a dk.custom_op"
        )


def _package(frame: FrameType | None) -> str:
    return str(frame and frame.f_globals.get("__name__")).partition(".")[0]


def _library_given_traced(error: Exception) -> str | None:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        held = frame.f_locals.values()
        given = [x for each in held for x in (each if type(each) in (tuple, list) else [each])]
        is_compiled = frame.f_code.co_filename.endswith(".pyx")  # whose variables cannot be seen
        if (package := _package(frame)) in DEVICE_LIBRARIES and (
            is_compiled or any(issubclass(type(x), (Traced, Number)) for x in given)
        ):
            return package.replace("cupy", "CuPy").replace("_", "-")
    return None


@contextmanager
def naming_libraries() -> Iterator[None]:
    """Each of those libraries fails in its own way on a traced value. This makes it one error."""
    try:
        yield
    except (UntraceableError, LeakError, MemoryError):
        raise
    except Exception as error:
        if (library := _library_given_traced(error)) is None:
            raise
        raise UntraceableError(
            f"{library} was called on a traced array or number, as dk.jit traces them; use dk's "
            "function or an operator instead, or put the call in a dk.custom_op, which then runs "
            "on real arrays"
        ) from error


def _new_arrays(result: object, given: list[Strided]) -> list[Strided]:
    return [each for each in device_arrays(result) if not any(map(each.overlaps, given))]


class Sentry:
    """Sees the calls of those libraries' Python functions. `made` has their constant arrays."""

    def __init__(self, allows_constants: bool) -> None:
        self.made: list[Strided] = []
        self._allows_constants, self._refused = allows_constants, ""
        self._inside: FrameType | None = None

    @contextmanager
    def posted(self) -> Iterator[None]:
        before = sys.gettrace()

        def trace(frame: FrameType, event: str, argument: object) -> object:
            if self._inside is None and _package(frame) in DEVICE_LIBRARIES:
                ours = _package(frame.f_back) == OWN or modes.current().recording is None
                return self._entered(frame, ours)
            return before(frame, "call", argument) if before and self._inside is None else None

        sys.settrace(trace)  # type: ignore[arg-type]
        try:
            with intercepted():
                yield
        finally:
            sys.settrace(before)  # type: ignore[arg-type]
            if self._refused:  # even if the library has swallowed the error
                raise ForeignWorkError(self._refused) from None

    def _entered(self, frame: FrameType, ours: bool) -> _Tracing:
        name, package = frame.f_code.co_name, _package(frame)
        found = [] if ours else list(device_arrays(list(frame.f_locals.values())))
        given, aside = [] if name in _SHAPED_ALIKE else found, ExitStack()
        what = "numba-dpex's work" if "numba" in package else f"{package}'s {name}"
        is_real = all(type(each.owner) is not Buffer for each in found)
        draws = not ours and ".random" in frame.f_globals["__name__"]
        if is_real and (draws or (given and name not in HARMLESS)):
            self._refuse(what)
        if not ours and is_real:
            aside.enter_context(modes.changed(recording=None))

        def leave(frame: FrameType, event: str, result: object) -> object:
            if event == "return":
                self._inside = None
                aside.close()
                if not ours and (made := _new_arrays(result, found)):
                    if given or not self._allows_constants:
                        self._refuse(what)
                    self.made += made
            return leave

        self._inside, frame.f_trace_lines = frame, False
        return leave

    def _refuse(self, what: str) -> None:
        self._refused = what
        raise ForeignWorkError(what)


def _before_use(array: object, what: str) -> None:
    writes.expect_plain(what, arrays.describe(array))


def _before_cupy(array: object) -> None:
    _before_use(array, "CuPy")
    if modes.current().recording is not None:
        raise ForeignWorkError("CuPy's function")


def _cupy_hook(array: object) -> Callable[..., None]:
    """CuPy asks each operand of a ufunc or a reduction for this attribute, and calls what it finds.
    CuPy 13 swallows any error of the asking, so the call must raise it."""
    try:
        _before_cupy(array)
    except UntraceableError:
        return lambda *given, **keywords: _before_cupy(array)
    raise AttributeError


def _dpnp_hook(array: Array) -> Array:
    frame = sys._getframe(1)
    while frame.f_back is not None and _package(frame.f_back) == "dpnp":
        frame = frame.f_back
    if frame.f_code.co_name not in HARMLESS - {"reshape", "ravel", "asarray", "real", "imag"}:
        _before_use(array, "dpnp")
    return arrays.bare(array)


def _hooks() -> Iterator[tuple[type, str, object]]:
    if cupy := sys.modules.get("cupy"):
        for kind in ("elementwise", "reduction"):
            yield cupy.ndarray, f"__cupy_override_{kind}_kernel__", property(_cupy_hook)
    if dpnp := sys.modules.get("dpnp"):
        yield dpnp.ndarray, "get_array", _dpnp_hook


_users: collections.Counter[tuple[type, str]] = collections.Counter()
_replaced: dict[tuple[type, str], object] = {}
_lock = threading.Lock()


@contextmanager
def intercepted() -> Iterator[None]:
    """Hooks that those libraries pass on their way to an array's memory, at some cost."""
    with _lock:
        for kind, name, hook in (listed := list(_hooks())):
            if not _users[kind, name]:
                _replaced[kind, name] = vars(kind).get(name)
                setattr(kind, name, hook)
            _users[kind, name] += 1
    try:
        yield
    finally:
        with _lock:
            for kind, name, _ in listed:
                _users[kind, name] -= 1
                if not _users[kind, name]:
                    earlier = _replaced.pop((kind, name))
                    setattr(kind, name, earlier) if earlier else delattr(kind, name)
