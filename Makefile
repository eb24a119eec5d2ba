PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt
DEMO_PHOTO := .venv/demo/skimage/data/chelsea.png
# Tests share the cores, so their threads must not spin while they wait. They start many processes, so keep bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
TRITON_VERSIONS ?= 3.6.0 3.7.1 3.8.0
NATIVE := CMakeLists.txt $(shell find csrc -type f)
# The GPU targets install nothing, so that they also run on a machine's own Python: make test-gpu PYTHON=python3
GPU_PYTHON := $(or $(and $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON))

.PHONY: install demo check-pins test test-fast test-families test-gpu bench-gpu compile-gpu asan-library test-asan full-size soak isolation fuzz lint format

install: .venv/installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt $(NATIVE) | $(BIN)/python
	$(PIP_INSTALL) -e '.[dev]'
	touch .venv/installed-package $@

.venv/installed-package: pyproject.toml constraints.txt $(NATIVE) | $(BIN)/python
	$(PIP_INSTALL) -e .
	touch $@

# scikit-image ships public-domain photos. Nothing of it is imported, so it needs none of its dependencies.
$(DEMO_PHOTO): | $(BIN)/python
	$(PIP_INSTALL) --no-deps --upgrade --target .venv/demo scikit-image

# A wide photo at 1024 pixels is five tiles; the model's own resolution would be thirteen.
demo: .venv/installed-package $(DEMO_PHOTO)
	$(BIN)/vlm chat HuggingFaceTB/SmolVLM-256M-Instruct --max-image-edge 1024 --image $(DEMO_PHOTO) \
		"What animal is this, and what does it look like?"

# From PyPI's metadata alone: a CPU-only build of torch in .venv would hide a clash with the one that users get.
check-pins: install
	for platform in x86_64 aarch64; do \
		$(BIN)/uv pip compile --quiet --no-config pyproject.toml --extra dev -c constraints.txt \
			--python-version 3.11 --python-platform $$platform-manylinux_2_28 >/dev/null || exit; \
	done

test: lint
	$(PYTEST)

# Under a minute, so it is a sample of the tests that are not slow.
test-fast: install
	$(PYTEST) -q -m 'not slow and not gpu and not families' tests/models/test_families.py \
		$(addprefix tests/,batch/test_resume.py chat/test_detokenizer.py cli/test_flags.py engine/test_scheduler.py) \
		$(addprefix tests/,engine/test_invariance.py kernels/test_sample.py protocol sdk/test_llm.py server) \
		$(addprefix tests/media/,test_decode.py test_geometry.py test_sources.py)

# `make test` has a sample of these.
test-families: install
	$(PYTEST) --dist load -q -m families tests/models tests/engine tests/adapters tests/gpu tests/verify

test-gpu:
	$(GPU_PYTHON) scripts/gpu.py tests $(GPU_FLAGS)

bench-gpu:
	$(GPU_PYTHON) scripts/gpu.py benchmarks $(GPU_FLAGS)

# Every kernel, for each version of Triton and each GPU. It needs no GPU, and resumes from Triton's cache.
compile-gpu: install
	status=0; for version in $(TRITON_VERSIONS); do \
		test -d build/triton-$$version || \
			$(BIN)/python -m pip install --quiet --no-deps --target build/triton-$$version triton==$$version || exit; \
		PYTHONPATH=build/triton-$$version $(BIN)/python -m benchmarks.gpu_compile || status=1; \
	done; exit $$status

# Only the instruction sets that this CPU runs.
asan-library: install
	cmake -S . -B build/asan -DVLM_SANITIZE=ON -DVLM_EMULATE_AVX512=ON
	cmake --build build/asan --parallel 2 --target vlm_amx_emulated vlm_bf16_emulated \
		$$($(BIN)/python -c 'from vlm.kernels.cpu import available_isas as a; print(*("vlm_" + isa for isa in a()))')

# Also the only run of AVX-512's vector width, and of AMX, on a CPU without them.
test-asan: asan-library
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 VLM_CPU_LIBRARY_DIR=build/asan OMP_WAIT_POLICY=passive \
		$(BIN)/pytest -q -n 2 --capture=sys tests/kernels

soak: install
	$(BIN)/python -m benchmarks.soak

isolation: install
	$(BIN)/python -m benchmarks.isolation

fuzz: install
	$(PIP_INSTALL) atheris
	for target in fuzz/*.py; do $(BIN)/python $$target -max_total_time=120 -len_control=0 || exit; done

# Needs 20 GB of free memory.
full-size: install
	$(BIN)/python benchmarks/full_size.py

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix
	$(BIN)/ruff format
