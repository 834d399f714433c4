"""The SYCL backend. Importing it loads dpctl and dpnp."""

from dpkernels.runtime.sycl import arrays  # noqa: F401
