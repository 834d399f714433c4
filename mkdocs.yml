site_name: dpkernels
site_description: Array kernels in Python for CPUs, Intel GPUs and NVIDIA GPUs, without PyTorch
site_dir: build/site
use_directory_urls: false
exclude_docs: /site/
hooks:
  - docs/site/hooks.py

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    primary: blue grey
extra_css: [style.css]

plugins:
  - search

markdown_extensions:
  - tables
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: /examples/

nav:
  - Start:
      - Overview: index.md
      - First steps: start.md
      - Installing and devices: devices.md
      - Coming from another library: porting.md
      - Examples: examples.md
      - Benchmarks: benchmarks.md
  - Guides:
      - Arrays, gradients and ops: functions.md
      - Compiling a function: jit.md
      - Transformations: transformations.md
      - Loops, branches and assignment: control_flow.md
      - Training: training.md
      - "Tutorial: an op of your own": tutorial.md
      - "Tutorial: fused attention": attention.md
  - Op families:
      - Embeddings: embeddings.md
      - Tables for raw ids: hashed.md
      - FBGEMM's operators: fbgemm.md
      - O(3) tensor products: o3.md
      - Potentials: potentials.md
      - Relaxation and dynamics: simulation.md
      - Training potentials: fitting.md
      - LAMMPS: lammps.md
  - Reference:
      - NumPy's functions: numpy.md
      - The kernel language: language.md
      - Tiles: tiles.md
      - API reference: api/index.html
      - Limits: limits.md
      - Changelog: changelog.md
  - Internals:
      - Architecture: architecture.md
      - Traps of the stack: traps.md
      - Contributing: contributing.md
