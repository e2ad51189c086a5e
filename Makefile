# Every target sets up what it needs under .venv and build: a Python, a wheel of this checkout, and an environment.
PYTHON ?= python3
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
PIP_INSTALL = pip install --quiet --no-compile
# Without cached bytecode, each of the tests' many processes would spend three seconds compiling Paddle.
unexport PYTHONDONTWRITEBYTECODE
# Two test runs share the cores, and NumPy's waiting threads would take much of their time.
test%: export OPENBLAS_NUM_THREADS = 1
IN_PARALLEL = --jobs=2 $(if $(filter output-sync,$(.FEATURES)),--output-sync)
files_in = $(shell find $(1) -name __pycache__ -prune -o -print)
SOURCES := pyproject.toml CMakeLists.txt $(call files_in,normdispatch backends)

# Each environment has a file in requirements/, and one of these Pythons or else $(PYTHON).
PYTHON_newest = 3.13
PYTHON_sanitized = 3.13
PYTHON_paddle32 = 3.12
PYTHON_paddle31 = 3.11
PYTHON_oldest = 3.10
PYTHON_nlp = 3.10
PYTHON_nlp2 = 3.10
PYTHON_formers = 3.10
PYTHON_diffusers = 3.10
PYTHON_paddlex = 3.10
python_of = $(or $(PYTHON_$(1)),default)

# `make test` runs these parts side by side.
TESTS_ops = $(addprefix tests/,dispatch ops nn cpu)
TESTS_reliability = $(addprefix tests/,reliability released models/core)
TESTS_devices = $(addprefix tests/,vendor devices distributed)
TESTS_diagnostics = tests/diagnostics
TESTS_doctor = tests/doctor
TESTS_cuda = tests/cuda
TESTS_table = tests/table tests/inference
CORE_TESTS = $(foreach part,ops reliability devices diagnostics doctor cuda table,$(TESTS_$(part)))
# `make quick` runs these two. They leave out most of what starts a process, compiles, or needs a large tensor.
TESTS_quick-ops = $(addprefix tests/,dispatch ops nn) -k "not command_line and not tracing"
TESTS_quick-rest = $(addprefix tests/,cpu/test_cpu_cases.py models/core released/test_pickles_0_2_0.py) \
	$(addprefix tests/reliability/test_,documentation.py fault_matrix.py threads.py) \
	$(addprefix tests/vendor/test_,on_cpu.py rules.py signatures.py support_table.py) \
	-k "not paddle_tools and not avx512"

.PHONY: demo docs docs-update dist doctor llama ocr bench bench-models bench-sycl model-families quick test test-all lint test-models test-packaging test-large test-native test-sycl \
	test-sanitized test-each-isa test-nlp2 test-dist gpu-check clean
.SECONDARY:
.DELETE_ON_ERROR:
.SECONDEXPANSION:

demo: .venv/demo/.ready
	PYTHONPATH=tests .venv/demo/bin/python examples/demo.py

doctor: .venv/demo/.ready
	PYTHONPATH=tests .venv/demo/bin/python examples/doctor/on_faulty_device.py

llama: .venv/nlp/.ready
	.venv/nlp/bin/python examples/llama.py

ocr: .venv/paddlex/.ready
	.venv/paddlex/bin/python examples/ocr/demo.py

# A whole run replaces the figures that the manual shows.
RECORDED = whole_models vision_language patched_models products predictor small_calls ops growth checks enable
BENCH_whole_models = PYTHONPATH=benchmarks:examples .venv/nlp/bin/python benchmarks/whole_models/run.py \
	.venv/nlp/bin/python .venv/bench/bin/python
BENCH_ops = .venv/bench/bin/python benchmarks/run.py
BENCH_checks = $(BENCH_ops) --only guard_memory guard_time guard_verdicts
BENCH_growth = $(BENCH_ops) --only attention_memory scaling busy_cores sync merge
BENCH_enable = PYTHONPATH=tests .venv/nlp/bin/python benchmarks/enable.py
BENCH_predictor = PYTHONPATH=examples/ocr .venv/paddlex/bin/python benchmarks/predictor.py
BENCH_small_calls = $(BENCH_ops) --only small_calls
BENCH_products = .venv/nlp/bin/python benchmarks/products.py
BENCH_patched_models = PYTHONPATH=tests .venv/nlp/bin/python benchmarks/patched_models.py
BENCH_vision_language = .venv/paddlex/bin/python benchmarks/vision_language.py
record-%: .venv/bench/.ready .venv/nlp/.ready .venv/paddlex/.ready
	$(BENCH_$*) > build/$*.txt
	cp build/$*.txt benchmarks/results/
	cat build/$*.txt

