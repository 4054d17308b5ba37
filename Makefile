PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

.PHONY: serve test test-postgresql lint bench bench-gpu

# make serve ARGS="--model MODEL --port 8080"
serve: .venv/installed
	@$(BIN)/reins serve $(ARGS)

# make test ARGS="tests/inference -x"
test: .venv/installed-dev
	$(BIN)/pytest $(ARGS)

# It needs PostgreSQL, Redis and nginx installed.
test-postgresql: .venv/installed-dev
	$(BIN)/pytest --ds=tests.postgresql -o cache_dir=.pytest_cache/postgresql -m "not one_setup" \
		$(or $(ARGS),--ignore=tests/inference)

lint: .venv/installed-dev
	$(BIN)/ruff check . .ci
	$(BIN)/ruff format --check . .ci
	REINS_DATA_DIR=.mypy_cache/reins $(BIN)/mypy

# make bench ARGS="--peer vLLM=http://127.0.0.1:8001 --chart docs/speed.svg"
bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-gpu: .venv/installed-dev
	$(BIN)/pytest tests/inference/kernels/test_cuda.py
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	@touch .venv/installed $@
