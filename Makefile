PYTHON_VERSION := $(shell tr -d "\r" < .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN := $(VENV)/bin
# pip's warnings are about its own configuration; errors still show.
PIP_INSTALL := $(BIN)/python -m pip install --quiet --quiet --disable-pip-version-check
# A process for each core, each on one thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist loadfile

.PHONY: install install-dev demo test test-full test-weights lint benchmarks reference

install: $(VENV)/installed
install-dev: $(VENV)/installed-dev

$(VENV)/pyvenv.cfg: .python-version
	@$(PYTHON) -c '' 2>/dev/null || { echo "$(PYTHON) was not found. Install Python $(PYTHON_VERSION)" \
		"(for example: uv python install $(PYTHON_VERSION)), or give its path: make PYTHON=/path/to/python" >&2; exit 1; }
	@$(PYTHON) -m venv $(if $(wildcard $@),--clear) $(VENV)

$(VENV)/installed: $(VENV)/pyvenv.cfg pyproject.toml
	@echo "Installing calmos-cache into $(VENV). The first time takes a few minutes."
	@$(PIP_INSTALL) --editable .
	@touch $@

$(VENV)/installed-dev: $(VENV)/installed
	@echo "Installing the development tools into $(VENV)."
	@$(PIP_INSTALL) --editable ".[dask,onnx,s3,sftp]" --group dev
	@touch $@

demo: install
	@$(BIN)/calmos-cache demo

test: lint
	$(PYTEST)

test-full: lint
	$(PYTEST) --full

test-weights: install-dev
	$(BIN)/pytest --weights -m weights

benchmarks: install-dev
	$(BIN)/python -m benchmarks

reference: install-dev
	$(BIN)/python -m scripts.reference

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
