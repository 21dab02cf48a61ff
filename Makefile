PYTHON ?= python3
# Add `peers` for the tests and benchmarks that use torch.
EXTRAS ?= test
TESTS ?= tests
BIN := .venv/bin

ASV := $(BIN)/asv --config benchmarks/asv.conf.json
# `make compare` measures these two commits, and `make gate` BASE and the working tree.
# BENCH is a pattern for the names of benchmarks.
BASE ?=
HEAD ?= HEAD
BENCH ?= .
# `make dashboard RANGE=A..B` measures the commits after A, up to B.
RANGE ?=

.PHONY: demo test test-all docs lint benchmark gate dashboard compare families environment

demo: .venv-demo/installed
	.venv-demo/bin/xlarray demo

test: environment
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m 'not slow' $(TESTS)

test-all: environment
	$(BIN)/pytest -q -n auto --maxprocesses 4 $(TESTS)

docs: override EXTRAS := docs
docs: environment
	$(BIN)/python tools/manual.py
	$(BIN)/zensical build --strict --clean

lint benchmark dashboard compare: override EXTRAS := $(EXTRAS),development

lint: environment
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: environment
	$(BIN)/python -m benchmarks.table

gate: environment
	$(BIN)/python -m benchmarks.gate $(BASE)

# Without a RANGE, it measures the working tree and files the results under its commit.
dashboard: environment
	$(ASV) machine --yes
	$(ASV) run $(or $(RANGE),--python=same --set-commit-hash $$(git rev-parse HEAD)) --bench '$(BENCH)' --show-stderr
	$(ASV) publish
	$(BIN)/python -m benchmarks.dashboard

compare: environment
	$(ASV) machine --yes
	$(ASV) continuous --factor 1.2 --bench '$(BENCH)' --show-stderr $(or $(BASE),HEAD~1) $(HEAD)

# After a new release of transformers, raise its version in pyproject.toml first.
families: override EXTRAS := $(EXTRAS),peers
families: environment
	$(BIN)/python -m tools.families

environment: $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@
