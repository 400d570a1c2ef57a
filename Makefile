PYTHON ?= python3
VENV ?= .venv
STACK_VENV ?= .venv-stack
# The release that CI tests. Any torch that pyproject.toml admits will do: make install TORCH=torch==2.11.0
TORCH ?= torch==2.13.0
# The release that comes with verl's own torch.
TRITON ?= triton==3.6.0

BIN := $(VENV)/bin
TRITON_FOLDER := $(VENV)/$(subst ==,-,$(TRITON))
ISOLATED := scripts/isolated
# The second worker has the other tests while the first waits for training runs.
PYTEST := -m pytest -n 2 --dist loadgroup
TOKENIZERS := openai-community/gpt2 HuggingFaceTB/SmolLM2-360M-Instruct EleutherAI/pythia-160m

.PHONY: install demo demo-openenv demo-cross-tokenizer demo-openenv-cross-tokenizer demo-models cross-tokenizer-models tokenizers keys test test-inputs test-python checks lint patches test-kernels test-slow test-trees test-stack test-lowest test-gpu

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml tests/simulation/requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile "$(TORCH)"
	$(BIN)/pip install --no-compile -e ".[dev]"
	@# On every core, where pip takes one. As in pip, a file for another Python is no error.
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x /tests/ $(VENV)/lib || true
	scripts/install-megatron.sh $(VENV)
	touch $@

demo-models: install
	$(BIN)/python scripts/download_models.py HuggingFaceTB/SmolLM2-135M HuggingFaceTB/SmolLM2-360M-Instruct

demo: demo-models
	$(ISOLATED) $(BIN)/python -m verl.trainer.main_ppo recipe=demo

demo-openenv: demo-models
	$(ISOLATED) $(BIN)/python -m verl.trainer.main_ppo recipe=demo_openenv

cross-tokenizer-models: install
	$(BIN)/python scripts/download_models.py openai-community/gpt2 HuggingFaceTB/SmolLM2-360M-Instruct

demo-cross-tokenizer: cross-tokenizer-models
	$(ISOLATED) $(BIN)/python -m verl.trainer.main_ppo recipe=demo_cross_tokenizer

demo-openenv-cross-tokenizer: cross-tokenizer-models
	$(ISOLATED) $(BIN)/python -m verl.trainer.main_ppo recipe=demo_openenv_cross_tokenizer

tokenizers: install
	$(BIN)/python scripts/download_models.py --no-weights $(TOKENIZERS)

keys: install
	$(BIN)/python -m verl_opd.config.schema.rendering

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

patches: install
	$(ISOLATED) $(BIN)/python scripts/check_patches.py

# verl behaves differently when it can import Triton, so it gets a folder of its own.
$(TRITON_FOLDER): | install
	$(BIN)/pip install --no-deps --target $@ "$(TRITON)"

test-kernels: $(TRITON_FOLDER)
	PYTHONPATH=$< TRITON_INTERPRET=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 -m "triton and not gpu" tests/kernels

test: test-inputs
	$(MAKE) --no-print-directory --jobs=2 --assume-old=test-inputs test-python checks

# Under PYTHONDONTWRITEBYTECODE, each of some hundred processes would compile this code again.
test-inputs: tokenizers $(TRITON_FOLDER)
	$(BIN)/python -m compileall -q verl_opd hydra_plugins tests/support tests/simulation

test-python: test-inputs
	$(ISOLATED) env OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST)

# They take whatever time the tests leave a core idle, and print when they have ended.
checks: install
	nice $(MAKE) --no-print-directory lint patches test-kernels >$(VENV)/checks.log 2>&1; \
		status=$$?; cat $(VENV)/checks.log; exit $$status

test-slow: demo-models $(TRITON_FOLDER)
	$(BIN)/python scripts/download_models.py openai-community/gpt2 EleutherAI/pythia-160m HuggingFaceTB/SmolLM2-135M-Instruct
	$(BIN)/pip download --no-deps --dest $(VENV)/wheels trl
	$(ISOLATED) env OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m slow

# The trees of verl_opd/integration/contract/trees.py. VERL_REPOSITORY may be a local clone or mirror.
VERL_REPOSITORY ?= https://github.com/verl-project/verl
VERL_TREES ?= 0.9.0 0.9.1 1dda039b9c6311889a9c9a26040677e1254814f9
TREES ?= $(VENV)/trees

$(TREES)/%/verl: | install
	PYTHON=$(BIN)/python scripts/install-verl.sh $* "$(VERL_REPOSITORY)" $(@D)

test-trees: $(VERL_TREES:%=$(TREES)/%/verl)
	set -e; for tree in $(abspath $(^D)); do \
		echo "== verl in $$tree"; export PYTHONPATH=$$tree:$(CURDIR) OMP_NUM_THREADS=1; \
		$(ISOLATED) $(BIN)/python -m verl_opd selftest hardware=cpu trainer.n_gpus_per_node=2; \
		$(ISOLATED) $(BIN)/python -m pytest -q tests/contract/test_on_each_tree.py; \
	done

test-stack:
	scripts/install-stack.sh $(STACK_VENV)
	$(STACK_VENV)/bin/python scripts/download_models.py --no-weights $(TOKENIZERS)
	$(ISOLATED) env OMP_NUM_THREADS=1 $(STACK_VENV)/bin/python $(PYTEST) -m "not slow and not gpu and not triton"

# The oldest releases of verl's images go before those of test-stack.
LOWEST := $(abspath $(STACK_VENV))/lowest
test-lowest:
	scripts/install-stack.sh $(STACK_VENV)
	PYTHON=$(STACK_VENV)/bin/python scripts/install-lowest.sh $(LOWEST)
	$(STACK_VENV)/bin/python scripts/download_models.py --no-weights $(TOKENIZERS)
	$(ISOLATED) env OMP_NUM_THREADS=1 PYTHONPATH=$(LOWEST) $(STACK_VENV)/bin/python $(PYTEST)
	$(ISOLATED) env OMP_NUM_THREADS=1 PYTHONPATH=$(LOWEST)/with-vllm:$(LOWEST) $(STACK_VENV)/bin/python $(PYTEST) -m stack

# In the active environment. A host that cannot install verl gets it from BUNDLE, a tar file of packages.
BUNDLE ?= $(wildcard .gpu/site.tar.xz)
RESULTS ?= gpu-results
PATIENCE ?= 1
test-gpu:
	$(ISOLATED) $(PYTHON) scripts/test_gpu.py --results "$(RESULTS)" --patience $(PATIENCE) \
		$(if $(BUNDLE),--bundle "$(BUNDLE)") $(if $(REHEARSE),--rehearse)