bench: .venv/bench/.ready .venv/nlp/.ready .venv/paddlex/.ready
ifdef ARGS
	$(BENCH_ops) $(ARGS)
else
	$(BENCH_ops) --only memory
	.venv/nlp/bin/python benchmarks/decoder_layers.py
	$(MAKE) $(addprefix record-,$(RECORDED)) docs-update
endif

bench-models: .venv/bench/.ready .venv/nlp/.ready
	$(BENCH_whole_models) $(ARGS)

docs: .venv/docs/.dependencies
	.venv/docs/bin/mkdocs build --strict

docs-update: .venv/newest/.ready
	.venv/newest/bin/python tools/update_docs.py

# The page keeps its text up to the first table, and is replaced only if no family fails.
model-families: .venv/nlp/.ready .venv/formers/.ready
	sed '/^## /,$$d' docs/reference/model-families.md > build/model-families.md
	.venv/nlp/bin/python tools/model_families.py paddlenlp >> build/model-families.md
	echo >> build/model-families.md
	.venv/formers/bin/python tools/model_families.py paddleformers >> build/model-families.md
	mv build/model-families.md docs/reference/model-families.md

quick: .venv/newest/.ready
	$(MAKE) $(IN_PARALLEL) lint test-part-quick-ops test-part-quick-rest

# The longest come first, so that the short ones at the end keep both cores busy.
test:
	$(MAKE) $(IN_PARALLEL) test-part-doctor test-part-ops test-part-devices test-library-nlp test-part-reliability \
		test-part-diagnostics test-part-cuda test-part-table lint test-packaging test-library-formers test-library-paddlex \
		test-library-diffusers docs

test-all: test
	$(MAKE) $(IN_PARALLEL) test-on-oldest test-on-paddle31 test-on-paddle32 test-nlp2 test-dist
	$(MAKE) test-native test-sanitized test-large test-each-isa

test-part-%: .venv/newest/.ready
	.venv/newest/bin/pytest -q $(TESTS_$*) $(ARGS)

test-on-%: .venv/%/.ready
	.venv/$*/bin/pytest -q $(CORE_TESTS) $(ARGS)

lint: .venv/newest/.ready
	.venv/newest/bin/ruff check .
	.venv/newest/bin/ruff format --check .
	PYTHONPATH=.:backends:plugins/normdispatch-example/src:plugins/normdispatch-sycl/src .venv/newest/bin/lint-imports --no-cache
	.venv/newest/bin/mypy
	.venv/newest/bin/mypy plugins/normdispatch-example/src plugins/normdispatch-sycl/src

test-models: test-library-nlp test-library-formers test-library-diffusers test-library-paddlex

test-library-%: .venv/%/.ready
	.venv/$*/bin/pytest -q tests/models/$* $(ARGS)

test-nlp2: .venv/nlp2/.ready
	.venv/nlp2/bin/pytest -q tests/models/nlp2

test-packaging: .venv/newest/.ready
	.venv/newest/bin/pytest -q tests/packaging $(ARGS)

test-dist: dist .venv/newest/.ready .venv/oldest/.ready
	.venv/newest/bin/pytest -q -m large tests/packaging
	.venv/oldest/bin/pytest -q -m large tests/packaging

test-large: .venv/newest/.ready .venv/nlp/.ready
	.venv/newest/bin/pytest -q -m large $(CORE_TESTS)
	.venv/nlp/bin/pytest -q -m large tests/models/nlp

# `make test` runs the CPU kernels' own tests on every instruction set, but the rest only on the best.
OTHER_ISAS = $(shell .venv/newest/bin/python -I -c "import normdispatch_cpu as c; print(*c.instruction_sets()[1:])")
test-each-isa: .venv/newest/.ready .venv/nlp/.ready .venv/formers/.ready .venv/diffusers/.ready .venv/paddlex/.ready
	for isa in $(OTHER_ISAS); do \
		NORMDISPATCH_CPU_ISA=$$isa $(MAKE) $(IN_PARALLEL) test-part-ops test-part-reliability test-models || exit; \
	done

test-native: .venv/newest/.ready
	.venv/newest/bin/pytest -q tests/native

