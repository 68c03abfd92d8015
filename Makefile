# Each target sets up what it needs in .venv, but for `device`. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Where `make test` keeps what it compiled, for its next run. Empty keeps nothing.
PROGRAMS ?= $(VENV)/programs
VISION := .venv-vision
CORE := tests/core tests/kernels tests/nn tests/training/loop/test_fit.py tests/test_public_api.py
NATIVE := jnd/_kernels/native
EMULATED := -include $(CURDIR)/tests/kernels/emulated.h
WARNINGS := -Wall -Wextra -Werror
QUICK := tests/kernels/test_against_numpy.py tests/kernels/test_dropout.py tests/kernels/test_quantized.py
SANITIZED := -Wno-psabi -O1 -fsanitize=address,undefined -fno-sanitize-recover=all
WITH_ASAN := ASAN_OPTIONS=detect_leaks=0 \
  LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)"
FOR_ARM = aarch64-linux-gnu-g++ -std=c++17 -march=armv8.2-a+dotprod $(WARNINGS) -I $(NATIVE) \
  -isystem "$$($(BIN)/python -c 'import jax; print(jax.ffi.include_dir())')"
PRODUCTS := $(addprefix $(NATIVE)/,product.cc pack.cc in_place.cc epilogue.cc moves.cc runtime.cc with_*.cc)

.PHONY: demo test test-end-to-end test-core test-optimized test-compilers test-native test-slow test-vision architectures lint docs parity aten bench device

demo: $(VENV)/.examples  ## Train a CNN on the digits, or with DATA=folder on IDX files
	$(BIN)/python examples/train_cnn.py $(if $(DATA),"$(DATA)") $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal --complete \
	  --keep-programs="$(PROGRAMS)" $(ARGS)

test-end-to-end: $(VENV)/.dev  ## Notebooks, examples, and runs on several devices and processes
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal --complete -m end_to_end $(ARGS)

test-core: $(VENV)/.test  ## The tests that need no torch, for any Python and JAX
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(CORE) $(ARGS)

# The other targets turn XLA's optimisation off, to compile sooner. An empty setting keeps it on.
test-optimized: $(VENV)/.dev  ## The ops and the kernels with XLA's default flags, as users have them
	XLA_FLAGS= $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal --complete \
	  tests/ops tests/kernels -m "optimized and not slow and not end_to_end" $(ARGS)

# It needs Debian's clang, g++-aarch64-linux-gnu and qemu-user.
test-compilers: $(VENV)/.dev  ## The C++ with Clang, with the sanitizers on Arm's tiles, and for Arm
	CXX=clang++ JND_CXXFLAGS="$(WARNINGS)" $(BIN)/python -m pytest -q $(QUICK) -k native
	JND_CXXFLAGS="$(WARNINGS) $(SANITIZED) -DJND_LANES=4 -DJND_ARM_TILES" $(WITH_ASAN) \
	  $(BIN)/python -m pytest -q -s $(QUICK) -k native
	$(FOR_ARM) -fsyntax-only $(NATIVE)/*.cc
	$(FOR_ARM) -O2 -static -pthread tests/kernels/products.cc $(PRODUCTS) -o $(VENV)/products-on-arm
	qemu-aarch64 $(VENV)/products-on-arm

test-slow: $(VENV)/.slow  ## Long runs, and large models against transformers
	$(BIN)/python -m pytest -m slow $(ARGS)

test-vision:  ## torchvision's ops and detectors
	$(MAKE) VENV=$(VISION) $(VISION)/.vision
	$(VISION)/bin/python -m pytest -m slow tests/porting/test_torchvision.py $(ARGS)

architectures:  ## Run many architectures through from_torch, and rewrite docs/torch-models.md
	$(MAKE) VENV=$(VISION) $(VISION)/.vision
	XLA_FLAGS=--xla_backend_optimization_level=0 $(VISION)/bin/python -m tests.porting.table $(ARGS)

# Vectors wider than the processor's are split by the compiler, so any machine runs every width.
test-native: $(VENV)/.dev  ## The C++ kernels at each vector width, under ASan and UBSan (needs GCC)
	for machine in 4 8 16 amx bf16; do \
	  case $$machine in amx) machine="16 $(EMULATED)";; bf16) machine="16 $(EMULATED)"; export NO_AMX=1;; esac; \
	  JND_CXXFLAGS="$(WARNINGS) $(SANITIZED) -DJND_LANES=$$machine" $(WITH_ASAN) \
	  $(BIN)/python -m pytest -s tests/kernels --ignore tests/kernels/test_build.py \
	    -k "native and not transforms" $(ARGS) || exit 1; \
	done

docs: $(VENV)/.dev  ## Build the manual in site/
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict jnd
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)/*.cc $(NATIVE)/*.h tests/kernels/*.cc
	JND_CXXFLAGS="$(WARNINGS)" $(BIN)/python -c "from jnd._kernels.native import build; build.built()"

parity: $(VENV)/.dev  ## Run all of torch's operator samples, and rewrite docs/parity.md
	$(BIN)/python -m tests.parity $(ARGS)

aten: $(VENV)/.dev  ## Save and run torch's operator samples, and fail on a mismatch
	$(BIN)/python -m tests.io.programs.op_samples $(or $(ARGS),trace)

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.jobs
	$(BIN)/python -m benchmarks $(ARGS)
	$(BIN)/python -m benchmarks.hub_models
	$(BIN)/python -m benchmarks.products
	$(BIN)/python -m benchmarks.shapes
	$(BIN)/python -m benchmarks.ops
	$(BIN)/python -m benchmarks.onnx_files
	$(BIN)/python -m benchmarks.adapter_memory
	$(BIN)/python -m benchmarks.decoding

# It installs nothing, since the machine's own JAX is the one that fits its accelerator.
device:  ## Check and time jnd on PYTHON's default device, within 8 minutes, into device-report.md
	$(PYTHON) -m benchmarks.device --tests $(CORE) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
