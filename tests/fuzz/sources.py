"""Kernels from generated text."""

import importlib.util

import dpkernels as dk


def kernel_of(lines, path):
    path.write_text("\n".join([*lines, ""]))
    spec = importlib.util.spec_from_file_location("body", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return dk.kernel(module.body)