# The module behind nd.enable is built again with the sanitizers, and replaces the one in an environment of its own.
SANITIZERS = -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all -g1
test-sanitized: .venv/sanitized/.ready
	PATH="$(CURDIR)/.venv/build/bin:$$PATH" cmake -S . -B build/sanitized -G Ninja -DCMAKE_CXX_FLAGS="$(SANITIZERS)" \
		-DPython_EXECUTABLE="$(CURDIR)/.venv/build/bin/python" -DSKBUILD_SABI_VERSION=3.10 \
		-DSKBUILD_SABI_COMPONENT=Development.SABIModule
	.venv/build/bin/ninja -C build/sanitized _table
	cp build/sanitized/normdispatch/table/native/_table*.so .venv/sanitized/lib/*/site-packages/normdispatch/table/
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		LD_LIBRARY_PATH="$$(echo $(CURDIR)/.venv/sanitized/lib/*/site-packages/paddle/libs)" \
		ASAN_OPTIONS=detect_leaks=0:handle_segv=0:alloc_dealloc_mismatch=0:detect_odr_violation=0 FLAGS_use_system_allocator=1 \
		.venv/sanitized/bin/pytest -q $(TESTS_table) $(ARGS)

SYCL = $(CURDIR)/.venv/sycl
WITH_SYCL = PATH="$$PATH:$(SYCL)/toolchain/bin" LD_LIBRARY_PATH=$(SYCL)/toolchain/lib PYTHONPATH=$(SYCL)/plugin:tests
test-sycl: .venv/nlp/.ready .venv/sycl/.installed
	$(WITH_SYCL) .venv/nlp/bin/pytest -q tests/sycl

bench-sycl: .venv/nlp/.ready .venv/sycl/.installed
	$(WITH_SYCL) .venv/nlp/bin/python -m support.sycl benchmarks/sycl.py

# In the interpreter's own environment: a GPU machine has its torch, and may have no network.
ON_GPU = PYTHONPATH=backends:.:tests
GPU_TESTS = -m pytest -q -c tests/gpu/pytest.ini tests/gpu
gpu-check:
	$(ON_GPU) $(PYTHON) $(GPU_TESTS)
	for tool in memcheck racecheck synccheck; do \
		$(ON_GPU) compute-sanitizer --tool $$tool --error-exitcode 1 --report-api-errors no \
			$(PYTHON) $(GPU_TESTS) -m "not large" || exit; \
	done
	$(ON_GPU) $(PYTHON) benchmarks/gpu.py

# The wheel is built from the sdist, which so proves to be whole.
dist: .venv/dist/.dependencies
	rm -rf dist
	.venv/dist/bin/python -m build --outdir dist .
	.venv/dist/bin/twine check --strict dist/*

clean:
	rm -rf .venv build dist

# It holds the path of that Python.
.venv/python-%.path:
	mkdir -p .venv
	tools/find-python $* $(CURDIR)/.venv/python-$* $(PYTHON) $(CONDA) > $@

build/wheel/.built: .venv/build/.dependencies $(SOURCES)
	rm -rf build/wheel
	PATH="$(CURDIR)/.venv/build/bin:$$PATH" SKBUILD_BUILD_DIR=build/native \
		pip wheel --quiet --no-deps --no-build-isolation --wheel-dir build/wheel .
	touch $@

no_deps_of = $(wildcard requirements/$(1).no-deps.txt)
.venv/%/.dependencies: requirements/%.txt requirements/common.txt $$(call no_deps_of,$$*) \
		.venv/python-$$(call python_of,$$*).path
	"$$(cat .venv/python-$(call python_of,$*).path)" -m venv --clear .venv/$*
	.venv/$*/bin/$(PIP_INSTALL) -r $<
	$(if $(call no_deps_of,$*),.venv/$*/bin/$(PIP_INSTALL) --no-deps -r $(call no_deps_of,$*))
	touch $@

.venv/%/.ready: .venv/%/.dependencies build/wheel/.built
	.venv/$*/bin/$(PIP_INSTALL) --force-reinstall --no-deps build/wheel/*.whl
	touch $@

.venv/sycl/.toolchain:
	$(if $(CONDA),,$(error the SYCL compiler comes from conda-forge: install micromamba, mamba or conda))
	rm -rf $(SYCL)
	$(CONDA) create --yes --quiet --prefix $(SYCL)/toolchain --override-channels -c conda-forge dpcpp_linux-64=2025.3.2
	touch $@

# Beside the environment and not in it, so that no other test sees the plugin.
.venv/sycl/.installed: .venv/sycl/.toolchain .venv/nlp/.dependencies $(call files_in,plugins/normdispatch-sycl)
	$(WITH_SYCL) .venv/nlp/bin/$(PIP_INSTALL) --upgrade --target $(SYCL)/plugin plugins/normdispatch-sycl/
	touch $@
