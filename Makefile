# Short names for the usual jobs. CMake does the building; docs/building.md has the details.
BUILD ?= build
JOBS ?= $(shell nproc)
CMAKE_OPTIONS ?=
export JOBS

# The set-up script must see the user's own Python, whose PyTorch it borrows. All else uses .venv.
SETUP := scripts/setup.sh
IN_VENV := PATH="$(CURDIR)/.venv/bin:$$PATH"
CONFIGURE := $(IN_VENV) cmake -S . --log-level=WARNING
GENERATOR = $(if $(wildcard $(BUILD)/CMakeCache.txt),,-G Ninja)
COMPILE := $(IN_VENV) cmake --build
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all

.PHONY: build run blackwell test sanitize lint format inspect wheel archive clean help build-with-python
.NOTPARALLEL:

build: ## Build the libraries, the command, the examples and the C tests
	@$(SETUP)
	@$(CONFIGURE) -B $(BUILD) $(GENERATOR) $(CMAKE_OPTIONS)
	@$(COMPILE) $(BUILD) -j $(JOBS)

RESULTS := $(BUILD)/results

run: ## Check, probe and benchmark, and write the report; without a GPU, from recorded results
	@$(SETUP)
	@$(CONFIGURE) -B $(BUILD) $(GENERATOR) $(CMAKE_OPTIONS)
	@$(COMPILE) $(BUILD) -j $(JOBS) --target rafter_cli rafter_shared rafter_static
	@rm -rf $(RESULTS) && mkdir $(RESULTS)
	@scripts/run.sh $(BUILD)/rafter $(RESULTS)

blackwell: ## On a Blackwell GPU: prove its kernels, time them and probe it
	@$(SETUP)
	@$(CONFIGURE) -B $(BUILD) $(GENERATOR) $(CMAKE_OPTIONS) -DRAFTER_BLACKWELL=ON
	@$(COMPILE) $(BUILD) -j $(JOBS) --target rafter_cli
	@scripts/prove-blackwell.sh $(BUILD)/rafter $(BUILD)/blackwell

build-with-python:
	@$(SETUP) python
	@$(MAKE) --no-print-directory build CMAKE_OPTIONS='$(CMAKE_OPTIONS) -DRAFTER_PYTHON=ON \
	  -DPython_EXECUTABLE="$(CURDIR)/.venv/bin/python"'

test: build-with-python ## Run every test that this machine can, and name the others
	@$(SETUP) test
	@$(IN_VENV) scripts/test.sh $(BUILD)

sanitize: ## Run the C tests under ASan and UBSan, in a build without CUDA
	@$(MAKE) --no-print-directory build BUILD=$(BUILD)-sanitize CMAKE_OPTIONS='$(CMAKE_OPTIONS) \
	  -DRAFTER_CUDA=OFF -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS="-O1 $(SANITIZERS)"'
	@$(IN_VENV) ctest --test-dir $(BUILD)-sanitize --output-on-failure -j $(JOBS)

lint: ## Run clang-format, clang-tidy, ruff and mypy on FILES or everything, and check the interface
	@$(SETUP) test lint
	@scripts/lint.sh $(FILES)
	@$(IN_VENV) python3 scripts/check_interface.py

format: ## Rewrite FILES, or everything, in the project's style
	@$(SETUP) lint
	@scripts/lint.sh --format $(FILES)

inspect: build ## Check the compiled kernels' instructions, and the library's size
	@$(SETUP) inspect
	@$(IN_VENV) python3 scripts/inspect_kernels.py $(BUILD)

wheel: ## Build the Python wheel into dist/, with the kernels for every GPU
	@$(SETUP) python cutlass
	rm -rf $(BUILD)-wheel
	CMAKE_ARGS='-DRAFTER_BLACKWELL=ON $(CMAKE_OPTIONS)' .venv/bin/pip wheel --disable-pip-version-check \
	  --no-deps --wheel-dir dist --config-settings build-dir=$(BUILD)-wheel .

archive: build-with-python ## Pack the library, command, tests and Python package into dist/
	@$(IN_VENV) scripts/archive.sh $(BUILD)

clean: ## Remove what was built, but keep .venv
	rm -rf $(BUILD) $(BUILD)-sanitize $(BUILD)-wheel dist

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-9s %s\n", $$1, $$2 }' Makefile
