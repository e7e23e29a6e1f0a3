# The first run of any target makes .venv and compiles llama.cpp, which takes a few minutes.
PYTHON ?= python3
BIN := .venv/bin
KIT ?= build/gpu-kit
# With an NVIDIA GPU and the CUDA toolkit, that one compile is for the GPU.
CMAKE_ARGS ?= $(shell command -v nvcc >/dev/null && nvidia-smi -L >/dev/null 2>&1 && echo -DGGML_CUDA=on)

.PHONY: serve test test-quick test-clients gpu-kit test-gpu lint bench

serve: .venv/has-server
	$(BIN)/lastword serve $(MODEL) $(ARGS)

test: .venv/has-test
	$(BIN)/pytest $(ARGS)

test-quick: .venv/has-test
	$(BIN)/pytest -m 'not thorough' tests/unit tests/engine tests/server $(ARGS)

test-clients: .venv/has-test .venv/has-clients
	$(BIN)/pytest tests/clients $(ARGS)

gpu-kit:
	PYTHON=$(PYTHON) tests/gpu/pack.sh $(KIT)

test-gpu:
	PYTHON=$(PYTHON) tests/gpu/run.sh $(KIT)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-test .venv/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# pip's cache may hold a llama.cpp that was compiled with other options.
.venv/has-server: setup.cfg | $(BIN)/python
	CMAKE_ARGS='$(CMAKE_ARGS)' $(BIN)/pip install $(if $(CMAKE_ARGS),--no-cache-dir) -e .
	touch $@

.venv/has-%: setup.cfg .venv/has-server
	$(BIN)/pip install -e ".[$*]"
	touch $@
