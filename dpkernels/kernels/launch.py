"""`launch`, the one way to run a kernel."""

from dpkernels.kernels.autotuning.tuned import TunedKernel
from dpkernels.kernels.kernel import Kernel, adopt
from dpkernels.kernels.ranges import NdRange
from dpkernels.kernels.submission import Sizes, prepare


def launch(
    kernel: Kernel | TunedKernel,
    shape: Sizes | NdRange,
    /,
    *arguments: object,
    local_size: Sizes | None = None,
    **keywords: object,
) -> None:
    """Run `kernel` once for each point of a range with 1 to 3 axes, the last varying fastest.

    The kernel gets the work-item, then `arguments` and `keywords`. `shape` and `local_size` may be
    functions of a dict of all its arguments, as an autotuned kernel's range often must be. An
    `NdRange` gives both, and so does `Tiles`.

    It runs where its arrays live. On SYCL it has finished on return; on CUDA it is queued on
    CuPy's current stream.
    """
    if hasattr(shape, "global_range"):  # numba-dpex's too
        if local_size is not None:
            raise TypeError("launch: an NdRange holds the local size, so leave local_size= out")
        shape, local_size = shape.global_range, shape.local_range  # type: ignore[union-attr]
    if isinstance(kernel, TunedKernel):
        kernel.launch(shape, arguments, keywords, local_size)
        return
    if type(kernel) is not Kernel:
        kernel = adopt(kernel)
    prepare(kernel, shape, kernel.parameters.bind(arguments, keywords), local_size).perform()
