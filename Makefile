MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -ra -n 2 --dist loadgroup $(if $(CI),--no-skips)
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
PLATFORM := $(shell uname -sm)
REFERENCES := .venv/references
AGENTS := tests/dialects/agents
PLUGIN := tests/vllm_without_gpu
COMMA := ,
# A plain install is tested on the oldest Python that we support, and on the newest that every
# dependency has wheels for.
PYTHONS := 3.11 3.14
PLAIN := $(PYTHONS:%=.venv-%/.done)
# These start no server and load no weights.
QUICK_TESTS := tests/core tests/test_docs.py tests/test_release.py tests/test_stability.py \
	$(addprefix tests/cli/test_,model_lists.py option_scope.py sources.py) \
	$(addprefix tests/model/test_,formats.py jinja.py own_templates.py) \
	$(addprefix tests/generation/decode/test_,call_check.py parsing.py text_layer.py) \
	$(addprefix tests/grammar/test_,schema.py strings.py)

ifeq ($(HAS_GPU),yes)
FOR_TESTS := -e '.[dev,vllm]'
FAST_VLLM := .venv/.test
else ifeq ($(PLATFORM),Linux x86_64)
FOR_TESTS := -e '.[dev,vllm]' --reinstall-package vllm-without-gpu ./$(PLUGIN)
FAST_VLLM := .venv-cpu/.done
else
FOR_TESTS := -e '.[dev]'
FAST_VLLM := .venv/.test
endif

export DO_NOT_TRACK := 1
# Modules are compiled as they are first imported, which most of them never are.
export PIP_COMPILE := 0
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve install lint check llama-server test test-slow test-plain test-image test-gpu bench generated

serve: .venv/.serve
	$(BIN)/endturn serve $(MODEL) $(FLAGS)

install: .venv/.test $(PLAIN)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q $(QUICK_TESTS)

llama-server:
	scripts/install_tools.sh 'llama.cpp=*=cpu*' $(if $(CI),,|| echo "Its tests will be skipped.")

test:
	$(MAKE) -j 2 lint install llama-server
	$(PYTEST)

test-slow: install $(FAST_VLLM) $(REFERENCES)/.done .venv-clients/.done .venv-router/.done \
		$(AGENTS)/node_modules llama-server
	$(INSTALL) .venv -e '.[slow]'
	set -e; for venv in $(PYTHONS:%=.venv-%) $(dir $(FAST_VLLM)); do \
		$(INSTALL) $$venv -e '.[postgres]'; \
	done
	scripts/install_tools.sh postgresql 'nginx>=1.30' prometheus docker-compose
	$(PYTEST) -m slow -o pythonpath=". $$(echo $(REFERENCES)/lib/*/site-packages)"
ifeq ($(FAST_VLLM),.venv-cpu/.done)
	$(INSTALL) .venv-cpu pytest
	.venv-cpu/bin/pytest --noconftest tests/engines/vllm/test_processor_v1.py
endif

# The whole suite with no vLLM, so its tests are skipped.
test-plain: $(PLAIN) llama-server
	set -e; for venv in $(PYTHONS:%=.venv-%); do \
		$(INSTALL) $$venv -e '.[dev]'; \
		OMP_NUM_THREADS=1 $$venv/bin/pytest -n 2 --dist loadgroup; \
	done

test-image: .venv/.test
	$(BIN)/pytest -ra -m image tests/deploy

test-gpu: .venv/.test
	$(BIN)/python -m benchmarks.gpu $(FLAGS)

bench: $(FAST_VLLM) .venv/.test
	$(INSTALL) $(<D) -e '.[dev,bench]'
	scripts/install_tools.sh 'llama.cpp=*=cpu*'
	$(<D)/bin/python -m benchmarks $(ONLY)

# The docs' tables of parameters and flags, and additions to the snapshot of the public surface.
generated: .venv/.test
	$(BIN)/python -m scripts.parameter_table
	$(BIN)/python -m scripts.flags_page
	$(BIN)/python -m scripts.surface

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.serve: pyproject.toml | $(BIN)/uv
	$(if $(HAS_GPU),,scripts/install_cpu_torch.sh .venv)
	$(BIN)/uv pip install --python .venv -e '.[audio,otel$(if $(HAS_GPU),$(COMMA)vllm)]'
	touch $@

.venv/.test: pyproject.toml $(wildcard $(PLUGIN)/*.* $(PLUGIN)/*/*.py) | $(BIN)/uv
	$(INSTALL) .venv $(FOR_TESTS)
	touch $@

# What `pip install .` gives today, with no vLLM to hold a dependency back.
$(PLAIN): .venv-%/.done: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python "$$(scripts/find_python.sh $*)" $(@D)
	$(INSTALL) $(@D) --upgrade -e '.[audio,otel]'
	touch $@

.venv-cpu/.done: pyproject.toml scripts/install_vllm_cpu.py
	$(PYTHON) -m venv .venv-cpu
	.venv-cpu/bin/python scripts/install_vllm_cpu.py -e .
	touch $@

.venv-clients/.done: tests/dialects/clients.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-clients
	$(INSTALL) .venv-clients -r $<
	touch $@

# The router that ours is compared with.
.venv-router/.done: | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-router
	$(INSTALL) .venv-router vllm-router==0.1.17
	touch $@

$(AGENTS)/node_modules: $(AGENTS)/package.json
	npm install --prefix $(AGENTS) --silent --no-audit --no-fund --no-package-lock --no-update-notifier
	touch $@

$(REFERENCES)/.done: tests/references.txt .venv/.test
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --no-warn-script-location \
		--prefix $(REFERENCES) -r $<
	touch $@
