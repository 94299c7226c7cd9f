# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
JOBS ?= auto
export UV_COMPILE_BYTECODE = 1

.PHONY: demo test lint docs package learn bench clean

demo: $(VENV)/.examples
	$(BIN)/python -m jaxreplay.examples.dqn

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n $(JOBS) $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

package: | $(BIN)/uv
	.ci/package $(BIN)

learn: $(VENV)/.test
	$(BIN)/python -m benchmarks.learn $(ARGS)

# The host peers need PyTorch, which is large, so they are asked for: make bench PEERS=bench-host
bench: $(VENV)/.bench $(addprefix $(VENV)/.,$(PEERS))
	$(BIN)/python -m benchmarks.speed $(ARGS)

clean:
	rm -rf $(VENV) site dist benchmarks/out

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxreplay needs Python 3.11 or newer: pass PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# One stamp file for each extra that is installed. uv is quick; pip knows its own mirror settings.
$(VENV)/.%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[$*]" \
		|| $(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
