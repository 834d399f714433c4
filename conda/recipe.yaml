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
  # conda-forge lacks the SYCL stack; `python -m pip install dpkernels` then adds it.
  run:
    - python >=3.10,<3.14
    - pip
    - numpy
    - platformdirs >=3
    - level-zero

tests:
  - script:
      - dpkernels --version

about:
  summary: Array kernels in Python for CPUs, Intel GPUs and NVIDIA GPUs, without PyTorch
