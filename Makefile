PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-sklearn lint benchmark device

demo: $(VENV)/.test
	$(BIN)/python experiments/demo.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(ARGS)

# scikit-learn's own tests, from the installed package, on our estimators.
test-sklearn: $(VENV)/.test
	$(BIN)/python -m pytest -q -c tests/upstream/pytest.ini $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These two variables would hold back the peers' BLAS.
benchmark: $(VENV)/.benchmark
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m experiments.benchmarks $(ARGS)

# The numerical tests and our own timings, on JAX's default device. EXTRA is cuda or tpu.
device: $(VENV)/.test $(EXTRA:%=$(VENV)/.%)
	$(BIN)/python -m pytest -q tests/models tests/test_properties.py
	$(BIN)/python -m experiments.benchmarks device

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One marker file for each extra. PINS adds requirements, such as a version of JAX.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]" $(PINS)
	touch $@
