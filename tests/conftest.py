import gc
import os
from dataclasses import replace

import numpy as np
import pytest

import dpkernels as dk

# Tracing and compiling make many short-lived objects, and a worker's heap grows large.
gc.set_threshold(50_000, 10, 100)


def _hide_float64():
    """Makes the CPU refuse what an Iris Xe does, while it still computes."""
    from dpkernels.runtime.sycl import backend

    limits = backend.Limits
    backend.Limits = lambda *given, **named: replace(limits(*given, **named), float64=False)


if os.environ.get("TESTS_HIDE_FLOAT64"):
    _hide_float64()


def _settings():
    """Every device with its own tuning, and a CPU with the GPU's as well."""
    chosen = os.environ.get("DPKERNELS_TUNING")
    for found in dk.devices(os.environ.get("DPKERNELS_DEVICE")):
        for tuning in [chosen] if chosen else dict.fromkeys([found.tuning, "gpu"]):
            yield pytest.param((found.filter_string, tuning), id=f"{found.filter_string}-{tuning}")


@pytest.fixture(params=list(_settings()))
def device(request, monkeypatch):
    """Makes each device and tuning the default in turn."""
    monkeypatch.setenv("DPKERNELS_DEVICE", request.param[0])
    monkeypatch.setenv("DPKERNELS_TUNING", request.param[1])
    return dk.default_device()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pytest_addoption(parser):
    parser.addoption(
        "--no-memory-pool",
        action="store_true",
        help="give each CuPy array its own allocation, so that compute-sanitizer sees its bounds",
    )


def pytest_configure(config):
    if config.getoption("--no-memory-pool"):
        import cupy

        cupy.cuda.set_allocator(None)
