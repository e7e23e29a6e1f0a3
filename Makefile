# The first run of any target makes .venv and compiles llama.cpp, which takes a few minutes.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test test-quick test-clients lint bench

serve: .venv/has-server
	$(BIN)/lastword serve $(MODEL) $(ARGS)

test: .venv/has-test
	$(BIN)/pytest $(ARGS)

test-quick: .venv/has-test
	$(BIN)/pytest tests/unit tests/engine tests/server $(ARGS)

test-clients: .venv/has-test .venv/has-clients
	$(BIN)/pytest tests/clients $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-test .venv/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-server: setup.cfg | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/has-%: setup.cfg .venv/has-server
	$(BIN)/pip install -e ".[$*]"
	touch $@
