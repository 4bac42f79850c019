# `make demo` and `make test` each work on a fresh clone. They need Python 3.11 or later, and install into .venv/.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
export PATH := $(CURDIR)/$(BIN):$(PATH)

# The tools are installed uncompiled, which is quicker: Python then caches only what is imported.
unexport PYTHONDONTWRITEBYTECODE

# A data folder beside the clone saves the download. `make test CLAIR_NB_DATA=` ignores it.
export CLAIR_NB_DATA ?= $(abspath $(wildcard ../shared/data))

.PHONY: demo test test-notebooks test-package gpu gpu-tests lint export check-exports check-package docs docs-check

demo: .venv/.runtime
	$(BIN)/clair-nb demo

# The notebooks run while the tests that start other processes wait for them.
test: export OMP_NUM_THREADS = 1
test: export FLWR_TELEMETRY_ENABLED = 0
test: export FLWR_DISABLE_UPDATE_CHECK = 1
test: .venv/.dev
	@$(MAKE) --jobs 2 --keep-going --no-print-directory test-notebooks test-package

test-notebooks:
	$(BIN)/nbdev_test --n_workers 1

test-package:
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The reproduction, the benchmark and the CUDA tests, in the Python environment at hand. Repeat it to resume.
GPU_OUT ?= runs/gpu
GPU_JOBS ?= 8
GPU_DEVICE ?= cuda
GPU_ROUNDS ?= 15
CLI := $(PYTHON) -c "import sys, clair_nb.cli; sys.exit(clair_nb.cli.main())"
BENCH = $(CLI) bench --device $(GPU_DEVICE) --rounds $(GPU_ROUNDS) --json
gpu:
	@$(PYTHON) -c "from clair_nb.core.devices import pick_device; pick_device('$(GPU_DEVICE)')" || \
	  { echo "make gpu needs an NVIDIA GPU, and a $(PYTHON) with the package's dependencies that can use it."; exit 1; }
	$(CLI) reproduce --device $(GPU_DEVICE) --jobs $(GPU_JOBS) --out $(GPU_OUT)
	@$(MAKE) --keep-going --no-print-directory $(GPU_OUT)/speed.json $(GPU_OUT)/speed_graphs.json gpu-tests

$(GPU_OUT)/speed.json:
	CLAIR_NB_CUDA_GRAPHS=0 $(BENCH) > $@.part && mv $@.part $@

$(GPU_OUT)/speed_graphs.json:
	CLAIR_NB_CUDA_GRAPHS=1 $(BENCH) --only clair > $@.part && mv $@.part $@

gpu-tests:
	$(PYTHON) -m pytest --quiet -m cuda $$(grep -rl --include="test_*.py" mark.cuda tests)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

export: .venv/.dev
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export
	$(BIN)/python scripts/readme.py
	@touch .venv/.dev .venv/.runtime  # nbdev rewrites pyproject.toml unchanged, which needs no new install

check-exports: export
	@test -z "$$(git status --porcelain)" || { git status --short; echo "Run 'make export' and commit the result."; exit 1; }

check-package: .venv/.dev
	PYTHON=$(PYTHON) scripts/check_package.sh

docs: .venv/.dev
	scripts/build_docs.sh $(PAGES)

docs-check: docs
	$(BIN)/python scripts/check_docs.py _docs
	$(BIN)/python scripts/check_paste.py _docs

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing clair_nb and PyTorch into .venv/ (a few minutes, once)"
	$(PIP) --editable .
	touch $@

# ivon-opt is the authors' optimiser. It is under the GPL, so it serves only as an oracle in the tests.
# laplace-torch is an oracle too, and a contender in `clair-nb bench`.
.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing clair_nb, its extras and its tools into .venv/ (a few minutes, once)"
	$(PIP) --no-compile --editable ".[dev,ray,flower,text,heic,parquet,excel,onnx,tensorboard]" ivon-opt laplace-torch peft
	touch $@ .venv/.runtime
