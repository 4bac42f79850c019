# `make demo` and `make test` each work on a fresh clone. They need Python 3.11 or later, and install into .venv/.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
export PATH := $(CURDIR)/$(BIN):$(PATH)

# The tools are installed uncompiled, which is quicker: Python then caches only what is imported.
unexport PYTHONDONTWRITEBYTECODE

# A data folder beside the clone saves the download. `make test CLAIR_NB_DATA=` ignores it.
export CLAIR_NB_DATA ?= $(abspath $(wildcard ../shared/data))

.PHONY: demo test gpu lint export check-exports check-package docs docs-check

demo: .venv/.runtime
	$(BIN)/clair-nb demo

test: export OMP_NUM_THREADS = 1
test: export FLWR_TELEMETRY_ENABLED = 0
test: export FLWR_DISABLE_UPDATE_CHECK = 1
test: .venv/.dev
	$(BIN)/nbdev_test --n_workers 2
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile

# The CUDA tests, the benchmark and the reproduction, in the Python environment at hand. Repeat it to resume.
GPU_OUT ?= runs/gpu
GPU_JOBS ?= 8
CLI := $(PYTHON) -c "import sys, clair_nb.cli; sys.exit(clair_nb.cli.main())"
gpu:
	@$(PYTHON) -c "import torch; assert torch.cuda.is_available()" 2>/dev/null || \
	  { echo "make gpu needs an NVIDIA GPU, and a PyTorch that can use it. $(PYTHON) finds none."; exit 1; }
	@mkdir -p $(GPU_OUT)
	$(PYTHON) -m pytest --quiet -m cuda $$(grep -rl --include="test_*.py" mark.cuda tests)
	test -s $(GPU_OUT)/speed.json || { $(CLI) bench --device cuda --json > $(GPU_OUT)/speed.part && mv $(GPU_OUT)/speed.part $(GPU_OUT)/speed.json; }
	$(CLI) reproduce --device cuda --jobs $(GPU_JOBS) --out $(GPU_OUT)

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
