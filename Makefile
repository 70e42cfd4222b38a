# The developer's entry points. `make help` lists them.

PYTHON ?= python3
JOBS ?= $(shell nproc 2>/dev/null || echo 2)
TARGETS ?= all
CLANG ?= clang++
SECONDS_TO_FUZZ ?= 600

# What test-versions installs.
TORCH_oldest ?= torch==2.11.*
TORCH_newest ?= torch
OF_VERSIONS := $(patsubst %,tests/python/test_%.py,run redirect checkpoints compile extensions workloads)

BIN := .venv/bin
ENVIRONMENT := .venv/.installed
TOOLS := .venv/.tools
LINKED := .venv/.linked
CXX_FILES = $(shell find include src python tests examples benchmarks -name '*.h' -o -name '*.cpp')
# Ninja corrupts its logs when two copies share a folder.
LOCK = $(if $(shell command -v flock),flock $(1))

INSTALL := $(call LOCK,.venv) $(BIN)/python -m pip install --disable-pip-version-check --no-compile
CONFIGURE := $(BIN)/cmake -S . -G Ninja -DCMAKE_MAKE_PROGRAM="$(CURDIR)/$(BIN)/ninja" -DTUTTI_TESTS=ON
OPTIONS_build := -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" -DTUTTI_EXAMPLES=ON
OPTIONS_build/tsan := -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" -DTUTTI_RACES=ON -DTUTTI_UNITY=OFF -DCMAKE_BUILD_TYPE=None
OPTIONS_build/sanitize := -DTUTTI_ENGINE=OFF -DTUTTI_SANITIZE=ON -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG=-g1
OPTIONS_build/fuzz := $(OPTIONS_build/sanitize) -DTUTTI_FUZZ=ON -DCMAKE_CXX_COMPILER=$(CLANG)

SWITCHES := $(strip $(foreach switch,WERROR UNITY,$(if $($(switch)),-DTUTTI_$(switch)=$($(switch)))))

# $(call compile,FOLDER,TARGETS). WERROR and UNITY, ON or OFF, are remembered by the folder: a change rebuilds everything.
define compile
$(if $(SWITCHES),@$(call LOCK,$(1)) $(BIN)/cmake -S . -B $(1) $(SWITCHES) --log-level=WARNING)
@$(call LOCK,$(1)) $(BIN)/ninja -C $(1) -j $(JOBS) $(2)
endef

# $(call dry,PYTHON,ARGUMENTS) runs under drycuda. Its status is 77 where it has said why it cannot.
dry = $(1) tests/drycuda/run.py $(2) || [ $$? = 77 ]

.PHONY: library setup build test test-cpp test-python test-sanitize test-ops test-programs test-models
.PHONY: test-races test-faults test-pools test-packaging test-gpu lint format demo bench bench-planner clean help
.PHONY: test-meshes test-nodes test-scripts fuzz test-dry test-versions test-oldest test-newest bench-counts bench-large
.PHONY: wheel test-docs test-browser bench-controller bench-fitting bench-language test-cases
.NOTPARALLEL:

library: build/build.ninja $(LINKED)
	$(call compile,build,tutti_python)

setup: $(TOOLS) library ## create .venv and build the library, so that .venv/bin/python can import tutti

build: $(TOOLS) build/build.ninja $(LINKED) ## also build the C++ tests and examples, or only TARGETS="plain_tests ..."
	$(call compile,build,$(TARGETS))

test: test-cpp test-python test-docs test-dry ## run the C++ and the Python tests, the manual's code, and the dry run of CUDA

test-cpp: build
	$(BIN)/ctest --test-dir build --output-on-failure --no-tests=error

test-python: build
	$(BIN)/python -m pytest $(ARGS)

test-docs: build ## run the code blocks of the README and the manual
	$(BIN)/python -m pytest tests/docs $(DOCS_ARGS)

