PYTHON ?= python3
EXTRAS ?= cpu,train,slides,s3,ray,postgres,dev
BIN := .venv/bin
INSTALLED := .venv/.installed
# Two files at a time, on a thread each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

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
	$(PYTEST) -m "not system and not gpu"

test-all: install
	$(PYTEST) -m "not gpu"

# Pins what is in .venv now.
constraints:
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip > constraints.txt
