# Every target but test-gpu makes the virtual environment that it needs.
PYTHON ?= python3
VENV = .venv
SPEED = not slow
BIN = $(VENV)/bin
TWO_AT_ONCE = $(MAKE) --jobs=2 --output-sync=target --keep-going --no-print-directory

# Keras picks its backend once in a process, so its tests run in one lane for each.
KERAS_LANES = lane-tensorflow lane-jax lane-torch
LANES = lane-plain $(KERAS_LANES)

.PHONY: demo test test-costly test-all test-oldest test-newest test-gpu lint $(LANES)

demo: .venv-demo/installed
	KERAS_BACKEND=jax .venv-demo/bin/python examples/demo.py

test: .venv/installed
	$(TWO_AT_ONCE) $(LANES) lint

# All that `test` leaves out, but for what needs a second environment or a downloaded model.
test-costly: .venv/installed
	$(TWO_AT_ONCE) $(LANES) SPEED="slow and not downloads"

test-all: .venv/installed
	$(TWO_AT_ONCE) $(LANES) lint SPEED="(slow or not slow)"
	$(MAKE) test-oldest test-newest

test-oldest test-newest: test-%: .venv-%/installed
	$(TWO_AT_ONCE) $(LANES) VENV=.venv-$* SPEED="(not slow or every_version)"

test-gpu:
	$(PYTHON) tests/on_accelerator.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lane-plain: $(VENV)/installed
	KERAS_BACKEND=jax $(BIN)/pytest -q -m "not keras and $(SPEED)" --ignore tests/on_keras

$(KERAS_LANES): lane-%: $(VENV)/installed
	KERAS_BACKEND=$* $(BIN)/pytest -q -m "keras and $(SPEED)" \
		--ignore tests/core --ignore tests/on_jax --ignore tests/on_torch

.venv/installed: EXTRA = dev
.venv-demo/installed: EXTRA = demo
.venv/installed .venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[$(EXTRA)]"
	touch $@

# These two need micromamba: conda-forge has each Python, and PyTorch without gigabytes of CUDA.
.venv-oldest/bin/pip:
	micromamba create --quiet --yes -p ./.venv-oldest -c conda-forge python=3.11 pytorch-cpu=2.6.0 pip

.venv-newest/bin/pip:
	micromamba create --quiet --yes -p ./.venv-newest -c conda-forge python=3.13 pytorch-cpu pip

.venv-oldest/installed .venv-newest/installed: .venv-%/installed: pyproject.toml tests/%.txt | .venv-%/bin/pip
	# conda-forge's optree needs a newer C++ runtime than TensorFlow may have loaded.
	$(@D)/bin/pip install --quiet --force-reinstall --no-deps optree
	$(@D)/bin/pip install --quiet --constraint tests/$*.txt --editable ".[test]"
	# keras-hub asks for a later Keras and for tensorflow-text, but runs on 3.13 without either.
	$(@D)/bin/pip install --quiet --no-deps --constraint tests/$*.txt keras-hub
	touch $@