test-dry: setup ## count what steps ask of CUDA, beside stock PyTorch; needs no GPU
	$(call dry,$(BIN)/python,-m pytest tests/drycuda $(DRY_ARGS))

test-versions: test-oldest test-newest ## install the oldest and the newest PyTorch, and test tutti run and the dry run

test-oldest test-newest: test-%:
	$(PYTHON) -m venv build/$*
	build/$*/bin/python -m pip install --disable-pip-version-check --quiet --upgrade '$(TORCH_$*)' numpy pytest
	build/$*/bin/python -m pip install --disable-pip-version-check --no-build-isolation --no-deps --force-reinstall .
	build/$*/bin/python -m pytest $(OF_VERSIONS)
	$(call dry,build/$*/bin/python,-m pytest tests/drycuda)

test-sanitize: build/sanitize/build.ninja ## run the LibTorch-free tests under ASan and UBSan
	$(call compile,build/sanitize,plain_tests)
	$(BIN)/ctest --test-dir build/sanitize --output-on-failure --no-tests=error

test-races: build/tsan/build.ninja ## run the executor under ThreadSanitizer
	$(call compile,build/tsan,race_tests)
	$(BIN)/ctest --test-dir build/tsan -R race_tests --output-on-failure --no-tests=error

test-faults: setup ## train with 1,000 random faults
	$(BIN)/python -m pytest tests/python/test_faults.py -s --faults 1000 $(ARGS)

test-nodes: build ## run the long tests of several machines: every pool, full sizes, many random failures, restarts
	$(BIN)/python -m pytest $(patsubst %,tests/python/test_%.py,machines machine_failures direct_links data) --all-machines --all-cases $(ARGS)
	$(call dry,$(BIN)/python,-m pytest tests/drycuda/test_nccl.py --all-machines)

fuzz: build/fuzz/build.ninja ## run libFuzzer on the decoder of plans, under ASan and UBSan; needs Clang
	$(call compile,build/fuzz,plan_fuzzer)
	@mkdir -p build/fuzz/corpus
	cd build/fuzz && ./plan_fuzzer -max_total_time=$(SECONDS_TO_FUZZ) -timeout=10 -entropic_scale_per_exec_time=1 $(ARGS) corpus

test-ops: setup ## compare every sample of PyTorch's OpInfo database with the CPU
	$(BIN)/python -m pytest tests/python/test_opinfo.py --all-samples $(ARGS)

test-cases: setup ## run the Python tests with every case of those that make test only samples
	$(BIN)/python -m pytest --all-cases $(ARGS)

test-meshes: setup ## train every job on each of four meshes, and compare with the CPU
	$(BIN)/python -m pytest tests/python/test_meshes.py --all-meshes $(ARGS)

test-programs: setup ## compare 10,000 random programs with the CPU
	$(BIN)/python -m pytest tests/python/test_random_programs.py --programs 10000 $(ARGS)

test-scripts: setup ## check what errors leave behind in 20,000 random scripts
	$(BIN)/python -m pytest tests/python/test_random_scripts.py -s --scripts 20000 $(ARGS)

test-models: setup ## train models from torchvision, transformers and diffusers; installs them and downloads one
	$(BIN)/python -m pip install --disable-pip-version-check --quiet -r tests/models/requirements.txt
	$(BIN)/python -m pytest tests/models $(ARGS)

test-pools: setup ## run the parity tests under each strategy on CPU and sim pools, or only on ARGS="4xsim:tensor ..."
	$(BIN)/python tools/test_pools.py --jobs $(JOBS) $(ARGS)

test-gpu: ## check and time tutti on the GPUs, without a network; ARGS="--package WHEEL" skips the build
	$(PYTHON) tools/test_gpu.py $(ARGS)

wheel: $(TOOLS) ## build one wheel, into dist, for every supported PyTorch and every Python that is installed
	$(BIN)/python tools/build_wheel.py --jobs $(JOBS) $(WHEEL_ARGS)

