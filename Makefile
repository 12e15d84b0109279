PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
MAMBA_SSM := MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE $(PIP) --no-deps --no-build-isolation 'mamba-ssm>=2.3.2'
OLDEST_TRANSFORMERS := 5.17.0
OLDEST_MEDIA := $(shell grep -oE '"(av|pillow|pillow-heif)>=[0-9.]+"' pyproject.toml | sed 's/>=/==/')
PRINT_PACKAGES := import sysconfig; print(sysconfig.get_path('purelib'))
VLLM_VERSIONS ?= 0.36.0 0.33.0
VLLM_FOLDER ?= .venv

.PHONY: tools demo test test-quick test-oldest test-oldest-media test-gpu test-vllm test-published test-evaluators
.PHONY: kernels lint bench bench-parts

demo: .venv/.package
	$(BIN)/nemotron-h-vl ask "What is in the picture?" src/nemotron_h_vl/demo/scene.png --model demo

tools: .venv/.test-tools .venv/.kernel-sources .venv/transformers-$(OLDEST_TRANSFORMERS)

test: .venv/.test-tools .venv/.kernel-sources
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

test-quick: .venv/.test-tools
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m "not slow"

# The kernels and the installation do not depend on the release of transformers.
test-oldest: .venv/.test-tools .venv/transformers-$(OLDEST_TRANSFORMERS)
	PYTHONPATH=$(CURDIR)/.venv/transformers-$(OLDEST_TRANSFORMERS) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=1 \
		$(BIN)/pytest -p xdist -n 2 --dist worksteal -m "not gpu" --ignore tests/ops/test_mamba_backends.py --ignore tests/test_install.py $(TESTS)

test-oldest-media: .venv/.test-tools .venv/oldest-media
	PYTHONPATH=$(CURDIR)/.venv/oldest-media OMP_NUM_THREADS=1 $(BIN)/pytest tests/media tests/documents \
		tests/nano/test_image_processing.py tests/nano/test_video_processing.py tests/parse/test_processor.py

test-gpu: .venv/.test-tools
	$(BIN)/pytest -m gpu

# Each release of vLLM gets an environment of its own, without this package: 6.5 GB, and minutes of compiling.
test-vllm: .venv/.test-tools $(VLLM_VERSIONS:%=$(VLLM_FOLDER)/vllm-%/.built)
	VLLM_ENVIRONMENTS="$(abspath $(VLLM_VERSIONS:%=$(VLLM_FOLDER)/vllm-%))" HF_HUB_OFFLINE=1 \
		$(BIN)/pytest tests/with_vllm

test-published: .venv/.test-tools
	$(if $(MODEL)$(PARSE_MODEL),,$(error Name a checkpoint: make test-published MODEL=... PARSE_MODEL=...))
	PUBLISHED_NANO="$(MODEL)" PUBLISHED_PARSE="$(PARSE_MODEL)" $(BIN)/pytest --noconftest -s -v tests/published

test-evaluators: .venv/.test-tools .venv/evaluation/.installed
	EVALUATION_ENVIRONMENT="$(CURDIR)/.venv/evaluation" $(BIN)/pytest tests/with_evaluators

kernels: .venv/.package
	$(PIP) -U setuptools wheel ninja
	$(MAMBA_SSM)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-deps --no-build-isolation 'causal-conv1d>=1.7'

lint: .venv/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src checkout.py video_io.py scripts/write_repo_files.py scripts/draw_readme_picture.py

bench: .venv/.test-tools .venv/.bench-tools
	$(BIN)/python -m benchmarks cpu-formats --write
	if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; \
	then $(BIN)/python -m benchmarks gpu-check --out "$$(mktemp -d)" --write; \
	else $(BIN)/python -m benchmarks cpu --write; fi

bench-parts: .venv/.test-tools
	$(BIN)/python -m benchmarks cpu-experts --write
	$(BIN)/python -m benchmarks scan
	$(BIN)/python -m benchmarks photograph
	$(BIN)/python -m benchmarks pruning
	$(BIN)/python -m benchmarks second-question
	$(BIN)/python -m benchmarks batch speed
	$(BIN)/python -m benchmarks batch memory
	$(BIN)/python -m benchmarks serve
	$(BIN)/python -m benchmarks serve-soak
	$(BIN)/python -m benchmarks video-memory
	$(BIN)/python -m benchmarks training
	$(BIN)/python -m benchmarks whole-model
	$(BIN)/python -m benchmarks packed-instructions
	$(BIN)/python -m benchmarks parse speculative
	$(BIN)/python -m benchmarks parse-text steps
	$(BIN)/python -m benchmarks parse-text time
	$(BIN)/python -m benchmarks parse-encoder
	$(BIN)/python -m benchmarks parse pages

.venv/.package: pyproject.toml setup.py $(wildcard src/nemotron_h_vl/ops/native/*.cpp src/nemotron_h_vl/ops/native/*.h)
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time, this downloads torch and takes a few minutes."
	$(PIP) -e '.[video,heic]'
	touch $@

.venv/.test-tools: .venv/.package
	$(PIP) -e '.[test]'
	touch $@

# llama.cpp is compiled here, for this CPU, which takes minutes. For GCC 12 and AMX, see docs/benchmarks.md.
.venv/.bench-tools: | .venv/.test-tools
	CMAKE_ARGS="-DGGML_NATIVE=ON -DGGML_METAL=OFF -DLLAVA_BUILD=OFF" \
		$(PIP) --no-cache-dir --no-binary llama-cpp-python 'llama-cpp-python==0.3.38' 'gguf>=0.19'
	touch $@

# For the tests that run mamba-ssm's kernels in Triton's interpreter. Triton exists for Linux only.
.venv/.kernel-sources: .venv/.test-tools
	if [ "$$(uname)" = Linux ]; then $(MAMBA_SSM) --upgrade --target .venv/kernel-sources; fi
	touch $@

.venv/transformers-%: | .venv/.package
	$(PIP) --target $@ transformers==$*

.venv/oldest-media: pyproject.toml | .venv/.package
	rm -rf $@
	$(PIP) --no-deps --target $@ $(OLDEST_MEDIA)

# It borrows torch and the like from .venv, and installs its own copy of whatever the tools need in another version.
.venv/evaluation/.installed: | .venv/.test-tools
	$(PYTHON) -m venv $(@D)
	$(BIN)/python -c "$(PRINT_PACKAGES)" > "$$($(@D)/bin/python -c "$(PRINT_PACKAGES)")/borrowed.pth"
	$(@D)/bin/python -m pip install --quiet lmms-eval==0.7.3 lm-eval==0.4.13 'filelock<4'
	touch $@

$(VLLM_FOLDER)/vllm-%/.built:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python tests/with_vllm/install.py $*
	touch $@
