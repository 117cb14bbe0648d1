PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet -c constraints.txt

.PHONY: train test lint wheel-check bench gpu-check

train: $(VENV)/base.stamp
	$(BIN)/lzapp fit --config cartpole

test: $(VENV)/test.stamp
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: $(VENV)/base.stamp
	PYTHON=$(BIN)/python bash .ci/wheel

bench: $(VENV)/test.stamp $(VENV)/bench.stamp
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/features.py
	$(BIN)/python benchmarks/workloads.py

gpu-check: $(VENV)/test.stamp
	$(BIN)/python benchmarks/gpu_check.py

$(VENV)/base.stamp: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	touch $@

# Box2D is built with PyPI's SWIG, whose launcher cannot import its package under build isolation.
$(VENV)/test.stamp: $(VENV)/base.stamp
	$(INSTALL) setuptools swig
	PATH="$(abspath $(BIN)):$$PATH" $(INSTALL) --no-build-isolation box2d-py
	$(INSTALL) -e ".[test]"
	$(INSTALL) --no-deps dm_control
	touch $@

$(VENV)/bench.stamp: $(VENV)/base.stamp
	$(INSTALL) -e ".[bench]"
	touch $@
