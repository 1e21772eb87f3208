# Each target first sets up .venv, with the versions that constraints.txt lists as tested.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
# Only what is imported gets compiled. Unless that is kept, each of Ray's processes compiles torch anew.
unexport PYTHONDONTWRITEBYTECODE

# Threads that spin while they wait for each other take ten times as long on a busy machine.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q

.PHONY: demo test test-slow install

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python -m raydialog.tune booking

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(PYTEST) -n 2 --dist loadfile

test-slow: install
	$(PYTEST) -m slow
