# Every target sets up what it needs in .venv. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
PYTEST_ARGS ?=
VENV := .venv
BIN := $(VENV)/bin

.PHONY: help demo test lint kernel-compiler
.NOTPARALLEL:

help:
	@echo "make demo             simulate a sweep, merge it into demo/ and place a model"
	@echo "make test             run the tests on every core; PYTEST_ARGS='-m gpu' selects those on a GPU"
	@echo "make lint             check style and types"
	@echo "make kernel-compiler  install CuPy and NVRTC, so that the tests compile every GPU kernel"

demo: $(VENV)/has-jfmerge
	$(BIN)/python -m jfmerge demo --output demo

# The tests start hundreds of interpreters, which may have been told not to keep byte code.
# OpenBLAS keeps its threads, but idle ones must not spin on the other test processes' cores.
# Keeping freed memory cuts the time that the system spends on fresh pages.
test: export GLIBC_TUNABLES := glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456
test: $(VENV)/has-extra-test
	@$(BIN)/python -m compileall -q jfmerge
	OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/python -m pytest -n auto --dist=worksteal $(PYTEST_ARGS)

lint: $(VENV)/has-extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

kernel-compiler: $(VENV)/has-extra-kernel-compiler

# An interrupted `venv` leaves an interpreter without pip, so pip is the sign of a whole one.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "jfmerge needs Python 3.11 or newer, but '$(PYTHON) --version' says:" >&2; \
		$(PYTHON) --version >&2; \
		echo "Name another, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; \
		exit 1; }
	$(PYTHON) -m venv $(VENV)

INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

$(VENV)/has-jfmerge: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/has-extra-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[$*]'
	@touch $@ $(VENV)/has-jfmerge
