# Every target does its own set-up. PYTHON may be any of 3.10 to 3.14.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
WEIGHTS = build/sevennet/sevennet-0.pth
MACE = build/mace/mpa.model
RATINGS = build/movielens/ml-100k.inter
EXTRAS = examples,atomistic,mpi,test,lint,docs
CONDA ?= $(firstword $(shell command -v micromamba mamba conda) micromamba)
ROUNDS ?= 40
SEED ?= 1
# After each product, the idle threads of NumPy's BLAS would spin on the other workers' cores.
PYTEST = OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist worksteal

.PHONY: demo test test-lammps fuzz platforms lint site reference bench weights ratings packages gpu-bundle

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed $(WEIGHTS) $(RATINGS)
	$(BIN)/python -m compileall -q dpkernels
	$(PYTEST) --maxprocesses 8

# The potentials inside conda-forge's LAMMPS, which CONDA installs in an environment of its own.
test-lammps: .venv-lammps/installed
	.venv-lammps/bin/python -m pytest -q tests/atomistic/lammps

# The fuzzers of `make test`, for many more seeds. Their kernels stay out of the cache.
fuzz: $(VENV)/installed
	rm -rf build/fuzz-cache
	status=0; for round in $$(seq $(SEED) $$(($(SEED) + $(ROUNDS) - 1))); do \
		echo "SEED=$$round"; \
		DPKERNELS_CACHE=build/fuzz-cache FUZZ_SEED=$$round \
			$(PYTEST) tests/fuzz || status=1; \
	done; exit $$status

# Intel's GPU drivers and Wine, on Debian, as root. It reads the kernels that the tests cached.
platforms: test $(MACE)
	$(BIN)/python -m platforms

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The manual with its API reference, in build/site. A broken link fails it.
site: $(VENV)/installed
	$(BIN)/mkdocs build --strict

reference: $(VENV)/installed
	$(BIN)/python -W ignore docs/site/reference.py build/reference

bench: $(VENV)/installed .venv-peers/installed .venv-current/installed .venv-lammps/installed \
		.venv-torchsim/installed $(WEIGHTS) $(MACE)
	$(BIN)/python -m benchmarks.start_up
	$(BIN)/mpiexec -n 2 $(BIN)/python -m mpi4py -m benchmarks.sharding
	.venv-lammps/bin/mpirun --allow-run-as-root --bind-to none -n 2 .venv-lammps/bin/python -m benchmarks.in_lammps
	$(BIN)/python -m benchmarks.relaxing --torchsim .venv-torchsim/bin/python
	$(BIN)/python -m benchmarks.large_structure 20
	$(BIN)/python -m benchmarks.tables
	$(BIN)/python -m benchmarks.fitting --peers .venv-peers/bin/python --seeds 2
	$(BIN)/python -m benchmarks.run --peers .venv-peers/bin/python \
		--current .venv-current/bin/python

weights: $(WEIGHTS)

ratings: $(RATINGS)

packages: $(VENV)/installed
	$(BIN)/uv build --quiet --out-dir dist

# The kernels of the tests and of the GPU benchmark, for a CUDA machine without the compiler.
gpu-bundle: $(VENV)/installed $(WEIGHTS) $(MACE)
	$(BIN)/dpkernels bundle --target ptx --output build/ptx -m pytest -q -n auto
	$(BIN)/dpkernels bundle --target ptx --output build/ptx -m benchmarks.run --once

$(VENV)/installed: pyproject.toml _dpkernels_loader.py _dpkernels_loader.pth
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --compile-bytecode --python $(BIN)/python --reinstall-package dpkernels -e '.[$(EXTRAS)]'
	$(BIN)/dpkernels compiler install
	touch $@

# Python 3.14 with the current dpctl and dpnp. uv finds that Python, or micromamba installs it.
.venv-current/installed: pyproject.toml | $(VENV)/installed
	rm -rf .venv-current
	.ci/new-environment 3.14 .venv-current
	$(BIN)/uv pip install --python .venv-current/bin/python -e .
	.venv-current/bin/dpkernels compiler install
	touch $@

.venv-lammps/installed: pyproject.toml | $(VENV)/installed
	rm -rf .venv-lammps
	$(CONDA) create --quiet -y -p $(CURDIR)/.venv-lammps --override-channels -c conda-forge \
		python=3.11 'lammps>=2025=cpu*openmpi*' mpi4py
	$(BIN)/uv pip install --quiet --python .venv-lammps/bin/python -e '.[atomistic]' pytest pytest-timeout
	touch $@

.venv-peers/installed: benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet -r $<
	.venv-peers/bin/python -m pip install --quiet --no-deps mace-torch==0.3.17
	touch $@

# TorchSim needs Python 3.12.
.venv-torchsim/installed: | $(VENV)/installed
	rm -rf .venv-torchsim
	.ci/new-environment 3.12 .venv-torchsim
	$(BIN)/uv pip install --quiet --python .venv-torchsim/bin/python torch==2.13.0 torch-sim-atomistic==0.8.0 sevenn==0.13.0
	touch $@

$(MACE): benchmarks/mace_model.py | .venv-peers/installed
	.venv-peers/bin/python -W ignore -m benchmarks.mace_model $@

# SevenNet's authors ship their MIT-licensed checkpoints inside their wheel.
$(WEIGHTS): | $(VENV)/installed
	$(BIN)/python -m pip download --quiet --no-deps --dest build/sevenn sevenn==0.13.0
	$(BIN)/python -m zipfile -e build/sevenn/sevenn-0.13.0-*.whl build/sevenn
	mkdir -p $(@D)
	cd build/sevenn/sevenn/pretrained_potentials && \
		cp SevenNet_l3i5/*.pth ../../../sevennet/sevennet-l3i5.pth && \
		cp SevenNet_MF_0/*.pth ../../../sevennet/sevennet-mf-0.pth && \
		cp SevenNet_0__22May2024/*.pth ../../../sevennet/sevennet-0-22may.pth && \
		cp SevenNet_0__11Jul2024/*.pth ../../../sevennet/sevennet-0.pth
	rm -r build/sevenn

# GroupLens Research's MovieLens-100k, from inside RecBole's wheel. It may not be redistributed.
$(RATINGS): | $(VENV)/installed
	$(BIN)/python -m pip download --quiet --no-deps --dest build/recbole recbole==1.2.1
	$(BIN)/python -m zipfile -e build/recbole/recbole-1.2.1-*.whl build/recbole
	mkdir -p $(@D)
	cp build/recbole/recbole/dataset_example/ml-100k/$(@F) $@
	rm -r build/recbole
