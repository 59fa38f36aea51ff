PYTHON ?= python3
EXTRAS ?= cpu,train,slides,s3,ray,postgres,dev
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint constraints.txt --editable
# Two files at a time, on a thread each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: install demo lint test test-all docs example constraints

install: .venv/.installed

$(BIN)/uv:
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --quiet --constraint constraints.txt uv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing pcir into .venv, with the extras $(EXTRAS)."
	@$(INSTALL) ".[$(EXTRAS)]"
	@touch $@ .venv/.installed-for-demo

.venv/.installed-for-demo: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing pcir and PyTorch into .venv. That is about 6 GB, and takes a few minutes."
	@$(INSTALL) ".[cpu,train,slides]"
	@touch $@

demo: .venv/.installed-for-demo
	@$(BIN)/pcir demo

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: install
	$(PYTEST) -m "not system and not gpu"

test-all: install
	$(PYTEST) -m "not gpu"

# Builds the manual into site/.
docs: install
	$(BIN)/mkdocs build --strict

example: install
	$(BIN)/python examples/slides_to_server.py

# Pins what is in .venv now. ONNX Runtime's GPU build, which cannot be there too, follows the CPU's.
constraints:
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip \
	  | sed 's/^onnxruntime\(==.*\)/&\nonnxruntime-gpu\1/' > constraints.txt
