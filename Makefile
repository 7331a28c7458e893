PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
UV ?= $(BIN)/uv
LOCK := requirements.lock
INSTALLER ?= $(BIN)/python -m pip install --quiet --no-compile
# FlyDSL is built for this platform alone.
HAS_FLYDSL := $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m))
EXTRAS := dev$(if $(HAS_FLYDSL),$(shell echo ,rocm))
# Tunix holds safetensors below the release that transformers needs, so it is installed with only what it imports.
TUNIX_IMPORTS := google-metrax humanize jaxtyping pandas perfetto pillow sentencepiece
SELDOM_IMPORTED := tests|mypyc?|ray/(data|llm|rllib|serve|train|tune)|transformers/models/\w+/(modeling|modular|\w*processing)_\w+

# Some of every part, with real verdicts and verifications, but no Ray, browser or whole search.
QUICK_TESTS := tests/cli/test_command_line.py tests/runs tests/agents/test_answers.py \
	$(addprefix tests/leaderboard/,test_access.py test_files.py test_ranking.py) \
	$(addprefix tests/evolve/,test_budget.py test_mutations.py test_plans.py test_search.py) \
	$(addprefix tests/judge/,checks/test_bounds.py cost_model emitted protocol worker) \
	$(addprefix tests/migration/,protocol repair rewrite/test_patterns.py verify/test_verifier.py worker) \
	tests/optimization/test_dispatch.py

# What most depends on the versions of JAX, Flax and Python.
NEWEST_TESTS := tests/test_tested_versions.py tests/sandbox/test_releases.py \
	tests/migration/test_migrate.py::test_the_example_migrates_and_runs_without_torch \
	$(addprefix tests/judge/checks/test_interpreted.py::,test_hazards test_a_mosaic_gpu_kernel_is_interpreted_and_gets_no_time) \
	tests/migration/rewrite/test_patterns.py::test_initialising_a_computed_weight_has_pytorchs_effect \
	tests/judge/worker/jaxpr tests/judge/worker/tpu/test_kernel_time.py \
	tests/optimization/test_dispatch.py::test_each_device_runs_the_kernel_on_its_part_of_a_sharded_batch

.PHONY: install lock newest demo quick test lint pytest
install: $(INSTALLED)

$(INSTALLED): pyproject.toml $(LOCK)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALLER) --constraint $(LOCK) --editable ".[$(EXTRAS)]" $(TUNIX_IMPORTS)
	$(INSTALLER) --no-deps google-tunix==0.1.7
	@# pip would compile on one core, and also the libraries' own tests and hundreds of models.
	-$(BIN)/python -m compileall -qq -j 0 -x '/($(SELDOM_IMPORTED))\b' .venv/lib
	touch $@

# It keeps each version that still fits. `make lock UPGRADE=--upgrade` moves all to their newest.
lock:
	printf '%s\n' torch==2.13.0 $(TUNIX_IMPORTS) | $(UV) pip compile --quiet --universal --python-version 3.11 \
		--no-annotate --custom-compile-command 'make lock' --extra dev --extra rocm $(UPGRADE) -o $(LOCK) pyproject.toml -

demo: $(INSTALLED)
	$(BIN)/maxagent migrate examples/tiny_lm -o runs/tiny_lm_jax --examples examples/tiny_lm_examples.py
	$(BIN)/maxagent evolve attention --target cpu --evaluations 4
	$(BIN)/maxagent evolve matmul --target tpu-v6e --shape 2048x2048x2048 --evaluations 5

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint pytest

quick: $(INSTALLED)
	$(BIN)/python -m compileall -q maxagent
	$(BIN)/pytest -q -n 2 --dist worksteal $(QUICK_TESTS)

.venv/newest/.installed: pyproject.toml | $(INSTALLED)
	UV=$(UV) .ci/install-newest
	touch $@

newest: .venv/newest/.installed
	.venv/newest/bin/python -m compileall -q maxagent
	PYTHONDONTWRITEBYTECODE= .venv/newest/bin/python -m pytest -q -n 2 --dist worksteal $(NEWEST_TESTS)

# The tests start hundreds of children, which write no bytecode and would each compile the package again.
# They also wait for Ray, browsers and time limits, so there is one worker more than two cores.
pytest: $(INSTALLED)
	$(BIN)/python -m compileall -q maxagent
	$(BIN)/pytest -q -n 3 --dist worksteal
