PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# libtpu and FlyDSL are built for this platform alone.
HAS_COMPILERS := $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m))
EXTRAS := dev$(if $(HAS_COMPILERS),$(shell echo ,rocm))
HAS_LIBTPU := $(BIN)/python -m pip show --quiet libtpu 2>/dev/null
NO_LIBTPU := WARNING: libtpu is not installed, so the TPU targets cannot run and their tests are skipped.

.PHONY: install demo test lint
install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
ifdef HAS_COMPILERS
# Some package indexes do not serve libtpu. Without the pin, pip would look for it in every older JAX.
	$(BIN)/python -m pip install --quiet "jax[tpu]==$$($(BIN)/python -m pip show jax | sed -n 's/^Version: //p')" \
		|| echo "$(NO_LIBTPU)"
endif
	touch $@

demo: $(INSTALLED)
	$(BIN)/maxagent migrate examples/tiny_lm -o runs/tiny_lm_jax --examples examples/tiny_lm_examples.py
	$(BIN)/maxagent evolve attention --target cpu --evaluations 4
	if $(HAS_LIBTPU); then $(BIN)/maxagent evolve matmul --target tpu-v6e --shape 2048x2048x2048 --evaluations 5; \
		else echo "$(NO_LIBTPU)"; fi

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal
	@$(HAS_LIBTPU) || echo "$(NO_LIBTPU)"
