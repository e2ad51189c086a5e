# Every target sets up what it needs: a wheel of this checkout, and environments under .venv that install it.
PYTHON ?= python3
PIP_INSTALL = pip install --quiet --no-compile
SOURCES := pyproject.toml CMakeLists.txt $(shell find normdispatch backends -name __pycache__ -prune -o -print)
CORE_TESTS = tests/dispatch tests/ops tests/nn tests/cpu tests/devices tests/distributed tests/diagnostics tests/vendor \
	tests/models/core

.PHONY: demo llama bench test lint test-core test-oldest test-models test-packaging test-large wheel clean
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
	.venv/core/bin/mypy plugins/normdispatch-example/src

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
