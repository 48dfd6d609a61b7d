PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: run test lint learn bench

run: .venv/installed
	cd ding_like/example && $(BIN)/ditask --package . --main ppo.main --parallel-workers 4 --topology mesh

test: lint
	$(BIN)/pytest

lint: .venv/installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

learn: .venv/installed
	$(BIN)/python benchmarks/learn.py

bench: .venv/installed-all
	$(BIN)/python benchmarks/speed.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/installed-all: .venv/installed
	$(PIP) --editable '.[all]'
	touch $@
