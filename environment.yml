# From a clone: conda env create -f environment.yml
# pip installs the SYCL stack, at the versions that numba-dpex needs and pyproject.toml pins.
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
