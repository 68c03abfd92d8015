# Each target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint parity bench

demo: $(VENV)/.examples  ## Train a CNN on the digits, or with DATA=folder on IDX files
	$(BIN)/python examples/train_cnn.py $(if $(DATA),"$(DATA)") $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict jnd
	$(BIN)/lint-imports

parity: $(VENV)/.dev  ## Run all of torch's operator samples, and rewrite docs/parity.md
	$(BIN)/python -m tests.parity $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
