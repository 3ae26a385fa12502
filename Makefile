# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
COMPILED := $(shell find sparsetable -name '*.pyx' -o -name '*.px[di]' -o -name '*.h')

.PHONY: demo test lint scoreboard bench bench-check clean
.PRECIOUS: .venv/%.installed

demo: .venv/examples.installed  ## train on generated ratings; or ARGS="ratings.csv --plot curve.png"
	$(BIN)/python examples/recommend.py $(ARGS)

test: .venv/dev.installed
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(filter-out %.h,$(COMPILED))
	$(BIN)/mypy

scoreboard: .venv/peers.installed  ## our speed beside the peers'; ARGS="-v step" for some, in full
	$(BIN)/python -m scoreboard $(ARGS)

bench: .venv/dev.installed .venv/asv.machine  ## the asv suites, on the working tree
	$(BIN)/asv run --python=same $(ARGS)

bench-check: .venv/dev.installed .venv/asv.machine  ## each benchmark once, at the smallest size
	SPARSETABLE_BENCH=smoke $(BIN)/asv run --python=same --quick --show-stderr $(ARGS)

clean:
	rm -rf .venv .asv build *.egg-info
	find sparsetable -name '*.so' -delete

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml setup.py $(COMPILED) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

.venv/asv.machine: | .venv/dev.installed
	$(BIN)/asv machine --yes > $@
