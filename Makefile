# Every target sets up what it needs in .venv. PYTHON picks the interpreter, 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
KERNEL_SOURCES := $(wildcard csrc/*.hpp csrc/*/*)
CXX_SOURCES := $(KERNEL_SOURCES) benchmarks/limits.cpp

.PHONY: run test test-slow test-triton test-sanitize test-clang test-lanes16 test-neon lint format bench gpu

run: .venv/built
	@$(BIN)/causal-attention examples/identity.txt

test: .venv/built .venv/group-test
	$(BIN)/pytest

test-slow: .venv/built .venv/group-test
	$(BIN)/pytest -m slow

test-triton: .venv/built .venv/group-test
	CAUSAL_ATTENTION_BACKEND=triton TRITON_INTERPRET=1 $(BIN)/pytest tests/conformance

test-sanitize test-clang test-lanes16 test-neon: test-%: .venv/group-test
	PATH="$(CURDIR)/$(BIN):$$PATH" bash scripts/test-kernel-build.sh $*

lint: .venv/group-lint .venv/group-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: .venv/group-lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_SOURCES)

# ONLY="prefill decode" picks some of the suites.
bench: .venv/built .venv/group-test .venv/group-bench
	$(BIN)/python benchmarks/run.py $(ONLY)

# Uses the environment at hand, which has the GPU's own PyTorch; docs/gpu.md says how to install.
gpu:
	$(PYTHON) -m pytest $(shell $(PYTHON) -c "import xdist; print('-n auto')" 2>/dev/null) tests/conformance
	$(PYTHON) benchmarks/run.py gpu

.venv/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	@touch $@

.venv/built: .venv/pip pyproject.toml CMakeLists.txt $(KERNEL_SOURCES)
	@echo "Compiling the kernel, which takes a minute or two."
	$(BIN)/python -m pip install --quiet --editable .
	@$(BIN)/python -m compileall -q src
	@touch $@

.PRECIOUS: .venv/group-%
.venv/group-%: .venv/pip pyproject.toml
	$(BIN)/python -m pip install --quiet --group $*
	@touch $@
