# Every target sets up what it needs in .venv. PYTHON picks the interpreter, 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
SCRIPT := PATH="$(CURDIR)/$(BIN):$$PATH" bash scripts
PYTHON_SOURCES := $(shell find src -name '*.py')
KERNEL_SOURCES := $(shell find csrc include -type f)
CXX_SOURCES := $(filter-out %.cmake,$(KERNEL_SOURCES)) benchmarks/limits.cpp examples/attention.c

.PHONY: run test test-slow test-triton test-sanitize test-clang test-lanes16 test-oldest \
	wheels test-wheels test-windows build-macos docs lint format bench gpu

run: .venv/built
	@$(BIN)/causal-attention examples/identity.txt

test: .venv/built .venv/group-test
	$(BIN)/pytest

test-slow: .venv/built .venv/group-test
	$(BIN)/pytest -m slow

test-triton: .venv/built .venv/group-test
	CAUSAL_ATTENTION_BACKEND=triton TRITON_INTERPRET=1 $(BIN)/pytest tests/conformance

test-sanitize test-clang test-lanes16: test-%: .venv/group-test
	$(SCRIPT)/test-kernel-build.sh $*

test-oldest: build/wheel-x86_64/done
	$(SCRIPT)/test-oldest.sh dist/*x86_64.whl

# These need x86-64 Linux and micromamba. docs/installing.md says what else the tests need.
wheels: build/wheel-x86_64/done build/wheel-aarch64/done

test-wheels: wheels .venv/group-test
	$(SCRIPT)/test-wheel.sh x86_64
	$(SCRIPT)/test-wheel.sh aarch64

test-windows: build/wheel-windows/done
	$(SCRIPT)/test-wheel.sh windows

build-macos: build/wheel-macos/done

build/wheel-%/done: .venv/group-wheels CMakeLists.txt scripts/build-wheel.sh $(KERNEL_SOURCES) $(PYTHON_SOURCES)
	$(SCRIPT)/build-wheel.sh $*
	@touch $@

docs: .venv/group-docs
	$(BIN)/python scripts/build_docs.py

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
