# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
JOBS ?= auto
# These environments have what their tests need, so a missing package fails and does not skip.
PYTEST := pytest -q --require-packages
# What runs on the older versions of jax too.
CORE_TESTS := -m "not slow" -k "not compressed and not sampling_options" \
	$(addprefix tests/,test_buffer.py test_queue.py core samplers views jaxenvs/test_*.py \
	host/test_collector.py host/test_placement.py io/test_devices_and_processes.py)
# Python in a network namespace that has only the loopback, for whatever starts Ray.
LOOPBACK_ONLY := $(BIN)/python benchmarks/loopback.py $(BIN)/python
export UV_COMPILE_BYTECODE = 1

# What a machine with a GPU and its own JAX tends to lack. All are pure Python.
WHEELS := gymnasium farama-notifications cloudpickle flashbax tqdm pytest-xdist execnet
CARRIED := $(wildcard wheels/*.whl)
# With those at hand and no JAX=, `demo` and `card` use the machine's own jax, if it has one.
OWN_JAX := $(if $(JAX),,$(if $(CARRIED),$(shell $(PYTHON) -c \
	'import importlib.util as u; print("yes" if u.find_spec("jax") else "")')))
ifeq ($(OWN_JAX),yes)
RUN = PYTHONPATH="$(CURDIR):$(abspath $(VENV)-wheels)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
DEMO_NEEDS := unpack-wheels
CARD_NEEDS := unpack-wheels
else
RUN := $(BIN)/python
DEMO_NEEDS := $(VENV)/.examples
CARD_NEEDS := $(addprefix $(VENV)/.,test bench $(PEERS) $(addprefix jax-,$(JAX)))
endif

.PHONY: demo test test-all test-core test-second-device test-envs test-adapters test-oldest test-writers test-torch test-ray learn-adapters lint docs package learn bench bench-ray bench-lerobot accelerators tpu-compiler compile-tpu compile-gpu card wheels unpack-wheels clean

demo: $(DEMO_NEEDS)
	$(RUN) -m jaxreplay.examples.dqn

test: $(VENV)/.test
	$(BIN)/python -m $(PYTEST) -n $(JOBS) -m "not slow and not thorough" $(ARGS)

test-all: $(VENV)/.test
	$(BIN)/python -m $(PYTEST) -n $(JOBS) $(ARGS)

test-core: $(VENV)/.test
	$(BIN)/python -m $(PYTEST) $(CORE_TESTS) tests/host/test_conventions.py $(ARGS)

# A stand-in for a GPU: the default device is a second CPU device, so it is not the host.
test-second-device: $(VENV)/.test
	JAXREPLAY_SECOND_DEVICE=1 $(BIN)/python -m $(PYTEST) -n $(JOBS) -m "not slow" \
		tests/replay tests/host tests/io --ignore tests/io/datasets $(ARGS)

# Installs the large env libraries, whose tests the targets above skip without them.
test-envs: $(VENV)/.test $(VENV)/.test-envs

# The pure-JAX env libraries and the oldest jax each have an environment of their own.
test-adapters:
	$(MAKE) VENV=$(VENV)-adapters $(VENV)-adapters/.test-adapters
	$(VENV)-adapters/bin/python -m $(PYTEST) tests/jaxenvs/libraries \
		--ignore tests/jaxenvs/libraries/test_beside_brax.py $(ARGS)

test-oldest:
	$(MAKE) VENV=$(VENV)-oldest $(VENV)-oldest/.test-oldest
	$(VENV)-oldest/bin/python -m $(PYTEST) $(CORE_TESTS) \
		tests/jaxenvs/libraries/test_beside_brax.py $(ARGS)

# The datasets' own writers. Pass PYTHON= a Python 3.11.
test-writers:
	$(MAKE) VENV=$(VENV)-writers $(VENV)-writers/.test-writers
	$(VENV)-writers/bin/python -m $(PYTEST) tests/io/datasets/test_own_writers.py $(ARGS)

# With pip, which takes a CPU build of PyTorch where its settings offer one.
test-torch: $(VENV)/.test
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m $(PYTEST) tests/host -k torch $(ARGS)

# Linux only. Elsewhere than in this namespace, the tests cannot import Ray.
test-ray: $(VENV)/.test $(VENV)/.ray
	$(LOOPBACK_ONLY) -m $(PYTEST) -m ray tests/host/test_ray_*.py tests/examples/test_ray_workers.py \
		tests/test_docs.py $(ARGS)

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

learn-adapters:
	$(MAKE) VENV=$(VENV)-adapters $(VENV)-adapters/.test-adapters
	$(VENV)-adapters/bin/python -m benchmarks.learn --adapters $(ARGS)

# The host peers need PyTorch, which is large, so they are asked for: make bench PEERS=bench-host
bench: $(addprefix $(VENV)/.,bench examples datasets lerobot $(PEERS))
	$(BIN)/python -m benchmarks $(ARGS)

bench-ray: $(VENV)/.bench $(VENV)/.ray
	$(LOOPBACK_ONLY) -m benchmarks ray $(ARGS)

# Beside LeRobot's loader, whose TorchCodec needs FFmpeg's shared libraries on the machine.
bench-lerobot:
	$(MAKE) VENV=$(VENV)-lerobot $(VENV)-lerobot/.bench-lerobot
	$(VENV)-lerobot/bin/python -m benchmarks robot-batches $(ARGS)

# The real TPU and GPU compilers, which need no device. Each has an environment of its own.
accelerators: compile-tpu compile-gpu

tpu-compiler:
	$(MAKE) UV_COMPILE_BYTECODE=0 VENV=$(VENV)-tpu $(addprefix $(VENV)-tpu/.,bench examples jax-tpu)

compile-tpu: tpu-compiler
	$(VENV)-tpu/bin/python -m benchmarks.accelerators v5e v6e $(ARGS)

compile-gpu:
	$(MAKE) UV_COMPILE_BYTECODE=0 VENV=$(VENV)-gpu $(addprefix $(VENV)-gpu/.,bench examples jax-cuda13)
	$(VENV)-gpu/bin/python -m benchmarks.accelerators h100 $(ARGS)

# For whoever has an accelerator: make card JAX=cuda13, or cuda12, or tpu. PEERS adds TorchRL.
card: $(CARD_NEEDS)
	$(RUN) -m benchmarks.accelerators.run $(ARGS)

# For a machine with no package index: run this elsewhere, and take wheels/ along.
wheels: | $(BIN)/uv
	rm -rf wheels
	$(BIN)/python -m pip download --quiet --no-deps --only-binary=:all: --dest wheels $(WHEELS) $(ARGS)

unpack-wheels:
	rm -rf $(VENV)-wheels
	for wheel in $(CARRIED); do $(PYTHON) -m zipfile --extract $$wheel $(VENV)-wheels || exit; done

clean:
	rm -rf $(VENV) $(addprefix $(VENV)-,tpu gpu adapters oldest writers lerobot wheels) wheels site dist benchmarks/out

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxreplay needs Python 3.11 or newer: pass PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# The plugin for the version of jax that is installed. Unpinned, a resolver that cannot get it
# would go back through every older jax.
$(VENV)/.jax-%: $(VENV)/.bench
	plugin="jax[$*]==$$($(BIN)/python -c 'import importlib.metadata as m; print(m.version("jax"))')"; \
		$(BIN)/uv pip install --quiet --python $(BIN)/python "$$plugin" \
		|| $(BIN)/python -m pip install --quiet "$$plugin"
	@touch $@

# One stamp file for each extra that is installed. uv is quick; pip knows its own mirror settings.
$(VENV)/.%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[$*]" \
		|| $(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
