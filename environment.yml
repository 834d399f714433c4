# From a clone: conda env create -f environment.yml
# conda-forge lacks the SYCL stack, so pip installs it, at the versions that pyproject.toml pins.
name: dpkernels
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - level-zero
  - pip
  - pip:
      - .[examples]
