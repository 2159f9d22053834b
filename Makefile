PYTHON ?= python3
BIN := .venv/bin
PHOTO ?=
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
PARALLEL := -n auto --maxprocesses 8 --dist worksteal
BUILD_INPUTS := pyproject.toml setup.py $(shell find csrc -type f)

.PHONY: demo test lint benchmark gpu sanitize

## Write demo.png: a rainy photo beside its result. PHOTO= selects another photo.
demo: .venv/package-installed
	$(BIN)/python examples/demo.py $(if $(PHOTO),"$(PHOTO)")

test: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL)

lint: .venv/dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

## Time everything beside its baselines, and write docs/results for this machine.
benchmark: .venv/dev-installed
	mkdir -p build
	$(BIN)/pytest benchmarks --benchmark-quiet --benchmark-json build/benchmarks.json
	$(BIN)/python -m benchmarks.report build/benchmarks.json

## Build the kernels in place, then run the GPU tests and benchmarks. This uses PYTHON (3.12 or
## newer) with the packages that it already has, so that its torch matches the machine's driver.
gpu:
	$(PYTHON) -c "import torch; torch.cuda.init()"
	$(PYTHON) setup.py --quiet build_ext --inplace
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest $(PARALLEL) -m gpu tests/ops \
		$(filter-out tests/ops/%,$(wildcard tests/*/test_gpu*.py))
	$(PYTHON) -m benchmarks.gpu

## Run the native kernels under AddressSanitizer, built apart from the installed ones.
sanitize: .venv/dev-installed
	rm -rf build/asan && mkdir -p build/asan
	cp -r csrc derainops derainmodels tests pyproject.toml setup.py README.md LICENSE build/asan
	cd build/asan && CXXFLAGS="-fsanitize=address -g1" \
		../../$(BIN)/python setup.py --quiet build_ext --inplace
	cd build/asan && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
		../../$(BIN)/pytest tests/ops/test_contract.py -k "cpu or cuda"

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/package-installed: $(BUILD_INPUTS) | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

.venv/dev-installed: $(BUILD_INPUTS) | $(BIN)/uv
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/package-installed
