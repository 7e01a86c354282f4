PYTHON ?= python3
URL ?= embedded://
BIN := .venv/bin
# How packages get into .venv. CI passes uv here, which is faster.
INSTALL := $(BIN)/pip install --quiet
# More workers than cores, as many tests mostly wait: for a failover, a lease or an expiry.
# Each takes a whole file, so that while one waits the others have work for the cores.
PYTEST := $(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo chat install test test-all lint bench chaos simulate crashes

demo: .venv/.installed
	@$(BIN)/python examples/demo.py "$$DEMO_URL"
demo: export DEMO_URL = $(value URL)

chat: .venv/.installed
	@$(BIN)/python examples/serve_chat.py "$$DEMO_URL"
chat: export DEMO_URL = $(value URL)

install: .venv/.installed

test: .venv/.installed
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: .venv/.installed
	$(PYTEST) $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	luacheck --quiet lua

bench: .venv/.bench-installed
	PYTHONPATH=tests $(BIN)/python benchmarks/run.py $(ARGS)

chaos: .venv/.installed
	PYTHONPATH=tests $(BIN)/python -m chaos $(ARGS)

simulate: .venv/.installed
	PYTHONPATH=tests $(BIN)/python -m simulation $(ARGS)

crashes: .venv/.installed
	PYTHONPATH=tests $(BIN)/python -m crashes $(ARGS)

# The peer's other back ends would bring in cloud SDKs that its Redis service does not use.
.venv/.bench-installed: .venv/.installed
	$(INSTALL) motor orjson psutil
	$(INSTALL) --no-deps adk-extra-services==0.1.7
	@touch $@

.venv/.installed: pyproject.toml
	@echo 'Setting up .venv. This takes a few minutes, once.'
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	@touch $@
