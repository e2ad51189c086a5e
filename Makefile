# Every target sets up what it needs: a wheel of this checkout, and environments under .venv that install it.
PYTHON ?= python3
PIP_INSTALL = pip install --quiet --no-compile
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
files_in = $(shell find $(1) -name __pycache__ -prune -o -print)
SOURCES := pyproject.toml CMakeLists.txt $(call files_in,normdispatch backends)
CORE_TESTS = tests/dispatch tests/ops tests/nn tests/cpu tests/devices tests/distributed tests/diagnostics tests/vendor tests/cuda \
	tests/models/core

.PHONY: demo llama bench test lint test-core test-oldest test-models test-packaging test-large test-sycl bench-sycl gpu-check wheel clean
.SECONDARY:

demo: .venv/core/.ready
	.venv/core/bin/python examples/demo.py

llama: .venv/nlp/.ready
	.venv/nlp/bin/python examples/llama.py

bench: .venv/bench/.ready .venv/nlp/.ready
	.venv/bench/bin/python benchmarks/run.py $(ARGS)
	$(if $(ARGS),,.venv/nlp/bin/python examples/llama.py)

test: build/.wheel
	$(MAKE) --jobs=2 $(if $(filter output-sync,$(.FEATURES)),--output-sync) \
		lint test-core test-oldest test-models test-packaging

lint: .venv/core/.ready
	.venv/core/bin/ruff check .
	.venv/core/bin/ruff format --check .
	.venv/core/bin/mypy
	.venv/core/bin/mypy plugins/normdispatch-example/src plugins/normdispatch-sycl/src

test-core: .venv/core/.ready
	.venv/core/bin/pytest -q $(CORE_TESTS)

test-oldest: .venv/oldest/.ready
	.venv/oldest/bin/pytest -q $(CORE_TESTS)

test-models: .venv/nlp/.ready .venv/formers/.ready
	.venv/nlp/bin/pytest -q tests/models/nlp
	.venv/formers/bin/pytest -q tests/models/formers

test-packaging: .venv/core/.ready
	.venv/core/bin/pytest -q tests/packaging

test-large: .venv/core/.ready
	.venv/core/bin/pytest -q -m large $(CORE_TESTS)

SYCL = $(CURDIR)/.venv/sycl
WITH_SYCL = PATH="$$PATH:$(SYCL)/toolchain/bin" LD_LIBRARY_PATH=$(SYCL)/toolchain/lib PYTHONPATH=$(SYCL)/plugin:tests
test-sycl: .venv/nlp/.ready .venv/sycl/.ready
	$(WITH_SYCL) .venv/nlp/bin/pytest -q tests/sycl

bench-sycl: .venv/nlp/.ready .venv/sycl/.ready
	$(WITH_SYCL) .venv/nlp/bin/python -m support.sycl benchmarks/sycl.py

.venv/sycl/.toolchain:
	$(if $(CONDA),,$(error the SYCL compiler comes from conda-forge: install micromamba, mamba or conda))
	rm -rf $(SYCL)
	$(CONDA) create --yes --quiet --prefix $(SYCL)/toolchain --override-channels -c conda-forge dpcpp_linux-64=2025.3.2
	touch $@

# Beside the environment and not in it, so that no other test sees the plugin.
.venv/sycl/.ready: .venv/sycl/.toolchain .venv/nlp/.dependencies $(call files_in,plugins/normdispatch-sycl)
	$(WITH_SYCL) .venv/nlp/bin/$(PIP_INSTALL) --upgrade --target $(SYCL)/plugin plugins/normdispatch-sycl/
	touch $@

# In the interpreter's own environment: a GPU machine has its torch, and may have no network.
ON_GPU = PYTHONPATH=backends:.:tests
GPU_TESTS = -m pytest -q -c tests/gpu/pytest.ini tests/gpu
gpu-check:
	$(ON_GPU) $(PYTHON) $(GPU_TESTS)
	for tool in memcheck racecheck synccheck; do \
		$(ON_GPU) compute-sanitizer --tool $$tool --error-exitcode 1 $(PYTHON) $(GPU_TESTS) -m "not large" || exit; \
	done
	$(ON_GPU) $(PYTHON) benchmarks/gpu.py

wheel: build/.wheel

clean:
	rm -rf .venv build dist

.venv/%/.dependencies: requirements/%.txt requirements/common.txt
	$(PYTHON) -m venv --clear .venv/$*
	.venv/$*/bin/$(PIP_INSTALL) -r $<
	touch $@

build/.wheel: .venv/build/.dependencies $(SOURCES)
	rm -rf dist
	PATH="$(CURDIR)/.venv/build/bin:$$PATH" SKBUILD_BUILD_DIR=build/native \
		pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist .
	touch $@

.venv/%/.ready: .venv/%/.dependencies build/.wheel
	.venv/$*/bin/$(PIP_INSTALL) --force-reinstall --no-deps dist/*.whl
	touch $@
