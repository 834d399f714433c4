# rattler-build build --recipe conda/recipe.yaml --channel conda-forge --output-dir build/channel
package:
  name: dpkernels
  version: 0.1.0

source:
  path: ..

build:
  noarch: python
  script: python -m pip install . --no-deps --no-build-isolation
  python:
    entry_points:
      - dpkernels = dpkernels.cli:main

requirements:
  host:
    - python >=3.10
    - pip
    - hatchling
  # A CUDA machine needs no SYCL stack. Others add conda-forge's dpnp and intel-opencl-rt, or pip's.
  run:
    - python >=3.10,<3.15
    - pip
    - numpy
    - platformdirs >=3
    - psutil >=5.9
    - level-zero

tests:
  - script:
      - dpkernels --version

about:
  summary: Array kernels in Python for CPUs, Intel GPUs and NVIDIA GPUs, without PyTorch
