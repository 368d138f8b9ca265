PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

# The tests start hundreds of processes, and each would otherwise compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint programs benchmark

run: .venv/installed
	@$(BIN)/lantern --once

test: .venv/installed-dev programs
	$(BIN)/pytest -n 4 --dist worksteal -ra $(TESTS)

programs:
	@sh scripts/install-programs.sh

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed
	$(PIP) --editable '.[benchmark]'
	$(BIN)/python -m benchmarks.fleet

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Synapse needs Python 3.15 or later: make PYTHON=/path/to/python3.15")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable .
	@$(BIN)/python -m compileall -q neuron_core solvers synapse_workers lantern
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --no-compile --editable '.[dev]'
	@touch $@ .venv/installed
