# Each target builds what it needs in .venv. For a GPU: make demo CUDA=cuda13
VENV := .venv
BIN := $(VENV)/bin
CUDA ?=
OLDEST_JAX := 0.11.2
# Spills depend on the compiler, so the figures are for this one.
PTXAS := 13.5.37
JOBS ?= 2
comma := ,
NEWEST := $(CURDIR)/$(VENV)/newest:$(CURDIR)/$(VENV)/ptxas
OLDEST := $(CURDIR)/$(VENV)/oldest:$(CURDIR)/$(VENV)/ptxas

# Runs the tests that have the markers $(1). ARGS may choose none of them, which is status 5.
pytest = $(BIN)/pytest -q -n $(JOBS) --dist worksteal -m "$(1)" $(ARGS) $(if $(ARGS),|| test $$? = 5)

# Most installed modules are never imported, so Python compiles each on first use, and keeps it.
INSTALL := $(BIN)/pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install compilers test test-slow kernels lint emulate clean

demo: $(VENV)/.has-run$(CUDA)
	$(BIN)/anchor-jax prefill --model ibm-granite/granite-4.0-350m --tokens 16384 $(ARGS)

install: $(VENV)/.has-test$(CUDA)

compilers: $(addprefix $(VENV)/.has-,ptxas oldest newest)

# Each test belongs to one of these three targets. Most of their time is XLA compiling small
# programs, so they skip LLVM's optimisations, and their processes share what they compile.
QUICK := --xla_backend_optimization_level=0 --xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE
test test-slow kernels: export XLA_FLAGS := $(if $(CUDA),,$(QUICK))
test test-slow kernels: export XLA_PYTHON_CLIENT_PREALLOCATE := false
test test-slow kernels: export JAX_COMPILATION_CACHE_DIR := $(CURDIR)/$(VENV)/compilations
test test-slow kernels: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS := 0

test: install
	@$(call pytest,not slow)

test-slow: install
	@$(call pytest,slow and not compiler)

# With no GPU: compiles the kernels and executes their PTX. All of it on the newest JAX, and the
# default settings on the oldest. Linux only.
kernels emulate: export JAX_PLATFORMS := cpu
kernels: export ANCHOR_JAX_NEEDS_COMPILER := 1
kernels: compilers
	@PYTHONPATH=$(NEWEST) $(call pytest,compiler)
	@PYTHONPATH=$(OLDEST) $(call pytest,oldest_jax)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Prefills and decodes real text through SmolLM2-135M with the compiled Hopper kernels executed.
emulate: compilers
	PYTHONPATH=$(NEWEST) $(BIN)/python -m tests.emulate $(ARGS)

clean:
	rm -rf $(VENV) $(VENV)-python build *.egg-info

$(VENV)/pyvenv.cfg:
	@for python in $(or $(PYTHON),python3 python3.14 python3.13 python3.12); do \
		if $$python -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then \
			$$python -m venv $(VENV) && exit 0; \
			rm -rf $(VENV); exit 1; \
		fi; \
	done; \
	echo "anchor-jax needs Python 3.12 or newer; found $$($(or $(PYTHON),python3) -V 2>&1)." \
		"Install one, or name it: make PYTHON=/path/to/python3.12" >&2; \
	exit 1

$(VENV)/.has-run$(CUDA): pyproject.toml | $(VENV)/pyvenv.cfg
	@echo "Installing anchor-jax into $(VENV)..."
	$(INSTALL) -e ".$(if $(CUDA),[$(CUDA)])"
	@touch $@

$(VENV)/.has-test$(CUDA): pyproject.toml | $(VENV)/pyvenv.cfg
	@echo "Installing anchor-jax and its test tools into $(VENV)..."
	$(INSTALL) -e ".[test,lint$(if $(CUDA),$(comma)$(CUDA))]"
	@touch $@

# The compiler alone, without CUDA's 3 GB of libraries, in folders that only `make kernels` sees.
$(VENV)/.has-ptxas: pyproject.toml | $(VENV)/pyvenv.cfg
	rm -rf $(VENV)/ptxas
	$(INSTALL) --no-warn-conflicts --target $(VENV)/ptxas nvidia-cuda-nvcc==$(PTXAS)
	@touch $@

$(VENV)/.has-oldest: pyproject.toml | $(VENV)/pyvenv.cfg
	rm -rf $(VENV)/oldest
	$(INSTALL) --no-deps --target $(VENV)/oldest \
		$(addsuffix ==$(OLDEST_JAX),jax jaxlib jax-cuda13-plugin jax-cuda13-pjrt)
	@touch $@

$(VENV)/.has-newest: $(VENV)/.has-test$(CUDA)
	rm -rf $(VENV)/newest
	$(INSTALL) --target $(VENV)/newest \
		jax-cuda13-plugin==$$($(BIN)/python -c 'import jaxlib.version as v; print(v.__version__)')
	@touch $@
