PYTHON ?= python3
BIN := .venv/bin
QUICK := tests/base tests/tape tests/sinks tests/envs -m "not slow"

.PHONY: demo quick test lint docs bench gpu soak fuzz lowest interop system

demo: .venv/.core
	@$(BIN)/recordkit demo
	@$(BIN)/recordkit view runs/demo

quick: .venv/.dev
	SEEDS=2 $(BIN)/pytest -q -n 2 --dist worksteal $(QUICK)

test: system lint docs
	$(BIN)/python -m compileall -q recordkit tests/support  # For the processes that the tests start.
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/.dev node_modules/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --no-install biome ci --error-on-warnings
	npx --no-install tsc

docs: .venv/.dev
	$(BIN)/python scripts/build_docs.py

bench: system .venv/.dev
	$(BIN)/python -m benchmarks $(ONLY)

# This uses the machine's own Python and torch, and installs nothing. Only the files with CUDA tests
# are collected, since the others import every stack. The benchmark runs even if a test fails.
gpu:
	@$(PYTHON) scripts/check_gpu.py
	$(PYTHON) -m pytest -m cuda $$(grep -rl --include='test_*.py' 'mark\.cuda' tests); \
	tests=$$?; $(PYTHON) -m benchmarks gpu && exit $$tests

soak: .venv/.dev
	$(BIN)/python -m faults.soak
	$(BIN)/python -m faults.preemption

fuzz: .venv/.dev
	$(BIN)/python -m faults.limits
	$(BIN)/python -m pip install -q atheris
	$(BIN)/python -m faults.fuzz files $(FUZZ_SECONDS)
	$(BIN)/python -m faults.fuzz video $(FUZZ_SECONDS)
	$(BIN)/python -m faults.fuzz queries $(FUZZ_SECONDS)

lowest: system .venv/.dev
	$(BIN)/python -m faults.lowest

interop: system .venv/.core
	$(BIN)/python -m faults.interop $(ONLY)

system:
	@sh scripts/system-packages.sh

node_modules/.installed: package.json package-lock.json
	npm ci --no-audit --no-fund
	@touch $@

.venv/.core: pyproject.toml requirements-dev.lock
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c requirements-dev.lock -e ".[viewer]"
	@touch $@

# The lock is complete for the tests. gymnax asks for an older Gymnasium than it needs, and for much
# that it never imports.
.venv/.dev: .venv/.core
	$(BIN)/python -m pip install -q --no-deps -r requirements-dev.lock
	@touch $@
