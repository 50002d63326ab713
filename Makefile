PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PYTEST := $(BIN)/python -m pytest
WORKERS ?= auto
SUITE := OMP_WAIT_POLICY=passive $(PYTEST) -q -n $(WORKERS) --dist worksteal
BASELINE ?= .benchmarks/baseline.json
NATIVE := $(shell find csrc -name '*.cpp' -o -name '*.h')
STRICT := -Wall -Wextra -Wshadow -Werror

.PHONY: demo test test-slow lint format stage sanitize test-clang test-torch test-aarch64 test-wide \
	test-libraries wheel wheels test-windows test-free-threaded test-stand-in test-tritons \
	gpu-scan gpu-model gpu-host gpu-check \
	bench bench-save bench-check bench-record bench-record-models bench-record-bfloat16 bench-record-recurrent \
	bench-record-builds bench-record-short bench-record-tf32

INSTALL := $(BIN)/pip install -q -c constraints.txt
SOURCES := pyproject.toml setup.py constraints.txt $(NATIVE)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(SOURCES) | $(BIN)/pip
	$(INSTALL) numpy -e .
	touch $@

# A CUDA build of torch pins its own Triton, so Triton is pinned here only when torch brings none.
# OpenVINO, a peer in the benchmarks, comes without the telemetry package that it asks for.
$(VENV)/.dev: $(SOURCES) | $(BIN)/pip
	$(INSTALL) torch
	$(BIN)/pip show -q triton 2>/dev/null || $(INSTALL) "triton==3.6.0; sys_platform == 'linux'"
	$(INSTALL) -e ".[dev]"
	$(INSTALL) --no-deps openvino
	touch $@ $(VENV)/.demo

LIBRARIES := accelerate captum datasets opacus peft sentence-transformers torchao torchinfo transformers
$(VENV)/.libraries: $(VENV)/.dev
	$(INSTALL) $(LIBRARIES)
	touch $@

demo: $(VENV)/.demo
	$(BIN)/sase-fast profile --workload ragged

test: $(VENV)/.dev
	$(SUITE) -m "not slow" $(ARGS)

test-slow: $(VENV)/.dev
	$(SUITE) -m slow $(ARGS)

# Not `python -m`, under which transformers would take our kernels/ for the package of that name.
test-libraries: $(VENV)/.libraries
	$(BIN)/pytest -q tests/libraries $(ARGS)

# Wheels in dist/, cross-compiled and then checked. docs/development.md lists what that needs.
SYSTEMS := linux-x86_64 linux-aarch64 windows macos
NATIVE_SYSTEM := linux-$(shell uname -m)
WHEELS = $(BIN)/python tools/wheels.py $(PYTHON_VERSION:%=--python %)
wheels: $(VENV)/.dev
	$(WHEELS) build $(SYSTEMS)
	$(WHEELS) test $(SYSTEMS)

# For this machine and this Python.
wheel: $(VENV)/.dev
	$(WHEELS) build $(NATIVE_SYSTEM)
	$(PYTEST) -q tests/install/test_install.py $(ARGS)

# The quick tests, as many slow ones need Inductor, and so MSVC.
test-windows: TESTS := tests/gemm tests/core tests/ops tests/optimize tests/profiler tests/text \
	tests/released tests/install/test_wheel.py tests/install/test_windows.py
test-windows: $(VENV)/.dev
	$(WHEELS) build windows
	$(WHEELS) test windows -- -n $(WORKERS) --dist worksteal -m "not slow" $(TESTS) $(ARGS)

test-aarch64: $(VENV)/.dev
	$(WHEELS) build linux-aarch64
	$(WHEELS) test linux-aarch64 -- $(TESTS) --backends generic $(ARGS)

# Importing Triton, as the suite does, would turn the GIL on.
test-free-threaded: PYTHON_VERSION := 3.14t
test-free-threaded: TESTS := tests/gemm tests/core tests/ops tests/optimize
test-free-threaded: $(VENV)/.dev
	$(MAKE) wheels SYSTEMS=$(NATIVE_SYSTEM) PYTHON_VERSION=$(PYTHON_VERSION)
	PYTHON_GIL=0 $(WHEELS) test $(NATIVE_SYSTEM) -- -n $(WORKERS) -m "not slow" $(TESTS) $(ARGS)

