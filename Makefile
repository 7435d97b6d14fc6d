PYTHON ?= python3
BIN := .venv/bin
# Pinned for development only, so that measured figures can be repeated.
TORCH := torch==2.13.0

.PHONY: demo test test-slow lint

demo: .venv/.core
	$(BIN)/gradaudit demo

test: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile

test-slow: .venv/.dev
	$(BIN)/pytest -q -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH) -e .
	touch $@

.venv/.dev: .venv/.core
	$(BIN)/pip install -q $(TORCH) -e ".[dev]"
	touch $@
