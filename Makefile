PYTHON ?= python3
EXTRAS ?= cpu,train,dev
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo lint test test-all constraints

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@

demo: install
	$(BIN)/pcir demo

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: install
	$(BIN)/pytest -m "not system and not gpu"

test-all: install
	$(BIN)/pytest -m "not gpu"

# Pins what is in .venv now.
constraints:
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip > constraints.txt
