# Each target first makes .venv with the pinned packages, which need Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed

# A file stays on one worker, so that its compiled models and process groups are made once.
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile
CXX_FILES = $(shell find csrc examples tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

.PHONY: demo test test-slow sanitize lint bench gpu-check library

demo: library
	$(BIN)/python examples/train_dlrm.py $(ARGS)

test: library
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: library
	$(PYTEST) -m slow $(ARGS)

# The operator tests under AddressSanitizer and UBSan: the CPU kernels, then the CUDA ones on a
# simulated grid.
sanitize: $(INSTALLED)
	$(BIN)/python -m tests.simulator cpu --numprocesses 2 $(ARGS)
	$(BIN)/python -m tests.simulator grid --numprocesses 2 $(ARGS)

# For a machine with a GPU and no network, so it uses the Python that is there.
gpu-check:
	$(PYTHON) tests/gpu_check.py $(ARGS)

bench: library
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

# Importing the package compiles whatever changed in csrc.
library: $(INSTALLED)
	$(BIN)/python -m embmods

$(INSTALLED): requirements.txt requirements-no-deps.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --requirement requirements.txt
	$(BIN)/pip install --no-deps --requirement requirements-no-deps.txt --editable .
	touch $@
