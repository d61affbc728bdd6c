# Each target sets up what it needs in a virtual environment. Only Python 3.11+, make and a C compiler are assumed.
PYTHON ?= python3
MODEL ?= hf:HuggingFaceTB/SmolLM2-1.7B-Instruct
ARGS ?=
REPLICAS ?=
SEEDS ?= 0:2000
# 12 or 13 installs that CUDA's extra. By default, the newest that the driver supports, or none without a driver.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | \
	awk -F. 'NR == 1 && $$1 + 0 >= 525 { print ($$1 >= 580 ? 13 : 12) }')
# The toolkit's compiler. Only `make bench` wants it, to build llama.cpp for the card.
NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))

BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint requirements.lock
# An extra's requirements alone, since installing the project again would compile its kernels again.
extra = $(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]\
	["optional-dependencies"]["$(1)"], sep="\n")' > .venv/$(1).txt && $(2) --requirement .venv/$(1).txt
NATIVE := $(wildcard engine/backends/cpu/native/*)

.PHONY: install run chat test quick page lint simulate sanitize arm emulate cuda-compile gpu-setup gpu-check gpu-kit packaging
.PHONY: bench compression soak clients router replicas oracles cache-divergence tool-turns wheel lock clean

install: .venv/.serve $(if $(CUDA),.venv/.cuda$(CUDA))

run: install
	exec $(BIN)/parkade serve "$(MODEL)" $(ARGS)

chat: .venv/.serve
	@$(BIN)/parkade chat $(ARGS)

# This and `replicas` need HAProxy, from the system's packages.
router:
	exec deploy/router.sh $(REPLICAS) $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

quick: .venv/.dev
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile -m quick $(ARGS)

page: .venv/.dev
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile -m page tests/page $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

simulate: .venv/.dev
	SEEDS=$(SEEDS) $(BIN)/pytest -qs tests/engine/scheduling/test_simulation.py tests/engine/scheduling/test_several_models.py -k promises

soak: .venv/.dev
	$(BIN)/pytest -q -m soak tests/tools/test_soak_verdict.py tests/end_to_end/test_mishaps.py
	$(BIN)/python -m tools.soak $(ARGS)

clients: .venv/.dev .venv-instructor/.ready .venv-langchain/.ready
	$(if $(AGENTS_BIN),,$(error Set AGENTS_BIN to the folder that has codex, claude and opencode))
	AGENTS_BIN="$(AGENTS_BIN)" INSTRUCTOR_PYTHON=.venv-instructor/bin/python LANGCHAIN_PYTHON=.venv-langchain/bin/python \
		$(BIN)/pytest -q -m clients tests/end_to_end/clients $(ARGS)

sanitize: .venv/.dev
	$(BIN)/pytest -q --timeout 1600 -m sanitized tests/sanitized $(ARGS)

# It needs gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user, from the system's packages.
arm: .venv/.dev
	$(BIN)/pytest -q --timeout 900 -m arm tests/engine/backends/kernels $(ARGS)

emulate: .venv/.dev
	$(BIN)/pytest -v -rP --numprocesses auto --maxprocesses 4 --dist loadfile --timeout 1800 --durations 0 \
		-m emulated tests/emulated $(ARGS)

cuda-compile: .venv/.dev
	$(BIN)/python -m tools.machine_code $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.cuda_costs.gates)

gpu-setup: .venv/.dev

# It installs nothing, so that it can run with no network.
gpu-check:
	$$($(BIN)/python -c 'import cupy' 2>/dev/null && echo $(BIN)/python || echo $(PYTHON)) -m tools.gpu_check $(ARGS)

# For gpu-check on a machine with no network: a small real model, and the packages that its Python lacks.
gpu-kit: KIT ?= gguf llguidance msgspec sse-starlette starlette structlog tokenizers uvicorn webencodings
gpu-kit: KIT_PYTHON ?= 3.12
gpu-kit: .venv/.serve
	$(BIN)/python -m tools.gpu_check.kit $(KIT_PYTHON) $(KIT)

wheel: .venv/.wheel
	$(BIN)/python -m tools.wheel

packaging: .venv/.dev .venv/.wheel
	$(BIN)/pytest -q -m packaging tests/end_to_end/packaging

replicas: .venv/.dev
	$(BIN)/pytest -qs -m replicas tests/end_to_end/replicas $(ARGS)

bench: $(if $(CUDA),.venv/.cuda$(CUDA)) .venv/.plot .venv/.peer$(if $(and $(CUDA),$(NVCC)),-cuda)
	$(BIN)/python -m benchmarks.compare $(ARGS)

compression: .venv/.serve
	$(BIN)/python -m benchmarks.compression $(ARGS)

oracles: .venv/.serve .venv-oracles/.ready
	.venv-oracles/bin/pytest -qs -m oracles tests/oracles $(ARGS)

cache-divergence: .venv/.serve
	$(BIN)/python -m tools.cache_divergence $(ARGS)

# TOOL_MODEL and TURNS, if they are set, replace SmolLM3-3B and 50.
tool-turns: .venv/.dev
	$(BIN)/pytest -qs -m tool_turns tests/api/dialects/test_real_tool_turns.py $(ARGS)

lock: .venv/.serve
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--extra dev --extra wheel --extra cuda13 pyproject.toml --output-file requirements.lock $(ARGS)

clean:
	rm -rf .venv .venv-oracles .venv-instructor build dist *.egg-info engine/backends/cpu/*.so

.PRECIOUS: .venv/.cuda%

# Installing the project compiles its kernels.
.venv/.serve: pyproject.toml setup.py requirements.lock $(NATIVE)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Parkade needs Python 3.11 or later: set PYTHON=")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	$(BIN)/python -m compileall -q api engine statemachine
	touch $@

# The lock file holds the versions for CUDA 13.
.venv/.cuda%: pyproject.toml requirements.lock | .venv/.serve
	$(call extra,cuda$*,$(if $(filter 13,$*),$(INSTALL),$(BIN)/pip install --quiet))
	touch $@

# The tests need CuPy and NVRTC even with no card, to check every call and compile every kernel.
.venv/.dev: pyproject.toml requirements.lock | .venv/.serve $(if $(filter Linux,$(shell uname)),.venv/.cuda$(or $(CUDA),13))
	$(call extra,dev,$(INSTALL))
	touch $@

.venv/.plot: pyproject.toml requirements.lock | .venv/.serve
	$(call extra,plot,$(INSTALL))
	touch $@

.venv/.wheel: pyproject.toml requirements.lock | .venv/.serve
	$(call extra,wheel,$(INSTALL))
	touch $@

# Built from source, so that the peer is tuned for this processor. That takes some minutes, and a C++ compiler.
.venv/.peer: pyproject.toml | .venv/.serve
	$(call extra,peer,$(INSTALL) --no-binary llama-cpp-python)
	touch $@

# pip would keep a build without CUDA, whether it is installed or in its cache.
.venv/.peer-cuda: pyproject.toml | .venv/.serve
	$(BIN)/pip uninstall --quiet --yes llama-cpp-python
	export CUDACXX="$(NVCC)" CMAKE_ARGS=-DGGML_CUDA=on && \
		$(call extra,peer,$(INSTALL) --no-cache-dir --no-binary llama-cpp-python)
	touch $@

# instructor needs an older jiter than the lock file has, so it gets an environment of its own.
.venv-instructor/.ready:
	test -x .venv-instructor/bin/pip || $(PYTHON) -m venv .venv-instructor
	.venv-instructor/bin/pip install --quiet instructor==1.18.0
	touch $@

.venv-langchain/.ready:
	test -x .venv-langchain/bin/pip || $(PYTHON) -m venv .venv-langchain
	.venv-langchain/bin/pip install --quiet langchain-openai==1.8.11 langchain-text-splitters==1.2.0 numpy
	.venv-langchain/bin/pip install --quiet --no-deps llama-index-core==0.14.26
	touch $@

# An environment apart, because transformers needs an older tokenizers than Parkade does. The second install downgrades
# it, so these tests run Parkade's tokenizer in .venv (tests/oracles/own_tokens.py).
.venv-oracles/.ready: pyproject.toml $(NATIVE)
	test -x .venv-oracles/bin/pip || $(PYTHON) -m venv .venv-oracles
	.venv-oracles/bin/pip install --quiet --no-binary llama-cpp-python --editable '.[dev,peer]'
	.venv-oracles/bin/pip install --quiet --no-warn-conflicts torch==2.13.0 transformers==5.27.1 'lm-eval[api]==0.4.13' \
		sentence-transformers==6.3.0
	.venv-oracles/bin/pip install --quiet --no-deps mistral-common==1.13.1 tiktoken==0.14.0
	touch $@
