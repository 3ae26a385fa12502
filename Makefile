# Each target sets up what it needs in .venv. ARGS goes to the program that it runs.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
CYTHON := $(shell find sparsetable -name '*.pyx' -o -name '*.px[di]')
HEADERS := $(shell find sparsetable -name '*.h')
DEV := .venv/dev.installed
ASV := .venv/asv.machine

.PHONY: demo test test-slow lint sanitize portable gpu-check gpu-sanitize wheel-check soak hosts \
	arm-check scoreboard bench bench-check bench-compare bench-history clean
.PRECIOUS: .venv/%.installed

demo: .venv/examples.installed
	$(BIN)/python examples/recommend.py $(ARGS)

# Each test is in one of these two; see tests/suites.py.
test: .venv/test.installed
	$(BIN)/python -m pytest --suite quick $(ARGS)

test-slow: .venv/torchrec
	$(BIN)/python -m pytest --suite slow $(ARGS)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint $(CYTHON)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The kernels' tests on another build (see setup.py), made in a copy of the tree.
sanitize: RUN := ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)"
sanitize: MORE := tests/gpu/test_operators.py tests/gpu/test_tables.py tests/gpu/test_waits.py
sanitize portable: $(DEV)
	rm -rf build/$@ && mkdir -p build/$@
	git ls-files --cached --others --exclude-standard | tar -cf - -T - | tar -xf - -C build/$@
	cd build/$@ && SPARSETABLE_BUILD=$@ $(BIN)/python setup.py --quiet build_ext --inplace
	cd build/$@ && $(RUN) $(BIN)/python -m pytest -q --capture=sys -m 'not measures_memory' \
		-k 'not shard and not (contract and emulated)' tests/contract tests/operators \
		tests/checkpoints tests/collections/test_batches.py tests/collections/test_training.py \
		tests/test_concurrency.py tests/spill/test_faults.py tests/spill/test_same_table.py \
		tests/test_cpu.py tests/test_first_values.py tests/test_keys.py \
		tests/test_misuse.py $(MORE) $(ARGS)

# For a machine with a GPU and no network: it uses $(PYTHON) and its packages as they are.
gpu-check:
	$(PYTHON) -m tests.gpu.check $(ARGS)

# Needs a GPU, and compute-sanitizer from NVIDIA's toolkit. That makes every launch wait.
gpu-sanitize: $(DEV)
	compute-sanitizer --error-exitcode 1 $(BIN)/python -m pytest -q --timeout 0 \
		-k '(gpu or cuda) and not (test_streams or test_waits or test_memory)' $(ARGS)

wheel-check: $(DEV)
	$(BIN)/python -m tests.check_install $(or $(ARGS),$(PYTHON))

# Needs apt, and its packages g++-aarch64-linux-gnu and qemu-user.
arm-check: $(DEV)
	$(BIN)/python -m tests.check_arm $(ARGS)

soak: $(DEV)
	$(BIN)/python -m tests.soak $(ARGS)

# Needs root, for network namespaces.
hosts: $(DEV)
	$(BIN)/python -m tests.hosts $(ARGS)

scoreboard: .venv/torchrec .venv/tfra
	TFRA_PYTHON=.venv/tfra/bin/python $(BIN)/python -m scoreboard $(ARGS)

# asv. SPARSETABLE_BENCH picks the size: smoke, quick or full.
bench bench-compare bench-history: export SPARSETABLE_BENCH ?= quick

bench: $(ASV)
	$(BIN)/asv run --python=same $(ARGS)

bench-check: $(ASV)
	SPARSETABLE_BENCH=smoke $(BIN)/asv run --python=same --quick --show-stderr $(ARGS)

bench-compare: $(ASV)
	$(BIN)/asv continuous --factor 1.2 --split $(ARGS) $(or $(BASE),main) HEAD

bench-history: $(ASV)
	$(BIN)/asv run --skip-existing-successful --steps 5 $(ARGS) $(or $(COMMITS),main^!)
	$(BIN)/asv publish

clean:
	rm -rf .venv .asv build *.egg-info
	find sparsetable -name '*.so' -delete

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/built: pyproject.toml setup.py $(CYTHON) $(HEADERS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# By name, pip finds the package installed and adds the extra. By path, it would compile it again.
.venv/%.installed: .venv/built
	$(BIN)/python -m pip install --quiet 'sparsetable[$*]'
	touch $@

# TorchRec asks for the GPU build of FBGEMM, which would replace the one that is measured.
.venv/torchrec: .venv/peers.installed
	$(BIN)/python -m pip install --quiet --no-deps torchrec==1.8.0
	touch $@

# TFRA has wheels for few platforms. Without it, the scoreboard skips its rows.
.venv/tfra: | $(BIN)/python
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet -r scoreboard/tfra/requirements.txt || rm -r $@/bin

$(ASV): | $(DEV)
	$(BIN)/asv machine --yes > $@
