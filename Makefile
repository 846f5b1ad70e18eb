PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint verify benchmark

demo: .venv/installed
	$(BIN)/smart-solver run demo device=cpu

test: .venv/installed-dev
	$(BIN)/pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

verify: .venv/installed-dev
	$(BIN)/pytest -m slow -s

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks small

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch $@ .venv/installed
