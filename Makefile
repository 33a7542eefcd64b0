# Every target sets up .venv first, and rebuilds the extension modules if their sources changed.
PYTHON ?= python3
# ON fails the build on a missing nvcc or a register spill.
STRICT ?= OFF

BIN := .venv/bin
INSTALLED := .venv/installed-strict-$(STRICT)
CUDA_EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)
NATIVE_SOURCES = $(shell find common cpu cuda tests \
    -name '*.h' -o -name '*.cc' -o -name '*.cuh' -o -name '*.cu')
BUILD_INPUTS := pyproject.toml CMakeLists.txt jaxquant/kernels/table.py \
    $(shell find common cpu cuda -type f ! -name '*.pyc')

.PHONY: demo test lint install clean

demo: install
	$(BIN)/python -m examples.resnet

test: install
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

install: $(INSTALLED)

clean:
	rm -rf .venv build

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Editable, because the source folder would otherwise hide the installed extension modules.
$(INSTALLED): $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Building jaxquant. Its CUDA kernels take up to 15 minutes on two cores."
	rm -f .venv/installed-*
	$(BIN)/pip install --editable '.[test,lint$(CUDA_EXTRA)]' \
	    --config-settings=cmake.define.JAXQUANT_STRICT=$(STRICT)
	touch $@
