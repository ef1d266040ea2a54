# Each target sets up .venv as it needs it. `make PYTHON=python3.12 demo` picks the interpreter for that.

PYTHON ?= python3
BIN := .venv/bin
CODE := ccwf controllers executors jobs tests

.PHONY: demo test lint

demo: .venv/.examples
	$(BIN)/ccwf simulate jobs/digits
	$(BIN)/python jobs/digits/alone.py

test: .venv/.dev
	$(BIN)/python -m pytest

# Job folders reuse module names, so each gets a mypy run of its own.
lint: .venv/.dev
	$(BIN)/ruff check $(CODE)
	$(BIN)/ruff format --check $(CODE)
	$(BIN)/mypy ccwf controllers executors
	for job in jobs/*/; do $(BIN)/mypy "$$job" || exit 1; done
	$(BIN)/lint-imports

# A stamp is named after the extra that it installs.
.venv/.examples .venv/.dev: .venv/.%: setup.cfg | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11))" 2>/dev/null || { \
	    echo "ccwf needs Python 3.11 or later, and $(PYTHON) is $$($(PYTHON) -V 2>/dev/null || echo missing)." \
	         "Name another one: make PYTHON=python3.11 $(MAKECMDGOALS)" >&2; exit 1; }
	$(PYTHON) -m venv .venv
