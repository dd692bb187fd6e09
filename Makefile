PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEWEST_PYTHON ?= python3.14
OLDEST_PYTHON ?= python3.11
# Whole files go to a worker, so that the models which a file shares are trained once.
# They keep the order that tests/conftest.py gives them.
PYTEST := pytest -q -m "" -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-newest test-oldest

demo: $(VENV)/installed
	$(BIN)/python preprocess.py
	$(BIN)/python train_ctc.py --out runs/demo
	$(BIN)/python infer.py runs/demo data/embedded/speech/*.ogg

test: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/$(PYTEST)

# The tests on the newest Python that torch supports, with the newest packages.
test-newest:
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install -q --upgrade -e ".[dev]"
	.venv-newest/bin/$(PYTEST)

# The tests on the oldest Python, with the lowest version of each package that requirements.txt allows.
test-oldest:
	$(OLDEST_PYTHON) -m venv .venv-oldest
	sed 's/>=/==/' requirements.txt > .venv-oldest/lowest.txt
	.venv-oldest/bin/pip install -q -r .venv-oldest/lowest.txt -e ".[dev]"
	.venv-oldest/bin/$(PYTEST)

$(VENV)/installed: requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements.txt
	touch $@

$(VENV)/installed-dev: $(VENV)/installed pyproject.toml
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