# The package as it is installed, for tools that do not follow pyproject.toml's package-dir.
stage:
	rm -rf build/stage && mkdir -p build/stage
	cp -R sase_fast build/stage/ && cp -R kernels build/stage/sase_fast/
	rm -f build/stage/sase_fast/*.so

lint: $(VENV)/.dev stage
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	cd build/stage && $(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml
	cd build/stage && $(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy sase_fast

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only -q .
	$(BIN)/ruff format -q .
	@$(BIN)/clang-format -i $(NATIVE)

# The C++ tests under AddressSanitizer and UBSan, but those whose oracle would take minutes there.
# Needs GCC on Linux.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
# The checks make huge functions, whose register allocation would take a quarter of the build.
QUICK_BUILD := -O1 -g1 -fira-region=one --param=ira-max-conflict-table-size=1
sanitize: $(VENV)/.dev stage
	CXXFLAGS="$(QUICK_BUILD) $(SANITIZERS)" $(BIN)/python setup.py -q build_ext -b build/stage -t build/sanitize
	cd build/stage && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(SUITE) --capture=sys ../../tests --backends cpp -k "not 4000_steps"

# The C++ tests on a build by Clang.
test-clang: $(VENV)/.dev stage
	CXX=clang++ CXXFLAGS="$(STRICT)" $(BIN)/python setup.py -q build_ext -b build/stage -t build/clang
	cd build/stage && $(SUITE) ../../tests --backends cpp $(ARGS)

# The suite on another torch, in an environment of its own: `make test-torch TORCH=2.11.0`.
# With no version it takes the newest. uv shares the CUDA libraries that these builds bring.
# The extension does not link against torch, so PACKAGE may name a wheel, which saves building it.
TESTS := tests
PACKAGE := .
OTHER := $(abspath build/torch-$(or $(TORCH),newest))
test-torch: $(VENV)/.dev
	$(BIN)/uv venv -q --allow-existing --python $(BIN)/python $(OTHER)
	grep -v '^torch==' constraints.txt > $(OTHER)/constraints.txt
	$(BIN)/uv pip install -q --python $(OTHER) -c $(OTHER)/constraints.txt --upgrade-package torch \
		--reinstall-package sase-fast "torch$(if $(TORCH),==$(TORCH))" "$(PACKAGE)[test]"
	cd $(OTHER) && bin/python -c "import torch; print('torch', torch.__version__)"
	cd $(OTHER) && $(subst $(BIN),bin,$(SUITE)) $(TESTS:%=../../%) $(ARGS)

# The AVX-512 tile and vector width, lowered to instructions that any CPU has.
WIDE := -O1 -Wno-psabi -DSASE_GENERIC_ONLY -DSASE_VECTOR_BYTES=64
test-wide: $(VENV)/.dev stage
	CXXFLAGS="$(STRICT) $(WIDE)" $(BIN)/python setup.py -q build_ext -b build/stage -t build/wide
	cd build/stage && $(SUITE) ../../tests --backends cpp $(ARGS)

# The public API on a stand-in GPU, which compiles and starts every kernel and runs none.
# TRITON=3.8.0 puts that release before the environment's own.
OTHER_TRITON := $(if $(TRITON),build/triton-$(TRITON))
STAND_IN := PYTHONPATH=tests/support:bench$(OTHER_TRITON:%=:%) $(BIN)/python
STAND_IN_TESTS := tests/on_stand_in

build/triton-%: | $(BIN)/pip
	rm -rf $@.partial
	$(BIN)/pip install -q --no-deps --no-compile --target $@.partial triton==$*
	mv $@.partial $@

test-stand-in: $(VENV)/.dev $(OTHER_TRITON)
	$(STAND_IN) -m pytest -q -n $(WORKERS) --dist worksteal \
		--confcutdir tests/on_stand_in $(STAND_IN_TESTS) $(ARGS)

# Those that torch brings after 3.6. Each takes up to 1 GB in build/.
TRITONS := 3.7.1 3.8.0 3.9.0
test-tritons:
	for release in $(TRITONS); do \
		$(MAKE) test-stand-in TRITON=$$release STAND_IN_TESTS=tests/on_stand_in/test_releases.py || exit; \
	done

gpu-scan: $(VENV)/.dev $(OTHER_TRITON)
	$(STAND_IN) tests/support/scan.py $(ARGS)

gpu-model: $(VENV)/.dev $(OTHER_TRITON)
	$(STAND_IN) bench/gpu_model.py

gpu-host: $(VENV)/.dev $(OTHER_TRITON)
	$(STAND_IN) bench/gpu_host.py

# Uses the machine's own Python, torch and Triton, and installs nothing. A GPU call uses the C++
# extension too, so that is built if the machine has the tools.
gpu-check: export XDG_CACHE_HOME := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)
gpu-check: stage
	$(if $(filter --rehearse,$(ARGS)),,-$(PYTHON) setup.py -q build_ext -b build/stage -t build/objects)
	PYTHONPATH=$(CURDIR)/build/stage $(PYTHON) bench/gpu_check.py $(ARGS)

bench: $(VENV)/.dev
	mkdir -p .benchmarks
	$(PYTEST) -q bench --benchmark-json .benchmarks/latest.json $(ARGS)

bench-save: bench
	cp .benchmarks/latest.json $(BASELINE)

bench-check: $(VENV)/.dev
	@test -f $(BASELINE) || { echo "no baseline at $(BASELINE); run make bench-save first"; exit 1; }
	mkdir -p .benchmarks
	$(BIN)/python bench/check.py $(BASELINE) --out .benchmarks/latest.json $(ARGS)

build/mkl_intel.so: bench/mkl_intel.c
	mkdir -p build && $(CC) -shared -fPIC -o $@ $<

WITH_INTEL_MKL := LD_PRELOAD=$(abspath build/mkl_intel.so)
PROFILE := $(WITH_INTEL_MKL) $(BIN)/sase-fast profile --rounds 3
bench-record: $(VENV)/.dev build/mkl_intel.so
	$(PROFILE) --workload all --peers all --json bench/results/cpu-forward.json
	$(PROFILE) --workload all --peers all --train --json bench/results/cpu-train.json
	$(PROFILE) --sweep 410,1300,4096,13000,40960 --plot docs/length.png --json bench/results/cpu-length.json
	$(WITH_INTEL_MKL) $(BIN)/python bench/scaling.py bench/results/cpu-scaling.json
	$(WITH_INTEL_MKL) $(BIN)/python bench/drawn.py --json bench/results/cpu-drawn.json
	$(BIN)/python bench/tables.py --cpu "$(CPU)"

bench-record-short: $(VENV)/.dev
	$(BIN)/python bench/short_calls.py bench/results/cpu-short.json
	$(BIN)/python bench/tables.py --cpu "$(CPU)"

bench-record-tf32: $(VENV)/.dev
	$(BIN)/python bench/precision.py bench/results/cpu-tf32.json
	$(BIN)/python bench/tables.py --cpu "$(CPU)"

bench-record-models: $(VENV)/.dev
	$(BIN)/python bench/whole_models.py bench/results/cpu-models.json
	$(BIN)/python bench/linear_layer.py --json bench/results/cpu-linear.json
	$(BIN)/python bench/tables.py --cpu "$(CPU)"

BFLOAT16 := $(BIN)/sase-fast profile --rounds 5 --workload headline --peers all --dtype bfloat16
bench-record-bfloat16: $(VENV)/.dev
	$(BFLOAT16) --json bench/results/cpu-bfloat16-forward.json
	$(BFLOAT16) --train --json bench/results/cpu-bfloat16-train.json
	$(BIN)/python bench/drawn.py --dtype bfloat16 --rounds 5 --json bench/results/cpu-drawn-bfloat16.json
	$(BIN)/python bench/linear_layer.py --dtype bfloat16 --json bench/results/cpu-linear-bfloat16.json
	$(BIN)/python bench/recurrent_layers.py --dtype bfloat16 --parts drawn \
		--json bench/results/cpu-recurrent-bfloat16.json
	$(BIN)/python bench/tables.py --cpu "$(CPU)"

bench-record-builds: $(VENV)/.dev
	$(MAKE) wheels SYSTEMS="linux-x86_64 windows"
	$(BIN)/python bench/builds.py --json bench/results/cpu-builds.json
	$(BIN)/python bench/tables.py --cpu "$(CPU)"

RECURRENT := $(BIN)/sase-fast profile --rounds 7 --workload lstm,gru --peers all
bench-record-recurrent: $(VENV)/.dev
	$(RECURRENT) --json bench/results/cpu-recurrent-forward.json
	$(RECURRENT) --train --json bench/results/cpu-recurrent-train.json
	$(BIN)/python bench/recurrent_layers.py --json bench/results/cpu-recurrent.json
	$(BIN)/python bench/tables.py --cpu "$(CPU)"
