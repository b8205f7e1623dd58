# Each target builds what it needs in .venv. For a GPU: make demo CUDA=cuda13
VENV := .venv
BIN := $(VENV)/bin
CUDA ?=
OLDEST_JAX := 0.11.2
# Spills depend on the compiler, so the figures are for this one.
PTXAS := 13.5.37
JOBS ?= 2
# The tests whose names start with a line of tests/slow.txt run only with ALL=1.
PYTEST := $(BIN)/pytest -q -n $(JOBS) --dist worksteal \
	$(if $(ALL),,$(addprefix --deselect=,$(shell cat tests/slow.txt)))
comma := ,
QUICK := --xla_backend_optimization_level=0 --xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE
NEWEST := $(CURDIR)/$(VENV)/newest
OLDEST := $(CURDIR)/$(VENV)/oldest:$(NEWEST)
ON_OLDEST := \
	$(addprefix tests/pallas_kernels/compile_test.py::CompileTest::test_op_,hopper_default ampere_default) \
	$(addprefix tests/pallas_kernels/executed_test.py::RaggedTest::test_default_tiling_, \
		H100_bfloat16_128_budget H100_float16_64_theta A100_bfloat16_128_budget L4_bfloat16_16_theta) \
	$(addprefix tests/pallas_kernels/decode_test.py::ExecutedTest::test_several_rows_with_every_feature,0 2) \
	tests/models/checkpoint_test.py::FamilyTest::test_matches_transformers_llama3

.PHONY: demo test lint kernels emulate clean

demo: $(VENV)/.has-run$(CUDA)
	$(BIN)/anchor-jax prefill --model ibm-granite/granite-4.0-350m --tokens 16384 $(ARGS)

# Most of the suite's time is XLA compiling small programs, so it skips LLVM's optimisations,
# and its processes share what they compile.
test: export JAX_COMPILATION_CACHE_DIR := $(CURDIR)/$(VENV)/compilations
test: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS := 0
test: $(VENV)/.has-test$(CUDA)
	@XLA_PYTHON_CLIENT_PREALLOCATE=false XLA_FLAGS="$(if $(CUDA),,$(QUICK))" \
		$(PYTEST) $(ARGS)

lint: $(VENV)/.has-test$(CUDA)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With no GPU: compiles the kernels and executes their PTX. All of it on the newest JAX, and the
# default settings on the oldest. Linux only.
kernels emulate: export JAX_PLATFORMS := cpu
kernels: export ANCHOR_JAX_NEEDS_COMPILER := 1
kernels: $(VENV)/.has-compilers
	@PYTHONPATH=$(NEWEST) $(PYTEST) $(ARGS) \
		$(patsubst %,tests/pallas_kernels/%_test.py,compile decode executed experts) tests/executor
	PYTHONPATH=$(OLDEST) $(BIN)/pytest -q -n $(JOBS) $(ON_OLDEST)

# Prefills and decodes real text through SmolLM2-135M with the compiled Hopper kernels executed.
emulate: $(VENV)/.has-compilers
	PYTHONPATH=$(NEWEST) $(BIN)/python -m tests.emulate $(ARGS)

clean:
	rm -rf $(VENV) build *.egg-info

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
	$(BIN)/pip install -q -e ".$(if $(CUDA),[$(CUDA)])"
	@touch $@

$(VENV)/.has-test$(CUDA): pyproject.toml | $(VENV)/pyvenv.cfg
	@echo "Installing anchor-jax and its test tools into $(VENV)..."
	$(BIN)/pip install -q -e ".[test,lint$(if $(CUDA),$(comma)$(CUDA))]"
	@touch $@

# The compiler alone, without CUDA's 3 GB of libraries, in folders that only `make kernels` sees.
$(VENV)/.has-compilers: $(VENV)/.has-test$(CUDA)
	rm -rf $(VENV)/newest $(VENV)/oldest
	$(BIN)/pip install -q --target $(VENV)/newest nvidia-cuda-nvcc==$(PTXAS) \
		jax-cuda13-plugin==$$($(BIN)/python -c 'import jaxlib.version as v; print(v.__version__)')
	$(BIN)/pip install -q --target $(VENV)/oldest --no-deps \
		$(addsuffix ==$(OLDEST_JAX),jax jaxlib jax-cuda13-plugin jax-cuda13-pjrt)
	@touch $@
