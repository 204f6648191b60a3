BIN := .venv/bin
OFFLINE := tests/offline --if-possible

.PHONY: setup demo test lint bench FORCE

setup: .venv/ready

.venv/ready: .venv/installed
	$(BIN)/python -m trials.warm_up
	touch $@

# uv installs and byte-compiles several times faster than pip.
.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[dev]'
	touch $@

# The script leaves an environment of the required Python untouched.
.venv/pyvenv.cfg: FORCE
	@scripts/create-environment

demo: setup
	$(BIN)/neurofold demo

test: setup
	$(OFFLINE) $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python benchmarks/run_all.py
