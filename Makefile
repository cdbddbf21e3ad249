# Each target makes the virtual environment that it needs. ARGS is passed on to its command.
PYTHON ?= python3
DEV := .venv/bin
WORKERS ?= -n 2 --dist worksteal
PYTEST := $(DEV)/python -m pytest $(WORKERS)
# The first takes about as long as all the others together.
BENCHMARKS := grpo_step ppo_update ppo_loss gae ppo_training ppo_solving token_log_probs dropin_grpo growth
# Each takes one core, unless ARGS gives it more threads or a GPU.
AT_ONCE ?= $(if $(ARGS),1,2)
VERSIONS ?= lowest newest core
CORE := $(addprefix tests/,core terms advantages scoring auditing testing lm compat/test_verl.py compat/test_nemo_rl.py)
VERSIONS_DIR ?= .venv-versions

# Compiling every installed module takes minutes, so Python compiles and keeps those that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-device test-verl versions gpu lint docs bench reproduce tutorials mutate

run: .venv-run/installed
	.venv-run/bin/objectives train ppo $(ARGS)

test: .venv/installed
	$(PYTEST) $(ARGS)
	$(if $(ARGS),,$(MAKE) test-device test-verl)

# In processes of their own, since the stand-in becomes their accelerator.
test-device: .venv/installed
	$(PYTEST) tests/device --device standin $(ARGS)

# verl needs the oldest TensorDict that we allow, so this is also a quick trial of the core on that.
test-verl: .venv/verl/installed
	PYTHONPATH=.venv/verl $(DEV)/python -m pytest tests/compat/test_verl.py tests/auditing/test_tokens.py tests/advantages/test_groups.py $(ARGS)

# Laid over the development environment, which already has verl's large dependencies.
.venv/verl/installed: .venv/installed
	$(DEV)/pip install --quiet --no-compile --no-deps --upgrade --target $(@D) verl==0.9.1 tensordict==0.10.0 \
		torchrl==0.10.0 "pyvers<0.2" omegaconf antlr4-python3-runtime==4.9.3 codetiming orjson importlib_metadata zipp
	touch $@

# Both ends of the ranges in pyproject.toml, and the core on its own floor. The target fails if any does.
versions: $(VERSIONS:%=$(VERSIONS_DIR)/%)
	status=0; for venv in $(filter %/core,$^); do \
		$$venv/bin/python -m pytest $(WORKERS) $(or $(ARGS),$(CORE)) || status=1; \
	done; for venv in $(filter-out %/core,$^); do \
		$$venv/bin/python -m pytest $(WORKERS) $(ARGS) || status=1; \
		$(if $(ARGS),,$$venv/bin/python -m pytest $(WORKERS) tests/device --device standin || status=1;) \
	done; exit $$status

gpu: .venv-gpu/installed
	.venv-gpu/bin/python benchmarks/gpu.py $(ARGS)

lint: .venv/installed
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/lint-imports

docs: .venv/installed
	$(DEV)/mkdocs build

# Every benchmark runs, and the target fails if any missed its bar.
bench: .venv-bench/installed
	printf '%s\n' $(BENCHMARKS) | xargs -P $(AT_ONCE) -I NAME .venv-bench/bin/python benchmarks/NAME.py $(ARGS)

reproduce: .venv-bench/installed
	.venv-bench/bin/python benchmarks/reproduce.py $(ARGS)

tutorials: .venv/installed
	$(DEV)/python tutorials/execute.py tutorials/*.ipynb

mutate: .venv/installed
	OMP_NUM_THREADS=1 $(DEV)/mutmut run $(ARGS)

.venv/installed: EXTRA := dev
.venv-run/installed: EXTRA := train
.venv-bench/installed: EXTRA := bench
.venv-gpu/installed: EXTRA := dev,bench
%/installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet --no-compile -c constraints.txt -e ".[$(EXTRA)]"
	touch $@

# These are made anew each time, since the index changes when no file does. Only uv resolves downwards.
.PHONY: $(addprefix $(VERSIONS_DIR)/,lowest newest core)
EMPTY_VENV = $(PYTHON) -m venv --clear $@ && $@/bin/pip install --quiet uv
UV_INSTALL = $@/bin/uv pip install --python $@

# Without TRL, which would lift datasets and pyarrow off their floors.
$(VERSIONS_DIR)/lowest:
	$(EMPTY_VENV)
	$(UV_INSTALL) --resolution lowest-direct -e ".[mujoco,marl,math,datasets,ray,tensorboard,wandb]"
	$(UV_INSTALL) -e ".[test]"

$(VERSIONS_DIR)/core:
	$(EMPTY_VENV)
	$(UV_INSTALL) -e ".[verl,lm,test]" pettingzoo vmas torchrl==0.10.0 tensordict==0.10.0

# The second install goes past TorchRL's own cap on TensorDict, up to that of the extra `compat`.
$(VERSIONS_DIR)/newest:
	$(EMPTY_VENV)
	$(UV_INSTALL) -e ".[all,test]"
	$(UV_INSTALL) --upgrade --no-deps -r pyproject.toml --extra compat
