"""The exceptions and warnings that are particular to dpkernels."""

import linecache


class DeviceNotFoundError(ValueError):
    """A filter string is malformed, or matches no device."""


class CompileError(TypeError):
    """A kernel uses something that the kernel language or the target does not have."""


class KernelUnavailableError(RuntimeError):
    """A kernel is in no usable bundle or cache, and no compiler can build it."""


class UnfitError(ValueError):
    """A launch's work-groups or local memory do not suit its range or its device."""


class OpCheckError(AssertionError):
    """An op failed one of `opcheck`'s checks, named by `check`."""

    def __init__(self, message: str, check: str = "") -> None:
        super().__init__(message)
        self.check = check


class OutOfBoundsError(IndexError):
    """A checked build of a kernel caught an access outside an array."""


class PrecisionWarning(UserWarning):
    """float64 arithmetic appears in a kernel that has no float64 argument."""


class UntraceableError(TypeError):
    """Code needs the values or the memory of a traced array, or the value of a traced number.

    It is the one error after which a transformation tries a slower way: an op then runs on real
    arrays, and a rule on one example at a time.
    """


class NoSuchMethodError(UntraceableError, AttributeError):
    """A traced array lacks something that dpnp's or CuPy's has."""


class NoRuleError(UntraceableError, NotImplementedError):
    """An op cannot be differentiated."""


def located(cause: str, filename: str, line: int) -> str:
    source = linecache.getline(filename, line).strip()
    return f'{cause}\n  File "{filename}", line {line}\n    {source}'


def located_error(cause: str, filename: str, line: int) -> CompileError:
    return CompileError(located(cause, filename, line))


def unbatched_write(writer: str) -> UntraceableError:
    return UntraceableError(
        f"{writer}: under dk.vmap, cannot write to an array that is not batched, as every example "
        "would write the same memory; use the result, as in y = y + x, map over that array too, or "
        "make it inside the function with dk.zeros"
    )
