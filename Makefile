# Each target makes the virtual environment that it needs. ARGS is passed on to its command.
PYTHON ?= python3
DEV := .venv/bin
PYTEST := $(DEV)/python -m pytest -n 2 --dist worksteal
BENCHMARKS := ppo_loss gae token_log_probs grpo_step ppo_training growth

.PHONY: run test test-device gpu lint docs bench reproduce tutorials mutate

run: .venv-run/installed
	.venv-run/bin/objectives train ppo $(ARGS)

test: .venv/installed
	$(PYTEST) $(ARGS)
	$(if $(ARGS),,$(MAKE) test-device)

# In processes of their own, since the stand-in becomes their accelerator.
test-device: .venv/installed
	$(PYTEST) tests/device --device standin $(ARGS)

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
	status=0; for name in $(BENCHMARKS); do \
		.venv-bench/bin/python benchmarks/$$name.py $(ARGS) || status=1; \
	done; exit $$status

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
	$*/bin/pip install --quiet -c constraints.txt -e ".[$(EXTRA)]"
	touch $@
