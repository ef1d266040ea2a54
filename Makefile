# Each target sets up .venv as it needs it. `make PYTHON=python3.12 demo` picks the interpreter for that.

PYTHON ?= python3
BIN := .venv/bin
CODE := ccwf controllers executors jobs tests

PYTEST := -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -p no:cacheprovider

FRAMEWORK_TESTS := tests/frameworks tests/simulation/test_ray.py
DEPLOYMENT_TESTS := tests/deployment tests/daemons tests/websocket/test_through_proxies.py tests/end_to_end/test_install.py
PAGE_TESTS := tests/docs/test_pages_run.py
REFERENCE_TESTS := tests/references

.PHONY: demo test test-deployment test-frameworks test-docs test-references test-versions test-oldest test-newest lint bench

demo: .venv/.examples
	$(BIN)/ccwf simulate jobs/digits

# Tests start hundreds of processes, which would each compile the source where Python is told to write no bytecode.
test: .venv/.dev
	$(BIN)/python -m compileall -q ccwf controllers executors
	$(BIN)/python $(PYTEST) $(addprefix --ignore ,$(DEPLOYMENT_TESTS) $(FRAMEWORK_TESTS) $(PAGE_TESTS) $(REFERENCE_TESTS))

# Installs the package, and runs whole federations of real daemons, behind proxies and under faults too.
test-deployment: .venv/.dev
	$(BIN)/python -m compileall -q ccwf controllers executors
	$(BIN)/python $(PYTEST) $(DEPLOYMENT_TESTS)

# The tests of Flower, Ray, Lightning, Hugging Face, Keras, JAX and the dashboard in Chromium.
# They download a pretrained model from huggingface.co.
test-frameworks: .venv/.frameworks
	$(BIN)/python -m compileall -q ccwf controllers executors
	$(BIN)/python $(PYTEST) --numprocesses 2 --timeout 600 $(FRAMEWORK_TESTS)

# Runs the code blocks of the manual.
test-docs: .venv/.dev
	$(BIN)/python -m compileall -q ccwf controllers executors
	$(BIN)/python $(PYTEST) $(PAGE_TESTS)

# Compares results with those of statsmodels, lifelines and dp-accounting. These need older releases of pandas and
# attrs than the other tests do, so they have an environment of their own.
test-references: .venv/references/.installed
	.venv/references/bin/python -m compileall -q ccwf controllers executors
	.venv/references/bin/python $(PYTEST) --numprocesses 2 $(REFERENCE_TESTS)

.venv/references/.installed: setup.cfg | $(BIN)/pip
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[references]"
	@touch $@

# The tests on both ends of what setup.cfg allows. Python and PyTorch's CPU build come from conda-forge, by micromamba.
test-versions: test-oldest test-newest

test-oldest test-newest: test-%: .venv/%/.installed
	.venv/$*/bin/python -m compileall -q ccwf controllers executors
	.venv/$*/bin/python $(PYTEST) --ignore tests/frameworks --ignore $(REFERENCE_TESTS)

# Each lower bound of setup.cfg becomes an exact version.
.venv/oldest/.installed: setup.cfg
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix ./$(@D) --channel conda-forge python=3.11 pip pytorch-cpu=2.6 numpy=1.26.0
	sed -n 's/^ *\([A-Za-z0-9_-]*\)>=/\1==/p' setup.cfg > $(@D)/lowest.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/lowest.txt --editable ".[test]"
	@touch $@

.venv/newest/.installed: setup.cfg
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix ./$(@D) --channel conda-forge python=3.14 pip pytorch-cpu
	$(@D)/bin/python -m pip install --quiet --editable ".[test]"
	@touch $@

# NVFlare and Flower are installed in environments of their own. docs/explanation/performance.md says what is measured.
bench: .venv/.dev .venv/references/.installed
	$(BIN)/python -m compileall -q ccwf controllers executors
	$(BIN)/python -m tests.benchmarks.speed
	$(BIN)/python -m tests.benchmarks.limits
	$(BIN)/python -m tests.benchmarks.slow_links
	$(BIN)/python -m tests.benchmarks.proxied
	$(BIN)/python -m tests.benchmarks.scale
	$(BIN)/python -m tests.benchmarks.flower.secure_round
	$(BIN)/python -m tests.benchmarks.flower.app_rounds
	$(BIN)/python -m tests.benchmarks.sandbox
	$(BIN)/python -m tests.benchmarks.dashboard.pages
	$(BIN)/python -m tests.benchmarks.privacy.accuracy
	.venv/references/bin/python -m tests.benchmarks.studies.glm

# Job folders reuse module names, so each gets a mypy run of its own.
lint: .venv/.frameworks
	$(BIN)/ruff check $(CODE)
	$(BIN)/ruff format --check $(CODE)
	$(BIN)/mypy ccwf controllers executors
	for job in jobs/*/; do $(BIN)/mypy "$$job" || exit 1; done
	$(BIN)/lint-imports

# A stamp is named after the extra that it installs.
.venv/.examples .venv/.dev .venv/.frameworks: .venv/.%: setup.cfg | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11))" 2>/dev/null || { \
	    echo "ccwf needs Python 3.11 or later, and $(PYTHON) is $$($(PYTHON) -V 2>/dev/null || echo missing)." \
	         "Name another one: make PYTHON=python3.11 $(MAKECMDGOALS)" >&2; exit 1; }
	$(PYTHON) -m venv .venv