test-packaging: wheel ## install that wheel, and the last commit from git, and use each from Python and CMake
	$(BIN)/python -m pytest tests/packaging $(ARGS)

test-browser: setup ## open the report in Chromium, which must be installed, and the traces in Perfetto's trace processor
	$(INSTALL) --quiet -r tests/browser/requirements.txt
	$(BIN)/python -m pytest tests/browser $(ARGS)

lint: $(TOOLS) build/build.ninja ## check formatting, types, the direction of includes, and clang-tidy's rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python tools/check_includes.py
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(call compile,build,build.ninja)
	$(BIN)/python tools/tidy.py --jobs $(JOBS) $(ARGS)

format: $(TOOLS) ## format all C++ and Python
	$(BIN)/ruff check --select I --fix --quiet .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

demo: library ## train the example autoencoder on tutti
	$(BIN)/python examples/autoencoder.py tutti --output build/autoencoder.png $(ARGS)

bench: setup ## time tutti beside its peers, then its overheads, growth, strategies and GPU counts; with ARGS, only the first
	$(BIN)/python benchmarks/bench.py $(ARGS)
	$(if $(ARGS),,$(BIN)/python benchmarks/overheads.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/short_steps.py)
	$(if $(ARGS),,$(MAKE) bench-language)
	$(if $(ARGS),,$(BIN)/python benchmarks/growth.py)
	$(if $(ARGS),,$(call dry,$(BIN)/python,benchmarks/scaling.py))
	$(if $(ARGS),,$(BIN)/python benchmarks/pipelines.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/strategies.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/nodes.py)
	$(if $(ARGS),,$(call dry,$(BIN)/python,benchmarks/counts.py))

bench-language: setup ## time fine-tuning and generation beside stock PyTorch; installs transformers and downloads a model
	$(BIN)/python -m pip install --disable-pip-version-check --quiet -r tests/models/requirements.txt
	$(BIN)/python benchmarks/language_models.py $(ARGS)

bench-counts: setup ## print a step's launches, uploads and memory in the dry run of CUDA, beside stock PyTorch's
	$(call dry,$(BIN)/python,benchmarks/counts.py $(ARGS))

bench-fitting: setup ## train the large jobs in the dry run of CUDA on small and large cards
	$(call dry,$(BIN)/python,benchmarks/fitting.py)

bench-large: setup ## train Llama-8B in the dry run of CUDA, and predict its step on 8 to 64 H100s
	$(call dry,$(BIN)/python,benchmarks/large_models.py $(ARGS))

bench-controller: setup ## print what rank 0 spends on each of 2 and of 32 machines, in the dry run of CUDA
	$(call dry,$(BIN)/python,benchmarks/controller.py $(ARGS))

bench-planner: build/build.ninja ## time the planner on imagined pools; needs no devices
	$(call compile,build,planning_benchmark)
	build/benchmarks/planning_benchmark $(ARGS)

clean: ## remove what was built, and keep .venv
	rm -rf build

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
	  { echo "tutti needs Python 3.10 or later. Name one with: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv .venv

$(ENVIRONMENT): requirements.txt | $(BIN)/pip
	$(INSTALL) -r $<
	@touch $@

# The tests start Python hundreds of times, so only they are worth compiling all its modules. A few do not compile.
$(TOOLS): requirements-dev.txt $(ENVIRONMENT)
	$(INSTALL) -r $<
	@$(BIN)/python -m compileall -qq -j $(JOBS) .venv/lib || true
	@touch $@

$(LINKED): tools/link_checkout.py $(ENVIRONMENT)
	$(BIN)/python tools/link_checkout.py build
	@touch $@

# After this, Ninja runs CMake again by itself whenever that is needed.
build/build.ninja build/sanitize/build.ninja build/tsan/build.ninja build/fuzz/build.ninja: | $(ENVIRONMENT)
	@mkdir -p $(@D)
	$(call LOCK,$(@D)) $(CONFIGURE) -B $(@D) $(OPTIONS_$(@D))
