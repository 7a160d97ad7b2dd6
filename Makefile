# Every target sets up what it needs in .venv. PYTHON picks the interpreter, 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
SCRIPT := PATH="$(CURDIR)/$(BIN):$$PATH" bash scripts
PYTHON_SOURCES := $(shell find src -name '*.py')
KERNEL_SOURCES := $(shell find csrc include -type f)
CXX_SOURCES := $(filter-out %.cmake,$(KERNEL_SOURCES)) benchmarks/limits.cpp examples/attention.c \
	tests/project/fibers.c

# Tests run on all cores at once, so their idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile
# An editable install has no bytecode, and the tests start hundreds of processes that import it.
INSTALL := $(BIN)/python -m compileall -q src && \
	$(BIN)/python -m pip install --quiet --editable . -Cbuild-dir=build/editable

.PHONY: run test test-release test-slow test-triton test-sanitize test-clang test-lanes16 \
	test-emulated test-cmake test-oldest wheels test-wheels test-windows build-macos \
	test-llama-cpp docs lint format bench gpu

run: .venv/built
	@$(BIN)/causal-attention examples/identity.txt

test: .venv/built-all .venv/group-test
	$(PYTEST)

# All that `make test` leaves out. Most parts keep one core busy, so they go two at a time.
test-release: .venv/built-all .venv/group-test .venv/group-wheels
	$(MAKE) wheels
	OMP_WAIT_POLICY=passive $(MAKE) --jobs=2 --keep-going --output-sync test-slow test-wheels \
		test-llama-cpp test-oldest test-windows test-sanitize test-lanes16 test-triton test-emulated \
		test-cmake build-macos

test-slow: .venv/built-all .venv/group-test
	$(BIN)/pytest -m slow

test-triton: .venv/built-all .venv/group-test
	CAUSAL_ATTENTION_BACKEND=triton TRITON_INTERPRET=1 $(BIN)/pytest tests/conformance

# This needs micromamba and Debian's qemu-user.
test-emulated: .venv/built-all .venv/group-test
	$(SCRIPT)/test-emulated.sh

test-cmake: .venv/group-test
	$(SCRIPT)/test-cmake.sh

test-sanitize test-clang test-lanes16: test-%: .venv/group-test
	$(SCRIPT)/test-kernel-build.sh $*

test-oldest: build/wheel-x86_64/done
	$(SCRIPT)/test-oldest.sh dist/*x86_64.whl

# This needs micromamba, and builds llama.cpp the first time.
test-llama-cpp: .venv/built-all .venv/group-test
	OMP_WAIT_POLICY=passive $(SCRIPT)/test-llama-cpp.sh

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
	$(BIN)/python scripts/write_api.py --check
	$(BIN)/python scripts/build_docs.py

lint: .venv/group-lint .venv/group-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: .venv/group-lint .venv/group-docs
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_SOURCES)
	$(BIN)/python scripts/write_api.py

# ONLY="prefill decode" picks some of the suites.
bench: .venv/built-all .venv/group-test .venv/group-bench
	$(BIN)/python benchmarks/run.py $(ONLY)

# Uses the environment at hand, which has the GPU's own PyTorch; docs/gpu.md says how to install.
gpu:
	$(PYTHON) -m pytest $(shell $(PYTHON) -c "import xdist; print('-n auto')" 2>/dev/null) tests/conformance
	$(PYTHON) benchmarks/run.py gpu

.venv/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	@touch $@

# To answer soon, `make run` compiles only the instruction set that this CPU will use.
.venv/built: .venv/pip pyproject.toml CMakeLists.txt $(KERNEL_SOURCES)
	@echo "Compiling the kernel, which takes about a minute."
	$(INSTALL) -Ccmake.define.CAUSAL_ATTENTION_NATIVE=ON
	@touch $@

.venv/built-all: .venv/pip pyproject.toml CMakeLists.txt $(KERNEL_SOURCES)
	$(INSTALL) -Ccmake.define.CAUSAL_ATTENTION_NATIVE=OFF
	@touch .venv/built $@

.PRECIOUS: .venv/group-%
.venv/group-%: .venv/pip pyproject.toml
	$(BIN)/python -m pip install --quiet --group $*
	@touch $@
