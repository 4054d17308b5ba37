PYTHON ?= python3
# TORCH=cpu or TORCH=cuda chooses the build of torch. By default, a machine with no NVIDIA GPU gets the CPU build.
TORCH ?=
BIN := .venv/bin
COMMA := ,
# INSTALLER=uv is several times quicker, but it ignores pip's configuration, such as a mirror.
INSTALLER := pip
INSTALL_WITH_pip := $(BIN)/python -m pip install --constraint constraints.txt
INSTALL_WITH_uv := $(BIN)/uv pip install --python $(BIN)/python --constraint constraints.txt
INSTALL := $(INSTALL_WITH_$(INSTALLER))

# Most of what is installed is never imported, so pip compiles nothing, and Python must cache what it does import.
export PIP_COMPILE := false
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-postgresql lint bench bench-gpu

# make serve ARGS="--model MODEL --port 8080"
serve: .venv/installed
	@$(BIN)/reins serve $(ARGS)

# Most tests wait for other processes, so there are more workers than a small machine has cores.
WORKERS := 3
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadgroup --no-loadscope-reorder

# make test ARGS="tests/inference -x"
test: .venv/installed-dev
	$(PYTEST) $(ARGS)

# The same tests on PostgreSQL and Redis, which must be installed. It starts servers of its own.
test-postgresql: .venv/installed-dev
	$(PYTEST) --ds=tests.postgresql $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check . .ci
	$(BIN)/ruff format --check . .ci
	$(BIN)/lint-imports --no-logo
	REINS_DATA_DIR=.mypy_cache/reins $(BIN)/mypy

# make bench ARGS="--peer vLLM=http://127.0.0.1:8001 --chart docs/speed.svg"
bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.speed $(ARGS)

# make bench-gpu ARGS="--stage steps --model gpt-oss-20B:int4 --kernels"
bench-gpu: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# The last line checks that the largest libraries load, and caches their bytecode.
define install
$(PYTHON) scripts/prepare_venv.py .venv --torch=$(or $(TORCH),auto)
$(if $(filter uv,$(INSTALLER)),$(INSTALL_WITH_pip) --quiet uv)
$(INSTALL) --editable '$(1)'
if $(BIN)/python -c 'import torch; exit(not torch.version.cuda)'; then \
	$(INSTALL) --editable '.[cuda]'; fi
$(BIN)/python -c 'import numba, transformers.modeling_utils'
endef

INSTALL_INPUTS := pyproject.toml constraints.txt $(if $(TORCH),.venv/torch-$(TORCH))

.venv/installed: $(INSTALL_INPUTS)
	$(call install,.)
	@touch $@

# The tests use trl and the Open Responses specification, and need none of those packages' own pins.
.venv/installed-dev: $(INSTALL_INPUTS)
	$(call install,.[dev$(COMMA)sign-on$(COMMA)tracing])
	$(INSTALL) --no-deps trl openresponses-py
	@touch .venv/installed $@

# This file records the last choice of TORCH, so that a different choice installs again.
.venv/torch-$(TORCH):
	@mkdir -p .venv && rm -f .venv/torch-* && touch $@
